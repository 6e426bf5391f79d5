"""Runs one request with apprise, in a fork of the helper process that is used only once."""

import logging
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn
from urllib.parse import urlsplit

from apprise import AppriseAsset, NotifyFormat, NotifyType, OverflowMode
from apprise.conversion import convert_between
from apprise.plugins import N_MGR, url_to_dict

from dibs.model.notifications import ANY_HOST, AllowlistEntry, Topic, scheme_of
from dibs.notify.allowlist import WEB_SCHEMES
from dibs.notify.failure_text import ErrorRecorder, explain
from dibs.notify.guard import LOCAL_FILES, Guard
from dibs.notify.messages import DEADLINE_SECONDS, CheckEntry, MessageBody, Result, Send, Verdict

_MAIL = "mailto"
_SOCKET_SECONDS = DEADLINE_SECONDS * 2 / 3
_TITLE_MARKUP = 16
# A job's name or log must not notify everyone in a channel.
_MENTION = re.compile(r"@(?=(everyone|here|channel|all|room)\b(?!\.\w))")
_TYPE_OF = {
    None: NotifyType.INFO,
    Topic.COMPLETED: NotifyType.SUCCESS,
    Topic.FAILED: NotifyType.FAILURE,
}
# Loaded once, before any fork.
_SERVICES: dict[str, Any] = {scheme: N_MGR[scheme] for scheme in N_MGR.schemas()}  # type: ignore[no-untyped-call]


def run(request: Send | CheckEntry, finish: Callable[[Result], NoReturn]) -> NoReturn:
    if isinstance(request, CheckEntry):
        cause = _why_entry_cannot_match(request.entry)
        finish(Result(Verdict.UNUSABLE if cause else Verdict.DONE, cause))
    guard, recorder = Guard(request, finish), ErrorRecorder()
    logger = logging.getLogger("apprise")
    logger.handlers, logger.propagate = [recorder], False
    logger.setLevel(logging.DEBUG)
    guard.install()
    service = _service_for(request.url, guard)
    recorder.error = None
    if _send(service, request.body or MessageBody(None, "dibs", "dibs")) and request.body:
        guard.end(Verdict.DONE)
    if request.body is None:
        guard.end(Verdict.UNUSABLE, f"the {guard.service} URL names nobody to send to")
    guard.end(*explain(recorder.error, guard.status))


def why_unfit(scheme: str) -> str | None:
    """Returns why dibs cannot send to a scheme, or None if it can.

    The guard sees only requests and smtplib, which also leaves out desktops and syslog.
    """
    if (kind := _SERVICES.get(scheme)) is None:
        return "apprise knows no service with that scheme"
    uses_requests = any("requests" in vars(sys.modules[base.__module__]) for base in kind.__mro__)
    if uses_requests or kind is _SERVICES[_MAIL]:
        return None
    return f"dibs sends only by HTTP and SMTP, and {scheme}:// uses neither"


def _why_entry_cannot_match(entry: AllowlistEntry) -> str | None:
    scheme = entry.scheme
    if scheme in WEB_SCHEMES:
        return None
    if cause := why_unfit(scheme):
        return cause
    if entry.host != ANY_HOST and "host" not in _SERVICES[scheme].template_tokens:
        return f"the URLs of {scheme} name no host; allow {scheme}:// alone"
    if entry.path and _SERVICES[scheme] is _SERVICES[_MAIL]:
        return "mail is allowed by its server's host and port, without a path"
    return None


def _service_for(url: str, guard: Guard) -> Any:
    scheme = scheme_of(url)
    if scheme not in WEB_SCHEMES and (cause := why_unfit(scheme)):
        guard.end(Verdict.UNUSABLE, cause)
    values = url_to_dict(url)  # type: ignore[no-untyped-call]
    if not values and scheme in WEB_SCHEMES:
        values = url_to_dict(_as_webhook(url))  # type: ignore[no-untyped-call]
    unreadable = f"apprise cannot use this {scheme} URL; its documentation gives the right form"
    if not values:
        guard.end(Verdict.UNUSABLE, unreadable)
    guard.service = values["schema"]
    if cause := why_unfit(guard.service):
        guard.end(Verdict.UNUSABLE, cause)
    kind = _SERVICES[guard.service]
    # Who may use `json` may use `jsons`, but not the other way round.
    secure = _names(kind.secure_protocol)
    guard.schemes = _names(kind.protocol) | (secure if guard.service in secure else set())
    if option := _file_option(kind, values):
        guard.end(Verdict.FORBIDDEN, f"{LOCAL_FILES}, as {option}= would")
    asset = AppriseAsset(app_id="dibs", app_desc="dibs", image_url_mask="", image_url_logo="")
    timeouts = {"cto": _SOCKET_SECONDS, "rto": _SOCKET_SECONDS}
    try:
        return kind(**values | timeouts | {"asset": asset, "redirect": False})
    except Exception:  # plugins raise many kinds, whose messages hold the URL
        guard.end(Verdict.UNUSABLE, unreadable)


def _as_webhook(url: str) -> str:
    """Turns an HTTP URL into apprise's json://, where only parameters with a dash are sent on."""
    parts = urlsplit(url)
    query = "&".join(f"-{pair}" for pair in parts.query.split("&") if pair)
    scheme = "jsons" if parts.scheme == "https" else "json"
    return f"{scheme}://{parts.netloc}{parts.path}" + (f"?{query}" if query else "")


def _names(protocols: str | tuple[str, ...] | None) -> set[str]:
    return {protocols} if isinstance(protocols, str) else set(protocols or ())


def _file_option(kind: Any, values: dict[str, Any]) -> str | None:
    """Returns the URL's option that names a local file, if it has one.

    The guard would stop the reading, but refusing first hides even whether the file is there.
    """
    for name, about in kind.template_args.items():
        names_file = re.search(r"(Path|File)$", str(about.get("name", "")))
        if name in values.get("qsd", ()) and (names_file or name == "attach"):
            return str(name)
    return None


def _send(service: Any, message: MessageBody) -> bool:
    """Sends the message. The log loses its first lines until it fits, since its last say most."""
    form = service.resolve_format(NotifyFormat.TEXT)

    def as_text(text: str) -> str:
        return str(convert_between(NotifyFormat.TEXT, form, _MENTION.sub("@\u200b", text)))  # type: ignore[no-untyped-call]

    def body(log: list[str]) -> str:
        if log and form == NotifyFormat.MARKDOWN:
            block = "\n".join(log).replace("```", "'''")
            return as_text(f"{message.text}\n\n{message.log_heading}") + f"\n```\n{block}\n```"
        lines = [message.text, "", message.log_heading, *log] if log else [message.text]
        return as_text("\n".join(lines))

    # A service that has no titles puts the title in the body.
    title, log = message.title if service.title_maxlen > 0 else as_text(message.title), message.log
    while log and len(title) + len(body(log)) + _TITLE_MARKUP > service.body_maxlen:
        log = log[1:]
    sent = service.notify(
        body=body(log),
        title=title,
        notify_type=_TYPE_OF.get(message.topic, NotifyType.WARNING),
        body_format=form,
        body_passthrough=False,
        overflow=OverflowMode.TRUNCATE,
    )
    return bool(sent)
