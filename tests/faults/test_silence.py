"""What becomes of tasks whose node falls silent, or whose keeper dies."""

import pytest

from tests.cluster import is_running, wait_until
from tests.faults.tools import Gate, api, cut_power, forget, wait_for_health, wait_for_state


@pytest.mark.slow
def test_tasks_of_silent_nodes(cluster, gate):
    [home] = cluster.start(1)
    away, gone, frozen = (cluster.add(name, ["--no-vote"]) for name in ("away", "gone", "frozen"))
    early = Gate(cluster.root / "early")
    with api(home) as client:

        def start(name, exit_code=0, on="away", lost_after=10, **options):
            job = gate.start(
                client, name, exit_code, prefer=on, prefer_wait=60, lost_after=lost_after, **options
            )
            assert gate.runs(name)[0].node == on
            return job

        good, bad = start("good"), start("bad", 7)
        patient = start("patient", lost_after="1h")
        cancelled, cancelled_late = start("cancelled"), start("cancelled-late")
        retried = start("retried")
        leased = start("leased", rerun_lost=1)
        forgotten = start("forgotten", on="gone", lost_after="1h")
        dependent = gate.submit(client, "dependent", after_any=good)
        unheard = early.start(client, "unheard", node="frozen", lost_after=10)
        heir = client.submit(["true"], after_ok=unheard, cpus=0.05)

        frozen.freeze("agent")
        early.open()
        away.kill("agent")  # its keeper and its tasks go on
        cut_power(gone)
        cancelled.cancel()

        forget(client, gone)
        assert (forgotten.wait(60).state, forgotten.task().reason) == ("lost", "gone was forgotten")

        for job in good, bad, cancelled_late, retried, unheard:
            wait_for_state(job, "lost")
        assert "away" in good.task().reason
        assert all(is_running(gate.runs(name)[0].pid) for name in ("good", "bad", "retried"))
        assert (patient.task().state, dependent.task().state) == ("running", "queued")
        assert gate.wait_for_runs("leased", 2)[1].alone

        frozen.kill("keeper")  # the result is then in its journal alone
        frozen.thaw("agent")
        assert heir.wait(60).succeeded and unheard.show().succeeded

        cancelled_late.cancel()
        home.covey("retry", retried.id, check=False)
        assert retried.task().state == "lost"
        home.covey("retry", "--lost", retried.id)
        first, second = gate.wait_for_runs("retried", 2)

        away.start()
        for pid in gate.runs("cancelled")[0].pid, gate.runs("cancelled-late")[0].pid, first.pid:
            wait_until(lambda pid=pid: not is_running(pid), "the node to end what was given up")
        wait_for_state(good, "running")
        assert is_running(second.pid) and gate.runs("dependent") == []

        gate.open()
        expected = {
            good: ("succeeded", 1, 0),
            bad: ("failed", 1, 7),
            patient: ("succeeded", 1, 0),
            retried: ("succeeded", 2, 0),
            leased: ("succeeded", 2, 0),
            dependent: ("succeeded", 1, 0),
        }
        wait_for_state(bad, "failed")
        client.wait_all(expected, 60)
        assert {
            job: ((task := job.task()).state, task.attempt, task.exit_code) for job in expected
        } == expected
        assert [cancelled.task().state, cancelled_late.task().state] == ["cancelled"] * 2
        wait_until(lambda: not any(node.holdings for node in client.usage()), "every CPU to be free")
    assert [len(gate.runs(name)) for name in ("good", "bad", "patient", "cancelled", "forgotten")] == [1] * 5
    wait_for_health(home, away, frozen)


@pytest.mark.slow
def test_a_keeper_that_dies_unwatched_takes_its_tasks_along(cluster, gate):
    [node] = cluster.start(1)
    with api(node) as client:
        once, retried = gate.start(client, "once"), gate.start(client, "retried", retries=1)
        node.kill("agent")
        node.kill("keeper")
        node.start()
        assert gate.wait_for_runs("retried", 2)[1].alone
        assert once.wait(60).state == "lost"
        assert "keeper" in once.task().reason
        assert not is_running(gate.runs("once")[0].pid)
        gate.open()
        assert retried.wait(60).succeeded
    assert len(gate.runs("once")) == 1
