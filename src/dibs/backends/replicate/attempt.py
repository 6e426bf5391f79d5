"""One attempt at Replicate: prepare, create once, watch to the end, keep its files.

Creating costs money and is not idempotent. So the intent is committed first, and once a create
may have been sent, the prediction is only ever looked for.
"""

import asyncio
import json
import logging
import math
import os
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from dibs.backends.replicate import predictions
from dibs.backends.replicate.api import (
    Backoff,
    InDoubt,
    Json,
    NotDone,
    Replicate,
    ReplicateError,
    RequestRefused,
    time_of,
)
from dibs.backends.replicate.options import CloudOptions
from dibs.backends.replicate.outputs import Downloads, JobLog
from dibs.model.backend_messages import AttemptEnded, CloudLaunch, Ending, Progressed, Report
from dibs.model.cloud import WEBHOOK_PATH
from dibs.model.text import listing
from dibs.node.job_files import JobFiles

log = logging.getLogger(__name__)

_QUICKEST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.2, 3.0
# A new prediction may take a moment to be listed.
_SEARCH_PAUSES = (0.0, 0.5, 1.0, 2.0, 3.0)
# Replicate enforces the deadline. dibs does too, this much later.
_DEADLINE_SLACK_SECONDS = 5.0
# A prediction is given up after Replicate has answered 404 for this many times a call's timeout.
_TIMEOUTS_UNTIL_LOST = 30
_FAULT_PAUSE_SECONDS = 5.0
_PATIENCE_SECONDS = 600.0
# How long Replicate keeps a prediction's output.
_RETENTION_SECONDS = 3600.0
_UNKNOWN_TO_REPLICATE = "Replicate does not know it; is the token another account's?"

T = TypeVar("T")


