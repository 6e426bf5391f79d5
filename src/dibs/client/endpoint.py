"""Which server a client talks to."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from dibs.client.login import Login, read_login
from dibs.home import TEAM_SOCKET, Home, find_home, read_server_lock
from dibs.model.errors import Invalid
from dibs.model.fingerprints import parse_fingerprints
from dibs.model.loopback import is_loopback
from dibs.model.text import quote

SYSTEM_CONFIG = "/etc/dibs/config.toml"

_URL = r"(https?)://(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+)(?::([0-9]{1,5}))?(/[!-~]*)?"


class Untrusted(Invalid):
    """The server's certificate is not one that is trusted, so nothing was sent to it."""


class Endpoint(NamedTuple):
    url: str
    socket_path: str | None = None
    host: str = "localhost"
    port: int = 80
    tls: bool = False
    prefix: str = ""
    token: str | None = None
    ca_cert: str | None = None  # a file to trust in place of the system's authorities
    fingerprints: tuple[str, ...] = ()  # if there are any, only these certificates are trusted
    plain_http: bool = False  # whether plain HTTP is accepted beyond loopback
    # Set only for a personal server, which the client may start.
    home: Home | None = None
    # Whether it is one of several servers on one database, and so not worth a long wait.
    has_peers: bool = False

    @property
    def bare_host(self) -> str:
        """The host, without the brackets that an IPv6 address has in a URL."""
        return self.host.strip("[]")


def find_endpoints(
    urls: str | None = None,
    token: str | None = None,
    ca_cert: str | None = None,
    fingerprint: str | None = None,
) -> list[Endpoint]:
    """Returns the servers to try. Arguments beat the environment, which beats the stored login."""
    usual, token = os.environ.get("DIBS_URL"), check_token(token or "", "the token")
    pins = parse_fingerprints(fingerprint or "", "the fingerprint")
    if urls is not None:
        parse_urls(urls, "the URL")
    # DIBS_TOKEN and DIBS_FINGERPRINT go with DIBS_URL, if that is set.
    if not (urls and usual) or _bare(urls) <= _bare(usual):
        token = token or check_token(os.environ.get("DIBS_TOKEN", ""), "DIBS_TOKEN")
        pins = pins or parse_fingerprints(
            os.environ.get("DIBS_FINGERPRINT", ""), "DIBS_FINGERPRINT"
        )
    urls, ca_cert = urls or usual, ca_cert or os.environ.get("DIBS_CA_CERT") or None
    plain_http = os.environ.get("DIBS_PLAIN_HTTP", "").lower() in ("true", "yes", "on", "1")
    if login := stored_login_for(urls):
        urls, ca_cert = urls or login.url, ca_cert or login.ca_cert
        token = token or check_token(login.token, "the stored token")
        pins, plain_http = pins or login.fingerprints, plain_http or login.plain_http
    return [
        endpoint._replace(
            token=token,
            ca_cert=ca_cert,
            fingerprints=pins or endpoint.fingerprints,
            plain_http=plain_http or endpoint.plain_http,
        )
        for endpoint in _locate(urls)
    ]


def stored_login_for(urls: str | None) -> Login | None:
    """Returns the stored login, unless `urls` names a server that it was not stored for."""
    login = read_login()
    return login if login and _bare(urls or login.url) <= _bare(login.url) else None


def refuse_plain_http(endpoint: Endpoint) -> None:
    """Raises if what is sent there would cross a network unencrypted, without anyone's consent."""
    is_private = endpoint.socket_path or endpoint.tls or is_loopback(endpoint.bare_host)
    if not (is_private or endpoint.plain_http):
        raise Invalid(
            f"{endpoint.url} is plain HTTP beyond this machine, where others could read tokens and "
            "environments; use its https:// URL, with the fingerprint that `dibs server status` "
            "shows there (`dibs login URL --fingerprint F`), or, for a server that has it too, "
            "--plain-http or DIBS_PLAIN_HTTP=true"
        )


