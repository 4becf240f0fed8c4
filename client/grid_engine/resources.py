"""What `-l`, `-q` and `-pe` ask of a host, as job options.

A queue is the nodes with the label `NAME=queue`, and `all.q` is every node. A name in `-l` that Grid Engine
does not define is a resource if its value is a count, and else a label.
"""

from __future__ import annotations

from ...protocol.errors import RefusedError, UsageError
from .console import is_pattern, matches, number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..keywords import JobKeywords
    from ..records import NodeUsage
    from .flags import Request

    Hosts = Callable[[], list[NodeUsage]]  # asks the cluster, so it is called only where it must be

ALL_QUEUE = "all.q"
QUEUE_LABEL = "queue"
_SHORT = {
    "h": "hostname",
    "q": "qname",
    "a": "arch",
    "s": "slots",
    "mf": "mem_free",
    "vf": "virtual_free",
    "excl": "exclusive",
    "gpus": "gpu",
    "ngpus": "gpu",
    "mfree": "m_mem_free",
}
_MEMORY_OF_A_SLOT = ("h_vmem", "s_vmem", "h_data", "s_data", "m_mem_free", "mem_req")
_MEMORY_OF_THE_TASK = ("h_rss", "s_rss", "mem_free", "virtual_free")
_UNENFORCEABLE = [f"{kind}_{limit}" for kind in "hs" for limit in ("cpu", "fsize", "stack", "core")]
_ARCHITECTURES = {"lx-amd64": "x86_64", "lx24-amd64": "x86_64", "lx26-amd64": "x86_64", "lx-arm64": "aarch64"}
_SIGUSR1 = 10


class Demand:
    def __init__(self, request: Request, hosts: Hosts) -> None:
        self._hosts = hosts
        hard, soft = _by_long_name(request.hard), _by_long_name(request.soft)
        self.slots = _slots(request, hard.pop("slots", None))
        self.options: JobKeywords = {"cpus": self.slots}
        self._limits(hard)
        self._hardware(hard)
        self._only = self._named(hard.pop("hostname")) if "hostname" in hard else None
        self._queues = request.queues + hard.pop("qname", "").replace("|", " ").split() or [ALL_QUEUE]
        self._custom = hard
        wishes = [soft.get("hostname", ""), *(queue.partition("@")[2] for queue in request.soft_queues)]
        wishes = [wish for wish in wishes if wish[:1] not in ("", "@")]
        self.options["prefer"] = sorted({host for wish in wishes for host in self._named(wish)})

    def _limits(self, hard: dict[str, str]) -> None:
        for name in _UNENFORCEABLE:
            if hard.pop(name, "infinity").lower() != "infinity":
                raise RefusedError(
                    f'covey cannot enforce "{name}"; leave it out, and use ulimit in the script'
                )
        sizes = [_size(name, hard.pop(name)) * self.slots for name in _MEMORY_OF_A_SLOT if name in hard]
        sizes += [_size(name, hard.pop(name)) for name in _MEMORY_OF_THE_TASK if name in hard]
        self.options["memory"] = max(sizes, default=0) or None
        times = [(_seconds(name, hard.pop(name)), name) for name in ("h_rt", "s_rt") if name in hard]
        if times := [each for each in times if each[0]]:
            self.options["time_limit"], name = min(times)
            if name == "s_rt":
                self.options["warn_signal"] = _SIGUSR1

    def _hardware(self, hard: dict[str, str]) -> None:
        if _truth(hard.pop("exclusive", "false"), "exclusive"):
            self.options["cpus"] = "all"
        if "gpu" in hard:
            count = hard.pop("gpu")
            self.options["gpus"] = count if count.isdigit() else int(_truth(count, "gpu"))
        if arch := hard.pop("arch", ""):
            levels = {level for name, level in _ARCHITECTURES.items() if _fits(name, arch)}
            if not levels:
                raise RefusedError(f'covey knows no arch "{arch}"; use lx-amd64 or lx-arm64')
            self.options["cpu_level"] = levels.pop() if len(levels) == 1 else None

    def _named(self, expression: str) -> list[str]:
        if expression.startswith("@"):
            raise RefusedError(
                f'covey has no host groups such as "{expression}"; label the nodes, and use -l'
            )
        if not is_pattern(expression) and "!" not in expression and "&" not in expression:
            return [name.strip("() ").lower() for name in expression.split("|")]
        return [host.name.lower() for host in self._hosts() if _fits(host.name.lower(), expression.lower())]

    def placement(self, checked: bool) -> tuple[str, JobKeywords]:
        """The queue, and the options that choose hosts. Unless `checked`, it trusts the names if it can."""
        names = list(dict.fromkeys(queue.partition("@")[0] for queue in self._queues))
        queue = names[0]
        if any(matches(ALL_QUEUE, name) for name in names):
            queue = ALL_QUEUE
        elif checked or len(names) > 1 or is_pattern(queue):
            queue = self._existing(names)
        hosts = self._only
        places = [
            at for name, _, at in (each.partition("@") for each in self._queues) if matches(queue, name)
        ]
        if all(places):
            allowed = [host for place in places for host in self._named(place)]
            hosts = allowed if hosts is None else [host for host in hosts if host in allowed]
        if hosts == []:
            raise RefusedError("no host fits the host names in -q and -l; qhost lists the hosts")
        labels = {} if queue == ALL_QUEUE else {queue: QUEUE_LABEL}
        counts: dict[str, int] = {}
        for name, value in self._custom.items():
            count = number(value)
            if self._is_resource(name) if checked else count is not None:
                counts[name] = int(_truth(value, name)) if count is None else count
            else:
                labels[name] = value.lower() if value.lower() in ("true", "false") else value
        return queue, {"node": hosts, "require": labels, "resource": counts}

    def _existing(self, names: list[str]) -> str:
        known = sorted({queue for host in self._hosts() for queue in queues_of(host)})
        for name in names:
            for queue in known:
                if matches(queue, name):
                    return queue
        raise RefusedError(f'Job was rejected because job requests unknown queue "{names[0]}"')

    def _is_resource(self, name: str) -> bool:
        if any(name in dict(host.resources) for host in self._hosts()):
            return True
        if any(name in dict(host.labels) for host in self._hosts()):
            return False
        raise RefusedError(f'unknown resource "{name}"')


