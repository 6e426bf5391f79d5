"""Serves the dashboard's own paths, and hands every other request to the API."""

import hashlib
from functools import cache
from pathlib import Path
from string import Template
from typing import NamedTuple

from litestar.types import ASGIApp, Receive, Scope, Send
from msgspec import json

from dibs.api.auth_middleware import credentials_of, refuse
from dibs.api.dashboard.common import PREFIX
from dibs.control.services.people.authentication import Authenticator
from dibs.model.errors import DibsError, Forbidden, NotFound, Unauthenticated
from dibs.web.bundle import bundled

_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# The style sheets, in the order in which they apply.
_STYLES = ("base", "frame", "parts", "charts", "pages", "results")
# Internal. It needs no token, so it is answered here, before the API asks for one.
_SIGNED_IN = f"{PREFIX}/signed-in"
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}


class File(NamedTuple):
    content: bytes
    media_type: str
    immutable: bool


@cache
def site_files() -> dict[str, File]:
    """Returns the files by path. The static folder is renamed whenever one of them changes.

    All are read at once, so an upgrade cannot mix two releases.
    """
    found = sorted(path for path in _FOLDER.rglob("*") if path.suffix in _MEDIA_TYPES)
    contents = {path.relative_to(_FOLDER): path.read_bytes() for path in found}
    styles = (contents.pop(Path("css", f"{name}.css")) for name in _STYLES)
    contents[Path("all.css")] = b"\n".join(styles)
    scripts = {str(name): text.decode() for name, text in contents.items() if name.suffix == ".js"}
    contents |= {Path(name): text.encode() for name, text in bundled(scripts).items()}
    static = f"static/{hashlib.sha256(b''.join(contents.values())).hexdigest()[:12]}"
    files = {
        f"/{static}/{name}": File(content, _MEDIA_TYPES[name.suffix], immutable=True)
        for name, content in contents.items()
    }
    page = Template((_FOLDER / "index.html").read_text("utf-8"))
    html = page.substitute(static=static)
    return files | {"/": File(html.encode(), "text/html", immutable=False)}


class StaticSite:
    def __init__(self, api: ASGIApp, authenticator: Authenticator) -> None:
        self._api, self._authenticator = api, authenticator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        is_own = path in ("/", _SIGNED_IN) or path.startswith("/static/")
        if not is_own or scope.get("method") not in ("GET", "HEAD"):
            return await self._api(scope, receive, send)
        try:
            file = await self._signed_in(scope) if path == _SIGNED_IN else site_files().get(path)
            if file is None:
                raise NotFound("the dashboard has no such file; load the page again")
        except DibsError as error:
            return await refuse(error, send)
        headers = _HEADERS | {
            "content-type": f"{file.media_type}; charset=utf-8",
            "content-length": str(len(file.content)),
            "cache-control": "max-age=31536000, immutable" if file.immutable else "no-store",
        }
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})
        return await send({"type": "http.response.body", "body": file.content, "more_body": False})

    async def _signed_in(self, scope: Scope) -> File:
        """Says whether the caller is signed in, by a 200, since browsers log a 401 as an error."""
        credentials = credentials_of(scope)
        answer: dict[str, object] = {"signed_in": True}
        try:
            await self._authenticator.identify(credentials)
        except (Unauthenticated, Forbidden) as refusal:
            # Someone who has yet to sign in needs no reason, only the form.
            needs_reason = credentials.has_session or isinstance(refusal, Forbidden)
            answer = {"signed_in": False, "why": str(refusal) if needs_reason else None}
        return File(json.encode(answer), "application/json", immutable=False)
