"""Which server a client talks to."""

import os
import re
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


def find_endpoint() -> Endpoint:
    token = check_token(os.environ.get("DIBS_TOKEN", ""), "DIBS_TOKEN")
    url, ca_cert = os.environ.get("DIBS_URL"), os.environ.get("DIBS_CA_CERT") or None
    login = read_login()
    # A stored token goes only to the server that it was stored for.
    if login and (url or login.url).rstrip("/") == login.url.rstrip("/"):
        url, ca_cert = login.url, ca_cert or login.ca_cert
        token = token or check_token(login.token, "the stored token")
    return _locate(url)._replace(token=token, ca_cert=ca_cert)


def check_token(text: str, source: str) -> str | None:
    if not re.fullmatch("[!-~]*", text.strip()):
        raise Invalid(f"{source} holds characters that no token has")
    return text.strip() or None


def _locate(url: str | None) -> Endpoint:
    if url:
        return parse_url(url, "DIBS_URL")
    if not os.environ.get("DIBS_HOME"):
        if url := _system_url():
            return parse_url(url, f"url in {SYSTEM_CONFIG}")
        if os.path.exists(TEAM_SOCKET):
            return parse_url(f"unix://{TEAM_SOCKET}", "the team socket")
    return personal_endpoint(find_home())


def personal_endpoint(home: Home) -> Endpoint:
    return Endpoint(f"unix://{home.socket}", home.socket, home=home)


def parse_url(url: str, source: str) -> Endpoint:
    if url.startswith("unix:///"):
        return Endpoint(url, url.removeprefix("unix://"))
    match = re.fullmatch(_URL, url.strip())
    if not match or int(match[3] or 0) > 65535:
        raise Invalid(f"{source} must look like http://HOST:PORT or unix:///PATH, not {quote(url)}")
    tls = match[1] == "https"
    port = int(match[3] or (443 if tls else 80))
    return Endpoint(url, None, match[2], port, tls, (match[4] or "").rstrip("/"))


def _system_url() -> str | None:
    """A file that cannot be read is an error: a personal server would bypass the lab's queue."""
    if not os.path.lexists(SYSTEM_CONFIG):
        return None
    import tomllib

    from dibs.configs import read_text

    try:
        url = tomllib.loads(read_text(SYSTEM_CONFIG)).get("url")
    except tomllib.TOMLDecodeError as error:
        raise Invalid(f"{SYSTEM_CONFIG} is not valid TOML: {error}") from None
    return None if url is None else str(url)
