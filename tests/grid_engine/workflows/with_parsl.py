import os
from pathlib import Path

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.providers import GridEngineProvider
from steps import square, wait_for

if __name__ == "__main__":
    provider = GridEngineProvider(
        init_blocks=2,
        max_blocks=3,
        worker_init=f"export PATH={os.environ['PATH']} PYTHONPATH={Path(__file__).parent}",
    )
    executor = HighThroughputExecutor(
        provider=provider,
        address=os.environ["OWN_ADDRESS"],
        max_workers_per_node=1,
        heartbeat_period=1,
        heartbeat_threshold=15,
    )
    config = parsl.Config([executor], retries=2, strategy="none", strategy_period=0.2, usage_tracking=0)
    with parsl.load(config):
        squares = [parsl.python_app(square)(number, os.getcwd()) for number in range(1, 5)]
        wait_for("disturbed")
        # By itself Parsl runs qstat only once a minute.
        states = [status.state.name for status in provider.status(list(provider.resources))]
        Path("states").write_text(" ".join(sorted(states)))
        executor.scale_out_facade(1)
        Path("result").write_text(str(sum(each.result() for each in squares)))
