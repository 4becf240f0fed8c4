from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from covey.agent.metrics import Snapshot
from covey.protocol.launch import Figures, Histogram
from tests.protocol.test_vitals import largest

ROOT = Path(__file__).parents[2]
HISTOGRAM = Histogram((0.001, 1), (3, 2, 1), 7.5)
LEADER = Snapshot(
    cluster="lab",
    name='no"de\\\n1',
    role="worker",
    jar_digest="ab" * 32,
    heartbeat_counter=7,
    started=1.8e9,
    pid=42,
    cloud_size=3,
    common_knowledge=True,
    vitals=largest(),
    members={"alive": 2, "dead": 1},
    refused={"key": 5},
    unhealthy=None,
    has_coordinator=True,
    leading=True,
    voters=3,
    figures=Figures(
        elections=2,
        ledger_index=9,
        ledger_sync=HISTOGRAM,
        problem=None,
        unhealthy=False,
        tasks={"queued": 4},
        unfinished_jobs=1,
        oldest_wait=1.8e9,
        outcomes={"succeeded": 6},
        queue_wait=HISTOGRAM,
        dispatch_latency=HISTOGRAM,
    ),
)


def series(text):
    """Values by name, followed by the label values."""
    samples = (
        sample for family in text_string_to_metric_families(text.decode()) for sample in family.samples
    )
    return {(each.name, *each.labels.values()) if each.labels else each.name: each.value for each in samples}
