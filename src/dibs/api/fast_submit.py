"""Takes a well-formed submission past Litestar, whose handling costs as much as the job's own.

Any other request goes on to the routes, which say what is wrong with it.
"""

from typing import Any, cast

from litestar import Litestar
from litestar.types import Receive, Scope, Send
from msgspec import DecodeError, json

from dibs.api.auth_middleware import replaying, send_json
from dibs.api.call import Call
from dibs.api.errors import to_response
from dibs.api.v1 import jobs
from dibs.model.submission import Submission

_PATH = "/api/v1/jobs"
_SUBMISSIONS = json.Decoder(Submission)


class FastSubmit:
    def __init__(self, app: Litestar) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != _PATH or scope.get("method") != "POST" or scope["query_string"]:
            return await self._app(scope, receive, send)
        body = cast(dict[str, Any], await receive())["body"]  # `AuthMiddleware` gives it whole
        try:
            submission = _SUBMISSIONS.decode(body)
        except (DecodeError, UnicodeError):
            return await self._app(scope, replaying(body, receive), send)
        scope["litestar_app"] = self._app
        call = Call(scope)
        try:
            status, content = 201, await jobs.submit.fn(call, submission)
        except Exception as error:
            refusal = to_response(call, error)
            status, content = refusal.status_code or 500, refusal.content
        return await send_json(status, content, send)
