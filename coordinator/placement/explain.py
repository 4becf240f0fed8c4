"""Puts the filters' verdicts into words."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from itertools import islice
from typing import NamedTuple

from ...protocol.units import counted, format_duration, quote
from ...protocol.views import Explanation
from .fleet import Fleet, Node
from .host_filters import HOST_FILTERS, HostFilter
from .line import Line
from .matcher import Matcher
from .reservations import shuns_claims
from .room_filters import applying, fits
from .shape import Shape

_NAMES_SHOWN = 3


class _Reason(NamedTuple):
    verdict: str  # the same for all hosts that one filter turns down
    text: str


_Verdicts = list[tuple[Node, list[_Reason]]]


def impossible(fleet: Fleet, shape: Shape, memory: int, eligible: int) -> Explanation:
    filters = _refusals(fleet, shape, [each for each in HOST_FILTERS if each.lasting])
    verdicts = [(node, list(_lasting_reasons(node, filters, shape, memory))) for node in fleet.nodes.values()]
    return _explanation(_never(fleet, shape, eligible, verdicts), verdicts)


def why(matcher: Matcher, line: Line, holds_out_s: float, now: float) -> Explanation:
    fleet, shape, memory = matcher.fleet, line.shape, line.memory
    filters = _refusals(fleet, shape, HOST_FILTERS)
    verdicts: _Verdicts = []
    for node in fleet.nodes.values():
        reasons = list(_lasting_reasons(node, filters, shape, memory))
        verdicts.append((node, reasons or list(_busy_reasons(node, matcher, line, now))))
    ready = [node.host.info.name for node, reasons in verdicts if not reasons]
    eligible = fleet.eligible(shape, memory)
    if len(ready) >= (shape.gang or 1):
        summary = f"it can start now on {_some(ready)}"
    elif eligible.bit_count() < (shape.gang or 1):
        summary = _never(fleet, shape, eligible.bit_count(), verdicts)
    elif awaited := shape.terms.awaited:
        hosts = fleet.traits.having_any("name", awaited)
        causes = _causes([pair for pair in verdicts if pair[0].bit & hosts])
        summary = f"it waits up to {format_duration(holds_out_s)} more for its preferred host: {causes}"
    else:
        # Hosts that could never run the job are not what it waits for.
        causes = _causes([pair for pair in verdicts if pair[0].bit & eligible])
        wanted = f"{shape.gang} nodes at once, and {len(ready)} can start it" if shape.gang > 1 else "a node"
        summary = f"it waits for {wanted}: {causes}"
    return _explanation(summary, verdicts)


def _refusals(fleet: Fleet, shape: Shape, filters: Iterable[HostFilter]) -> list[tuple[HostFilter, int]]:
    """The filters that turn a host down, each with the hosts that it turns down."""
    known = fleet.every()
    return [(each, out) for each in filters if (out := known & ~each.passing(fleet.traits, shape.terms))]


def _lasting_reasons(
    node: Node, filters: list[tuple[HostFilter, int]], shape: Shape, memory: int
) -> Iterator[_Reason]:
    """The reasons that the end of other tasks would not remove."""
    for host_filter, refused in filters:
        if refused & node.bit:
            yield _Reason(host_filter.verdict, host_filter.reason(node.host, shape.terms))
    if node.host.info.role == "worker":
        for each in applying(shape):
            if not each.passes(node.capacity, shape, memory):
                yield _Reason(f"lacking {each.subject}", each.reason(node.capacity, shape, memory, False))


def _busy_reasons(node: Node, matcher: Matcher, line: Line, now: float) -> Iterator[_Reason]:
    shape, memory = line.shape, line.memory
    if not fits(node.room, shape, memory):
        for each in applying(shape):
            if not each.passes(node.room, shape, memory):
                yield _Reason(f"short of {each.subject}", each.reason(node.room, shape, memory, True))
    elif not matcher.may_start(line, node, now):
        claims = tuple(node.claims) if shuns_claims(line) else matcher.reservations.obstacles(line, node)
        text = f"is reserved for job {_some([str(claim.line.first) for claim in claims])}"
        window = matcher.reservations.steps(node, claims, now)[0][0] - now
        if window >= 1 and not shuns_claims(line):
            text += f" (a job with a --time-limit under {format_duration(window)} would fit in before it)"
        yield _Reason("reserved for other jobs", text)


def _never(fleet: Fleet, shape: Shape, eligible: int, verdicts: _Verdicts) -> str:
    if not fleet.nodes:
        return "no node can run this job: the cluster has no nodes"
    names = fleet.traits.values("name")
    named = fleet.traits.having_any("name", shape.terms.hosts)
    causes = [_unknown(fleet, name) for name in islice((n for n in shape.terms.hosts if n not in names), 3)]
    if others := _causes([pair for pair in verdicts if pair[0].bit & named or not shape.terms.hosts]):
        causes.append(others)
    head = "no node can run this job"
    if eligible:
        head = f"the job needs {shape.gang} nodes, and only {eligible} can run it"
    return f"{head}: {'; '.join(causes)}" if causes else head


def _unknown(fleet: Fleet, name: str) -> str:
    spelling = {node.host.info.name.casefold(): node.host.info.name for node in fleet.nodes.values()}
    # Comparing properly is slow, so in a large cluster only the names with most letter pairs in common are.
    pairs = [name[i : i + 2] for i in range(min(len(name), 64))]
    likely = sorted(spelling, key=lambda known: -sum(map(known.__contains__, pairs)))[:100]
    if nearest := get_close_matches(name[:64], likely, _NAMES_SHOWN):
        return f"there is no node {quote(name)} (nearest: {', '.join(spelling[each] for each in nearest)})"
    return f"there is no node {quote(name)} (the nodes are {_some(list(spelling.values()))})"


def _causes(verdicts: _Verdicts) -> str:
    """Each host's first reason, grouped by filter, with the commonest first."""
    groups: dict[str, list[tuple[str, str]]] = {}
    for node, reasons in verdicts:
        if reasons:
            groups.setdefault(reasons[0].verdict, []).append((node.host.info.name, reasons[0].text))
    causes: list[str] = []
    for verdict, members in sorted(groups.items(), key=lambda group: -len(group[1])):
        name, text = min(members)
        example = f"{name}{':' if text.startswith('its ') else ''} {text}"
        causes.append(
            example if len(members) == 1 else f"{counted(len(members), 'node')} {verdict} ({example})"
        )
    return "; ".join(causes)


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _explanation(summary: str, verdicts: _Verdicts) -> Explanation:
    # A host that was refused for taking another's name must not hide that other's reasons.
    ordered = sorted(verdicts, key=lambda pair: (pair[0].host.info.name, pair[0].host.refused is None))
    nodes = {node.host.info.name: [reason.text for reason in reasons] for node, reasons in ordered}
    return Explanation(" ".join(summary.split()), nodes)
