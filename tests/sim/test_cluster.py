"""Whole clusters under random faults. `python -m tests.sim.cluster --seed S --trace` replays a failure."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from .cluster.run import simulate


@pytest.mark.parametrize("seed", [*range(40), 5476])  # the last forgets the node of two chained jobs
def test_the_promises_hold(seed):
    simulate(seed)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(40, 300, 20))
def test_the_promises_hold_for_many_seeds(first):
    for seed in range(first, first + 20):
        try:
            simulate(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


def test_a_seed_replays_exactly_whatever_the_hash_seed():
    code = "from tests.sim.cluster.run import simulate; print([simulate(seed) for seed in range(6)])"
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", code],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            text=True,
        ).strip()
        for hash_seed in ("1", "2")
    }
    assert outputs == {str([simulate(seed) for seed in range(6)])}
