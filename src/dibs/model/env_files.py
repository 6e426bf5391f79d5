"""Reads variables from files such as `config.env`, as a shell would, and runs nothing.

The dotenv libraries skip what they cannot read, and differ from a shell in quotes and escapes.
"""

import re
from collections.abc import Mapping
from typing import NoReturn

from dibs.model.errors import Invalid
from dibs.model.size_limits import MAX_BODY_BYTES

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_IGNORED = re.compile(r"(?:[ \t\n]+|#.*)*")
_ASSIGNMENT = re.compile(rf"(?:export[ \t]+)?({_NAME})[ \t]*(\+?)=(?:[ \t]++(?![#\n]))?")
_LINE_END = re.compile(r";?(?:[ \t]++#.*|[ \t]*+)(?=\n)")
_EXPORT = re.compile(rf"export[ \t]+({_NAME}){_LINE_END.pattern}")
_SPACES = re.compile(r"[ \t]+")
_PLAIN = re.compile(r"""[^\s'"\\$`;&|<>()~]+""")
_PLAIN_IN_QUOTES = re.compile(r'[^"\\$`]+')
_PLAIN_IN_BRACES = re.compile(r"""[^'"\\$`}~\n]+""")
_HOME = re.compile(r"~(?=[/:; \t\n])")
_VARIABLE = re.compile(rf"\$(?:({_NAME})|\{{({_NAME})\}})")
_WITH_FALLBACK = re.compile(rf"\$\{{({_NAME})(:?)([-+])")
_SHELLS_OWN = re.compile(r"\$[0-9{\[$?!#@*-]")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_DEEPEST = 16


def read_variables(text: str, known: Mapping[str, str] | None, source: str) -> dict[str, str]:
    """Returns what the `NAME=value` lines set. Any other line is refused, by its number.

    `$NAME` stands for an earlier line's value, or else for that in `known`. Without `known`, it
    stays as written.
    """
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    return _Parser(text + "\n", known, source).variables()


