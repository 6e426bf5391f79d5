"""Reads configs for someone who may have fewer rights than the server, and withholds secrets.

A secret is known by its name, or by the shape of a well-known one.
"""

import os
import re
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from dibs import accounts, configs
from dibs.accounts import Account
from dibs.model.env_files import read_variables
from dibs.model.errors import Rejected
from dibs.model.size_limits import MAX_BODY_BYTES
from dibs.model.text import listing, quote

_LONGEST_NAME = 80
_SECRET_NAME = re.compile(
    r"(token|(^|_|api|access)key|key_id|_pass|_pwd|_pat|(^|_)auth|_dsn|webhook)$|secret|passw(or)?d"
    r"|passphrase|credential|authorization|connection_string|webhook_url"
)
# The names of a dataset's columns and of a tokenizer's words look like those of secrets.
_HARMLESS_NAME = re.compile(
    r"(^|_)(caption|image|video|audio|text|prompt|label|lyrics|cache|sort|column|metadata|public"
    r"|pad|bos|eos|unk|sep|cls|mask|placeholder|initializer|instance|class|trigger|special)"
    r"_(key|token)$"
)
_NAME_OF_A_PATH = re.compile(r"(credentials|file|path|dir)$")
_STANDS_FOR_ANOTHER = r"\{env:[^{}]+\}|\{\w+\}|\$\w+|\$\{\w+(:?-)?\}"
_HARMLESS_VALUE = re.compile(
    rf"(bearer )?({_STANDS_FOR_ANOTHER})|true|false|none|null|\[\]|[0-9]{{0,4}}", re.IGNORECASE
)
# Any kind of quote, also escaped inside a string, and also around the first item of a list.
_OPENING = r"""(?:\[\s*+)?(?:"{3}\s*+|'{3}\s*+|\\*+["'])"""
# A name with its value, as JSON or Python writes it, as TOML or a shell does, or as a flag.
_NAMED_VALUE = re.compile(
    rf"""(?<![\w-])(?=(?P<name>[\w-]{{1,{_LONGEST_NAME}}}+)"""
    rf"""(?:\\*+["']\s*+:\s*+{_OPENING}|["']?[ \t]*+\+?=[ \t]*+(?:{_OPENING})?"""
    r"""|(?P<gap>[ \t]++["']?|",\s*+"))"""
    r"""(?P<value>(?i:bearer )?[^\s"'\\]{0,200}+))"""
)
_SECRET_VALUE = re.compile(
    r"\b(hf_|r8_|ghp_|github_pat_|dibsw?_)[A-Za-z0-9]{30}|\b(AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|[?&](X-Amz-Signature|X-Goog-Signature|Signature|sig)=[\w%+/-]{16}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY|discord(app)?\.com/api/webhooks/\d|hooks\.slack\.com/\w"
    rf"|://[^\s/:@\"]{{0,200}}:(?!({_STANDS_FOR_ANOTHER})@)[^\s/@\"]{{1,200}}@"
)


class Guest(NamedTuple):
    """A submitter other than the server's owner. A secret is theirs only if its file is."""

    unix_user: str | None

    def owns(self, file: os.stat_result) -> bool:
        return self.unix_user is not None and accounts.name_of(file.st_uid) == self.unix_user


class ConfigFolder:
    """The server's configs, which are for everyone unless they hold a secret.

    A file outside the folder is read with the submitter's rights.
    """

    def __init__(
        self,
        root: str,
        account: Account | None = None,
        guest: Guest | None = None,
        trusted: bool = True,
    ) -> None:
        self.root, self._account, self._guest, self._trusted = root, account, guest, trusted

    def snapshot(
        self, name: str, cwd: str, env: Mapping[str, str] | None
    ) -> tuple[str, dict[str, str]]:
        """Returns a config's canonical name and its files. Rules go by that name, not a path."""
        path = configs.find_named(self.root, name)
        true_name = configs.name_of(os.path.relpath(path, self.root))
        if true_name == ".":  # the root's own config.json
            true_name = "config"
        return true_name, configs.take_snapshot(path, cwd, env, self._read)

    def shown_values(self, name: str) -> dict[str, Any]:
        _, snapshot = self.snapshot(name, self.root, None)
        variables = read_variables(snapshot.get(configs.ENV_FILE, ""), None, configs.ENV_FILE)
        config = configs.TrainingConfig.of(snapshot, variables, f"the config {quote(name)}")
        shown: dict[str, Any] = _masked(config.values)
        return shown

    def _read(self, path: str) -> str | None:
        if self._account is None and self._trusted:
            text = configs.read_if_there(path)
            return None if text is None else self._shareable(text, path, os.stat(path))
        if inside := self._read_inside(path):
            return self._shareable(configs.decode_text(inside[0], path), path, inside[1])
        if self._account:
            raw = self._account.read(path, MAX_BODY_BYTES + 1)
        else:
            raw = public[0] if (public := _read_if(path, _is_public)) else None
        return None if raw is None else configs.decode_text(raw, path)

    def _shareable(self, text: str, path: str, file: os.stat_result) -> str:
        """Returns the text, unless it holds someone else's secret, which a job could print."""
        if self._guest and not self._guest.owns(file) and (secret := _find_secret(text)):
            raise Rejected(
                f"{quote(os.path.relpath(path, self.root))} holds a secret ({secret}), so only "
                "that file's owner may submit the config; to share it, have the secret come from "
                "each submitter's environment, as with HF_TOKEN or {env:NAME}"
            )
        return text

    def _read_inside(self, path: str) -> tuple[bytes, os.stat_result] | None:
        """Reads a file, with the server's rights, if it really lies in the folder."""
        if ".." in path.split("/") or not path.startswith(os.path.join(self.root, "")):
            return None
        root = os.path.realpath(self.root)
        return _read_if(path, lambda real, _mode: real.is_relative_to(root))


