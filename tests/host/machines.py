"""Folders that stand in for a machine's `/`."""

from pathlib import Path

DATA = Path(__file__).parents[3] / "shared/data"


def write_root(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def flat_machine(root, cpus, more=None):
    return write_root(root, {"sys/devices/system/cpu/online": f"0-{cpus - 1}\n"} | (more or {}))
