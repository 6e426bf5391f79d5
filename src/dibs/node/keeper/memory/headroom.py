"""How much memory is left before the kernel kills something: on the machine, or in a cgroup."""

from typing import NamedTuple

from dibs.node.keeper.memory.kernel_files import MemoryCgroup, figure, number_in, read

_MIB = 2**20
_NO_LIMIT = 2**62  # v1 writes "no limit" as a number above this


class Headroom(NamedTuple):
    spare: int  # bytes that are free or can be reclaimed, with swap
    capacity: int  # bytes, without swap
    of_cgroup: bool = False

    @property
    def reserve(self) -> int:
        """The spare bytes below which memory counts as short."""
        of_a_small_machine = min(self.capacity // 10, 256 * _MIB)
        return max(1, of_a_small_machine, min(self.capacity // 32, 2048 * _MIB))


def limits_on(cgroup: MemoryCgroup | None) -> dict[str, int]:
    """Returns the memory limits of a cgroup and its ancestors, by folder."""
    if cgroup is None:
        return {}
    name = "memory.limit_in_bytes" if cgroup.is_v1 else "memory.max"
    found = {folder: number_in(f"{folder}/{name}") for folder in cgroup.lineage()}
    return {folder: limit for folder, limit in found.items() if limit and limit < _NO_LIMIT}


def measure_headroom(cgroup: MemoryCgroup | None, proc: str = "/proc") -> Headroom | None:
    """Returns the headroom of the machine or of a limit on the cgroup, whichever is least."""
    machine, found = read(f"{proc}/meminfo"), []
    free_swap = figure(machine, "SwapFree")
    if b"MemAvailable" in machine:
        # ZFS gives its cache back on demand, but the kernel does not count that as available.
        zfs = read(f"{proc}/spl/kstat/zfs/arcstats")
        zfs_cache = max(0, figure(zfs, "size") - figure(zfs, "c_min"))
        spare = figure(machine, "MemAvailable") + free_swap + zfs_cache
        found.append(Headroom(spare, figure(machine, "MemTotal")))
    spare_under = _spare_in_v1 if cgroup and cgroup.is_v1 else _spare_in_v2
    for folder, limit in limits_on(cgroup).items():
        found.append(Headroom(max(0, spare_under(folder, limit, free_swap)), limit, True))
    return min(found, key=lambda each: each.spare / each.reserve, default=None)


def _spare_in_v1(folder: str, limit: int, free_swap: int) -> int:
    stat = read(f"{folder}/memory.stat")
    used = figure(stat, "total_rss", "total_shmem")
    if not (free_swap and number_in(f"{folder}/memory.swappiness")):
        return limit - used
    with_swap = number_in(f"{folder}/memory.memsw.limit_in_bytes") or _NO_LIMIT
    return min(limit + free_swap, with_swap - figure(stat, "total_swap")) - used


def _spare_in_v2(folder: str, limit: int, free_swap: int) -> int:
    stat = read(f"{folder}/memory.stat")
    # memory.current less the cache would be off while the cache changes, as the two are read apart.
    used = figure(stat, "anon", "shmem", "kernel_stack", "pagetables", "sock", "slab_unreclaimable")
    if (swap_limit := number_in(f"{folder}/memory.swap.max")) is not None:
        swapped = number_in(f"{folder}/memory.swap.current") or 0
        free_swap = min(free_swap, max(0, swap_limit - swapped))
    return limit - used + free_swap
