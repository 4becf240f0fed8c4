"""`make chaos`, cut short."""

import pytest

from tests.chaos import checker, experiment


@pytest.mark.root
@pytest.mark.timeout(600)
@pytest.mark.parametrize("ledger", ["embedded", pytest.param("etcd", marks=pytest.mark.peer)])
def test_a_short_run_keeps_the_promises(tmp_path, ledger):
    report = experiment.run(tmp_path, faults=14, tasks=2000, seed=1, ledger=ledger)
    assert report.violations == []
    assert report.faults.total() == 14 and report.counts["succeeded"] > 1500

    # The checker is looking: without one line of the diary, a success is false.
    lines = report.history.lines
    lines[:] = [line for line in lines if (line.event, line.task) != ("success", 1)]
    assert any("false success" in violation for violation in checker.violations(report.history))