def queues_of(host: NodeUsage) -> list[str]:
    return [ALL_QUEUE, *(name for name, value in host.labels if value == QUEUE_LABEL and name != ALL_QUEUE)]


def _by_long_name(resources: dict[str, str]) -> dict[str, str]:
    return {_SHORT.get(name, name): value for name, value in resources.items()}


def _fits(name: str, expression: str) -> bool:
    """Patterns joined by `|` and `&`, each perhaps negated; or `!(A|B)`."""
    negated = expression.startswith("!(")
    inner = expression.removeprefix("!(" if negated else "(")
    inner = inner if inner == expression else inner.removesuffix(")")
    if "(" in inner or ")" in inner:
        raise RefusedError(f'covey cannot read "{expression}"; it takes one pair of brackets, around it all')
    return negated != any(
        all(matches(name, term.strip(" !")) != term.strip().startswith("!") for term in choice.split("&"))
        for choice in inner.split("|")
    )


def _slots(request: Request, asked: str | None) -> int:
    """Of a range, the fewest."""
    text = request.last["-pe"][1] if request.has("-pe") else asked or "1"
    lowest: list[int] = []
    for part in text.split(","):
        low, dash, high = part.partition("-")
        first = number(low) if low or not high else 1
        if not first or (dash and high and (number(high) or 0) < first):
            raise UsageError(f'"{text}" is no number of slots; write it like 4 or 4-8')
        lowest.append(first)
    return min(lowest)


def _truth(text: str, name: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise UsageError(f'-l {name}: "{text}" is not a count, true or false')
    return text.lower() in ("true", "1")


def _amount(text: str) -> float | None:
    whole, _, fraction = text.partition(".")
    return float(text) if number(whole + fraction) is not None else None


def _size(name: str, text: str) -> int:
    """In bytes; 0 for no limit. `k` is 1000 and `K` is 1024, and so on."""
    if text.lower() == "infinity":
        return 0
    digits, factor = text.removesuffix("B").removesuffix("b").removesuffix("i"), 1
    if digits and digits[-1] in "kmgtKMGT":
        factor = (1000 if digits[-1].islower() else 1024) ** ("kmgt".index(digits[-1].lower()) + 1)
        digits = digits[:-1].rstrip()
    if (amount := _amount(digits)) is None:
        raise UsageError(f'-l {name}: "{text}" is no size; write it like 512M or 4G')
    return int(amount * factor)


def _seconds(name: str, text: str) -> float:
    """0 for no limit."""
    if text.lower() == "infinity":
        return 0
    parts = [_amount(part or "0") for part in text.split(":")]
    amounts = [part for part in parts if part is not None]
    if len(parts) not in (1, 3) or len(amounts) != len(parts) or not any(amounts):
        raise UsageError(f'-l {name}: "{text}" is no time; write seconds or HOURS:MINUTES:SECONDS, above 0')
    return sum(amount * 60**place for place, amount in enumerate(reversed(amounts)))