def site_variables(
    path: str, known: Mapping[str, str], guest: Guest | None
) -> tuple[dict[str, str], list[str]]:
    """Returns the variables of `config_env_file`, less someone else's secrets, and warnings."""
    text = configs.read_text(path)
    variables = read_variables(text, known, path)
    if guest is None or guest.owns(os.stat(path)):
        return variables, []
    # Read without the submitter's variables, since a secret that comes from those is theirs.
    own = read_variables(text, None, path)
    secrets = {text for name, text in own.items() if _is_secret(name, text) or _find_secret(text)}
    withheld = [
        name
        for name, value in variables.items()
        if any(secret in own[name] or secret in value for secret in secrets)
    ]
    warnings = []
    if lacking := [name for name in withheld if name not in known]:
        warnings.append(
            f"the job does not get {listing(lacking)} from config_env_file, whose secrets are its "
            "owner's; set your own where you submit"
        )
    return {k: v for k, v in variables.items() if k not in withheld}, warnings


def _is_public(path: Path, mode: int) -> bool:
    """Whether every account may read the file."""
    reachable = all(folder.stat().st_mode & stat.S_IXOTH for folder in path.parents)
    return reachable and bool(mode & stat.S_IROTH)


def _read_if(
    path: str, is_allowed: Callable[[Path, int], bool]
) -> tuple[bytes, os.stat_result] | None:
    """Returns the start and the status of a regular file whose real path and mode are allowed.

    It asks where the file is once it holds it, since a link can be swapped at any time.
    """
    with suppress(OSError, ValueError):
        held = os.open(path, os.O_PATH)
        try:
            handle, status = f"/proc/self/fd/{held}", os.fstat(held)
            real = Path(os.readlink(handle))
            if stat.S_ISREG(status.st_mode) and is_allowed(real, status.st_mode):
                with open(handle, "rb") as file:
                    return file.read(MAX_BODY_BYTES + 1), status
        finally:
            os.close(held)
    return None


def _find_secret(text: str) -> str | None:
    """Returns what to call the first secret in a file, or None if it has none.

    It searches the text and not the values, since a job is given the comments too.
    """
    for found in _NAMED_VALUE.finditer(text):
        name, value = found["name"], found["value"]
        is_option = name.startswith("--") and not value.startswith("-")
        if (is_option or not found["gap"]) and _is_secret(name, value):
            return name.lstrip("-")
    return "a token or a password" if _SECRET_VALUE.search(text) else None


def _masked(value: Any, name: str = "") -> Any:
    """Returns a config's values with `***` in place of each secret."""
    if isinstance(value, dict):
        return {key: _masked(item, key) for key, item in value.items()}
    if isinstance(value, list):
        # In a command, the word before a value names it.
        names = [name, *(w if str(w).startswith("--") else name for w in value)]
        return [_masked(item, before) for item, before in zip(value, names, strict=False)]
    if isinstance(value, str) and (_is_secret(name, value) or _find_secret(value)):
        return "***"
    return value


def _is_secret(name: str, value: str) -> bool:
    if not _names_a_secret(name[-_LONGEST_NAME:]):
        return False
    is_path = _NAME_OF_A_PATH.search(name.lower()) and value.startswith(("/", "~/", "./", "$"))
    return not (is_path or _HARMLESS_VALUE.fullmatch(value))


@lru_cache(maxsize=1024)
def _names_a_secret(name: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)
