"""The options by which `squeue`, `sacct` and `scancel` all narrow their jobs."""

from collections.abc import Callable

from dibs.slurm.hostlist import expand_hosts
from dibs.slurm.queries.arguments import Arguments
from dibs.slurm.queries.jobs import SlurmJob


def common_filters(arguments: Arguments) -> list[Callable[[SlurmJob], bool]]:
    """Returns a test for each of `--partition`, `--account`, `--qos` and `--nodelist` given."""
    partitions, accounts, levels = map(arguments.items, ("partition", "account", "qos"))
    hosts = {host for text in arguments.every("nodelist") for host in expand_hosts(text)}
    filters: list[tuple[object, Callable[[SlurmJob], bool]]] = [
        (partitions, lambda job: job.brief["queue"] in partitions),
        (accounts, lambda job: job.account in accounts),
        (levels, lambda job: job.qos in levels),
        (hosts, lambda job: not hosts.isdisjoint(job.hosts)),
    ]
    return [is_wanted for stated, is_wanted in filters if stated]
