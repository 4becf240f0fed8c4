import platform
from pathlib import Path

import archspec.cpu
import pytest

from covey.agent.host.cpu_level import classify, read_level
from covey.agent.host.offer import build_offer
from covey.protocol import cpu_level
from tests.host.machines import DATA, write_root

ARCHSPEC_SAMPLES = Path(archspec.__file__).parent.glob("json/tests/targets/linux-*")


def x86(*flag_sets):
    blocks = (f"vendor_id\t: GenuineIntel\nflags\t\t: {' '.join(flags)}\n" for flags in flag_sets)
    return "\n".join(blocks)


def flags_of(name):
    return cpu_level.levels()[name].flags - {"sse3"}


@pytest.mark.parametrize("sample", sorted(DATA.glob("cpuinfo/*")), ids=lambda path: path.name)
def test_a_sysroot_of_any_machine_type(sample, tmp_path):
    root = write_root(tmp_path, {"proc/cpuinfo": sample.read_text()})
    assert build_offer(sysroot=root).cpu_level == sample.name.rpartition("-")[2]


@pytest.mark.parametrize("sample", sorted(ARCHSPEC_SAMPLES), ids=lambda path: path.name)
def test_archspecs_own_samples(sample):
    name = sample.name.rpartition("-")[2]
    assert classify(sample.read_text(), cpu_level.levels()[name].family)[0] == name


def test_this_machine_is_what_archspec_says():
    assert read_level()[0] == archspec.cpu.host().name
    assert classify("", platform.machine())[0] == platform.machine()


def test_a_hidden_flag_gives_a_generic_level_and_can_be_named():
    level, flags = classify(x86(flags_of("haswell") - {"aes"} | {"hypervisor"}))
    assert level == "x86_64_v3"
    assert cpu_level.missing_flags("haswell", flags) == ("aes",)


def test_where_cores_differ_the_weakest_counts():
    assert classify(x86(flags_of("skylake_avx512"), flags_of("haswell")))[0] == "haswell"


def test_a_machine_that_the_table_lacks():
    assert classify("vendor_id : IBM/S390\n") == ("s390x", ())
