"""Fills in the systemd units of `deploy/systemd`. Paths stay text, whatever they hold."""

import re
from pathlib import Path

from ..protocol.errors import CoveyError
from .folder import KEEPER

AGENT_UNIT = "covey.service"
KEEPER_UNIT = "covey-keeper.service"
_TEMPLATES = Path(__file__).parent.parent / "deploy" / "systemd"


def render(
    python: str, config_file: Path, folder: Path, user: bool, host: str | None = None, search_path: str = ""
) -> dict[str, str]:
    """Each unit's text. A `folder` named after `host` follows the host, for homes that many hosts mount."""
    if re.search(r"""["'\\$]""", python):
        raise CoveyError(f"systemd cannot run {python}; install covey at a path without quotes, \\ or $")
    per_host = folder.name == host
    inside = f"{_argument(str(folder.parent))}/%H" if per_host else _argument(str(folder))
    words = {
        "PYTHON": f'"{_escape(python)}"',
        "CONFIG": f'"{_argument(str(config_file))}"',
        "DIR": f'"{inside}"',
        "KEEPER_DIR": f'"{inside}/{KEEPER}"',
        "ENVIRONMENT": f'"PYTHONPATH={_escape(search_path)}"' if search_path else "",
        "TARGET": "default.target" if user else "multi-user.target",
    }
    return {
        name: re.sub(r"@([A-Z_]+)@", lambda found: words[found[1]], (_TEMPLATES / name).read_text())
        for name in (AGENT_UNIT, KEEPER_UNIT)
    }


def _escape(text: str) -> str:
    """For use between double quotes; see systemd.syntax(7), and "Specifiers" in systemd.unit(5)."""
    if not text.isprintable():
        raise CoveyError(f"{text!r} has characters that a unit file cannot hold; rename it")
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")


def _argument(text: str) -> str:
    return _escape(text).replace("$", "$$")
