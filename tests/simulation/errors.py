"""Raises errors inside dibs, at any of its functions, while it launches a job or handles a report.

An error comes before or after the function's own work, so the state may be half changed. It comes
again whenever the same work reaches the same function, as a real bug would.
"""

import inspect
import sys
from asyncio import get_running_loop
from functools import wraps

from dibs.control.execution import (
    advance_bookings,
    attempts,
    dependencies,
    dispatch,
    eviction_notices,
    gangs,
    gpu_failures,
    gpu_misuse,
    idle_jobs,
    interruptions,
    launches,
    silence,
    source_check,
    successors,
)
from dibs.control.loop import backend_reports
from dibs.control.loop.controller import Controller
from dibs.control.nodes import lost_workers, worker_reports
from dibs.control.policy import start_checks
from dibs.control.state.fleet import Fleet
from dibs.control.state.live import State
from dibs.control.state.spending import Spending
from dibs.model.backend_messages import (
    AttemptEnded,
    FilesErased,
    GpuFinding,
    NodeChanged,
    SuccessorsWanted,
)
from dibs.model.job import JobRecord

IN_A_LAUNCH, IN_A_REPORT, IN_AN_EFFECT = (
    f"error in {work}" for work in ("a launch", "a report", "an effect")
)
_MODULES = [attempts, source_check, dependencies, dispatch, gangs, start_checks, gpu_failures]
_MODULES += [successors, backend_reports, launches, silence, lost_workers, worker_reports]
_MODULES += [advance_bookings, eviction_notices, gpu_misuse, idle_jobs, interruptions]
_METHODS = {
    State: ("update", "record", "reschedule", "payload", "stop_waiting", "find"),
    Fleet: ("store", "forget", "set_node"),
    Spending: ("charge", "track"),
}
# Each of these takes the state and then the job or the report that it works on.
_WORK = {
    start_checks.defer: IN_A_LAUNCH,
    dispatch._begin: IN_A_LAUNCH,
    dispatch._evict: IN_A_LAUNCH,
    dispatch.launch_ahead: IN_A_LAUNCH,
    successors._begin: IN_A_LAUNCH,
    dependencies.give_up: IN_A_LAUNCH,
    advance_bookings._move: IN_A_LAUNCH,
    advance_bookings._start: IN_A_LAUNCH,
    interruptions._review_job: IN_A_LAUNCH,
    backend_reports.take: IN_A_REPORT,
}


class Injected(Exception):
    """An error that dibs could not foresee."""


class Errors:
    """The errors of one world."""

    def __init__(self, world):
        self._world = world
        self.work = None  # while dibs is at it: its kind, and its job or report
        self.is_in_request = False  # whose error is its own answer, and fails no job
        self._bugs = []  # each a job's id or a report, a function, and whether it raises afterwards

    def maybe_raise(self, function, args, afterwards):
        kind, subject = self.work
        bug = (subject if kind == IN_A_REPORT else subject.id, function, afterwards)
        if bug not in self._bugs:
            if not self._world.strikes(kind):
                return
            self._bugs.append(bug)
        if kind == IN_A_LAUNCH:
            self._raise([subject.id], function.__qualname__)
        elif isinstance(subject, AttemptEnded):
            self._raise([subject.ref.job_id], function.__qualname__)
        elif isinstance(subject, FilesErased | GpuFinding | NodeChanged | SuccessorsWanted):
            self._raise([], function.__qualname__)
        else:
            worker = next(each for each in self._world.workers if each.id == subject.worker_id)
            # A worker that joins has the waiting jobs rescheduled that may now run on it.
            given = [each.id for each in args if isinstance(each, JobRecord)]
            self._raise(given + self._world.judge.jobs_ever_on(worker), function.__qualname__)

    def maybe_raise_in_effect(self, ref, where):
        if self._world.strikes(IN_AN_EFFECT):
            self._raise([ref.job_id], where)

    def _raise(self, job_ids, where):
        self._world.timeline.tell(f"an error in {where}, for {' or '.join(job_ids) or 'no job'}")
        self._world.judge.may_fail.update(job_ids)
        raise Injected(where)


def install(patch):
    """Wraps the functions, under every name that `dibs.control` has for them."""
    wrapped = {
        function: _fallible(function)
        for module in _MODULES
        for function in vars(module).values()
        if inspect.isfunction(function) and function.__module__ == module.__name__
    }
    for name, module in list(sys.modules.items()):
        for attribute, value in list(vars(module).items()) if "dibs.control" in name else ():
            if inspect.isfunction(value) and value in wrapped:
                patch.setattr(module, attribute, wrapped[value])
    for owner, names in _METHODS.items():
        for name in names:
            patch.setattr(owner, name, _fallible(getattr(owner, name)))
    patch.setattr(Controller, "_run", _run_request)


def _run_request(controller, *args, run=Controller._run):
    errors = _errors_here()
    errors.is_in_request = True
    try:
        return run(controller, *args)
    finally:
        errors.is_in_request = False


def _fallible(function):
    kind = _WORK.get(function)

    @wraps(function)
    def call(*args, **kwargs):
        errors = _errors_here()
        if errors is None or errors.is_in_request or not (errors.work or kind):
            return function(*args, **kwargs)
        outer = errors.work
        errors.work = outer or (kind, args[1])
        try:
            errors.maybe_raise(function, args, afterwards=False)
            result = function(*args, **kwargs)
            errors.maybe_raise(function, args, afterwards=True)
            return result
        finally:
            errors.work = outer

    return call


def _errors_here():
    """None outside the server's own steps, as when a test looks at the state."""
    try:
        return get_running_loop().machine.world.errors
    except (RuntimeError, AttributeError):  # there is no event loop, or it is a real one
        return None
