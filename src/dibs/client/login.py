"""The server and the token that `dibs login` has stored."""

import json
import os
from contextlib import suppress
from typing import NamedTuple

from dibs.model.errors import Invalid


class Login(NamedTuple):
    url: str
    token: str
    ca_cert: str | None = None
    fingerprints: tuple[str, ...] = ()
    plain_http: bool = False


def login_file() -> str:
    """Returns the login's path. A DIBS_HOME has its own, so it always decides the server."""
    if home := os.environ.get("DIBS_HOME"):
        return os.path.join(os.path.expanduser(home), "login.json")
    config = os.environ.get("XDG_CONFIG_HOME", "")
    folder = config if os.path.isabs(config) else os.path.expanduser("~/.config")
    return os.path.join(folder, "dibs", "login.json")


def read_login() -> Login | None:
    path = login_file()
    if not os.path.exists(path):
        return None
    try:
        with open(path, "rb") as file:
            stored = json.load(file)
        return Login(
            str(stored["url"]),
            str(stored["token"]),
            stored.get("ca_cert"),
            tuple(stored.get("fingerprints", ())),
            stored.get("plain_http") is True,
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged"
        raise Invalid(f"cannot read {path}: {cause}; `dibs login URL` writes it anew") from None


def write_login(login: Login) -> str:
    write_private(path := login_file(), json.dumps(login._asdict()))
    return path


def write_private(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    partial = f"{path}.{os.getpid()}"
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(text)
    os.replace(partial, path)


def forget_login() -> bool:
    with suppress(FileNotFoundError):
        os.unlink(login_file())
        return True
    return False
