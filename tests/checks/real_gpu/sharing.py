"""The checks of parts, trespass and idleness. Each returns what it saw."""

import importlib.util
from contextlib import ExitStack, contextmanager

from .server import MIB, eventually, expect, removed_afterwards

UNNAMED = "NVML does not name this machine's processes"


class Holder:
    """A job that holds as much of a card as it is told to."""

    def __init__(self, dibs, gpu, orders, part, share, mood, flags):
        self._dibs, self._gpu, self._orders = dibs, gpu, orders
        self.take(share)
        if part:
            self.id = dibs.submit([gpu], "hold", orders, mood, flags=["--gpus", part, *flags])
        else:
            self.id = dibs.submit([], "hold", orders, mood, gpu["uuid"])

    def take(self, share):
        self._orders.write_text(str(int(self._gpu["memory"] * share)))

    @property
    def job(self):
        return self._dibs.json("show", self.id)

    def finish(self):
        self._orders.unlink()
        eventually(lambda: self._dibs.has_ended(self.id), f"job {self.id} to complete")

    def failure(self):
        return eventually(lambda: self.job["error_message"], f"job {self.id} to be stopped")


@contextmanager
def holders_on(dibs, gpu):
    """Gives a function that starts a `Holder`. Afterwards, it waits until the card is free."""
    expect(gpu["memory"], "the card does not report its memory")
    files = []

    def start(part, share, mood="idle", *flags):
        files.append(stack.enter_context(removed_afterwards(dibs.folder / f"orders-{len(files)}")))
        return Holder(dibs, gpu, files[-1], part, share, mood, flags)

    eventually(lambda: dibs.gpu(gpu["uuid"])["available"], "the card to be free")
    with ExitStack() as stack:
        yield start
    eventually(lambda: dibs.gpu(gpu["uuid"])["available"], "the card to be free again")


def await_memory(dibs, gpu, share):
    """Waits for a sample in which that share of the card is in use, and returns it."""

    def sample():
        now = dibs.gpu(gpu["uuid"])
        return (now["memory_used"] or 0) >= gpu["memory"] * share and now

    return eventually(sample, f"{share} of the card to be in use")


def held_by(job):
    """The bytes that NVML gives to a job with a part, or None if it does not name its processes."""
    return job["gpu_use"][0]["memory_used"]


def four_quarters_share_a_card(dibs, free):
    with holders_on(dibs, gpu := free[0]) as start:
        share = 0.25 - 1024 * MIB / gpu["memory"]  # the rest is for CUDA's context
        jobs = [start(0.25, share) for _ in range(3)]
        await_memory(dibs, gpu, 3 * share)
        jobs.append(start(0.25, share))
        now = await_memory(dibs, gpu, 4 * share)
        expect((now["outsider"], now["overdrawn_fraction"]) == (None, 0), f"it is not clean: {now}")
        shown = [each.job for each in jobs]
        expect(not any(job["warnings"] for job in shown), "a job within its part was warned")
        expect(all(job["status"] == "running" for job in shown), "not all four run")
    return f"{now['memory_used'] // MIB} MiB in use, by job {[held_by(job) for job in shown]}"


def an_overuser_is_warned_and_then_stopped(dibs, free):
    with holders_on(dibs, gpu := free[0]) as start:
        greedy, modest = start(0.25, 0.35), start(0.5, 0.1, "busy")
        over = await_memory(dibs, gpu, 0.45)["overdrawn_fraction"]
        if held_by(greedy.job) is None:
            greedy.take(0.75)
            over = await_memory(dibs, gpu, 0.85)["overdrawn_fraction"]
        late = dibs.submit([gpu], "see", flags=["--gpus", 0.25])
        expect(over and dibs.json("show", late)["status"] == "pending", "a taken part was granted")
        if held_by(greedy.job) is None:
            expect(not modest.job["warnings"], "the job within its part was warned")
            greedy.finish()
            saw = f"{UNNAMED}, so nobody was blamed; overdrawn by {over}"
        else:
            (warning,) = eventually(lambda: greedy.job["warnings"], "a warning")
            expect(greedy.job["status"] == "running", "it was stopped though the card had room")
            greedy.take(0.6)
            saw = f"overdrawn by {over}; {warning!r}; then {greedy.failure()!r}"
        eventually(lambda: dibs.has_ended(late), "the waiting part to run")
        modest.finish()
    return saw


