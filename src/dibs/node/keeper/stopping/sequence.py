"""Gives a job's processes the stop signal, in an order that lets a trainer save.

1. The *savers* get it: those that catch it, looking through shells and launchers. Their children,
   and the filters on their output, are left alone. The scripts above them are suspended, so that
   none goes on to its next step.
2. When the savers have gone, the rest get it, and the filters once they have had time to drain.
3. Shortly before the kill, everyone who has not had it gets it.
"""

import math
import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress

from dibs.node.keeper import processes
from dibs.node.keeper.processes import Process
from dibs.node.keeper.stopping import tracing
from dibs.node.keeper.stopping.roles import Member, as_tree

Key = tuple[int, int]

# A filter ends by itself at the end of its input, so these limits are for one that does not.
_DRAIN_SECONDS, _DRAIN_SECONDS_IF_NOBODY_SAVED = 5.0, 0.5
_SETTLE_SECONDS, _RELAY_SECONDS = 0.1, 0.2
_SIGNAL_ALL_SECONDS = 1.0
# A saver that uses less than this share of a core for so long is taken to wait for its children.
_IDLE_SHARE, _LONGEST_IDLE_SECONDS = 0.05, 5.0
_QUICKEST_POLL, _SLOWEST_POLL = 0.01, 0.5
_MOST_HELD_PIPES = 256


