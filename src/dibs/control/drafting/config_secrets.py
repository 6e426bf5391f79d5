"""Finds the secrets in a config's files, by their names and by the shapes of well-known ones."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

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
    rf"(bearer )?({_STANDS_FOR_ANOTHER})|true|false|none|null|\[\]|[0-9]{{0,4}}",
    re.IGNORECASE,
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


def find_secret(text: str) -> str | None:
    """Returns what to call the first secret in a file, or None if it has none.

    It searches the text and not the values, since a job is given the comments too.
    """
    for found in _NAMED_VALUE.finditer(text):
        name, value = found["name"], found["value"]
        is_option = name.startswith("--") and not value.startswith("-")
        if (is_option or not found["gap"]) and _is_secret(name, value):
            return name.lstrip("-")
    return "a token or a password" if _SECRET_VALUE.search(text) else None


def secrets_among(variables: Mapping[str, str]) -> set[str]:
    """Returns those of the variables' values that are secrets."""
    return {
        value for name, value in variables.items() if _is_secret(name, value) or find_secret(value)
    }


def masked(value: Any, name: str = "") -> Any:
    """Returns a config's values with `***` in place of each secret."""
    if isinstance(value, dict):
        return {key: masked(item, key) for key, item in value.items()}
    if isinstance(value, list):
        # In a command, the word before a value names it.
        names = [name, *(w if str(w).startswith("--") else name for w in value)]
        return [masked(item, before) for item, before in zip(value, names, strict=False)]
    if isinstance(value, str) and (_is_secret(name, value) or find_secret(value)):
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
