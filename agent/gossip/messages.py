"""What agents tell each other: in datagrams, and in calls of one request and one reply over TLS."""

import enum
from typing import Literal

from msgspec import Struct

from ...protocol.heartbeat import Heartbeat
from ...protocol.node import Role
from .settings import NO_BALLOT, Address, Ballot

DATAGRAM_BYTES = 1199
REASON_BYTES = 300

State = Literal["alive", "suspect", "dead", "left"]
_STATE_RANK = {"alive": 0, "suspect": 1, "dead": 2, "left": 3}


class Record(Struct, frozen=True, array_like=True, tag=0, gc=False):
    """One member. Others change only `state` and `witness`; the member itself raises `incarnation`."""

    id: str
    boot: str
    incarnation: int
    state: State
    name: str
    host: str
    port: int
    started: float
    role: Role
    jar_digest: str
    skip_jar_check: bool = False
    expect: int | None = None  # set only by candidates for founding
    unhealthy: str | None = None
    metrics_port: int | None = None
    cpu_level: str | None = None
    witness: str = ""  # who found it suspect or dead

    @property
    def live(self) -> bool:
        return self.state == "alive" or self.state == "suspect"

    @property
    def address(self) -> Address:
        return self.host, self.port

    @property
    def rank(self) -> tuple[int, str, int]:
        """Of two records with one id, the higher is the news."""
        return self.incarnation, self.boot, _STATE_RANK[self.state]

    @property
    def age(self) -> tuple[float, str]:
        """Of two nodes that claim one id or name, the lower was first."""
        return self.started, self.boot


class Outsider(Struct, frozen=True, array_like=True, tag=1):
    """A host that wants in and is kept out."""

    host: str
    port: int
    name: str  # empty where the key differs, since its messages cannot be read
    reason: str
    serial: int = 0  # rises for as long as somebody keeps seeing it


Rumour = Record | Outsider


class Hint(Struct, frozen=True, array_like=True):
    """Who leads, as far as gossip knows."""

    term: int = 0
    node: str | None = None


class Kind(enum.IntEnum):
    ANNOUNCE = 0  # to an address, not to a member: all that it can cause is an exchange
    PING = 1
    ACK = 2
    ASK = 3  # please ping `about` for me
    VOUCH = 4  # `about` has answered
    NEWS = 5  # rumours and the hint only


class Datagram(Struct, array_like=True):
    kind: Kind
    sender: str
    boot: str
    to: str  # the receiver's boot id, which makes a copy useless on another node or after a restart
    counter: int
    cluster_id: str | None
    leader: Hint
    cloud: int  # the cloud hash
    agreed: int  # see `agreement.py`
    digest: int  # like the cloud hash, but over incarnations too
    about: str = ""
    echo: float = 0.0  # the prober's own clock, returned to it
    heartbeat: Heartbeat | None = None
    rumours: list[Rumour] = []


class Snapshot(Struct, tag="snapshot"):
    """The request and the reply of a state exchange."""

    cluster: str
    cluster_id: str | None
    sender: Record
    settled: bool  # False: the sender is only asking, and is no member yet
    refusal: str | None = None  # why it keeps itself out
    records: tuple[Record, ...] = ()
    gone_s: tuple[tuple[str, float], ...] = ()  # for how long each record that is not live has been so
    heartbeats: tuple[tuple[str, Heartbeat], ...] = ()
    leader: Hint = Hint()
    digests_term: int = 0
    digests: tuple[str, ...] = ()


class Proposal(Struct, frozen=True, tag="proposal"):
    """Without a cluster id it asks for a promise, with one for acceptance."""

    cluster: str
    ballot: Ballot
    cluster_id: str | None = None


class Vote(Struct, frozen=True, tag="vote"):
    node: str
    proposal: Proposal
    granted: bool
    promised: Ballot = NO_BALLOT
    accepted_ballot: Ballot = NO_BALLOT
    accepted: str | None = None


Request = Snapshot | Proposal
Reply = Snapshot | Vote
Failure = Literal["refused", "key", "unreachable"]


class Opening(Struct):
    """The first message of a connection to an agent."""

    purpose: Literal["gossip", "stream"]
    cluster_id: str | None = None  # of a stream
    node: str = ""  # that a stream is meant for


def clip(text: str, limit: int = REASON_BYTES) -> str:
    """Short enough for a datagram."""
    data = text.encode(errors="replace")
    return data.decode() if len(data) <= limit else data[: limit - 3].decode(errors="ignore") + "..."
