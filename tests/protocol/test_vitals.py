import json

import msgspec

from covey.protocol.node import Usage, Utilization
from covey.protocol.vitals import QUEUE_NAME_CHARS, QUEUES_MAX, Vitals, WorkQueue


def largest():
    """Every number differs from every other, and takes the most room that it can."""
    numbers = {name: 2**40 + place for place, name in enumerate(Vitals.__struct_fields__)}
    queues = tuple(WorkQueue(str(place) * QUEUE_NAME_CHARS, 1000, 2**31) for place in range(QUEUES_MAX))
    utilization = Utilization(Usage(2**50, 2**51, 1.5), Usage(2**52, 2**53, 0.5))
    return Vitals(**numbers | {"queues": queues, "utilization": utilization})


def test_vitals_survive_the_wire_and_leave_room_in_a_datagram():
    encoded = msgspec.msgpack.encode(largest())
    assert msgspec.msgpack.decode(encoded, type=Vitals) == largest()
    assert len(encoded) < 650


def test_fields_of_other_versions_are_no_obstacle():
    assert msgspec.convert([5.0, 2], Vitals) == Vitals(sampled=5.0, cpus_present=2)
    assert msgspec.convert([*msgspec.to_builtins(largest()), "new"], Vitals) == largest()


def test_json_names_every_number():
    shown = json.loads(json.dumps(largest().as_map()))
    assert shown["queues"]["0" * QUEUE_NAME_CHARS] == {"threads": 1000, "depth": 2**31}
    assert shown["utilization"]["tasks"] == {"physical_bytes": 2**52, "virtual_bytes": 2**53, "cpus": 0.5}
    assert Vitals().as_map()["gflops"] is None
