"""YAML or JSON as a tree that remembers its lines.

Scalars stay text until someone says what they should be, so that a queue can be called `01` and
`1e3` can be a quantity. The parser's events are used directly, so limits hold before any recursion.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import yaml

from dibs.model.errors import Invalid
from dibs.model.size_limits import MAX_NESTING, MAX_YAML_NODES
from dibs.model.text import did_you_mean, quote

_NULLS = ("", "~", "null", "Null", "NULL")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_JSON_ESCAPE = re.compile(r"\\\\|(\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})")


class Field:
    """A value in a document, with the line that it stands on."""

    __slots__ = ("height", "key", "line", "size", "source", "value")

    def __init__(
        self, value: "dict[str, Field] | list[Field] | str | None", source: str, line: int
    ):
        self.value, self.source, self.line = value, source, line
        self.key = ""  # what it is called in messages
        self.size, self.height = 1, 0  # its nodes and levels, with aliases expanded

    def error(self, message: str) -> Invalid:
        """Returns an error that names the field's file and line, if its text came from a file."""
        return Invalid(f"{self.source}, line {self.line}: {message}" if self.source else message)

    @contextmanager
    def blamed(self, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except Invalid as error:
            raise self.error(f"{prefix}{self.key}: {error}") from None

    def mapping(self, known: Collection[str] | None = None) -> dict[str, "Field"]:
        """Returns a mapping's entries that are not null. Refuses keys that are not `known`."""
        if not isinstance(self.value, dict | None):
            raise self._wrong_kind("a mapping of names to values")
        entries = self.value or {}
        for key, field in entries.items():
            if known is not None and key not in known:
                hint = did_you_mean(key, known) or f"; it takes {', '.join(known)}"
                raise field.error(f"{self.key or 'this'} has no field {quote(key)}{hint}")
        return {key: field for key, field in entries.items() if field.value is not None}

    def items(self) -> list["Field"]:
        if not isinstance(self.value, list | None):
            raise self._wrong_kind("a list")
        return self.value or []

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self._wrong_kind("a single value")
        return self.value

    def texts(self) -> dict[str, str]:
        return {key: field.text() for key, field in self.mapping().items()}

    def whole(self, least: int, most: int) -> int:
        match = re.fullmatch(r"([+-]?[0-9]{1,19})(\.0*)?", self.text().strip())
        if not match or not least <= int(match[1]) <= most:
            raise self._wrong_kind(f"a whole number from {least} to {most}")
        return int(match[1])

    def switch(self) -> bool:
        if (word := self.text().strip().lower()) not in _SWITCHES:
            raise self._wrong_kind("true or false")
        return _SWITCHES[word]

    def plain(self) -> object:
        if isinstance(self.value, dict):
            return {key: field.plain() for key, field in self.value.items()}
        if isinstance(self.value, list):
            return [field.plain() for field in self.value]
        text = self.value or ""
        return int(text) if re.fullmatch("0|[1-9][0-9]{0,9}", text) else self.value

    def _wrong_kind(self, wanted: str) -> Invalid:
        kinds = {dict: "a mapping", list: "a list", type(None): "nothing"}
        found = kinds.get(type(self.value)) or quote(self.value)
        return self.error(f"{self.key or 'this'} must be {wanted}, not {found}")


def read_documents(text: str, source: str) -> list[Field]:
    """Parses YAML or JSON into its documents, leaving out empty ones."""
    # Files that were joined with `cat` keep each one's byte-order mark.
    text = re.sub("(?m)^\ufeff", "", text)
    if text.lstrip().startswith(("{", "[")):
        text = _JSON_ESCAPE.sub(_as_yaml_escape, text)
    builder = _Builder(source)
    try:
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            builder.take(event)
    except yaml.YAMLError as error:
        raise _describe(error, text, source) from None
    return [document for document in builder.documents if document.value is not None]


def _as_yaml_escape(escape: re.Match[str]) -> str:
    """Rewrites JSON's escaped surrogate pair, as of an emoji, which YAML would refuse."""
    if escape[1] is None:
        return escape[0]
    character = json.loads(f'"{escape[1]}"')
    return f"\\U{ord(character):08x}"


class _Open:
    """A list or mapping whose end has not come yet."""

    def __init__(self, field: Field, anchor: str | None) -> None:
        self.field, self.anchor = field, anchor
        self.key: Field | None = None


class _Builder:
    def __init__(self, source: str) -> None:
        self._source = source
        self.documents: list[Field] = []
        self._open: list[_Open] = []
        self._anchors: dict[str, Field] = {}
        self._from_aliases = 0

    def take(self, event: "yaml.Event") -> None:
        line = event.start_mark.line + 1 if event.start_mark else 0
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value in _NULLS
            self._add(Field(None if is_null else event.value, self._source, line), event.anchor)
        elif isinstance(event, yaml.CollectionStartEvent):
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            field = Field({} if is_mapping else [], self._source, line)
            self._check_depth(field, 1)
            self._open.append(_Open(field, event.anchor))
        elif isinstance(event, yaml.CollectionEndEvent):
            done = self._open.pop()
            done.field.height += 1
            self._add(done.field, done.anchor)
        elif isinstance(event, yaml.AliasEvent):
            self._add(self._alias(event.anchor or "", line), None)

    def _alias(self, anchor: str, line: int) -> Field:
        field = Field(None, self._source, line)
        if (original := self._anchors.get(anchor)) is None:
            raise field.error(f"the alias {quote('*' + anchor)} names no finished anchor")
        field.value, field.size, field.height = original.value, original.size, original.height
        self._from_aliases += field.size
        if self._from_aliases > MAX_YAML_NODES:
            raise field.error(f"its aliases expand past the limit of {MAX_YAML_NODES:,} nodes")
        self._check_depth(field, field.height)
        return field

    def _check_depth(self, field: Field, height: int) -> None:
        if len(self._open) + height > MAX_NESTING:
            raise field.error(f"it is nested deeper than the limit of {MAX_NESTING} levels")

    def _add(self, field: Field, anchor: str | None) -> None:
        if anchor:
            self._anchors[anchor] = field
        if not self._open:
            self.documents.append(field)
            return
        top = self._open[-1]
        parent = top.field
        parent.size, parent.height = parent.size + field.size, max(parent.height, field.height)
        if isinstance(parent.value, list):
            field.key = "an item"
            parent.value.append(field)
        elif top.key is None:
            if isinstance(field.value, dict | list):
                at = yaml.Mark(self._source, 0, field.line - 1, 0, None, 0)
                raise yaml.MarkedYAMLError(problem="a key must be a single value", problem_mark=at)
            top.key = field
        elif isinstance(parent.value, dict):
            field.key, field.line, top.key = str(top.key.value), top.key.line, None
            _set(parent.value, field)


def _set(entries: dict[str, Field], field: Field) -> None:
    if field.key == "<<":
        for merged in field.value if isinstance(field.value, list) else [field]:
            for key, inherited in merged.mapping().items():
                copy = _Merged(inherited.value, inherited.source, inherited.line)
                entries.setdefault(key, copy).key = key
    elif field.key in entries and not isinstance(entries[field.key], _Merged):
        hint = "; is a --- missing between two documents?" if field.key == "apiVersion" else ""
        raise field.error(
            f"{quote(field.key)} is stated twice (first on line {entries[field.key].line}){hint}"
        )
    else:
        entries[field.key] = field


class _Merged(Field):
    """A field that was merged in by `<<`, so that a key of the mapping's own may replace it."""


def _describe(error: Exception, text: str, source: str) -> Invalid:
    line, cause = 1, str(error).splitlines()[0] if str(error) else ""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        line, cause = error.problem_mark.line + 1, f"{error.problem} {error.context or ''}".strip()
    elif isinstance(error, yaml.reader.ReaderError):
        line = text.encode().count(b"\n", 0, error.position) + 1
    written = "".join(text.splitlines()[line - 1 : line])
    if "{{" in written:
        cause = "it is an unrendered Go or Helm template; render it first"
    elif "\t" in written[: len(written) - len(written.lstrip())]:
        cause = "YAML is indented with spaces, and this line has a tab"
    elif "\u00a0" in "".join(text.splitlines()[max(0, line - 2) : line]):
        cause = "it or the line before has a no-break space, as text copied from a web page may"
    else:
        cause = f"not valid YAML or JSON: {cause}"
    return Invalid(f"{source}, line {line}: {cause}")
