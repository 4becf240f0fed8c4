"""What an agent and its own coordinator tell each other.

The agent runs `python -m covey.coordinator` with one end of a socket pair as standard input, and sends
`Launch` first. The coordinator exits when that socket closes.
"""

from msgspec import Struct

from .node import Liveness


class Founding(Struct, frozen=True):
    expect: int
    allow_watchdog: bool


class EtcdSettings(Struct, frozen=True):
    endpoints: tuple[str, ...]  # HOST:PORT
    tls: bool = False
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None


class Launch(Struct, tag="launch"):
    folder: str  # the coordinator's own; the agent starts one at once wherever this exists
    key: bytes
    cluster: str
    cluster_id: str
    node: str
    host: str  # to listen on; empty for all addresses
    port: int  # the coordinator's own
    founding: Founding | None = None  # start the ledger as its only voter, unless it has been started
    etcd: EtcdSettings | None = None


class Peer(Struct, frozen=True, array_like=True):
    id: str
    host: str
    port: int  # where its coordinator listens, if it runs one
    state: Liveness


class Peers(Struct, tag="peers"):
    """Gossip's view: everybody at first, this node included, and then those that changed."""

    peers: list[Peer]


class Leadership(Struct, tag="leadership"):
    """Sent once the coordinator listens, and on every change."""

    term: int
    leader: str | None


class Histogram(Struct, frozen=True):
    bounds: tuple[float, ...]
    counts: tuple[int, ...]  # not cumulative; one more than `bounds`
    total: float


class Figures(Struct, tag="figures", frozen=True):
    """For `/metrics` and `covey status`. Sent soon after any change."""

    elections: int
    ledger_index: int
    ledger_sync: Histogram
    problem: str | None  # why this coordinator's ledger does not work
    unhealthy: bool  # the cause is this node's own disk
    # The rest is filled in on the leader only.
    tasks: dict[str, int]  # of unfinished jobs, and since the founding for the final states
    unfinished_jobs: int
    oldest_wait: float | None  # when the job that has waited longest was submitted
    outcomes: dict[str, int]  # attempts by ending, since this process started
    queue_wait: Histogram
    dispatch_latency: Histogram


ToCoordinator = Launch | Peers
FromCoordinator = Leadership | Figures
