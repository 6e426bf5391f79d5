"""Reads a scenario: a described cluster, as the changes that put a scheduler in that state."""

from collections.abc import Collection

from msgspec.structs import replace

from dibs.manifests.documents import Field, read_documents
from dibs.manifests.spec import DEVICE_CLASSES, read_amounts, read_spec
from dibs.model.errors import Invalid
from dibs.model.node import Device, Node
from dibs.model.queue import BUILT_IN, DEFAULT_QUEUE, Amounts, Queue, QueueState, Tree
from dibs.model.queue_rules import QueueRuleError, check_shape
from dibs.model.resources import Request, split_gpu_resource
from dibs.model.settings import Settings, read_settings
from dibs.model.text import check_name, did_you_mean, quote
from dibs.model.units import UNIT, Amount, format_quantity, parse_duration
from dibs.scheduler import messages
from dibs.scheduler.messages import Change, Placement, SchedJob, Slot
from dibs.scheduler.placement.cards import Cards
from dibs.scheduler.placement.gpu_choice import choose_gpus
from dibs.sim.windows import read_seconds, read_windows

_PARTS = ("policy", "nodes", "queues", "jobs", "windows")
_JOB_FIELDS = (
    *("id", "queue", "priority", "replicas", "resources", "preemptible", "node_labels"),
    *("running_on", "running_gpus", "time_limit", "grace"),
)
_MOST_OF_ANYTHING = 100_000
_MOST_GPUS = 1_000_000
_UNCAPPED = Settings(local_job_max_concurrent=None, cpu_job_max_concurrent=None)


def read_scenario(text: str, source: str) -> list[Change]:
    documents = read_documents(text, source)
    if len(documents) != 1:
        raise Invalid(f"{source} must hold one scenario, and holds {len(documents)} documents")
    top = documents[0].mapping().get("scenario", documents[0])
    top.key = "a scenario"
    absent = dict.fromkeys(_PARTS, Field(None, source, top.line))
    parts = absent | top.mapping([*_PARTS, "description"])
    policy = parts["policy"].mapping(("quota_mode", "preemption"))
    stated = {key: field.text() for key, field in policy.items()}
    with parts["policy"].blamed():
        settings = replace(_UNCAPPED, **read_settings(stated))
    nodes, tree = _read_nodes(parts["nodes"]), _read_queues(parts["queues"])
    return [
        messages.SetSettings(settings),
        messages.SetQueues(tree),
        *map(messages.SetNode, nodes.values()),
        *read_windows(parts["windows"], nodes),
        *_read_jobs(parts["jobs"], nodes, tree),
    ]


def _name_in(fields: dict[str, Field], key: str, item: Field, taken: Collection[str]) -> str:
    if key not in fields:
        raise item.error(f"this needs its {key}")
    name = fields[key].text()
    with fields[key].blamed():
        if check_name("it", name) in taken:
            raise Invalid(f"{quote(name)} is used twice")
    return name


