"""Fills a sweep's values into text. All other braces stay as they are."""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence

from dibs.model.errors import Invalid

NAME = r"[A-Za-z_][A-Za-z0-9_.-]*"
# `{{lr}}` stands for `{lr}`, and `${lr}` is a shell's variable.
_PLACEHOLDER = re.compile(rf"\{{(?P<literal>\{{{NAME}\}})\}}|(?<!\$)\{{(?P<name>{NAME})\}}")
_FORMAT = re.compile(rf"(?<![${{])\{{({NAME})[:!][^{{}}\s]{{1,16}}\}}")
_SHELL_SYNTAX = re.compile(r"""\\.|\$\(|['"()`]""", re.DOTALL)


def names_in(texts: Iterable[str]) -> list[str]:
    """Returns the name of each placeholder in the texts, once for each use."""
    return [m["name"] for text in texts for m in _PLACEHOLDER.finditer(text) if m["name"]]


def formats_in(texts: Iterable[str]) -> list[tuple[str, str]]:
    """Returns each placeholder with a Python format, like `{index:03d}`, and its name."""
    return [(m[0], m[1]) for text in texts for m in _FORMAT.finditer(text)]


def refuse_port_name(swept: Iterable[str]) -> None:
    """Refuses a sweep's own `{port}` in a job that is given a port."""
    if "port" in swept:
        raise Invalid("sweep: the name port is taken by --port; call it something else")


def fill(text: str, values: Mapping[str, str]) -> str:
    return _fill(text, values, lambda value, _: value)


def fill_json(text: str, values: Mapping[str, str]) -> str:
    """Fills values into JSON, escaped for a string, the only place that a placeholder can be."""
    return _fill(text, values, lambda value, _: json.dumps(value, ensure_ascii=False)[1:-1])


def fill_shell(line: str, values: Mapping[str, str]) -> str:
    """Fills values into a shell's line, each quoted so that it stays one piece of text."""
    return _fill(line, values, lambda value, at: quoted_at(line, value, at))


def quoted_at(line: str, value: str, at: int) -> str:
    """Returns the value as a shell must be given it at that place in the line."""
    inside = _open_quote(line[:at])
    if inside == '"':
        return re.sub(r'["$`\\]', r"\\\g<0>", value)
    return value.replace("'", "'\\''") if inside == "'" else shlex.quote(value)


def _fill(text: str, values: Mapping[str, str], escape: Callable[[str, int], str]) -> str:
    def filled(match: re.Match[str]) -> str:
        if literal := match["literal"]:
            return literal if literal[1:-1] in values else match[0]
        value = values.get(match["name"])
        return match[0] if value is None else escape(value, match.start())

    return _PLACEHOLDER.sub(filled, text) if "{" in text else text


def _open_quote(line: str) -> str:
    """Returns the innermost quote or bracket that is open at the end of the line."""
    stack, at = [""], 0
    while found := _SHELL_SYNTAX.search(line, at):
        mark, at = found[0], found.end()
        if mark == "'" and stack[-1] != '"':
            if not (at := line.find("'", at) + 1):
                return "'"
        elif (stack[-1], mark) in (('"', '"'), ("`", "`"), ("(", ")")):
            stack.pop()
        elif mark in ('"', "`", "$(") or (mark == "(" and stack[-1] != '"'):
            stack.append(mark[-1])
    return stack[-1]


# Holds a path's place in an argument, which cannot have a NUL of its own.
MARK = "\0"


def is_script(command: Sequence[str], nth: int) -> bool:
    """Whether that word of a command is the line of `sh -c`, or of a shell like it."""
    if nth < 2 or not re.fullmatch("-[a-z]*c", command[nth - 1]):
        return False
    return any(os.path.basename(word) in ("sh", "bash", "dash", "zsh") for word in command[:nth])


def with_path(text: str, path: str, for_shell: bool) -> str:
    """Returns the text with the path at each `MARK`, quoted for a shell if one will read it."""
    if not for_shell:
        return text.replace(MARK, path)
    return re.sub(MARK, lambda found: quoted_at(text, path, found.start()), text)


def marked(text: str, path: str, for_shell: bool) -> str:
    """Returns the text with a `MARK` wherever `with_path` may have put the path."""
    quoted = (quoted_at(start, path, 1) for start in " '\"")
    for written in (*quoted, path) if for_shell else (path,):
        text = text.replace(written, MARK)
    return text
