"""Reasons that lie in the tree of queues."""

from dibs.model.queue import QueueState
from dibs.model.reasons import Reason, ReasonCode
from dibs.model.resources import describe_amount
from dibs.model.text import listing
from dibs.model.units import UNIT
from dibs.scheduler.allocations import Books, Obstacle
from dibs.scheduler.explain import capacity
from dibs.scheduler.explain.phrases import in_brackets, naming, subtree, users_of
from dibs.scheduler.messages import Ticket
from dibs.scheduler.quota.queue_usage import Account


def shut(account: Account) -> Reason:
    if (queue := account.shut_by) is None:
        message = f"queue {account.name} has children, and only leaves run jobs"
        return Reason(ReasonCode.QUEUE_CLOSED, message)
    remedy = f"dibs queue open {queue.name}" if queue.state is QueueState.CLOSED else None
    return Reason(ReasonCode.QUEUE_CLOSED, f"queue {queue.name} is {queue.state}", remedy=remedy)


def above_capability(books: Books, ticket: Ticket) -> Reason | None:
    """The job alone is more than some capability states."""
    kinds = books.cluster.kinds(ticket.request) if ticket.gpus else []
    for account in books.account(ticket).lineage:
        stated = account.queue.capability
        asked = dict(ticket.request.times(ticket.replicas).resources)
        limits = [[name for name in books.ledger.charged_as(k) if name in stated] for k in kinds]
        if limits and all(limits):
            tightest = sorted({min(names, key=stated.__getitem__) for names in limits})
            if sum(stated[name] // UNIT for name in tightest) < ticket.gpus:
                asked[tightest[0]] = ticket.gpus * UNIT
        for name, needed in asked.items():
            if needed > stated.get(name, needed):
                return Reason(
                    ReasonCode.CAPABILITY,
                    f"it needs {describe_amount(name, needed)} {name}, and the capability of queue "
                    f"{account.name} is {describe_amount(name, stated[name])}",
                    {"needed": needed / UNIT, "capability": stated[name] / UNIT},
                )
    return None


def blocked(books: Books, ticket: Ticket, obstacle: Obstacle) -> Reason:
    account, name, needed = obstacle
    capability, used = account.capability.get(name, 0), account.use[name]
    numbers = {"needed": needed / UNIT, "used": used / UNIT, "capability": capability / UNIT}
    own = books.account(ticket)
    keepers = [
        below.name
        for below in subtree(account)
        if below not in own.lineage and below.idle_guarantee(name)
    ]
    stated = name in account.queue.capability
    if (stated and used + needed > capability) or not keepers:
        jobs = users_of(books, account, name)
        return Reason(
            ReasonCode.CAPABILITY,
            f"queue {account.name} uses {describe_amount(name, used)} of its capability of "
            f"{describe_amount(name, capability)} {name}{in_brackets(jobs)}, and it needs "
            f"{describe_amount(name, needed)}",
            numbers,
            jobs,
            capacity.another_model(books, ticket),
        )
    kept = account.kept[name]
    return Reason(
        ReasonCode.GUARANTEE,
        f"it needs {describe_amount(name, needed)} {name}, and the guarantee of queue "
        f"{listing(keepers)} keeps {describe_amount(name, kept)} of "
        f"{describe_amount(name, capability)} free, with {describe_amount(name, used)} in use",
        numbers | {"guaranteed": kept / UNIT},
        users_of(books, account, name),
        capacity.another_model(books, ticket),
    )


def out_of_reach(books: Books, ticket: Ticket, obstacle: Obstacle) -> Reason | None:
    account, name = books.account(ticket), obstacle.resource
    if account.reach.get(name, 0) >= books.ledger.totals.get(name, 0):
        return None  # it is broken GPUs, and not guarantees, that leave too little
    return Reason(
        ReasonCode.GUARANTEE,
        f"it needs {describe_amount(name, obstacle.needed)} {name}, and what other queues are "
        f"guaranteed leaves queue {account.name} at most "
        f"{describe_amount(name, account.reach[name])}",
        {"needed": obstacle.needed / UNIT, "ceiling": account.reach[name] / UNIT},
    )


def may_not_borrow(books: Books, ticket: Ticket, name: str, needed: int) -> Reason:
    account = books.account(ticket)
    used, deserved = account.use[name], account.deserved.get(name, 0)
    jobs = users_of(books, account, name) if needed <= deserved else ()
    return Reason(
        ReasonCode.NO_PREEMPT,
        f"a --no-preempt job may not borrow: it needs {describe_amount(name, needed)} {name}, and "
        f"queue {account.name} uses {describe_amount(name, used)} of the "
        f"{describe_amount(name, deserved)} that it deserves{in_brackets(jobs)}",
        {"needed": needed / UNIT, "used": used / UNIT, "deserved": deserved / UNIT},
        jobs,
        "submit it without --no-preempt",
    )


def promised_to_others(books: Books, ticket: Ticket, obstacle: Obstacle) -> Reason:
    (under, name, needed), account = obstacle, books.account(ticket)
    left = max(0, books.entitlements.headroom(account, name)[0])
    queues = books.entitlements.entitled(account, under, name)
    holders = (books.bookings[job_id].ticket for job_id in users_of(books, under, name))
    jobs = tuple(holder.id for holder in holders if not holder.preemptible)
    beside = f", beside {naming(jobs)}" if jobs else ""
    return Reason(
        ReasonCode.NO_PREEMPT,
        f"a --no-preempt job or a booking may not borrow what another queue is promised: it needs "
        f"{describe_amount(name, needed)} {name}, and what is promised to {listing(queues)} "
        f"leaves it {describe_amount(name, left)}{beside}",
        {"needed": needed / UNIT, "left": left / UNIT},
        jobs,
        "use a queue that deserves that much (--queue), or submit a job that may be evicted",
    )
