"""A stand-in for Replicate's HTTP API on loopback, as its documentation has it, with faults."""

import base64
import hmac
import json
import re
import secrets
import threading
import time
from collections import defaultdict
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.support.lab import eventually
from tests.support.programs import predictor

TOKEN = "r8_" + "standin" * 5
WEBHOOK_KEY = b"a key for signing webhooks"
PAGE = 3  # the real one is 100
STEPS = {
    "account": "GET /v1/account",
    "versions": "GET /v1/models/([^/]+/[^/]+)/versions",
    "download": "GET /delivery/([^/]+)/.+",
    "create": "POST /v1/predictions",
    "list": "GET /v1/predictions",
    "poll": "GET /v1/predictions/([^/]+)",
    "cancel": "POST /v1/predictions/([^/]+)/cancel",
    "secret": "GET /v1/webhooks/default/secret",
}


def now():
    return datetime.now(UTC).isoformat().replace("+00:00", "Z")


def the_prediction(replicate):
    (only,) = eventually(lambda: list(replicate.predictions.values()), "a prediction")
    return only


class Fault:
    """What befalls one call. `done` says whether it has its effect first.

    `answer` is a status; or "drop", which closes the connection; or "hold", which answers as usual
    but only once it is released; or "cut", which sends half of the answer and closes once it is.
    """

    def __init__(self, answer, done=False, headers=None, detail="injected"):
        self.answer, self.done, self.headers, self.detail = answer, done, headers or {}, detail
        self.reached, self.released = threading.Event(), threading.Event()


