"""Which server a client talks to."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from dibs.client.login import read_login
from dibs.home import TEAM_SOCKET, Home, find_home
from dibs.model.errors import Invalid
from dibs.model.text import quote

SYSTEM_CONFIG = "/etc/dibs/config.toml"

_URL = r"(https?)://(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+)(?::([0-9]{1,5}))?(/[!-~]*)?"


class Endpoint(NamedTuple):
    url: str
    socket_path: str | None = None
    host: str = "localhost"
    port: int = 80
    tls: bool = False
    prefix: str = ""
    token: str | None = None
    ca_cert: str | None = None  # a file to trust in place of the system's authorities
    # Set only for a personal server, which the client may start.
    home: Home | None = None
    # One of several servers on one database, so it is not worth a long wait.
    has_peers: bool = False


def find_endpoints(
    urls: str | None = None, token: str | None = None, ca_cert: str | None = None
) -> list[Endpoint]:
    """What the caller states beats the environment, which beats the stored login."""
    usual, token = os.environ.get("DIBS_URL"), check_token(token or "", "the token")
    if urls is not None:
        parse_urls(urls, "the URL")
    # DIBS_TOKEN goes with DIBS_URL, if that is set.
    if not (urls and usual) or _bare(urls) <= _bare(usual):
        token = token or check_token(os.environ.get("DIBS_TOKEN", ""), "DIBS_TOKEN")
    urls, ca_cert = urls or usual, ca_cert or os.environ.get("DIBS_CA_CERT") or None
    login = read_login()
    # A stored token goes only to the servers that it was stored for.
    if login and _bare(urls or login.url) <= _bare(login.url):
        urls, ca_cert = urls or login.url, ca_cert or login.ca_cert
        token = token or check_token(login.token, "the stored token")
    return [endpoint._replace(token=token, ca_cert=ca_cert) for endpoint in _locate(urls)]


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
        if urls := _system_urls():
            return parse_urls(urls, f"url in {SYSTEM_CONFIG}")
        if os.path.exists(TEAM_SOCKET):
            return [parse_url(f"unix://{TEAM_SOCKET}", "the team socket")]
    return [personal_endpoint(find_home())]


def personal_endpoint(home: Home) -> Endpoint:
    return Endpoint(f"unix://{home.socket}", home.socket, home=home)


def parse_urls(urls: str | Sequence[str], source: str) -> list[Endpoint]:
    """One or more, with commas between them or as a list, in the order to try them."""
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
        raise Invalid(f"{source} must look like http://HOST:PORT or unix:///PATH, not {quote(url)}")
    tls = match[1] == "https"
    port = int(match[3] or (443 if tls else 80))
    return Endpoint(url, None, match[2], port, tls, (match[4] or "").rstrip("/"))


def _system_urls() -> str | list[str] | None:
    """A file that cannot be read is an error: a personal server would bypass the lab's queue."""
    if not os.path.lexists(SYSTEM_CONFIG):
        return None
    import tomllib

    from dibs.configs import read_text

    try:
        url = tomllib.loads(read_text(SYSTEM_CONFIG)).get("url")
    except tomllib.TOMLDecodeError as error:
        raise Invalid(f"{SYSTEM_CONFIG} is not valid TOML: {error}") from None
    if isinstance(url, list):
        return [str(one) for one in url] or [""]  # an empty list is a mistake too
    return None if url is None else str(url)
