"""What gossip is started with."""

from msgspec import Struct

from ...protocol.node import Role

Address = tuple[str, int]
Ballot = tuple[int, str]  # a round, and the proposer's node id
NO_BALLOT: Ballot = (0, "")


class Settings(Struct, frozen=True, kw_only=True):
    cluster: str
    id: str
    name: str
    boot: str  # random for each start of the agent
    jar_digest: str
    host: str  # to listen on; empty for all addresses
    port: int
    role: Role = "worker"
    may_vote: bool = True
    skip_jar_check: bool = False
    advertise: str | None = None
    join: tuple[Address, ...] = ()
    expect: int | None = None
    # These two are only passed on to the other members.
    metrics_port: int | None = None
    cpu_level: str | None = None


class Remembered(Struct, frozen=True, omit_defaults=True):
    """What must outlive the agent. It is stored whole."""

    cluster_id: str | None = None
    peers: tuple[Address, ...] = ()
    proposed: str | None = None  # the cluster id that this node made up, until it has started that ledger
    promised: Ballot = NO_BALLOT
    accepted_ballot: Ballot = NO_BALLOT
    accepted: str | None = None


def format_address(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