class Replicate:
    def __init__(self, open_files=False):
        """With `open_files` it wants no token, like the storage that a download is sent on to."""
        self._open_files = open_files
        self.predictions, self.files = {}, {}
        self.inputs = dict(predictor.INPUTS)  # those of the newest version
        self.tokens_seen = set()
        self.calls = []  # the step and the time of each
        self.unlisted = False  # as if the list lagged behind
        self._faults, self._held = defaultdict(list), []
        self._lock = threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        self._server.handle_error = lambda *_: None  # a caller that was killed
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.env = {"REPLICATE_BASE_URL": self.url, "REPLICATE_API_TOKEN": TOKEN}
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        for fault in self._held:
            fault.released.set()
        self._server.shutdown()
        self._server.server_close()

    def inject(self, step, *args, **options):
        self._held.append(fault := Fault(*args, **options))
        self._faults[step].append(fault)
        return fault

    def count(self, step):
        return sum(name == step for name, _ in self.calls)

    def live(self):
        return [p for p in self.predictions.values() if p["status"] in ("starting", "processing")]

    def advance(self, prediction, status="processing", logs="", seconds=None, **fields):
        with self._lock:
            prediction["logs"] += logs
            if status != "aborted":
                prediction["started_at"] = prediction["started_at"] or now()
            if status in ("succeeded", "failed", "canceled", "aborted"):
                prediction["completed_at"] = now()
            if seconds is not None:
                prediction["metrics"] = {"predict_time": seconds}
            prediction.update(status=status, **fields)

    def finish(self, prediction, logs="", seconds=1):
        """Ends it as the predictor ends a training."""
        output = predictor.output_of(prediction["input"])
        self.advance(prediction, "succeeded", logs, seconds, output=output)

    def deliver(self, name, content):
        """The URL of a new output file."""
        self.files[key := secrets.token_hex(6)] = content
        return f"{self.url}/delivery/{key}/{name}"

    def signed(self, body, key=WEBHOOK_KEY, age=0):
        stamp = str(int(time.time() - age))
        mac = base64.b64encode(hmac.digest(key, f"msg_1.{stamp}.".encode() + body, "sha256"))
        signatures = f"v1,b2xk v1,{mac.decode()}"
        return {"webhook-id": "msg_1", "webhook-timestamp": stamp, "webhook-signature": signatures}

    def _account(self, call):
        return 200, {"type": "user", "username": "lab"}

    def _versions(self, call, model):
        if not re.fullmatch(r"simpletuner/advanced-trainer-(h100|l40s)(-x[248])?", model):
            return 404, {"detail": "Not found."}
        dates = {"older": "2025-01-01T00:00:00Z", "newest": "2026-01-01T00:00:00.5Z"}
        versions = {name: {"id": name, "created_at": at} for name, at in dates.items()}
        schemas = {"Input": {"properties": {name: {} for name in self.inputs}}}
        versions["newest"]["openapi_schema"] = {"components": {"schemas": schemas}}
        return 200, {"results": list(versions.values())}

    def _download(self, call, key):
        return (200, self.files[key]) if key in self.files else (404, {"detail": "Not found."})

    def _create(self, call):
        asked, deadline = json.loads(call.body), call.headers.get("cancel-after")
        if deadline and not (
            re.fullmatch(r"[0-9]+s", deadline) and 5 <= int(deadline[:-1]) <= 86400
        ):
            return 400, {"detail": "Cancel-After must be from 5 seconds to 24 hours"}
        # The predictor never sees an input that it does not declare.
        asked["input"] = {key: value for key, value in asked["input"].items() if key in self.inputs}
        if wrong := [k for k, value in asked["input"].items() if type(value) is not self.inputs[k]]:
            return 422, {"detail": f"input.{wrong[0]}: Invalid type"}
        made = dict.fromkeys(("output", "error", "started_at", "completed_at"))
        made |= asked | {"id": secrets.token_hex(13), "status": "starting", "logs": ""}
        self.predictions[made["id"]] = made = made | {"created_at": now(), "deadline": deadline}
        answer = dict(made)
        if error := predictor.error_of(made["input"]):
            self.advance(made, "failed", seconds=60, error=error)
        return 201, answer

    def _list(self, call):
        start = int(parse_qs(urlsplit(call.path).query).get("cursor", [0])[0])
        listed = [] if self.unlisted else list(self.predictions.values())[::-1]
        more = start + PAGE < len(listed)
        following = f"{self.url}/v1/predictions?cursor={start + PAGE}" if more else None
        return 200, {"results": listed[start : start + PAGE], "next": following}

    def _poll(self, call, name):
        found = self.predictions.get(name)
        return (200, found) if found else (404, {"detail": "Not found."})

    def _cancel(self, call, name):
        if (found := self.predictions.get(name)) in self.live():
            self.advance(found, "canceled")
        return self._poll(call, name)

    def _secret(self, call):
        return 200, {"key": "whsec_" + base64.b64encode(WEBHOOK_KEY).decode()}

    def _answer(self, call):
        """The status, the body and the headers; or None to hang up."""
        route = f"{call.command} {urlsplit(call.path).path}"
        step, match = next((s, m) for s, p in STEPS.items() if (m := re.fullmatch(p, route)))

        def act():
            self.tokens_seen.add(token := call.headers.get("authorization"))
            if token != f"Bearer {TOKEN}" and not self._open_files:
                return 401, json.dumps({"detail": f"Invalid token {token}"}).encode(), {}
            with self._lock:
                status, body = getattr(self, f"_{step}")(call, *match.groups())
                return status, body if isinstance(body, bytes) else json.dumps(body).encode(), {}

        with self._lock:
            self.calls.append((step, time.monotonic()))
            fault = self._faults[step].pop(0) if self._faults[step] else None
        if fault is None:
            return act()
        early = act() if fault.done else None
        fault.reached.set()
        if fault.answer == "hold":
            fault.released.wait()
            return early or act()
        if fault.answer == "cut":
            status, body, _ = act()
            call.answer(status, body[: len(body) // 2], {"content-length": len(body)})
            fault.released.wait()
            return None
        if fault.answer == "drop":
            return None
        return fault.answer, json.dumps({"detail": fault.detail}).encode(), fault.headers

    def _handler(stand_in):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
                if answer := stand_in._answer(self):
                    self.answer(*answer)

            def answer(self, status, body, headers):
                self.send_response(status)
                for name, value in ({"content-length": len(body)} | headers).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        return Handler
