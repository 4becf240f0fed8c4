"""A whole cluster in one seeded process: `python -m tests.sim.cluster --seeds N`, or `--seed S --trace`.

Gossip, the ledger, the job table and its store, placement, the leader, the agent's relay and the keeper's
table are the shipped code. Their asyncio shells, the network, the disks and the tasks are stood in for.
"""