class CloudAttempt:
    def __init__(
        self,
        launch: CloudLaunch,
        api: Replicate,
        downloads: Downloads,
        files: JobFiles,
        options: CloudOptions,
        report: Callable[[Report], None],
    ) -> None:
        self._launch, self._api, self._downloads, self._report = launch, api, downloads, report
        self._job_id, number = launch.ref.job_id, launch.ref.number
        self._log = JobLog(files.log_path(self._job_id, number), (options.token, launch.hf_token))
        self._outputs_folder = files.outputs_folder(self._job_id, number)
        self._webhook = options.public_url and options.public_url.rstrip("/") + WEBHOOK_PATH
        self.remote = launch.remote
        self.committed, self.news = asyncio.Event(), asyncio.Event()
        self._stopped = asyncio.Event()

    def stop(self) -> None:
        self._stopped.set()
        self.news.set()

    async def run(self) -> None:
        """Runs the attempt to its end. After any error it resumes from `remote`."""
        while True:
            try:
                ended = await self._create_or_find() or await self._watch()
                break
            except Exception as error:
                unforeseen = not isinstance(error, ReplicateError)
                log.error("job %s: %s; trying again", self._job_id, error, exc_info=unforeseen)
                await self._commit_trouble("a fault in dibs" if unforeseen else str(error))
                await asyncio.sleep(getattr(error, "retry_after", None) or _FAULT_PAUSE_SECONDS)
        self._report(replace(ended, has_log=self._log.size > 0, lost_output=self._log.lost_bytes))

    async def _create_or_find(self) -> AttemptEnded | None:
        """Creates or finds the prediction. Returns the attempt's end if there is none to watch."""
        doubt = "the server stopped while it was being created"
        if self.remote.asked_at is None:
            try:
                await self._create()
            except InDoubt as error:
                doubt = str(error)
            except RequestRefused as refusal:
                self._log.say(str(refusal))
                return self._ended(Ending.LAUNCH_FAILED, detail=str(refusal))
        if self.remote.asked_at is None:
            return self._ended(Ending.EXITED, detail="it was stopped before it was created")
        if not self.remote.prediction and (found := await self._search(self.remote.asked_at)):
            event = f"adopted prediction {found['id']} ({doubt})"
            await self._commit(event, prediction=found["id"])
        if self.remote.prediction:
            return None
        detail = (
            f"the outcome is unknown: {doubt}, and Replicate lists no such prediction. dibs will "
            "not create it twice, and cancels it if it turns up; retry the job to run it"
        )
        return self._ended(Ending.UNKNOWN, detail=detail)

    async def _search(self, asked_at: float) -> Json | None:
        for pause in _SEARCH_PAUSES:
            await asyncio.sleep(pause)
            if found := await predictions.find(self._api, self._launch.ref.handle, asked_at):
                return found
        return None

    async def _create(self) -> None:
        """Creates the prediction. If it is stopped before that, `asked_at` is left unset."""
        body = await self._unless_stopped(self._prepare())
        deadline, backoff, waited = self.remote.deadline, Backoff(), 0.0
        headers = {"content-type": "application/json"}
        if deadline:
            headers["cancel-after"] = f"{math.floor(deadline)}s"
        while body and not self._stopped.is_set():
            await self._commit(asked_at=time.time(), log_start=self._log.size)
            if self._stopped.is_set():
                return await self._commit(asked_at=None)
            try:
                made = await self._api.call(
                    "POST", "/predictions", self._launch.hf_token, content=body, headers=headers
                )
            except NotDone as error:
                await self._commit(asked_at=None)
                if (waited := waited + (pause := backoff.after(error))) > _PATIENCE_SECONDS:
                    raise RequestRefused(str(error)) from None
                self._log.say(f"{error}; trying again in {pause:g}s")
                await self._unless_stopped(asyncio.sleep(pause))
                continue
            if not isinstance(made.get("id"), str):
                raise InDoubt("Replicate's answer named no prediction")
            return await self._commit(f"created prediction {made['id']}", prediction=made["id"])
        return None

    async def _prepare(self) -> bytes:
        """Returns the body that creates the prediction. This costs nothing, so it may repeat."""
        launch, api = self._launch, self._api
        if launch.training is None:
            raise RequestRefused(str(launch.refusal))
        try:
            await api.get("/account", _PATIENCE_SECONDS)
            listed = await api.get(f"/models/{launch.model}/versions", _PATIENCE_SECONDS)
            if not (versions := listed.get("results")):
                raise RequestRefused(f"Replicate has no version of {launch.model}")
        except (NotDone, InDoubt) as error:
            raise RequestRefused(str(error)) from None
        except RequestRefused as refusal:
            hints = {401: "; check REPLICATE_API_TOKEN", 404: f" (the model {launch.model})"}
            raise RequestRefused(f"{refusal}{hints.get(refusal.status, '')}") from None
        newest = max(versions, key=lambda version: time_of(version, "created_at") or 0.0)
        inputs = predictions.inputs_for(launch.training, launch.ref.handle, launch.hf_token)
        if unknown := predictions.unknown_inputs(inputs, newest):
            raise RequestRefused(
                f"the newest version of {launch.model} takes no {listing(unknown)}"
            )
        self._log.say(f"starting {launch.model} on Replicate")
        body = {"version": f"{launch.model}:{newest['id']}", "input": inputs}
        return json.dumps(body | ({"webhook": self._webhook} if self._webhook else {})).encode()

    async def _watch(self) -> AttemptEnded:
        remote, pause = self.remote, _QUICKEST_POLL_SECONDS
        assert remote.prediction is not None
        assert remote.asked_at is not None
        # Wall time carries the deadline across a restart, and from there the steady clock counts.
        due = time.monotonic() + remote.asked_at + (remote.deadline or math.inf) - time.time()
        # A prediction that vanishes before it is seen is billed as if it had run all along.
        seen: Json = {"started_at": datetime.fromtimestamp(remote.asked_at, UTC).isoformat()}
        missed_since = math.inf
        while True:
            self.news.clear()
            overdue = time.monotonic() > due + _DEADLINE_SLACK_SECONDS
            given_up = time.monotonic() - missed_since > self._api.timeout * _TIMEOUTS_UNTIL_LOST
            if self._stopped.is_set() or overdue or given_up:
                latest = await predictions.cancel(self._api, remote.prediction, self._api.timeout)
                if latest is None:
                    status = None if given_up else "canceled"
                    return self._end_of(seen | {"status": status}, overdue)
            elif (latest := await self._unless_stopped(self._poll(remote.prediction))) == {}:
                missed_since = min(missed_since, time.monotonic())
                await self._commit_trouble(_UNKNOWN_TO_REPLICATE)
            if latest:
                seen, missed_since = latest, math.inf
                await self._commit_trouble(None)
            over = seen.get("status") in predictions.ENDS
            self._log.catch_up(seen.get("logs"), remote.log_start, over)
            if over:
                loss = await self._download_outputs(seen)
                return self._end_of(seen, overdue or self._reached_deadline(seen), loss)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.news.wait(), pause)
            pause = min(pause * 1.5, _SLOWEST_POLL_SECONDS)

    async def _poll(self, prediction_id: str) -> Json:
        """Fetches the prediction, or returns an empty dict if Replicate does not know it."""
        try:
            return await self._api.get(predictions.path_of(prediction_id), self._api.timeout)
        except RequestRefused as refusal:
            if refusal.status != 404:
                raise
        return {}

    async def _download_outputs(self, prediction: Json) -> str | None:
        """Downloads an ended prediction's files. Returns why one of them is lost, if one is."""
        if urls := tuple(predictions.output_urls(prediction.get("output"))):
            await self._commit(outputs=urls)  # after an hour, Replicate no longer names them
        elif prediction.get("data_removed"):
            self._log.say("Replicate has deleted its output, and the rest of its log")
        loss = None
        for name, url in self._downloads.files_among(self.remote.outputs).items():
            if name in self.remote.files:
                continue
            path = os.path.join(self._outputs_folder, name)
            try:
                size = await self._retry_download(name, partial(self._downloads.save, url, path))
            except ReplicateError as error:
                self._log.say(loss := f"its output {name} could not be fetched: {error}")
                continue
            self._log.say(f"kept {name}, {size:,} bytes; `dibs fetch {self._job_id}` copies it")
            await self._commit(f"kept its output {name}", files=(*self.remote.files, name))
        return loss

    async def _retry_download(self, name: str, save: Callable[[], Awaitable[int]]) -> int:
        """Retries a download. A cancel ends the retries but not a download, which is paid for."""
        backoff, waited = Backoff(), 0.0
        while True:
            try:
                return await save()
            except NotDone as error:
                waited += (pause := backoff.after(error))
                if self._stopped.is_set() or waited > _RETENTION_SECONDS:
                    raise
                self._log.say(f"{name}: {error}; trying again in {pause:g}s")
                await self._unless_stopped(asyncio.sleep(pause))

    async def _commit_trouble(self, trouble: str | None) -> None:
        if trouble != self.remote.trouble:
            event = f"dibs cannot watch it: {trouble}" if trouble else "dibs can watch it again"
            await self._commit(event, trouble=trouble)

    def _reached_deadline(self, prediction: Json) -> bool:
        created, ended = time_of(prediction, "created_at"), time_of(prediction, "completed_at")
        lived = (ended or time.time()) - (created or self.remote.asked_at or 0.0)
        deadline = self.remote.deadline or math.inf
        return max(lived, predictions.billed_seconds(prediction)) >= deadline - 1

    def _end_of(self, prediction: Json, late: bool, loss: str | None = None) -> AttemptEnded:
        """Returns the attempt's end for an ended prediction, and notes the time billed."""
        billed = predictions.billed_seconds(prediction)
        if not prediction.get("metrics"):
            billed = min(billed, self.remote.deadline or math.inf)
        self.remote = replace(self.remote, billed_seconds=billed, trouble=None)
        status, ended_at = prediction.get("status"), time_of(prediction, "completed_at")
        ended = partial(self._ended, at=ended_at and min(ended_at, time.time()))
        if status is None:
            detail = "the outcome is unknown: Replicate no longer knows its prediction"
            return self._ended(Ending.UNKNOWN, detail=detail)
        if status == "succeeded" and loss:
            # This ending is never retried, which would pay for the same training again.
            detail = f"the prediction succeeded, but {loss}"
            return ended(Ending.UNKNOWN, detail=detail)
        if status == "succeeded":
            return ended(Ending.EXITED, exit_code=0, detail="the prediction succeeded")
        if status == "canceled" and not late:
            return ended(Ending.CANCELLED, detail="cancelled on Replicate")
        if status == "canceled":
            return ended(Ending.EXITED, timed_out=True)
        if status == "aborted":
            detail = "it was aborted, since its deadline passed before Replicate began it"
            return ended(Ending.LAUNCH_FAILED, detail=detail)
        error = self._api.redact(prediction.get("error") or "no cause given", self._launch.hf_token)
        return ended(Ending.EXITED, exit_code=1, detail=f"the prediction failed: {error}")

    def _ended(self, ending: Ending, at: float | None = None, **facts: Any) -> AttemptEnded:
        return AttemptEnded(
            ref=self._launch.ref, ending=ending, ended_at=at, remote=self.remote, **facts
        )

    async def _commit(self, event: str | None = None, **progress: Any) -> None:
        """Reports progress to control, and waits until that has committed it."""
        self.remote = replace(self.remote, **progress)
        self.committed.clear()
        self._report(Progressed(self._launch.ref, self.remote, event))
        await self.committed.wait()

    async def _unless_stopped(self, work: Coroutine[Any, Any, T]) -> T | None:
        """Returns the work's result, or cancels it and returns None if the attempt is stopped."""
        working, stopping = asyncio.create_task(work), asyncio.create_task(self._stopped.wait())
        await asyncio.wait((working, stopping), return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        return None if working.cancel() else working.result()
