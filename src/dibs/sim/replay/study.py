"""`dibs replay` without the terminal: one workload under one or two sets of queues."""

import csv
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TextIO

from msgspec import convert, to_builtins
from msgspec.structs import replace

from dibs.model.errors import Invalid
from dibs.model.queue import Queue
from dibs.model.resources import Target
from dibs.model.text import listing, plural, quote, spreadsheet_text
from dibs.model.units import as_number
from dibs.sim.replay import workload
from dibs.sim.replay.engine import Engine
from dibs.sim.replay.page import write_page
from dibs.sim.replay.summary import ReplayRun, summarize
from dibs.sim.replay.trace import read_trace
from dibs.sim.replay.workload import PastJob, ReplaySite, Workload

Input = tuple[str, str]  # a file's text, and what to call it

_MOST_REASONS = 5


class Replay:
    def __init__(self, title: str, jobs: list[PastJob], site: ReplaySite, site_name: str) -> None:
        self._title, self._site, self._site_name = title, site, site_name
        self._jobs = sorted(jobs, key=lambda job: job.submitted)
        self._prepared: list[tuple[str, ReplaySite, list[PastJob]]] = []
        self._runs: list[ReplayRun] = []
        self.notes: list[str] = []

    @classmethod
    def of_trace(
        cls, trace: Input, cluster: Input, columns: Mapping[str, str], time_format: str | None
    ) -> "Replay":
        site = workload.read_site(*cluster)
        jobs, notes = read_trace(*trace, columns, time_format, site.queues)
        study = cls(os.path.basename(trace[1]), jobs, site, cluster[1])
        study.notes += notes
        return study

    @classmethod
    def of_history(cls, reply: object, cluster: Input | None, since: str | None) -> "Replay":
        title, past = "This server's history", convert(reply, Workload)
        if not past.jobs:
            within = f" with --since {quote(since)}" if since else ""
            raise Invalid(f"the server has no finished jobs to replay{within}")
        if cluster is None:
            return cls(title, past.jobs, past.site, "today's queues")
        # A job's target, labels and GPU indices mean nothing on the cluster file's nodes.
        jobs = [
            replace(j, request=replace(j.request, target=Target.AUTO, labels=(), devices=()))
            for j in past.jobs
        ]
        return cls(title, jobs, workload.read_site(*cluster), cluster[1])

    def prepare(self, manifests: list[Input], no_borrow: bool) -> int:
        """Sets up a run for each set of queues, and returns how many jobs they have in all."""
        sites = [] if manifests else [(self._site_name, self._site)]
        for text, source in manifests:
            site, warnings = workload.with_manifests(self._site, text, source)
            sites.append((source, site))
            self.notes += warnings
        for name, site in sites:
            site, jobs = self._assign_queues(name, site)
            if no_borrow:
                site = workload.partitioned(site, sorted({job.queue for job in jobs}))
                name += ", no borrowing"
            self._prepared.append((name, site, jobs))
        return len(self._jobs) * len(sites)

    def run(self, checkpoint_every: float, report: Callable[[int], None]) -> None:
        for name, site, jobs in self._prepared:
            result = Engine(site, checkpoint_every, report).run(jobs)
            self._runs.append(summarize(name, site.gpus, result, jobs[0].submitted))
            reasons = Counter(reason for _, reason in result.rejected).most_common()
            under = f" under {name}" if len(self._prepared) > 1 else ""
            self.notes += [
                f"{plural(count, 'job')} rejected{under}: {reason}"
                for reason, count in reasons[:_MOST_REASONS]
            ]
            if others := sum(count for _, count in reasons[_MOST_REASONS:]):
                self.notes.append(f"{plural(others, 'job')} rejected{under} for other reasons")

    def summaries(self) -> list[dict[str, Any]]:
        return [to_builtins(run.summary) for run in self._runs]

    def write_page(self, file: TextIO, checkpoint_every: float) -> None:
        file.write(write_page(self._title, self._runs, checkpoint_every, self.notes))

    def write_attempts(self, file: TextIO) -> None:
        writer, compared = csv.writer(file, lineterminator="\n"), len(self._runs) > 1
        header = ["job", "queue", "node", "gpus", "start", "end", "outcome"]
        writer.writerow([*header, "run"] if compared else header)
        for run in self._runs:
            for attempt in sorted(run.result.attempts, key=lambda attempt: attempt.start):
                job, outcome = attempt.job, "evicted" if attempt.evicted else "completed"
                rest = [_plain(attempt.start), _plain(attempt.end), outcome]
                if compared:
                    rest.append(spreadsheet_text(run.summary.name))
                for slot in attempt.placement:
                    names = map(spreadsheet_text, (job.id, job.queue, slot.node))
                    writer.writerow([*names, as_number(len(slot.gpus) * slot.amount), *rest])

    def _assign_queues(self, name: str, site: ReplaySite) -> tuple[ReplaySite, list[PastJob]]:
        """Gives every job a queue. Names that differ only in case or Unicode form are one."""
        named = dict.fromkeys(job.queue for job in self._jobs)
        spellings: dict[str, str] = {}
        for queue in (*site.queues, *named):
            spellings.setdefault(_folded(queue), queue)
        queue_of = {q: q if q in site.queues else spellings[_folded(q)] for q in named}
        respelt = {queue: spelling for queue, spelling in queue_of.items() if queue != spelling}
        jobs = [replace(j, queue=respelt[j.queue]) if j.queue in respelt else j for j in self._jobs]
        if missing := sorted(set(queue_of.values()) - site.queues.keys()):
            self.notes.append(
                f"{name} lacks the {'queues' if len(missing) > 1 else 'queue'} "
                f"{listing([*map(quote, missing)])}; added with a weight of 1 and no quota"
            )
        return replace(site, queues=site.queues | {q: Queue(name=q) for q in missing}), jobs


def _folded(queue: str) -> str:
    return unicodedata.normalize("NFKC", queue).casefold()


def _plain(seconds: float) -> str:
    return f"{seconds:.6f}".rstrip("0").rstrip(".")
