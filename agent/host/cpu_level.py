"""Classifies a CPU on archspec's table. archspec's own detection can only look at the running machine."""

import platform
import re
from pathlib import Path

from ...protocol.cpu_level import Level, arm_vendor, levels
from .sysfs import REAL_ROOT, read

_RISCV_NAMES = {"sifive,u74-mc": "u74mc", "spacemit,x60": "x60", "Spacemit(R) X60": "x60"}


def read_level(root: Path = REAL_ROOT) -> tuple[str, tuple[str, ...]]:
    """The level, and those of the CPU's flags that some level asks for."""
    if root != REAL_ROOT and (cpuinfo := read(root / "proc/cpuinfo")):
        return classify(cpuinfo)
    return classify(read(REAL_ROOT / "proc/cpuinfo") or "", platform.machine())


def classify(cpuinfo: str, machine: str | None = None) -> tuple[str, tuple[str, ...]]:
    """Without `machine`, the text says which type it is."""
    facts: dict[str, str] = {}
    flag_lines: set[str] = set()
    for line in cpuinfo.splitlines():
        key, _, value = map(str.strip, line.partition(":"))
        facts.setdefault(key, value)
        if key in ("flags", "Features"):
            flag_lines.add(value)
    # A task may land on any core, so where cores differ only the flags that all have count.
    flag_sets = [set(line.split()) for line in flag_lines] or [set[str]()]
    flags = flag_sets[0].intersection(*flag_sets)
    if "ssse3" in flags:
        flags.add("sse3")  # Linux calls it pni

    machine = machine or _machine(facts)
    family = [level for level in levels().values() if level.family == machine]
    if not family:
        return machine, ()
    named = flags.intersection(flag for level in family for flag in level.flags)
    return _best(machine, family, facts, flags).name, tuple(sorted(named))


def _machine(facts: dict[str, str]) -> str:
    if "vendor_id" in facts:
        return "s390x" if "S390" in facts["vendor_id"] else "x86_64"
    if facts.get("cpu", "").startswith(("POWER", "PPC")):
        return "ppc64"  # the text does not tell the byte order
    return "riscv64" if facts.get("isa", "").startswith("rv64") else "aarch64"


def _best(machine: str, family: list[Level], facts: dict[str, str], flags: set[str]) -> Level:
    base = levels()[machine]
    fitting = [level for level in family if level.flags <= flags]
    match machine:
        case "x86_64":
            # A model whose niche flag is hidden must not pull the host below the baseline that it meets.
            base = max((level for level in fitting if level.vendor == "generic"), key=_depth)
            vendor = facts.get("vendor_id")
            models = [level for level in fitting if level.vendor == vendor and base.name in level.ancestors]
        case "aarch64":
            # Generic Arm levels list no flags, so a host reaches them only through a model.
            vendor = arm_vendor(facts.get("CPU implementer", ""))
            models = [level for level in fitting if level.vendor == vendor]
            models = [level for level in models if level.part == facts.get("CPU part")] or models
        case "ppc64" | "ppc64le":
            generation = re.search(r"POWER([0-9]{1,3})", facts.get("cpu", ""))
            models = [level for level in family if generation and level.generation <= int(generation[1])]
        case _:
            names = {_RISCV_NAMES.get(facts.get(key, "")) for key in ("uarch", "model name")}
            models = [level for level in family if level.name in names]
    return max(models, key=_depth, default=base)


def _depth(level: Level) -> tuple[int, int]:
    return len(level.ancestors), len(level.flags)
