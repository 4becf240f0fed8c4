"""Command lines, read by tables that also yield the help and the completions. argparse loads too slowly."""

from __future__ import annotations

from ...protocol.errors import UsageError
from ..text import did_you_mean

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable


class Option:
    """`spec` reads like `-f --follow`, `--name NAME`, or `--node NAME...` for one that may be repeated."""

    def __init__(self, spec: str, help: str, choices: tuple[str, ...] = ()) -> None:
        words = spec.removesuffix("...").split()
        self.flags = [word for word in words if word[0] == "-"]
        self.value = " ".join(words[len(self.flags) :])  # empty for a switch
        self.repeats = spec.endswith("...")
        self.name = self.flags[-1].lstrip("-").replace("-", "_")
        self.help = help
        self.choices = choices


class Arguments:
    def __init__(self) -> None:
        self.words: list[str] = []
        self.values: dict[str, list[str]] = {}  # by option name; a switch has no values

    def has(self, name: str) -> bool:
        return name in self.values

    def get(self, name: str) -> str | None:
        return self.values[name][-1] if name in self.values else None


class Command:
    """`operands` reads like `JOB...` or `[NODE]`. At `COMMAND...`, covey's options end."""

    def __init__(
        self,
        run: Callable[[Arguments], int | None],
        operands: str,
        options: Iterable[Option],
        examples: str,
    ) -> None:
        self.run = run
        self.operands = operands
        self.options = list(options)
        self.examples = examples
        self.by_flag = {flag: option for option in self.options for flag in option.flags}


def command(
    operands: str = "", *options: Option, examples: str = ""
) -> Callable[[Callable[[Arguments], int | None]], Command]:
    """Makes a function a `Command`. Its docstring is its help. It returns the exit code, or None for 0."""
    return lambda run: Command(run, operands, options, examples)


class HelpWanted(Exception):
    pass


JSON = Option("--json", "print JSON")


def parse(name: str, command: Command, words: list[str]) -> Arguments:
    arguments = Arguments()
    rest = iter(words)
    for word in rest:
        if word == "--":
            arguments.words += rest
        elif word[:1] != "-" or word == "-":
            arguments.words.append(word)
            if "COMMAND" in command.operands:
                arguments.words += rest
        else:
            flag, equals, value = word.partition("=")
            option = _option(name, command, flag)
            values = arguments.values.setdefault(option.name, [])
            if option.value:
                values.append(_checked(option, value if equals else next(rest, None)))
            elif equals:
                raise UsageError(f"{flag} takes no value")
    _check_count(name, command, arguments.words)
    return arguments


def _option(name: str, command: Command, flag: str) -> Option:
    if flag in ("-h", "--help"):
        raise HelpWanted
    if flag not in command.by_flag:
        longer = [each for each in command.by_flag if len(flag) > 3 and each.startswith(flag)]
        hint = did_you_mean(longer[0] if longer else flag, command.by_flag)
        raise UsageError(f"{name} has no option {flag}{hint or f'; see `covey help {name}`'}")
    return command.by_flag[flag]


def _checked(option: Option, value: str | None) -> str:
    if value is None or value.startswith("--"):
        raise UsageError(f"{option.flags[-1]} needs a value: {option.value}")
    if option.choices and value not in option.choices:
        raise UsageError(f"{option.flags[-1]} takes {' or '.join(option.choices)}, not '{value}'")
    return value


def _check_count(name: str, command: Command, words: list[str]) -> None:
    slots = command.operands.split()
    needed = [slot for slot in slots if slot[0] != "["]
    usage = f"usage: covey {name} {'[OPTIONS] ' * bool(command.options)}{command.operands}".rstrip()
    if len(words) < len(needed):
        raise UsageError(f"{name} needs {needed[len(words)].removesuffix('...')}\n{usage}")
    if len(words) > len(slots) and "..." not in command.operands:
        raise UsageError(f"{name} does not take '{words[len(slots)]}'\n{usage}")


def _number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None


def job_id(word: str) -> int:
    if (number := _number(word.strip())) is None:
        raise UsageError(f"'{word}' is not a job's id, which is a number; `covey jobs --all` lists them")
    return number


def job_and_task(word: str) -> tuple[int, int | None]:
    """`JOB` or `JOB.TASK`."""
    job, dot, task = word.strip().partition(".")
    if dot and _number(task) is None:
        raise UsageError(f"'{word}' does not name a task; write JOB.TASK, as in 12.3")
    return job_id(job), _number(task)
