"""Filters on what a host is. Each names the set of hosts that pass, and says why another does not."""

from typing import ClassVar, Protocol

from ...protocol import cpu_level
from .cores import layout_of
from .hostsets import EVERY, Trait, Traits
from .model import Host
from .shape import Terms


def traits_of(host: Host) -> list[Trait]:
    info, offer = host.info, host.info.offer
    layout = layout_of(offer.topology, offer.cpus)
    return [
        ("id", info.id),
        ("name", info.name.casefold()),
        ("admitted", host.refused is None),
        ("up", host.down is None),
        ("fit", host.unfit is None),
        ("role", info.role),
        ("only user", offer.only_user),
        ("level", offer.cpu_level),
        ("layout", layout),
        # Equal machines report slightly different memory sizes.
        ("model", (layout, offer.memory >> 28, len(offer.gpus), offer.resources)),
        *[("label", label) for label in offer.labels],
    ]


class HostFilter(Protocol):
    verdict: ClassVar[str]  # follows a number of nodes in a summary
    lasting: ClassVar[bool]  # waiting does not help

    def passing(self, traits: Traits, terms: Terms) -> int: ...

    def reason(self, host: Host, terms: Terms) -> str: ...


class Admission:
    verdict: ClassVar[str] = "not admitted"
    lasting: ClassVar[bool] = True

    def passing(self, traits: Traits, terms: Terms) -> int:
        return traits.having("admitted", True)

    def reason(self, host: Host, terms: Terms) -> str:
        return host.refused or "is not admitted"


class Liveness:
    verdict: ClassVar[str] = "down"
    lasting: ClassVar[bool] = False

    def passing(self, traits: Traits, terms: Terms) -> int:
        return traits.having("up", True)

    def reason(self, host: Host, terms: Terms) -> str:
        return host.down or "is down"


class Health:
    verdict: ClassVar[str] = "unhealthy or drained"
    lasting: ClassVar[bool] = False

    def passing(self, traits: Traits, terms: Terms) -> int:
        return traits.having("fit", True)

    def reason(self, host: Host, terms: Terms) -> str:
        return host.unfit or "is unhealthy"


class Role:
    verdict: ClassVar[str] = "for submitting only"
    lasting: ClassVar[bool] = True

    def passing(self, traits: Traits, terms: Terms) -> int:
        return traits.having("role", "worker")

    def reason(self, host: Host, terms: Terms) -> str:
        return f"is a {host.info.role} and runs no tasks"


class OnlyUser:
    verdict: ClassVar[str] = "serving another user"
    lasting: ClassVar[bool] = True

    def passing(self, traits: Traits, terms: Terms) -> int:
        return traits.having_any("only user", (None, terms.user))

    def reason(self, host: Host, terms: Terms) -> str:
        return f"runs only the tasks of {host.info.offer.only_user}, as its daemon is not root"


class Declined:
    verdict: ClassVar[str] = "having declined the job"
    lasting: ClassVar[bool] = True

    def passing(self, traits: Traits, terms: Terms) -> int:
        return ~traits.having_any("id", (node for node, _ in terms.declined))

    def reason(self, host: Host, terms: Terms) -> str:
        return f"declined the job: {next(why for node, why in terms.declined if node == host.info.id)}"


class EachNode:
    verdict: ClassVar[str] = "with no task of this job left"
    lasting: ClassVar[bool] = True

    def passing(self, traits: Traits, terms: Terms) -> int:
        return EVERY if terms.only is None else terms.only[0].hosts(traits)

    def reason(self, host: Host, terms: Terms) -> str:
        return "has no waiting task of this job"


class HostAffinity:
    verdict: ClassVar[str] = "not named by --node"
    lasting: ClassVar[bool] = True

    def passing(self, traits: Traits, terms: Terms) -> int:
        return traits.having_any("name", terms.hosts) if terms.hosts else EVERY

    def reason(self, host: Host, terms: Terms) -> str:
        return "is not named by --node"


class Labels:
    verdict: ClassVar[str] = "without a required label"
    lasting: ClassVar[bool] = True

    def passing(self, traits: Traits, terms: Terms) -> int:
        hosts = EVERY
        for label in terms.labels:
            hosts &= traits.having("label", label)
        return hosts

    def reason(self, host: Host, terms: Terms) -> str:
        own = dict(host.info.offer.labels)
        return "lacks the label " + ", ".join(
            f"{key}={value}" + (f" (it has {key}={own[key]})" if key in own else "")
            for key, value in terms.labels
            if (key, value) not in host.info.offer.labels
        )


class CpuLevel:
    verdict: ClassVar[str] = "without the CPU level"
    lasting: ClassVar[bool] = True

    def passing(self, traits: Traits, terms: Terms) -> int:
        if (required := terms.cpu_level) is None:
            return EVERY
        return sum(
            hosts for level, hosts in traits.values("level").items() if cpu_level.admits(required, level)
        )

    def reason(self, host: Host, terms: Terms) -> str:
        return cpu_level.refusal(terms.cpu_level or "", host.info.offer.cpu_level, host.info.offer.cpu_flags)


class PreferWait:
    verdict: ClassVar[str] = "not the preferred host"
    lasting: ClassVar[bool] = False

    def passing(self, traits: Traits, terms: Terms) -> int:
        return traits.having_any("name", terms.awaited) if terms.awaited else EVERY

    def reason(self, host: Host, terms: Terms) -> str:
        return "is not the preferred host, for which the job still waits"


HOST_FILTERS: tuple[HostFilter, ...] = (
    Admission(),
    Liveness(),
    Health(),
    Role(),
    OnlyUser(),
    Declined(),
    EachNode(),
    HostAffinity(),
    Labels(),
    CpuLevel(),
    PreferWait(),
)
