"""`covey help`, made from the tables that the parser reads."""

import shutil
import textwrap
from collections.abc import Iterable

from .main import COMMANDS, load
from .parsing import Arguments, Option, command

_LEFT_COLUMNS = 28


def _columns() -> int:
    return max(60, min(110, shutil.get_terminal_size((110, 24)).columns - 1))


def _pairs(pairs: Iterable[tuple[str, str]], left: int) -> list[str]:
    lines: list[str] = []
    for name, text in pairs:
        head = f"  {name}  "
        if len(head) > left:
            lines.append(head.rstrip())
            head = ""
        lines += textwrap.wrap(
            text, _columns(), initial_indent=head.ljust(left), subsequent_indent=" " * left
        )
    return lines


def overview() -> str:
    lines = ["usage: covey COMMAND [OPTIONS]", "", "covey runs your commands on a cluster of Linux machines."]
    for group in dict.fromkeys(entry[0] for entry in COMMANDS.values()):
        members = [(name, summary) for name, (home, _, summary) in COMMANDS.items() if home == group]
        lines += ["", f"{group}:", *_pairs(members, 16)]
    lines += [
        "",
        "Examples:",
        "  covey up",
        "  covey run hostname",
        "  covey submit --array 1-100 --wait sh -c 'echo task $COVEY_TASK'",
        "",
        "`covey help COMMAND` explains a command. COVEY_DIR names the node to talk to.",
    ]
    return "\n".join(lines) + "\n"


def _option_row(option: Option) -> tuple[str, str]:
    return (
        f"{', '.join(option.flags)} {option.value}".rstrip(),
        option.help + " (repeatable)" * option.repeats,
    )


def page(name: str) -> str:
    found = load(name)
    summary = COMMANDS[name][2]
    about = " ".join(f"{summary[0].upper()}{summary[1:]}. {found.run.__doc__ or ''}".split())
    operands = found.operands.replace("COMMAND...", "[--] COMMAND...")
    lines = [f"usage: covey {name} {'[OPTIONS] ' * bool(found.options)}{operands}".rstrip(), ""]
    lines += textwrap.wrap(about, _columns())
    if found.options:
        lines += ["", "Options:", *_pairs(map(_option_row, found.options), _LEFT_COLUMNS)]
    if any(option.value in ("SIZE", "DURATION") for option in found.options):
        lines += ["", "Sizes read like 512M or 4G; durations like 90s, 1h30m, 2d or 01:30:00."]
    if found.examples:
        lines += ["", "Examples:", *(f"  {line.strip()}" for line in found.examples.strip().splitlines())]
    return "\n".join(lines) + "\n"


@command("[NAME]", examples="covey help submit")
def help(arguments: Arguments) -> None:
    print(page(arguments.words[0]) if arguments.words else overview(), end="")
