"""`covey submit`."""

from __future__ import annotations

from .console import connect, say, write
from .job_options import JOB_OPTIONS, job_keywords, mention_unknown_preferences
from .parsing import Arguments, Option, command


@command(
    "COMMAND...",
    Option("--wait", "then wait, and exit 0 only if every task succeeded"),
    Option("--hold", "start nothing until `covey release`"),
    *JOB_OPTIONS,
    examples="""
    covey submit --array 1-240 --cpus 4 sh -c 'render --frame $COVEY_TASK'
    ls *.wav | covey submit --each - --wait flac {}
    covey submit --after-ok 12 --memory 8G --time-limit 2h ./report
    """,
)
def submit(arguments: Arguments) -> int:
    """The id is printed once the job is durable. covey's options end at the command's first word."""
    keywords = job_keywords(arguments)
    keywords["hold"] = arguments.has("hold")
    cluster = connect()
    try:
        job = cluster.submit(arguments.words, **keywords)
    except KeyboardInterrupt:
        say(f"the job may have been stored; repeat with --token {keywords['token']} and it runs only once")
        raise
    try:
        write(1, b"%d\n" % job.id)
    except OSError:
        say(f"job {job.id} was submitted, but its id could not be printed")
        raise
    mention_unknown_preferences(cluster, keywords)
    if not arguments.has("wait"):
        return 0
    from .wait import wait_for

    return wait_for(cluster, [job.id], None)
