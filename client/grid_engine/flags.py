"""qsub's flags, from the files of defaults, the script's directives and the command line, in that order."""

from __future__ import annotations

import os

from . import script
from .console import Exit, listed, value_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    Flag = tuple[str, tuple[str, ...]]

_SWITCHES = "-clear -cwd -h -hard -help -notify -soft -terse -V".split()  # noqa: SIM905
_YES_OR_NO = "-b -j -now -pty -r -R -shell -sync".split()  # noqa: SIM905
_WITH_VALUE = (  # noqa: SIM905
    "-@ -A -ac -binding -c -C -dc -e -hold_jid -hold_jid_ad -i -js -l -m -M -N -o -p -P -pe -q -S -sc -t -tc "
    "-token -v -w -wd"
).split()
_REFUSED = {
    "-a": "covey cannot delay a start; submit with -h, and run qrls at that time",
    "-ar": "covey has no advance reservations",
    "-c": "covey does not checkpoint jobs",
    "-ckpt": "covey does not checkpoint jobs",
    "-dl": "covey has no deadlines; use -p",
    "-i": "a job reads /dev/null; redirect the input in the script",
    "-jsv": "covey runs no verifier in the client; see `covey help rules`",
    "-masterq": "a job runs on one host; use -q",
    "-now": "covey queues every job; `covey run` runs one in the foreground",
    "-pty": "`covey run --pty` gives a job a terminal",
    "-verify": "covey has no dry run; submit with -h, and look with qstat -j",
    "-w": "covey has no dry run; it checks every job as -w e does",
}
# Of the refused flags, the values that ask for nothing.
_HARMLESS = {"-c": ("n",), "-i": ("/dev/null",), "-now": ("n",), "-pty": ("n",), "-w": ("e", "n", "w")}
_NESTING = 8


class Request:
    """The flags, merged: lists add up, and of other flags the last one holds."""

    def __init__(self, sources: Iterable[list[Flag]]) -> None:
        self._clear()
        for source in sources:
            soft = False
            for flag, values in source:
                if flag in ("-hard", "-soft"):
                    soft = flag == "-soft"
                else:
                    self._add(flag, values, soft)

    def _clear(self) -> None:
        self.last: dict[str, tuple[str, ...]] = {}
        self.hard: dict[str, str] = {}  # -l
        self.soft: dict[str, str] = {}
        self.queues: list[str] = []
        self.soft_queues: list[str] = []
        self.variables: dict[str, str | None] = {}  # -v
        self.after: list[str] = []  # -hold_jid

    def _add(self, flag: str, values: tuple[str, ...], soft: bool) -> None:
        if flag == "-clear":
            self._clear()
        elif flag == "-l":
            for name, value in script.pairs(values[0]):
                resources = self.soft if soft else self.hard
                resources.pop(name, None)  # It may have another name too, and the last must come last.
                resources[name] = "true" if value is None else value.strip()
        elif flag == "-q":
            (self.soft_queues if soft else self.queues).extend(listed(values[0]))
        elif flag == "-v":
            self.variables.update(script.pairs(values[0]))
        elif flag in ("-hold_jid", "-hold_jid_ad"):
            self.after += listed(values[0])
        elif flag == "-cwd":
            self.last["-wd"] = (".",)
        else:
            self.last[flag] = values

    def has(self, flag: str) -> bool:
        return flag in self.last

    def get(self, flag: str, default: str = "") -> str:
        return " ".join(self.last.get(flag, (default,)))

    def yes(self, flag: str) -> bool:
        return self.get(flag) == "y"

    def check(self) -> None:
        """Only now, since a later flag may have undone a refused one."""
        for flag in self.last:
            if flag in _REFUSED and self.get(flag) not in _HARMLESS.get(flag, ()):
                given = f"{flag} {self.get(flag)}".strip()
                raise Exit(f'qsub: "{given}" is not supported: {_REFUSED[flag]}', 2)


def parse(words: list[str], depth: int = 0) -> tuple[list[Flag], list[str]]:
    """The flags, and the words from the first that is none."""
    flags: list[Flag] = []
    rest = iter(words)
    for word in rest:
        if word == "--":
            return flags, list(rest)
        if word[:1] != "-" or word == "-":
            return flags, [word, *rest]
        values = _values(word, rest)
        flags += from_file(values[0], depth + 1) if word == "-@" else [(word, values)]
    return flags, []


def _values(flag: str, rest: Iterator[str]) -> tuple[str, ...]:
    if flag in _SWITCHES or flag == "-verify":
        return ()
    if flag not in _WITH_VALUE and flag not in _YES_OR_NO and flag not in _REFUSED:
        raise Exit(f'qsub: invalid option argument "{flag}"', 2)
    value = value_of("qsub", flag, rest, 2)
    if "\0" in value:
        raise Exit(f"qsub: the value of {flag} holds a NUL byte", 2)
    if flag in _YES_OR_NO:
        if value.lower() not in ("y", "yes", "n", "no"):
            raise Exit(f'qsub: invalid option argument "{flag} {value}"; write y or n', 2)
        return (value[0].lower(),)
    if flag == "-pe" or (flag == "-binding" and value in ("set", "env", "pe")):
        return value, value_of("qsub", f"{flag} {value}", rest, 2)
    return (value,)


def from_text(content: bytes, prefix: str, name: str, depth: int = 0) -> list[Flag]:
    flags: list[Flag] = []
    for line, text in script.directives(content, prefix):
        try:
            found, stray = parse(_rejoined(script.split(text)), depth)
            if stray:
                raise Exit(f'qsub: invalid option argument "{stray[0]}"', 2)
        except Exit as stop:
            raise Exit(f"{stop.message}\n  in line {line} of {name}", stop.code) from None
        flags += found
    return flags


def _rejoined(words: list[str]) -> list[str]:
    """A list may go on after a comma and a blank, as in `-l h_rt=60, h_vmem=1G`."""
    groups: list[list[str]] = []
    for word in words:
        if groups and _raw(groups[-1][-1]).endswith(",") and word[:1] != "-":
            groups[-1].append(word)
        else:
            groups.append([word])
    return [group[0] if len(group) == 1 else script.split("".join(map(_raw, group)))[0] for group in groups]


def _raw(word: str) -> str:
    return word.raw if isinstance(word, script.Quoted) else word


def from_file(path: str, depth: int = 0) -> list[Flag]:
    if depth > _NESTING:
        raise Exit(f"qsub: -@ files are nested more than {_NESTING} deep; does {path} name itself?", 2)
    return from_text(script.read(path, "options"), "", path, depth)


def defaults(home: str) -> list[list[Flag]]:
    """The site's, the user's and this directory's `sge_request` files."""
    root, cell = os.environ.get("SGE_ROOT"), os.environ.get("SGE_CELL") or "default"
    paths = [f"{root}/{cell}/common/sge_request"] if root else []
    paths += f"{home}/.sge_request", ".sge_request"
    return [from_file(path) for path in paths if os.path.exists(path)]
