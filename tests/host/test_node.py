import sys

from tests.cluster import Cluster, wait_until


def test_a_real_nodes_heartbeat_counts_its_tasks_and_not_the_keepers_helpers(tmp_path):
    with Cluster(tmp_path) as cluster:
        (node,) = cluster.start(1)

        def tasks_use():
            return (node.members()[node.name]["heartbeat"]["utilization"] or {}).get("tasks")

        job = node.covey("submit", sys.executable, "-Sc", "x = b'x' * (64 << 20)\nwhile True: pass").stdout
        wait_until(lambda: (use := tasks_use()) and use["cpus"] > 0 and use["physical_bytes"] > 64 << 20)
        node.covey("cancel", job.strip())
        wait_until(lambda: tasks_use()["physical_bytes"] == 0, "the task's memory to be gone")
