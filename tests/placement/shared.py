import json
from pathlib import Path

import pytest

_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


def cases(name):
    if not (_DATA / name).exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return json.loads((_DATA / name).read_text())