def a_trespasser_is_named(dibs, free):
    with holders_on(dibs, gpu := free[0]) as start:
        owner, intruder = start(0.5, 0.1), start(None, 0.1, "busy")
        now = await_memory(dibs, gpu, 0.2)
        if held_by(owner.job) is None:
            expect(not now["trespassers"], f"{now['trespassers']} was blamed")
            return f"{UNNAMED}, so nobody was blamed"
        named = eventually(lambda: dibs.gpu(gpu["uuid"])["trespassers"], "a trespasser")
        expect(named == [intruder.id], f"{named} was named, and not {intruder.id}")
        expect(not owner.job["warnings"], "the card's holder was warned")
        return repr(eventually(lambda: intruder.job["warnings"], "a warning")[0])


def an_idle_job_makes_way_and_a_busy_one_stays(dibs, free):
    dibs("queue", "create", "strict", "--idle-timeout", "10s")
    strict, saw = ("--queue", "strict"), []
    with holders_on(dibs, gpu := free[0]) as start:
        lazy = start(1, 0.1, "idle", *strict)
        waiting = dibs.submit([gpu], "see", flags=strict)
        saw.append(f"alone: {lazy.failure()!r}")
        eventually(lambda: dibs.has_ended(waiting), "the waiting job to run")
        lazy, busy = start(0.5, 0.1, "idle", *strict), start(0.5, 0.1, "busy", *strict)
        waiting = dibs.submit([gpu], "see", flags=[*strict, "--gpus", 0.5])
        await_memory(dibs, gpu, 0.2)
        if held_by(busy.job) is None or gpu["mig"]:
            saw.append(f"{UNNAMED}, so no part is known to idle")
            lazy.finish()
        else:
            saw.append(f"beside a job at {busy.job['gpu_use']}: {lazy.failure()!r}")
        eventually(lambda: dibs.has_ended(waiting), "the waiting part to run")
        busy.finish()
    (used,) = (row for row in dibs.json("usage", "--by", "queue") if row["name"] == "strict")
    expect(0 < used["idle_gpu_hours"] < used["gpu_hours"], f"the usage is wrong: {used}")
    return "; ".join([*saw, f"{used['idle_gpu_hours']} of {used['gpu_hours']} GPU-hours idle"])


def frameworks_keep_to_their_part(dibs, free):
    if not (names := [name for name in ("torch", "jax") if importlib.util.find_spec(name)]):
        return "this Python has neither PyTorch nor JAX"
    gpu, saw = free[0], []
    part = gpu["memory"] // 4
    for name in names:
        with holders_on(dibs, gpu), removed_afterwards(dibs.folder / name) as ready:
            job = dibs.submit([gpu], "fill", name, ready, flags=["--gpus", 0.25])
            taken = await_filled(dibs, job, ready)
            held = await_memory(dibs, gpu, taken / gpu["memory"])["memory_used"]
            saw.append(f"{name} filled {taken // MIB} and held {held // MIB} of {part // MIB} MiB")
            expect(part / 2 < taken < held <= part, saw[-1])
    return "; ".join(saw)


def await_filled(dibs, job, ready):
    def said():
        return dibs.has_ended(job) or (ready.exists() and ready.read_text())

    return int(eventually(said, f"job {job} to fill its part"))


CHECKS = [
    four_quarters_share_a_card,
    an_overuser_is_warned_and_then_stopped,
    a_trespasser_is_named,
    an_idle_job_makes_way_and_a_busy_one_stays,
    frameworks_keep_to_their_part,
]
