"""Simulated time, and processes that live in it: each is an event loop that can die or freeze."""

import asyncio
import heapq
from itertools import count

_MOST_STEPS_AT_ONCE = 5000  # without any time passing


class Violation(AssertionError):
    """A promise was broken."""


class Killed(BaseException):
    """Unwinds a process that has died in the middle of a step."""


class Timeline:
    def __init__(self, chance):
        self.chance, self.now, self.steps = chance, 0.0, 0
        self.story, self._steps_before_now = [], 0
        self._due, self._order, self._failure = [], count(), None

    def tell(self, what):
        self.story.append(f"{self.now:8.3f} {what}")

    def fail(self, why):
        """It does not raise, since the code under test might catch that."""
        self.tell(f"VIOLATION: {why}")
        self._failure = self._failure or why

    def check(self):
        if failure := self._failure:
            self._failure = None
            raise Violation(failure)

    def schedule(self, when, process, handle):
        heapq.heappush(self._due, (when, next(self._order), process, handle))
        return handle

    def run_until(self, end):
        due = self._due
        try:
            while due and due[0][0] <= end:
                when, _, process, handle = heapq.heappop(due)
                if not handle._cancelled:
                    if when > self.now:
                        self.now, self._steps_before_now = when, self.steps
                    self.steps += 1
                    if self.steps - self._steps_before_now > _MOST_STEPS_AT_ONCE:
                        self._steps_before_now = self.steps
                        process.kill()
                        self.fail("a program keeps busy, and never waits")
                    process.step(handle)
                    self.check()
        finally:
            asyncio._set_running_loop(None)
        self.now = max(self.now, end)


class Process(asyncio.BaseEventLoop):
    def __init__(self, timeline, machine=None):
        super().__init__()
        self.timeline, self.machine, self.alive = timeline, machine, True
        self.when_killed = []
        self._tasks, self._put_off = {}, None

    @property
    def awake(self):
        return self.alive and self._put_off is None

    def step(self, handle):
        if self._put_off is not None:
            self._put_off.append(handle)
        # A dead one's tasks are let unwind, now that all its ways to the world are shut.
        elif self.alive or not isinstance(handle, asyncio.TimerHandle):
            asyncio._set_running_loop(self)
            handle._run()

    def kill(self):
        if self.alive:
            self.alive = False
            self.thaw()
            for task in self._tasks:
                task.cancel()
            for notice in self.when_killed:
                notice()
            self._closed = True  # or it would warn of that when it is collected

    def freeze(self):
        if self.awake:
            self._put_off = []

    def thaw(self):
        deferred, self._put_off = self._put_off, None
        for handle in deferred or ():
            self.timeline.schedule(self.timeline.now, self, handle)

    # What asyncio asks of a loop

    def time(self):
        return self.timeline.now

    def call_soon(self, callback, *args, context=None):
        handle = asyncio.Handle(callback, args, self, context)
        return self.timeline.schedule(self.timeline.now, self, handle)

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        return self.timeline.schedule(max(when, self.timeline.now), self, handle)

    def create_task(self, coro, **options):
        task = asyncio.Task(coro, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        if not self.alive:
            task.cancel()
        return task

    def run_in_executor(self, executor, function, *args):
        def work():
            if not future.cancelled():
                try:
                    future.set_result(function(*args))
                except Exception as error:
                    future.set_exception(error)

        future = self.create_future()
        self.call_later(self.timeline.chance.choice((0.001, 0.001, 0.05)), work)
        return future

    def call_exception_handler(self, context):
        if self.alive:
            self.timeline.fail(f"{context['message']}: {context.get('exception')!r}")
