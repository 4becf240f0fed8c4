"""`covey logs`."""

from .console import connect
from .parsing import Arguments, Option, command, job_and_task
from .printing import LABEL_OPTIONS, label_of, print_output


@command(
    "JOB[.TASK]",
    Option("-f --follow", "go on printing until the tasks have ended"),
    Option("--stderr", "their standard error, in place of their standard output"),
    *LABEL_OPTIONS,
    examples="""
    covey logs 12
    covey logs --stderr 12.7
    covey logs --follow --label 12
    """,
)
def logs(arguments: Arguments) -> None:
    """Byte for byte, from whichever nodes ran them, in order of index."""
    job, task = job_and_task(arguments.words[0])
    stream = "stderr" if arguments.has("stderr") else "stdout"
    pieces = connect().logs(job, task, stream=stream, follow=arguments.has("follow"))
    print_output(pieces, {stream: 1}, label_of(arguments, one_per_node=False))
