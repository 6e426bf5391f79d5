"""Runs one errand with apprise. It leaves the process unfit for another."""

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
from dibs.notify.failure_text import Witness, explain
from dibs.notify.guard import LOCAL_FILES, Guard
from dibs.notify.messages import DEADLINE_SECONDS, MessageBody, Result, Send, Verdict, Vet

_MAIL = "mailto"
_SOCKET_SECONDS = DEADLINE_SECONDS * 2 / 3
_TITLE_MARKUP = 16
# A job's name or log must not ring everyone in a channel.
_MENTION = re.compile(r"@(?=(everyone|here|channel|all|room)\b(?!\.\w))")
_TYPE_OF = {
    None: NotifyType.INFO,
    Topic.COMPLETED: NotifyType.SUCCESS,
    Topic.FAILED: NotifyType.FAILURE,
}
# Loaded once, before any fork.
_SERVICES: dict[str, Any] = {scheme: N_MGR[scheme] for scheme in N_MGR.schemas()}  # type: ignore[no-untyped-call]


def run(request: Send | Vet, finish: Callable[[Result], NoReturn]) -> NoReturn:
    if isinstance(request, Vet):
        cause = _why_useless(request.allowance)
        finish(Result(Verdict.UNUSABLE if cause else Verdict.DONE, cause))
    guard, witness = Guard(request, finish), Witness()
    logger = logging.getLogger("apprise")
    logger.handlers, logger.propagate = [witness], False
    logger.setLevel(logging.DEBUG)
    guard.install()
    service = _service_for(request.url, guard)
    witness.error = None
    if _send(service, request.letter or MessageBody(None, "dibs", "dibs")) and request.letter:
        guard.end(Verdict.DONE)
    if request.letter is None:
        guard.end(Verdict.UNUSABLE, f"the {guard.service} URL names nobody to send to")
    guard.end(*explain(witness.error, guard.status))


def why_unfit(scheme: str) -> str | None:
    """The guard sees only requests and smtplib, which also leaves out desktops and syslog."""
    if (kind := _SERVICES.get(scheme)) is None:
        return "apprise knows no service with that scheme"
    uses_requests = any("requests" in vars(sys.modules[base.__module__]) for base in kind.__mro__)
    if uses_requests or kind is _SERVICES[_MAIL]:
        return None
    return f"dibs sends only by HTTP and SMTP, and {scheme}:// uses neither"


def _why_useless(allowance: AllowlistEntry) -> str | None:
    scheme = allowance.scheme
    if scheme in WEB_SCHEMES:
        return None
    if cause := why_unfit(scheme):
        return cause
    if allowance.host != ANY_HOST and "host" not in _SERVICES[scheme].template_tokens:
        return f"the URLs of {scheme} name no host; allow {scheme}:// alone"
    if allowance.path and _SERVICES[scheme] is _SERVICES[_MAIL]:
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
    patience = {"cto": _SOCKET_SECONDS, "rto": _SOCKET_SECONDS}
    try:
        return kind(**values | patience | {"asset": asset, "redirect": False})
    except Exception:  # plugins raise many kinds, whose messages hold the URL
        guard.end(Verdict.UNUSABLE, unreadable)


def _as_webhook(url: str) -> str:
    """apprise sends a query's parameter on only if its name begins with a dash."""
    parts = urlsplit(url)
    query = "&".join(f"-{pair}" for pair in parts.query.split("&") if pair)
    scheme = "jsons" if parts.scheme == "https" else "json"
    return f"{scheme}://{parts.netloc}{parts.path}" + (f"?{query}" if query else "")


def _names(protocols: str | tuple[str, ...] | None) -> set[str]:
    return {protocols} if isinstance(protocols, str) else set(protocols or ())


def _file_option(kind: Any, values: dict[str, Any]) -> str | None:
    """The guard would stop the reading. Refusing first hides even whether the file is there."""
    for name, about in kind.template_args.items():
        names_file = re.search(r"(Path|File)$", str(about.get("name", "")))
        if name in values.get("qsd", ()) and (names_file or name == "attach"):
            return str(name)
    return None


def _send(service: Any, letter: MessageBody) -> bool:
    """The log loses its first lines until it fits, since its last say most."""
    form = service.resolve_format(NotifyFormat.TEXT)

    def as_text(text: str) -> str:
        return str(convert_between(NotifyFormat.TEXT, form, _MENTION.sub("@\u200b", text)))  # type: ignore[no-untyped-call]

    def body(log: list[str]) -> str:
        if log and form == NotifyFormat.MARKDOWN:
            block = "\n".join(log).replace("```", "'''")
            return as_text(f"{letter.text}\n\n{letter.log_heading}") + f"\n```\n{block}\n```"
        return as_text(
            "\n".join([letter.text, "", letter.log_heading, *log]) if log else letter.text
        )

    # A service that has no titles puts it in the body.
    title, log = letter.title if service.title_maxlen > 0 else as_text(letter.title), letter.log
    while log and len(title) + len(body(log)) + _TITLE_MARKUP > service.body_maxlen:
        log = log[1:]
    sent = service.notify(
        body=body(log),
        title=title,
        notify_type=_TYPE_OF.get(letter.topic, NotifyType.WARNING),
        body_format=form,
        body_passthrough=False,
        overflow=OverflowMode.TRUNCATE,
    )
    return bool(sent)
