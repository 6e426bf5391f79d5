"""One turn of the control loop: take what has piled up, decide, commit, and only then act."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dibs.backends.protocol import Backends
from dibs.control.execution import containment, silence, successors
from dibs.control.execution.dispatch import dispatch
from dibs.control.jobs import approvals, environments, restore_holds
from dibs.control.loop import backend_reports, deferred_errors
from dibs.control.loop.deferred_errors import DeferredError
from dibs.control.loop.effect_runner import EffectRunner, logging_errors
from dibs.control.loop.monitoring import Counters, log_committed
from dibs.control.notifications import recipients
from dibs.control.queues import cluster_sync
from dibs.control.state.cancel_pause import CancelPause
from dibs.control.state.clock import Clock
from dibs.control.state.effects import Effect
from dibs.control.state.job_errors import JobError, is_outage, log_cause
from dibs.control.state.live import State
from dibs.model.backend_messages import FilesErased, Report, SuccessorsWanted, TreeChecked
from dibs.model.errors import DibsError, NoRoom, Unavailable
from dibs.model.transaction import Changes
from dibs.store import Store

log = logging.getLogger(__name__)

# A command checks first and changes afterwards: one that raises a DibsError has changed nothing.
Command = Callable[[State], Any]

_RETRY_SECONDS = 1.0
# No decision depends on these, so they recall no successor.
_QUIET_REPORTS = SuccessorsWanted, TreeChecked, FilesErased


class _InputError(Exception):
    """A command or a report raised, and may have left the state half changed."""

    def __init__(self, index: int, is_report: bool, error: Exception) -> None:
        self.index, self.is_report, self.error = index, is_report, error


class Controller:
    """Runs turns. It knows no event loop, so that a test can drive it turn by turn."""

    def __init__(
        self, store: Store, backends: Backends, clock: Clock, configured: Mapping[str, Any]
    ) -> None:
        self._store, self._backends, self._clock = store, backends, clock
        self._configured = configured
        self._cancel_pause = CancelPause()
        self._state: State | None = None
        self._is_newly_loaded = False
        self._reports: list[Report | DeferredError] = []  # kept until what they say is committed
        self._trouble: str | None = None
        self._in_doubt: tuple[Changes, list[Effect]] | None = None  # of a commit that failed
        self.version = 0  # rises with every change that could alter a decision
        self.touched: list[str] = []  # the ids of the jobs that the last turn changed
        self.counters = Counters()

    @property
    def is_stuck(self) -> bool:
        """Whether the last turn failed."""
        return self._trouble is not None

    @property
    def state(self) -> State:
        """The state, loaded if need be. Between turns it is exactly what is committed."""
        unloadable: dict[str, str] = {}
        while self._state is None:
            given = self._store, self._backends, self._clock, self._configured
            try:
                self._state = State(*given, self._cancel_pause.copy(), unloadable)
            except JobError as error:
                if error.causes.keys() <= unloadable.keys():
                    raise
                unloadable |= error.causes
            else:
                self._state.scheduler.advance(self._state.now())
                self._state.sync_pauses()
                self._is_newly_loaded = True
        return self._state

    @property
    def is_loaded(self) -> bool:
        return self._state is not None

    def forget(self) -> None:
        """Has the state loaded again when it is next needed."""
        self._state = None

    def recover(self) -> None:
        self._reports += EffectRunner(self.state).recover()

    def turn(self, commands: Sequence[Command] = (), reports: Sequence[Report] = ()) -> list[Any]:
        """Runs one turn. Returns each command's result, or the exception that it ended in."""
        self._reports += reports
        self.touched = []
        return self._try_turn(commands)

    def _try_turn(self, commands: Sequence[Command]) -> list[Any]:
        try:
            try:
                return self._turn_without_culprits(commands)
            except Exception as error:
                # A full disk has room for a cancel, though not for the submission beside it.
                if isinstance(error, NoRoom) and len(commands) > 1:
                    return [self._try_turn([command])[0] for command in commands]
                if is_outage(error) or not (commands or self._reports):
                    raise
                return self._turn_for_each(commands, error)
        except Exception as error:
            if self._trouble != str(error):
                self._trouble = str(error)
                log.error("%s; trying again", error, exc_info=not isinstance(error, Unavailable))
            return [error] * len(commands)

    def seconds_to_next_turn(self, poll_seconds: float) -> float | None:
        """Returns the seconds until a turn is due even if nothing happens, or None."""
        state = self._state
        if state is None or self._trouble:
            return _RETRY_SECONDS
        waits = [_seconds_to_timer(state)]
        if self._reports or state.blamed:
            waits.append(_RETRY_SECONDS)
        if state.successors.offered:
            waits.append(min(successors.TAKE_IN_SECONDS, state.successors.review_at - state.now()))
        # A budget starts afresh with nothing else happening.
        if state.settings.polling_enabled or state.deferred or state.spending.limited:
            waits.append(poll_seconds)
        return min(waits) if min(waits) < math.inf else None

    def has_hand_overs(self) -> bool:
        """Whether a successor has started, which the state does not show yet."""
        lineup = self._backends.lineup
        return bool(lineup and not self._trouble and lineup.has_news())

    def _turn_without_culprits(self, commands: Sequence[Command]) -> list[Any]:
        """Makes a turn. After an error in one job, report or command, makes it again without that.

        Each try begins from what is stored, so nothing that was half done is kept.
        """
        blamed: dict[str, str] = {}
        refused: dict[int, Exception] = {}  # by the command's index
        while True:
            try:
                return self._turn(commands, blamed, refused)
            except Exception as error:
                self._state = None
                cause = error.error if isinstance(error, _InputError) else error
                if isinstance(cause, JobError) and not cause.causes.keys() <= blamed.keys():
                    blamed |= cause.causes
                elif not isinstance(error, _InputError):
                    raise
                elif error.is_report:
                    self._replace_report(error.index, cause)
                else:
                    log.error("a request failed", exc_info=cause)
                    refused[error.index] = cause
                    blamed.clear()  # the jobs that later commands submit may now get other ids

    def _turn_for_each(self, commands: Sequence[Command], failure: Exception) -> list[Any]:
        """Gives each report and command its own turn, to find the one that a whole turn fails on.

        Raises if a turn fails even with none of them.
        """
        reports, self._reports = self._reports, []
        try:
            self._turn_without_culprits(())
            log.error("a turn failed, so its parts are tried one by one", exc_info=failure)
            while reports:
                self._reports.insert(0, reports.pop(0))
                try:
                    self._turn_without_culprits(())
                except Exception as error:
                    if is_outage(error) or not self._reports:
                        raise
                    self._replace_report(0, error)
                    self._turn_without_culprits(())
        finally:
            self._reports += reports
        results: list[Any] = []
        for command in commands:
            try:
                results += self._turn_without_culprits([command])
            except Exception as error:
                log.error("a request failed: %s", error, exc_info=not is_outage(error))
                results.append(error)
        return results

    def _replace_report(self, index: int, error: Exception) -> None:
        """Puts a DeferredError in the place of a report that raised. One that raised is dropped."""
        report = self._reports[index]
        if isinstance(report, DeferredError):
            log.error("cannot act on this: %s", report.cause, exc_info=error)
            del self._reports[index]
        elif job_id := deferred_errors.job_of(report):
            cause = log_cause(job_id, "handle a report on", error)
            self._reports[index] = DeferredError(cause, job_id, report=report)
        else:
            log.error(cause := f"cannot handle a {type(report).__name__}", exc_info=error)
            self._reports[index] = DeferredError(cause, report=report)

    def _turn(
        self, commands: Sequence[Command], blamed: dict[str, str], refused: dict[int, Exception]
    ) -> list[Any]:
        state = self.state
        if self._in_doubt:  # a commit that failed may have been made all the same
            (changes, effects), self._in_doubt = self._in_doubt, None
            self.version += 1
            self._act(state, changes, [e for e in effects if e.still_due(state, changes)])
        state.blamed |= blamed
        is_quiet = self._take_hand_overs(state, may_be_quiet=not commands)
        containment.fail_blamed(state)
        if self._is_newly_loaded:
            self._is_newly_loaded = False
            silence.review(state)
            approvals.complete_older_requests(state)
        for index, report in enumerate(self._reports):
            self._take(index, report, state)
        if not is_quiet:
            approvals.expire(state)
        results = [
            refused[index] if index in refused else self._run(index, command, state)
            for index, command in enumerate(commands)
        ]
        self._decide(state, is_quiet)
        decided = self._clock.monotonic()
        recipients.follow(state)
        environments.erase_completed(state)
        restore_holds.forget_released(state)

        changes, effects = state.changes, state.effects
        if changes:
            state.census.take(changes)
            self._in_doubt = changes, effects
            self._store.commit(changes)
            self._in_doubt = None
            self.counters.commits.add(self._clock.monotonic() - decided)
            if self._trouble:
                log.warning("the database takes writes again")
        self.version += bool(changes or self._reports)
        self._trouble = None
        self._reports = []
        self._cancel_pause = state.cancel_pause.copy()
        state.changes, state.effects, state.blamed = Changes(), [], {}
        # Nothing may raise from here on, or the commands would be run a second time.
        with logging_errors("finish a turn"):
            self._act(state, changes, effects)
            self.counters.count(changes, state.queues)
            log_committed(changes)
        return results

    def _take_hand_overs(self, state: State, may_be_quiet: bool) -> bool:
        """Takes in what keepers have started. Recalls the other successors, or returns True."""
        lineup = self._backends.lineup
        if lineup is None or lineup.is_idle:
            return False
        is_quiet = may_be_quiet and successors.may_stay_out(state, lineup)
        is_quiet = is_quiet and all(isinstance(each, _QUIET_REPORTS) for each in self._reports)
        self._reports += lineup.collect(recall=not is_quiet)
        successors.take_in(state, lineup)
        return is_quiet

    def _decide(self, state: State, is_quiet: bool) -> None:
        lineup = self._backends.lineup
        if lineup and is_quiet:
            successors.extend(state, lineup)
            return
        cluster_sync.follow(state)
        began = self._clock.monotonic()
        dispatch(state)
        self.counters.decisions.add(self._clock.monotonic() - began)
        if lineup:
            successors.renew(state, lineup, lambda: _seconds_to_timer(state))

    def _take(self, index: int, report: Report | DeferredError, state: State) -> None:
        try:
            if isinstance(report, DeferredError):
                deferred_errors.take(state, report)
            else:
                backend_reports.take(state, report)
        except Exception as error:
            if is_outage(error):
                raise
            raise _InputError(index, True, error) from error

    def _run(self, index: int, command: Command, state: State) -> Any:
        try:
            return command(state)
        except Unavailable:
            raise
        except DibsError as error:
            return error
        except Exception as error:
            raise _InputError(index, False, error) from error

    def _act(self, state: State, changes: Changes, effects: list[Effect]) -> None:
        self.touched += [job.id for job in (*changes.touched_jobs(), *changes.deleted_jobs)]
        self._reports += EffectRunner(state).run(effects)


def _seconds_to_timer(state: State) -> float:
    """Returns the seconds until time alone may change a decision."""
    times = [state.scheduler.next_change(), state.fleet.next_rest_end, state.next_notice_end]
    times += [state.closures.next_review(), *state.cancel_pause.until.values()]
    if state.approvals:
        times.append(next(iter(state.approvals.values())).expires_steady)
    hour = state.prerequisites.calendar.seconds_to_next()
    return min(min(times) - state.now(), math.inf if hour is None else hour)
