import pytest

from covey.protocol import cpu_level
from covey.protocol.errors import UsageError


def test_case_and_dashes_do_not_matter():
    assert cpu_level.canonical(" X86-64-V3 ") == "x86_64_v3"
    assert all(cpu_level.canonical(name.upper()) == name for name in cpu_level.levels())


@pytest.mark.parametrize(("text", "advice"), [("hasswell", "nearest names are haswell"), ("???", "such as")])
def test_a_misspelt_level_gets_advice(text, advice):
    with pytest.raises(UsageError, match=advice):
        cpu_level.canonical(text)


def test_a_level_admits_itself_and_its_descendants():
    hosts = ["ivybridge", "haswell", "icelake", "zen3", "x86_64_v4", "neoverse_n1", "from_a_newer_table"]

    def admitted(required):
        return [host for host in hosts if cpu_level.admits(required, host)]

    assert admitted("haswell") == ["haswell", "icelake"]
    assert admitted("x86_64_v3") == ["haswell", "icelake", "zen3", "x86_64_v4"]
    assert admitted("armv8.2a") == ["neoverse_n1"]


def test_a_refusal_names_both_levels_and_what_is_missing():
    haswell = cpu_level.levels()["haswell"].flags
    assert cpu_level.refusal("haswell", "x86_64_v3", haswell - {"aes"}) == (
        "its CPU level is x86_64_v3, not haswell or later; it lacks aes"
    )
    assert "x86_64_v3 admits every vendor" in cpu_level.refusal("haswell", "zen3", haswell)
    assert "it is aarch64, not x86_64" in cpu_level.refusal("haswell", "neoverse_n1", ())
