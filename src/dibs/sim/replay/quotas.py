"""The cluster of a replay, and the sets of queues to try on it."""

from collections.abc import Collection

from msgspec.structs import replace

from dibs.manifests.queues import read_manifests
from dibs.model.errors import Invalid
from dibs.model.queue import BUILT_IN
from dibs.model.queue_rules import QueueRuleError, check_tree
from dibs.model.resources import Request
from dibs.scheduler import messages
from dibs.sim.replay.workload import ReplaySite
from dibs.sim.scenario import read_scenario


def read_site(text: str, source: str) -> ReplaySite:
    rules, queues, *others = read_scenario(text, source)
    assert isinstance(rules, messages.SetSettings)
    assert isinstance(queues, messages.SetQueues)
    nodes = [change.node for change in others if isinstance(change, messages.SetNode)]
    if len(nodes) < len(others):
        raise Invalid(f"{source} has jobs; a cluster file is a scenario without them")
    if not nodes:
        raise Invalid(f"{source} has no nodes")
    return ReplaySite(rules.settings, nodes, dict(queues.tree))


def with_manifests(site: ReplaySite, text: str, source: str) -> tuple[ReplaySite, list[str]]:
    """Returns the site with the file's queues, checked as a server would, and any warnings."""
    manifests = read_manifests(text, source)
    queues = {**BUILT_IN, **manifests.queues}
    try:
        check_tree(queues, busy=())
    except QueueRuleError as refusal:
        raise Invalid(f"{source}: {refusal}") from None
    return replace(site, queues=queues), manifests.warnings


def partitioned(site: ReplaySite, in_use: Collection[str]) -> ReplaySite:
    """Returns the site with each queue in use capped at what it deserves when all are busy."""
    scheduler, queues = site.scheduler(), dict(site.queues)
    whole_cluster = Request(gpus=site.gpus)
    for order, name in enumerate(in_use):
        greedy = messages.SchedJob(id=name, order=order, queue=name, request=whole_cluster)
        scheduler.apply(messages.Enqueue(greedy))
    numbers = scheduler.queue_numbers()
    for name in in_use:
        queue, deserved = queues[name], numbers[name].deserved
        # What is stated may be more than the nodes have, and then they are the limit anyway.
        caps = {r: deserved.get(r, 0) for r in {*queue.deserved, *scheduler.judged_under(name)}}
        queues[name] = replace(queue, capability=queue.capability | caps)
    return replace(site, queues=queues)