class StopSequence:
    """One stop of an attempt. Call `advance` until no process is left, and then `close`."""

    def __init__(self, number: int, grace: float, command_has_ended: bool = False) -> None:
        self._number, self._grace, self._command_has_ended = number, grace, command_has_ended
        self._began = time.monotonic()
        self.is_killing = False
        self._signalled: set[Key] = set()
        self._savers: set[Key] = set()
        self._filters: set[Key] = set()
        self._suspended: set[Key] = set()
        self._paused: set[Key] = set()  # suspended in their main thread only
        self._above_savers: set[Key] = set()
        self._traced: set[Key] = set()  # savers that will wait at their exit
        self._cpu_use: dict[Key, tuple[float, float]] = {}  # by saver: a time, and CPU seconds
        self._idle: set[Key] = set()
        self._scripts_below: set[Key] = set()  # running when their saver was signalled
        self._at_exit_since: dict[Key, float] = {}
        self._held_pipes: dict[Key, list[int]] = {}
        self._quiet_since: float | None = None  # when the last saver was seen to be gone
        self._titles: dict[Key, str] = {}

    @property
    def stopped(self) -> list[str]:
        """The titles of the processes that were signalled, and did not ignore it."""
        return list(self._titles.values())

    def advance(self, found: list[Process], most_seconds: float = math.inf) -> float:
        """Signals the processes that are due, and returns the seconds until the next call.

        Call it sooner on a SIGCHLD. `most_seconds` brings the kill forward, for a lease that ends
        before the grace does.
        """
        tree, now = as_tree(found), time.monotonic()
        left = min(self._began + self._grace - now, most_seconds)
        lead_time = min(_SIGNAL_ALL_SECONDS, self._grace / 10)
        self._release_exits(tree, now)
        self._mark_idle_savers(tree, now)
        if left <= lead_time:
            self._signal(tree)
        elif self._command_has_ended and now - self._began < _SETTLE_SECONDS:
            pass  # the command's last child may be about to exec, or to end
        elif savers := self._find_savers(tree):
            self._quiet_since = None
            if self._suspend_wrappers(savers):
                return 0
            self._signal_savers(savers, tree)
        else:
            self._quiet_since = self._quiet_since or now
            self._signal_the_rest(tree, now - self._quiet_since)
        for member in tree:
            is_due = member.key in self._paused and member.key in self._signalled
            if is_due and tracing.release(member.process.pid):
                self._paused.remove(member.key)
        self.is_killing = left <= 0
        if self.is_killing:
            self._titles |= {member.key: member.title for member in tree}
            processes.signal_each((member.process for member in tree), signal.SIGKILL)
        waited = now - (self._quiet_since or self._began)
        pause = min(max(waited / 4, _QUICKEST_POLL), _SLOWEST_POLL)
        return next((min(pause, due) for due in (left - lead_time, left) if due > 0), pause)

    def close(self) -> None:
        for descriptors in self._held_pipes.values():
            for descriptor in descriptors:
                os.close(descriptor)

    def _find_savers(self, tree: list[Member]) -> list[Member]:
        if self._command_has_ended and not self._signalled:
            # Leftovers that read a pipe are filters, such as the `tee` of `exec > >(tee log)`.
            self._filters |= {member.key for member in tree if member.input_pipes}
        at_or_below: dict[Member, list[Member]] = {}
        for member in reversed(tree):
            below = [saver for child in member.children for saver in at_or_below.pop(child)]
            at_or_below[member] = self._savers_from(member, below)
        savers = [saver for found in at_or_below.values() for saver in found]
        self._mark_filters(savers, tree)
        return [saver for saver in savers if saver.key not in self._filters]

    def _savers_from(self, member: Member, below: list[Member]) -> list[Member]:
        """Returns the savers at or below a process, given the savers `below` it."""
        if member.key not in self._savers:
            if member.key in self._filters or not member.catches(self._number):
                return below
            if member.is_interactive_shell:
                return below
            if member.is_loader or (member.is_filter and member.input_pipes):
                return []
            if below and (member.key in self._above_savers or member.passes_signals_on):
                return below
        # A rank that started the other ranks does not signal them, though it ends its helpers.
        # An idle saver is a driver, whose handler did not pass the signal on to its scripts.
        scripts = self._scripts_below if member.key in self._idle else ()
        return [member, *(each for each in below if each.key in scripts or self._is_rank(each))]

    def _mark_idle_savers(self, tree: list[Member], now: float) -> None:
        for saver in tree:
            if saver.key in self._savers and not (saver.is_wrapper or saver.trains):
                total = saver.cpu_seconds
                since, used = self._cpu_use.setdefault(saver.key, (now, total))
                if now - since >= min(_LONGEST_IDLE_SECONDS, self._grace / 4):
                    self._cpu_use[saver.key] = now, total
                    if total - used < _IDLE_SHARE * (now - since):
                        self._idle.add(saver.key)

    def _is_rank(self, member: Member) -> bool:
        is_saver = member.key in self._savers
        return is_saver or member.trains or member.is_given_a_rank or member.is_spawned

    def _mark_filters(self, writers: list[Member], tree: list[Member]) -> None:
        """Marks as filters the readers of the writers' output, and the readers of theirs."""
        above = {ancestor for writer in writers for ancestor in writer.ancestors()}
        seen: set[str] = set()
        while pipes := {pipe for writer in writers for pipe in writer.output_pipes} - seen:
            seen |= pipes
            readers = [
                member
                for member in tree
                if member.key not in self._savers
                # A script above a writer would go on to its next step at the end of the output.
                and (member not in above or (member.is_wrapper and not member.is_shell))
                and member.read_ends(pipes)
                and not member.trains
            ]
            writers = [*readers, *(e for r in readers if r not in above for e in r.descendants())]
            self._filters |= {member.key for member in writers}

    def _suspend_wrappers(self, savers: list[Member]) -> bool:
        """Suspends the savers that are wrappers, and returns whether there were any to suspend.

        If so, the tree must be read again, since one may have started a command meanwhile.
        """
        running = [each for each in savers if each.is_wrapper and self._may_suspend(each)]
        for saver in running:
            self._suspend(saver)
        return bool(running)

    def _signal_savers(self, savers: list[Member], tree: list[Member]) -> None:
        above = {ancestor for saver in savers for ancestor in saver.ancestors()}
        new = [saver for saver in savers if saver.key not in self._savers]
        if new:
            pipes = {pipe for member in tree for pipe in member.output_pipes}
            for member in tree:
                if member in above and member not in savers and member.key not in self._savers:
                    self._hold_back(member, pipes)
        due = {member for member in tree if member.key in self._suspended and member not in above}
        for saver in new:
            self._savers.add(saver.key)
            self._scripts_below |= {each.key for each in saver.descendants() if each.is_script}
            self._trace(saver)
            due |= {saver, *self._foreground_of(saver)}
        self._signal(member for member in tree if member in due)

    def _hold_back(self, member: Member, pipes: set[str]) -> None:
        """Keeps a process above a saver from its next step, unless the saver may need it."""
        self._above_savers.add(member.key)
        if member.key in self._filters or member.key in self._held_pipes:
            return
        if not member.is_shell and (read_ends := member.read_ends(pipes)):
            # It must go on relaying the output. Holding a write end hides the output's end from it.
            held = self._held_pipes[member.key] = []
            for path in read_ends[:_MOST_HELD_PIPES]:
                with suppress(OSError):
                    held.append(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
        elif (member.is_wrapper or member.awaits_a_child) and not member.needs_to_run:
            self._suspend(member)
        elif member.launches_ranks:
            self._pause_launcher(member)

    def _pause_launcher(self, launcher: Member) -> None:
        """Pauses torchrun's main thread, which would end the other ranks once one has exited.

        Another of its threads serves the store that the ranks may need in order to save.
        """
        if self._may_suspend(launcher) and tracing.pause_main_thread(launcher.process.pid):
            self._suspended.add(launcher.key)
            self._paused.add(launcher.key)

    def _foreground_of(self, saver: Member) -> list[Member]:
        """Returns a wrapper and all that it waits for, since its trap runs only after those end."""
        found = [saver] if saver.is_wrapper else []
        for member in found:
            found += [
                child
                for child in member.children
                if not (child.key in self._filters or child.is_in_background)
            ]
        return found

    def _trace(self, saver: Member) -> None:
        """Has a saver wait at its exit, if a process above it runs on and could act on that.

        Such a process may be feeding the saver or relaying its output, so it must run until then.
        """
        running = self._running_above(saver)
        if running and tracing.hold_at_exit(saver.process.pid):
            self._traced.add(saver.key)
            return
        for member in running:
            if not (self._relays(member) or member.launches_ranks):
                self._suspend(member)

    def _release_exits(self, tree: list[Member], now: float) -> None:
        """Suspends what runs above each saver that has reached its exit, and then lets it exit."""
        savers = [member for member in tree if member.key in self._savers]
        for saver in savers:
            if saver.key in self._traced and tracing.has_reached_exit(saver.process.pid):
                self._at_exit_since.setdefault(saver.key, now)
        exiting = [saver for saver in savers if saver.key in self._at_exit_since]
        above_the_rest = {a for saver in savers if saver not in exiting for a in saver.ancestors()}
        for saver in exiting:
            due = [
                member
                for member in self._running_above(saver)
                if not (member in above_the_rest and self._relays(member))
            ]
            waited = now - self._at_exit_since[saver.key]
            if any(map(self._relays, due)) and waited < _RELAY_SECONDS:
                continue
            for member in due:
                self._suspend(member)
            tracing.release(saver.process.pid)

    def _running_above(self, saver: Member) -> list[Member]:
        needed = self._savers | self._filters
        return [a for a in saver.ancestors() if a.key not in needed and self._may_suspend(a)]

    def _relays(self, member: Member) -> bool:
        """Whether the process passes on a saver's output, through a pipe or a terminal."""
        return member.key in self._held_pipes or member.needs_to_run

    def _signal_the_rest(self, tree: list[Member], quiet_for: float) -> None:
        if self._held_pipes and quiet_for < _RELAY_SECONDS:
            return
        if not self._signalled:
            self._mark_filters(tree, tree)
        # A filter such as `while read` starts new commands for the last lines of its input.
        for member in tree:
            parent = member.parent and member.parent.key
            if parent in self._filters and parent not in self._above_savers:
                self._filters.add(member.key)
        saved = self._savers or self._command_has_ended
        drained = quiet_for >= (_DRAIN_SECONDS if saved else _DRAIN_SECONDS_IF_NOBODY_SAVED)
        # What a process starts after it has had the signal is its clean-up.
        spared: set[Member | None] = set()
        for member in tree:
            if member.key in self._signalled or member.parent in spared:
                spared.add(member)
        self._signal(
            member
            for member in tree
            if (drained if member.key in self._filters else member not in spared)
            or member.key in self._suspended
        )

    def _signal(self, members: Iterable[Member]) -> None:
        """Sends the stop signal, parents first, so that a script has it before its step ends."""
        due = [member for member in members if member.key not in self._signalled]
        self._titles |= {each.key: each.title for each in due if not each.ignores(self._number)}
        for member in due:
            processes.signal_each([member.process], self._number_for(member))
            self._signalled.add(member.key)
            self._suspended.discard(member.key)
            for descriptor in self._held_pipes.pop(member.key, []):
                os.close(descriptor)

    def _number_for(self, member: Member) -> int:
        if member.is_interactive_shell:
            return signal.SIGHUP
        # bash takes a SIGINT that its child survived as handled, and goes on to its next line.
        would_go_on = self._number == signal.SIGINT and member.key in self._above_savers
        return signal.SIGTERM if would_go_on and "bash" in member.names else self._number

    def _may_suspend(self, member: Member) -> bool:
        return member.key not in self._suspended and member.key not in self._signalled

    def _suspend(self, member: Member) -> None:
        if self._may_suspend(member):
            self._suspended.add(member.key)
            processes.signal_each([member.process], signal.SIGSTOP)