def check_token(text: str, source: str) -> str | None:
    if not re.fullmatch("[!-~]*", text.strip()):
        raise Invalid(f"{source} holds characters that no token has")
    return text.strip() or None


def _bare(urls: str) -> set[str]:
    return {url.strip().rstrip("/") for url in urls.split(",")}


def _locate(chosen: str | None) -> list[Endpoint]:
    if chosen:
        return parse_urls(chosen, "DIBS_URL")
    if not os.environ.get("DIBS_HOME"):
        if endpoints := _system_endpoints():
            return endpoints
        if os.path.exists(TEAM_SOCKET):
            return [parse_url(f"unix://{TEAM_SOCKET}", "the team socket")]
    return [personal_endpoint(find_home())]


def personal_endpoint(home: Home) -> Endpoint:
    return Endpoint(f"unix://{home.socket}", home.socket, home=home)


def socket_behind(address: tuple[str, int], claimed_home: str) -> str | None:
    """Returns the socket of this account's server that listens on `address`, if there is one.

    `claimed_home` comes from whoever answered there, so only this account's own files are believed.
    A forwarded port thus never leads to a server on this machine that has the same home.
    """
    from urllib.parse import unquote_to_bytes, urlsplit

    with suppress(OSError, ValueError, Invalid):
        home = Home(os.fsdecode(unquote_to_bytes(claimed_home)))
        folder = os.stat(home.path)
        if folder.st_uid == os.geteuid() and not folder.st_mode & 0o077:
            held, note = read_server_lock(home.server_lock)
            listening = urlsplit(note.get("url", ""))
            if held and (listening.hostname, listening.port) == address:
                return home.socket
    return None


def parse_urls(urls: str | Sequence[str], source: str) -> list[Endpoint]:
    """Parses URLs, given as a list or with commas between them, in the order to try them."""
    words = urls.split(",") if isinstance(urls, str) else urls
    distinct = dict.fromkeys(word.strip() for word in words if word.strip())
    if not distinct:
        raise Invalid(f"{source} names no server")
    return [parse_url(url, source)._replace(has_peers=len(distinct) > 1) for url in distinct]


def parse_url(url: str, source: str) -> Endpoint:
    if url.startswith("unix:///"):
        return Endpoint(url, url.removeprefix("unix://"))
    match = re.fullmatch(_URL, url.strip())
    if not match or int(match[3] or 0) > 65535:
        raise Invalid(
            f"{source} must look like https://HOST:PORT or unix:///PATH, not {quote(url)}"
        )
    tls = match[1] == "https"
    port = int(match[3] or (443 if tls else 80))
    return Endpoint(url, None, match[2], port, tls, (match[4] or "").rstrip("/"))


def _system_endpoints() -> list[Endpoint]:
    stated = _read_system_config()
    if stated.get("url", "") == "":
        return []
    pins = parse_fingerprints(
        _texts(stated.get("fingerprint", [])), f"fingerprint in {SYSTEM_CONFIG}"
    )
    return [
        endpoint._replace(fingerprints=pins, plain_http=stated.get("plain_http") is True)
        for endpoint in parse_urls(_texts(stated["url"]), f"url in {SYSTEM_CONFIG}")
    ]


def _read_system_config() -> dict[str, Any]:
    """Reads the system's config. A bad one raises, or a personal server would bypass the lab's."""
    if not os.path.lexists(SYSTEM_CONFIG):
        return {}
    import tomllib

    from dibs.configs import read_text

    try:
        return tomllib.loads(read_text(SYSTEM_CONFIG))
    except tomllib.TOMLDecodeError as error:
        raise Invalid(f"{SYSTEM_CONFIG} is not valid TOML: {error}") from None


def _texts(value: object) -> str | list[str]:
    return [str(one) for one in value] if isinstance(value, list) else str(value)
