"""Chooses CPUs on one host. A set of CPUs is an int, whose bits run through sockets, cores and threads."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from ...protocol.binding import Binding, Core
from ...protocol.topology import Topology


def positions(bits: int) -> Iterator[int]:
    """The numbers of the bits that are set, lowest first."""
    while bits:
        bit = bits & -bits
        yield bit.bit_length() - 1
        bits ^= bit


def lowest(bits: int, count: int) -> int:
    """The lowest `count` of the bits that are set, or all if there are fewer."""
    rest = bits
    for _ in range(min(count, bits.bit_count())):
        rest &= rest - 1
    return bits ^ rest


class Layout:
    """Logical numbers count every online core. Only a core whose threads are all free can be bound."""

    def __init__(self, topology: Topology, offered: tuple[int, ...]) -> None:
        self._threads: list[tuple[int, Core, int]] = []  # by bit: the CPU id, its core, that core's bits
        self._cores: list[int] = []  # in logical order, across sockets
        self._sockets: list[list[int]] = []
        self._number: dict[Core, int] = {}
        self._first_threads: dict[int, int] = {}  # by threads per core
        for s, socket in enumerate(topology.sockets):
            self._sockets.append([])
            for c, cpus in enumerate(socket):
                first = 1 << len(self._threads)
                bits = (first << len(cpus)) - first
                self._threads += [(cpu, (s, c), bits) for cpu in cpus]
                self._number[s, c] = len(self._cores)
                self._cores.append(bits)
                self._sockets[s].append(bits)
                self._first_threads[len(cpus)] = self._first_threads.get(len(cpus), 0) | first
        self._bit = {cpu: 1 << position for position, (cpu, _, _) in enumerate(self._threads)}
        self.offered = self.bits(offered)
        self.bindable = self._count_whole(self.offered)
        self._domains = [self.bits(cpus) for _, cpus in topology.numa]
        homeless = ~self.bits(cpu for _, cpus in topology.numa for cpu in cpus)
        self._domains += [rest for socket in self._sockets if (rest := sum(socket) & homeless)]
        # Hosts of one kind share a layout, and short tasks bring the same states round again and again.
        self.pick = lru_cache(512)(self._pick)
        self.count_whole = lru_cache(512)(self._count_whole)
        self.names = lru_cache(512)(self._names)
        self.offered_among = lru_cache(512)(self._offered_among)

    def bits(self, cpus: Iterable[int]) -> int:
        """CPUs that the host does not have are left out."""
        bits = 0
        for cpu in cpus:
            bits |= self._bit.get(cpu, 0)
        return bits

    def _offered_among(self, cpus: tuple[int, ...]) -> int:
        return self.bits(cpus) & self.offered

    def _names(self, bits: int) -> tuple[tuple[int, ...], tuple[Core, ...]]:
        """The CPU ids, and the logical cores that they are part of."""
        threads = [self._threads[position] for position in positions(bits)]
        return tuple(sorted([each[0] for each in threads])), tuple({each[1]: None for each in threads})

    def _whole(self, free: int) -> tuple[int, int]:
        """The threads of the wholly free cores, and how many cores those are."""
        bits = count = 0
        for threads, firsts in self._first_threads.items():
            for shift in range(threads):
                firsts &= free >> shift
            bits |= (firsts << threads) - firsts
            count += firsts.bit_count()
        return bits, count

    def _count_whole(self, free: int) -> int:
        return self._whole(free)[1]

    def _pick(self, free: int, count: int) -> int:
        """`count` of the free CPUs, which must be enough: whole cores on one NUMA node if possible."""
        if free.bit_count() == count:
            return free
        domains = [free & domain for domain in self._domains]
        if large_enough := [domain for domain in domains if domain.bit_count() >= count]:
            on_cores = count - count % max(self._first_threads)

            def rank(domain: int) -> tuple[int, int]:
                return -min(self._whole(domain)[0].bit_count(), on_cores), domain.bit_count()

            return self._pick_within(min(large_enough, key=rank), count)
        largest = max(domains, key=int.bit_count)
        largest = self._whole(largest)[0] or largest
        return largest | self._pick(free & ~largest, count - largest.bit_count())

    def _pick_within(self, free: int, count: int) -> int:
        whole, _ = self._whole(free)
        taken, unseen, smallest = 0, whole, min(self._first_threads)
        while unseen and count >= smallest:
            core = self._threads[(unseen & -unseen).bit_length() - 1][2]
            unseen ^= core
            if core.bit_count() <= count:
                taken |= core
                count -= core.bit_count()
        # The rest comes from cores that are already split, so that whole ones stay whole.
        loose = lowest(free & ~whole, count)
        return taken | loose | lowest(whole & ~taken, count - loose.bit_count())

    def bind(self, free: int, binding: Binding, amount: int) -> int:
        """All threads of the `amount` cores that the binding names, or 0 if they are not all free."""
        if not 0 < amount <= self.count_whole(free):
            return 0
        if binding.strategy == "explicit":
            if not all(core in self._number for core in binding.cores):
                return 0
            bits = sum(self._cores[self._number[core]] for core in binding.cores)
            return 0 if bits & ~free else bits
        if binding.start is not None:
            start = self._number.get(binding.start)
            return 0 if start is None else self._run(free, start, amount, binding.step)
        if binding.strategy == "linear":
            return self._by_socket(free, amount)
        for start in range(len(self._cores) - (amount - 1) * binding.step):
            if bits := self._run(free, start, amount, binding.step):
                return bits
        return 0

    def _run(self, free: int, start: int, amount: int, step: int) -> int:
        cores = self._cores[start : start + amount * step : step]
        bits = sum(cores)
        return bits if len(cores) == amount and not bits & ~free else 0

    def _by_socket(self, free: int, amount: int) -> int:
        """Empty sockets first, then those with most free cores. The lowest socket wins a tie."""
        sockets = [([core for core in socket if core & free == core], socket) for socket in self._sockets]
        sockets.sort(key=lambda pair: (len(pair[0]) < len(pair[1]), -len(pair[0])))
        return sum([core for cores, _ in sockets for core in cores][:amount])


@lru_cache(256)
def layout_of(topology: Topology, offered: tuple[int, ...]) -> Layout:
    return Layout(topology, offered)