def _read_nodes(field: Field) -> dict[str, Node]:
    nodes: dict[str, Node] = {}
    gpus_in_all = 0
    for item in field.items():
        item.key = "a node"
        fields = item.mapping(("name", "resources", "labels", "count", "nvlinks"))
        name = _name_in(fields, "name", item, nodes)
        count = fields["count"].whole(0, _MOST_OF_ANYTHING) if "count" in fields else 1
        resources, gpus = _split_gpus(fields.get("resources"))
        if part := next((amount for amount in gpus.values() if amount % UNIT), None):
            raise fields["resources"].error(f"a node has whole GPUs, not {format_quantity(part)}")
        gpus_in_all += count * sum(gpus.values()) // UNIT
        if len(nodes) + count > _MOST_OF_ANYTHING or gpus_in_all > _MOST_GPUS:
            raise item.error(
                f"a scenario may have {_MOST_OF_ANYTHING:,} nodes and {_MOST_GPUS:,} GPUs"
            )
        kinds = [kind for kind, amount in gpus.items() for _ in range(amount // UNIT)]
        links = _read_links(fields["nvlinks"], len(kinds)) if "nvlinks" in fields else {}
        labels = fields["labels"].texts() if "labels" in fields else {}
        for each in [f"{name}-{n}" for n in range(count)] if "count" in fields else [name]:
            devices = tuple(
                Device(
                    uuid=f"{each}/{index}",
                    index=index,
                    name=model or "GPU",
                    vendor=vendor,
                    linked=tuple(f"{each}/{other}" for other in links.get(index, ())),
                )
                for index, (vendor, model) in enumerate(kinds)
            )
            nodes[each] = Node(name=each, devices=devices, resources=resources, labels=labels)
    return nodes


def _read_links(field: Field, cards: int) -> dict[int, list[int]]:
    """Returns the cards that each is linked to, given groups of cards that are all linked."""
    links: dict[int, list[int]] = {}
    for group in field.items():
        indices = _read_indices(group, cards)
        for index in indices:
            links.setdefault(index, []).extend(other for other in indices if other != index)
    return links


def _read_indices(field: Field, cards: int) -> list[int]:
    indices = [item.whole(0, _MOST_GPUS) for item in field.items()]
    if beyond := [index for index in indices if index >= cards]:
        raise field.error(f"there is no GPU {beyond[0]}: the node has {cards}, counted from 0")
    if len(set(indices)) < len(indices):
        raise field.error("a GPU is named twice")
    return indices


def _split_gpus(field: Field | None) -> tuple[Amounts, dict[tuple[str, str | None], int]]:
    """Splits amounts into GPUs and the rest. A card counted by model and in all counts once."""
    if field is None:
        return {}, {}
    others, gpus = {}, {}
    for name, amount in read_amounts(field).items():
        if (gpu := split_gpu_resource(DEVICE_CLASSES.get(name, name))) is None:
            others[name] = amount
        else:
            gpus[gpu] = amount
    for (vendor, model), count in gpus.items():
        if model and (vendor, None) in gpus:
            gpus[vendor, None] -= count
    return others, {gpu: count for gpu, count in gpus.items() if count > 0}


def _read_queues(field: Field) -> Tree:
    queues: dict[str, Queue] = {}
    for item in field.items():
        item.key = "a queue"
        fields = item.mapping(("name", "state", "spec"))
        name = _name_in(fields, "name", item, queues)
        state = fields["state"].text().capitalize() if "state" in fields else QueueState.OPEN
        if state not in list(QueueState):
            raise fields["state"].error(f"state must be one of {', '.join(QueueState)}")
        spec = fields.get("spec") or Field(None, item.source, item.line)
        queues[name] = read_spec(Queue(name=name, state=QueueState(state)), spec, [])
    tree = {**BUILT_IN, **queues}
    try:
        check_shape(tree)
    except QueueRuleError as refusal:
        raise field.error(str(refusal)) from None
    return tree


def _read_jobs(field: Field, nodes: dict[str, Node], tree: Tree) -> list[Change]:
    jobs: dict[str, SchedJob] = {}
    running: list[tuple[SchedJob, dict[str, Field]]] = []
    for order, item in enumerate(field.items()):
        item.key = "a job"
        fields = item.mapping(_JOB_FIELDS)
        job_id = _name_in(fields, "id", item, jobs)
        jobs[job_id] = _read_job(job_id, order, fields, tree)
        if "running_on" in fields and fields["running_on"].items():
            running.append((jobs[job_id], fields))
        elif "running_gpus" in fields:
            raise fields["running_gpus"].error("running_gpus needs running_on")
    cards: dict[str, Cards] = {}
    started = {
        job.id: messages.Occupy(job, _placement_of(job, fields, nodes, cards))
        for job, fields in sorted(running, key=lambda pair: _freedom_of(*pair))
    }
    return [started.get(job_id) or messages.Enqueue(job) for job_id, job in jobs.items()]


def _read_job(job_id: str, order: int, fields: dict[str, Field], tree: Tree) -> SchedJob:
    queue = fields["queue"].text() if "queue" in fields else DEFAULT_QUEUE
    if queue not in tree:
        raise fields["queue"].error(f"there is no queue {quote(queue)}{did_you_mean(queue, tree)}")
    resources, gpus = _split_gpus(fields.get("resources"))
    if len(gpus) > 1:
        raise fields["resources"].error("a job may ask for only one kind of GPU")
    (vendor, model), amount = next(iter(gpus.items()), ((None, None), 0))
    if amount > UNIT and amount % UNIT:
        problem = f"more than one GPU must be a whole number, not {format_quantity(amount)}"
        raise fields["resources"].error(problem)
    labels = fields["node_labels"].texts() if "node_labels" in fields else {}
    time_limit = None
    if "time_limit" in fields:
        text = fields["time_limit"].text()
        with fields["time_limit"].blamed():
            time_limit = parse_duration(text) or None
    listed = max(1, len(fields["running_on"].items())) if "running_on" in fields else 1
    return SchedJob(
        id=job_id,
        order=order,
        request=Request(
            gpus=-(-amount // UNIT),
            gpu_fraction=Amount(amount) if amount % UNIT else None,
            gpu_vendor=vendor,
            gpu_model=model,
            resources=tuple(sorted(pair for pair in resources.items() if pair[1])),
            labels=tuple(sorted(labels.items())),
        ),
        replicas=fields["replicas"].whole(1, _MOST_OF_ANYTHING) if "replicas" in fields else listed,
        queue=queue,
        priority=fields["priority"].whole(-(2**31), 2**31) if "priority" in fields else 0,
        preemptible=fields["preemptible"].switch() if "preemptible" in fields else True,
        time_limit=time_limit,
        grace=read_seconds(fields["grace"]) if "grace" in fields else 0.0,
    )


def _freedom_of(job: SchedJob, fields: dict[str, Field]) -> tuple[bool, bool, int]:
    """Sorts running jobs so that those with the least choice of cards get theirs first."""
    return "running_gpus" not in fields, job.request.gpu_model is None, -job.request.least_part


def _placement_of(
    job: SchedJob, fields: dict[str, Field], nodes: dict[str, Node], cards: dict[str, Cards]
) -> Placement:
    """Returns where a running job is, and adds it to the `cards` of those nodes."""
    running_on, request = fields["running_on"], job.request
    names = [item.text() for item in running_on.items()]
    if len(names) != job.replicas:
        raise running_on.error(f"running_on names {len(names)} nodes for {job.replicas} replicas")
    stated = fields["running_gpus"].items() if "running_gpus" in fields else None
    if stated is not None and len(stated) != len(names):
        raise fields["running_gpus"].error("running_gpus needs a list for each of running_on")
    slots = []
    for rank, name in enumerate(names):
        if name not in nodes:
            raise running_on.error(f"there is no node {quote(name)}{did_you_mean(name, nodes)}")
        if name not in cards:
            cards[name] = Cards()
            cards[name].set_node(nodes[name])
        here = cards[name]
        free = [d for d in here.with_room(request) if job.id not in here.holders.get(d.uuid, ())]
        if stated:
            indices = _read_indices(stated[rank], len(nodes[name].devices))
            if len(indices) != request.gpus:
                raise stated[rank].error(f"the job needs {request.describe_gpus()}")
            free = [device for device in free if device.index in indices]
        if (devices := choose_gpus(sorted(free, key=here.left_on), request)) is None:
            raise running_on.error(f"{name} has too few GPUs left for job {quote(job.id)}")
        slots.append(Slot(name, tuple(device.uuid for device in devices), request.least_part))
        here.add(job.id, slots[-1].grants)
    return tuple(slots)
