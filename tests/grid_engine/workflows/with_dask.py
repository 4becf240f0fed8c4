import os
from pathlib import Path

from dask_jobqueue import SGECluster
from distributed import Client
from steps import square, wait_for

if __name__ == "__main__":
    with (
        SGECluster(
            cores=1,
            memory="1GB",
            queue="all.q",
            resource_spec="h_vmem=2G",
            log_directory="logs",
            interface="eth0",
            nanny=False,
            worker_extra_args=["--no-dashboard"],
            scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            job_script_prologue=[f"export PYTHONPATH={Path(__file__).parent}"],
        ) as cluster,
        Client(cluster) as client,
    ):
        cluster.scale(jobs=2)
        client.wait_for_workers(2)
        squares = client.map(square, range(1, 5), folder=os.getcwd())
        wait_for("disturbed")
        cluster.scale(jobs=3)
        Path("result").write_text(str(client.submit(sum, squares).result()))
