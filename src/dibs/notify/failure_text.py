"""Why a delivery failed, in words of our own: those of a library or a service may hold the URL."""

import logging
import os
import smtplib
import socket
import ssl
import sys
from collections.abc import Iterator
from http.client import responses

from dibs.notify.messages import Verdict

_TRANSIENT_STATUSES = (408, 425, 429)


class ErrorRecorder(logging.Handler):
    """Keeps the last exception that apprise handled. It raises none, but logs while it handles."""

    error: BaseException | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self.error = sys.exception() or self.error


def explain(error: BaseException | None, status: int | None) -> tuple[Verdict, str]:
    if status and status >= 300:
        transient = status >= 500 or status in _TRANSIENT_STATUSES
        cause = f"it answered {status} {responses.get(status, '')}".strip()
        return Verdict.TROUBLE if transient else Verdict.REFUSED, cause
    for each in _chain(error):
        if found := _of_mail(each) or _of_network(each):
            return found
    if isinstance(error, OSError):
        return Verdict.TROUBLE, "the connection broke"
    return Verdict.REFUSED, "the service did not take it"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _of_mail(error: BaseException) -> tuple[Verdict, str] | None:
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        what, code = "the recipient", min(code for code, _ in error.recipients.values())
    elif isinstance(error, smtplib.SMTPAuthenticationError):
        what, code = "the login", error.smtp_code
    elif isinstance(error, smtplib.SMTPResponseException):
        what, code = "the message", error.smtp_code
    elif isinstance(error, smtplib.SMTPNotSupportedError):
        return Verdict.REFUSED, "the mail server does not offer TLS, or a login, as the URL asks"
    else:
        return None
    verdict = Verdict.REFUSED if code >= 500 else Verdict.TROUBLE
    return verdict, f"the mail server refused {what} with {code}"


def _of_network(error: BaseException) -> tuple[Verdict, str] | None:
    if isinstance(error, ssl.SSLCertVerificationError):
        cause = "its certificate is not trusted"
    elif isinstance(error, ssl.SSLError):
        cause = "TLS could not be set up"
    elif isinstance(error, socket.gaierror):
        cause = "its host name cannot be resolved"
    elif isinstance(error, TimeoutError):
        cause = "it did not answer in time"
    elif isinstance(error, OSError) and isinstance(error.errno, int):
        cause = os.strerror(error.errno).lower()
    else:
        return None
    return Verdict.TROUBLE, cause
