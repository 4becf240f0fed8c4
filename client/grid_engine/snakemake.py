"""`snakemake-status JOB`. Snakemake gives up its workflow on any other word or exit code."""

from ...protocol.errors import NotFoundError, UnavailableError
from ..blocking import Cluster
from .console import Exit, complain, number, show
from .control import id_in


def status(words: list[str]) -> int:
    if not (id := number(id_in(" ".join(words)))):
        raise Exit("usage: snakemake-status JOB\nprints running, success or failed", 2)
    try:
        job = Cluster().show(id)
        word = "success" if job.succeeded else "failed" if job.done else "running"
    except NotFoundError:
        word = "failed"
    except UnavailableError as error:
        complain(f"snakemake-status: job {id} counts as running until the cluster answers: {error}")
        word = "running"
    show([word])
    return 0
