"""`covey run` and `covey submit` are timed as whole processes, so what they import is part of the design."""

import subprocess
import sys
from pathlib import Path

import msgpack
import pytest

from covey import client

ALLOWED = {
    *("__future__", "_signal", "_socket", "_struct", "errno", "resource", "select", "struct"),
    *("covey", "covey.protocol", "covey.client", "covey.client.cli"),
    *(f"covey.protocol.{name}" for name in ("errors", "framing", "items", "limits", "sockets")),
    *(f"covey.client.{name}" for name in ("backup", "blocking", "calls", "discovery", "errors", "output")),
    *(f"covey.client.{name}" for name in ("records", "steps", "submission", "text", "wire")),
    *(f"covey.client.cli.{name}" for name in ("console", "job_options", "main", "parsing", "printing")),
    *("covey.client.cli.run", "covey.client.cli.submit"),
}
# Without `site`, since an editable install's finder imports much of the standard library and would hide it.
PROGRAM = """
import os, sys
sys.path.append(sys.argv[1])
import msgpack
before = set(sys.modules)
sys.modules["covey"] = covey = type(sys)("covey")
covey.__path__ = [sys.argv[2]]
from covey.client.cli.main import _dispatch
code = _dispatch(sys.argv[3:])
print(*set(sys.modules) - before, file=sys.stderr)
sys.exit(code)
"""


@pytest.mark.parametrize("command", ["run", "submit"])
def test_little_is_imported(node, client_folder, command):
    libraries = Path(msgpack.__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-S", "-c", PROGRAM, libraries, client_folder.parent, command, "true"],
        env=node.environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=True,
    )
    imported = set(done.stderr.split())
    assert f"covey.client.cli.{command}" in imported
    assert imported <= ALLOWED


@pytest.fixture
def client_folder():
    return Path(client.__file__).parent
