import json
import os
import subprocess
import sys

import psutil
import pytest

from covey.agent.host import gpus
from covey.agent.host.offer import build_offer
from covey.protocol.errors import UsageError
from tests.host.machines import DATA, flat_machine, write_root

CPU = "sys/devices/system/cpu"
V2 = {"proc/mounts": "none /c\\040g cgroup2 rw 0 0\n", "proc/self/cgroup": "0::/a/b\n"}


@pytest.mark.parametrize("capture", sorted(DATA.glob("topologies/*.json")), ids=lambda path: path.stem)
def test_captured_machines(capture, tmp_path):
    case = json.loads(capture.read_text())
    offer = build_offer(sysroot=write_root(tmp_path, case["files"]))
    found = {"sockets": offer.topology.sockets, "numa": dict(offer.topology.numa), "allowed": offer.cpus}
    assert json.loads(json.dumps(found)) == case["expected"]


def test_siblings_count_and_kernel_ids_do_not(tmp_path):
    files = {f"{CPU}/online": "0-2,4-7\r\n"}
    for cpu in range(8):
        files |= {
            f"{CPU}/cpu{cpu}/topology/physical_package_id": "-1\n",
            f"{CPU}/cpu{cpu}/topology/core_id": "0\n",
            f"{CPU}/cpu{cpu}/topology/package_cpus": "aa\n" if cpu % 2 else "55\n",
            f"{CPU}/cpu{cpu}/topology/core_cpus_list": f"{cpu % 4},{cpu % 4 + 4}\n",
        }
    nodes = {"node9/cpulist": "0,2,4,6\n", "node10/cpulist": "1,3,5,7\n", "node11/cpulist": "\n"}
    files |= {f"sys/devices/system/node/{name}": text for name, text in nodes.items()}
    topology = build_offer(sysroot=write_root(tmp_path, files)).topology
    assert topology.sockets == (((0, 4), (2, 6)), ((1, 5), (7,)))
    assert topology.numa == ((9, (0, 2, 4, 6)), (10, (1, 5, 7)))


def test_the_tightest_limit_of_any_ancestor_counts(tmp_path):
    limits = {
        "c g/a/cpuset.cpus.effective": "2-7\n",
        "c g/a/cpu.max": "350000 100000\n",
        "c g/a/b/cpu.max": "max 100000\n",
        "c g/a/memory.max": f"{64 << 20}\n",
        "c g/a/b/memory.max": "max\n",
    }
    root = flat_machine(tmp_path, 8, V2 | limits)
    offer = build_offer(sysroot=root)
    assert (offer.cpus, offer.memory) == ((2, 3, 4), 64 << 20)
    assert build_offer(sysroot=root, cpuset="4-7").cpus == (4, 5, 6, 7)


def test_a_version_1_container_that_sees_only_its_own_cgroup(tmp_path):
    files = {
        "proc/mounts": "c /cg/cpu cgroup ro,cpu,cpuacct 0 0\nc /cg/memory cgroup ro,memory 0 0\n",
        "proc/self/cgroup": "2:cpu,cpuacct:/docker/1\n1:memory:/docker/1\n",
        "cg/cpu/cpu.cfs_quota_us": "50000\n",
        "cg/cpu/cpu.cfs_period_us": "100000\n",
        "cg/memory/memory.limit_in_bytes": "9223372036854771712\n",
    }
    offer = build_offer(sysroot=flat_machine(tmp_path, 8, files))
    assert (offer.cpus, offer.memory) == ((0,), psutil.virtual_memory().total)


def test_the_real_affinity_counts_unless_there_is_a_sysroot(tmp_path):
    cpu = max(os.sched_getaffinity(0))
    code = (
        f"import os, sys; os.sched_setaffinity(0, [{cpu}]); from covey.agent.host.offer import build_offer;"
        "real = build_offer(); print(real.cpus, len(build_offer(sysroot=sys.argv[1]).cpus));"
        "print('numpy' in sys.modules, 'pynvml' in sys.modules and not real.gpus)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, flat_machine(tmp_path, 96)], capture_output=True, text=True
    )
    assert done.stdout == f"({cpu},) 96\nFalse False\n", done.stderr


def test_options(tmp_path):
    offer = build_offer(
        sysroot=flat_machine(tmp_path, 4), memory="64m", labels=["b=2", "a = x=y"], resources=["matlab=3"]
    )
    assert (offer.memory, offer.labels) == (64 << 20, (("a", "x=y"), ("b", "2")))
    assert offer.resources == (("matlab", 3),)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpuset": "3-9"}, "--cpuset: .*no online CPU 8-9; choose from 2-7"),
        ({"cpuset": "0-3"}, "--cpuset: .*bars CPU 0-1"),
        ({"cpuset": " "}, "--cpuset: .*empty"),
        ({"memory": "lots"}, "--memory"),
        ({"labels": ["ssd"]}, "--label.*KEY=VALUE"),
        ({"resources": ["matlab=-1"]}, "--resource matlab"),
        ({"sysroot": "/nonexistent"}, "--sysroot.*describes no CPUs"),
    ],
)
def test_refusals(tmp_path, options, message):
    root = flat_machine(tmp_path, 8, V2 | {"c g/a/b/cpuset.cpus.effective": "2-7\n"})
    with pytest.raises(UsageError, match=message):
        build_offer(**{"sysroot": root} | options)


@pytest.mark.parametrize(
    ("setting", "devices"),
    {
        None: ("GPU-aa", "GPU-ab", "MIG-1", "MIG-2"),
        "": (),
        "3, 0,0": ("MIG-1", "MIG-2", "GPU-aa"),
        "GPU-ab,MIG-2": ("GPU-ab", "MIG-2"),
        "1,GPU-a,0": ("GPU-ab",),
        "2,-1,0": (),
    }.items(),
)
def test_the_daemons_own_visible_devices_narrow_its_gpus(setting, devices):
    assert gpus.visible([["GPU-aa"], ["GPU-ab"], [], ["MIG-1", "MIG-2"]], setting) == devices