class _Parser:
    def __init__(self, text: str, known: Mapping[str, str] | None, source: str) -> None:
        self._text, self._source, self._at = text, source, 0
        self._scope, self._knows_all = dict(known or {}), known is not None
        self._room = MAX_BODY_BYTES
        self._start, self._value_start, self._name = 0, 0, ""  # of the line that is being read

    def variables(self) -> dict[str, str]:
        found: dict[str, str] = {}
        while self._take(_IGNORED) and self._at < len(self._text):
            self._start, self._name = self._at, ""
            if assignment := self._take(_ASSIGNMENT):
                self._name = name = assignment[1]
                self._value_start = self._at
                value = self._value()
                if assignment[2]:  # NAME+=--flag, which SimpleTuner reads as one more flag
                    gap = " " if value.startswith("-") else ""
                    value = self._counted(self._scope.get(name, "")) + gap + value
                found[name] = self._scope[name] = value
            elif not (export := self._take(_EXPORT)):
                self._refuse("it is not NAME=value, and no shell runs this file")
            elif self._knows_all and export[1] not in self._scope:
                self._refuse("it exports a variable that has no value")
        return found

    def _value(self) -> str:
        parts: list[str] = []
        has_quotes = has_spaces = False
        while not self._take(_LINE_END):
            char = self._text[self._at]
            if spaces := self._take(_SPACES):
                if _ASSIGNMENT.match(self._text, self._at):
                    self._refuse("is followed by another assignment; give each its own line")
                has_spaces = True
                parts.append(spaces[0])
            elif char in "'\"":
                if parts and parts[0].startswith(("{", "[")) and not has_quotes:
                    self._refuse("would lose its quotes; put all of it in single quotes")
                has_quotes, quoted = True, self._quoted(is_used=True, depth=0)
                if parts and "\n" in quoted:
                    self._refuse("has a quote that is not closed on its line")
                parts.append(quoted)
            elif char in ";&|<>()":
                self._refuse(f"has a {char} outside quotes, which only a shell could act on")
            elif char.isspace():
                self._refuse("has an unusual space, such as a no-break one, outside quotes")
            elif char in _CURLY_QUOTES and not parts:
                self._refuse("starts with a curly quote; write a straight one")
            else:
                parts.append(self._unquoted(_PLAIN, is_used=True, depth=0))
        if has_quotes and has_spaces:
            self._refuse("has a space outside its quotes; put all of it in one pair")
        return "".join(parts)

    def _unquoted(self, plain: re.Pattern[str], is_used: bool, depth: int) -> str:
        """Reads one piece of a value that is outside quotes."""
        if found := self._take(plain):
            return found[0]
        char, following = self._text[self._at], self._text[self._at + 1]
        if char == "\\":
            if following.isalnum() or self._at + 2 == len(self._text):
                self._refuse("has a backslash that a shell would drop; put it in single quotes")
            self._at += 2
            return following.strip("\n")
        if char != "~":
            if char == "$" and following in "'\"":
                self._refuse("has $ before a quote, which only a shell could read")
            return self._expansion(is_used, depth, in_quotes=False)
        before = self._text[self._at - 2 : self._at]
        if not (self._at == self._value_start or (before[1] == ":" and before[0] != "\\")):
            self._at += 1
            return char
        if depth and following == "}":
            self._at += 1
        elif not self._take(_HOME):
            self._refuse("names a home folder with ~; write out its path, or put it in quotes")
        return self._look_up("HOME", is_used)

    def _quoted(self, is_used: bool, depth: int) -> str:
        mark, parts = self._text[self._at], list[str]()
        self._at += 1
        if mark == "'" and (end := self._text.find("'", self._at)) >= 0:
            start, self._at = self._at, end + 1
            return self._text[start:end]
        while mark == '"' and self._at < len(self._text):
            if self._text[self._at] == '"':
                self._at += 1
                return "".join(parts)
            if found := self._take(_PLAIN_IN_QUOTES):
                parts.append(found[0])
            elif (pair := self._text[self._at : self._at + 2])[0] == "\\":
                self._at += 2
                parts.append(pair[1].strip("\n") if pair[1] in '"\\$`\n' else pair)
            else:
                parts.append(self._expansion(is_used, depth, in_quotes=True))
        return self._refuse("has a quote that is never closed")

    def _expansion(self, is_used: bool, depth: int, in_quotes: bool) -> str:
        """Reads what starts with `$` or a backquote. An unused fallback may name anything."""
        if self._text.startswith(("$(", "`"), self._at):
            self._refuse("needs a shell to run $(...) or `...`; write out the result")
        if found := self._take(_VARIABLE):
            return self._look_up(found[1] or found[2], is_used)
        if depth < _DEEPEST and (found := self._take(_WITH_FALLBACK)):
            name, colon, sign = found.groups()
            is_set = bool(self._scope.get(name)) if colon else name in self._scope
            if is_set == (sign == "+"):
                return self._fallback(is_used, depth + 1, in_quotes)
            self._fallback(False, depth + 1, in_quotes)
            return self._counted(self._scope.get(name, ""))
        if _SHELLS_OWN.match(self._text, self._at):
            self._refuse(
                "has a $ that only a shell could read; dibs reads $NAME, ${NAME}, ${NAME:-x} and "
                "${NAME:+x}, and single quotes keep a $ as it is"
            )
        self._at += 1
        return "$"

    def _fallback(self, is_used: bool, depth: int, in_quotes: bool) -> str:
        """Reads the `x}` of `${NAME:-x}`."""
        parts, self._value_start = [], self._at
        while (char := self._text[self._at]) != "}":
            if char == "\n":
                self._refuse("has a ${ that is not closed on its line")
            if in_quotes and char in "'\\~":
                self._refuse(f"has a {char} in a quoted ${{...}}, which shells read differently")
            if char in "'\"":
                parts.append(self._quoted(is_used, depth))
            else:
                parts.append(self._unquoted(_PLAIN_IN_BRACES, is_used, depth))
        self._at += 1
        return "".join(parts)

    def _look_up(self, name: str, is_used: bool) -> str:
        # A line may add to its own variable, as in PYTHONPATH=src:$PYTHONPATH, set or not.
        if name in self._scope or name == self._name or not is_used:
            return self._counted(self._scope.get(name, ""))
        if not self._knows_all:
            return f"${name}"
        # A name in small letters may well be the rest of a password.
        shown = name if name.isupper() else "NAME"
        return self._refuse(
            f"uses {f'${name}' if name.isupper() else 'a variable'}, which is not set; set it, or "
            f"write ${{{shown}:-}} if it may be empty"
        )

    def _counted(self, value: str) -> str:
        """Returns an expanded value, after counting it against the limit on all expansions."""
        self._room -= len(value)
        if self._room < 0:
            self._refuse("brings the variables to more than the limit of 1 MiB")
        return value

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _refuse(self, cause: str) -> NoReturn:
        """Raises Invalid with the line's number. Its text may be secret, so it is not shown."""
        line = self._text.count("\n", 0, self._start) + 1
        subject = f"the value of {self._name[:80]} " if self._name else ""
        raise Invalid(f"{self._source}, line {line}: {subject}{cause}")
