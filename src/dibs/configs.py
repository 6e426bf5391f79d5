"""Training configs in SimpleTuner's layout: finding one, taking a snapshot, and reading it.

A snapshot maps file names to texts. The command line takes one of a config that it finds
itself, and the server takes one of a config under its root.
"""

import codecs
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

from dibs.model.errors import Invalid, NotFound
from dibs.model.limits import MAX_BODY_BYTES, check_json_nesting
from dibs.model.text import check_name, quote

CONFIG_FILE = "config.json"
ENV_FILE = "config.env"
STANDARD_INPUT = "standard input"

# Keys that name a file which belongs in the snapshot.
_FILE_KEYS = ("data_backend_config", "lycoris_config")
_DEVICES_KEY = "accelerate_visible_devices"


class TrainingConfig:
    def __init__(self, text: str, source: str) -> None:
        self._source = source
        check_json_nesting(text.encode(), source)
        try:
            document = json.loads(text.removeprefix("\ufeff"))
        except json.JSONDecodeError as error:
            if not text.strip():
                raise Invalid(f"{source} is empty") from None
            where = f"line {error.lineno}, column {error.colno}"
            if text[: error.pos].rstrip().endswith(","):
                where += " (a comma may not come last)" * (text[error.pos : error.pos + 1] in "]}")
            raise Invalid(f"{source} is not valid JSON: {error.msg} at {where}") from None
        except ValueError:
            raise Invalid(f"{source} holds a number that is too long") from None
        if isinstance(document, dict) and "_metadata" in document:
            del document["_metadata"]
            document = document.get("config", document)
        if not isinstance(document, dict):
            raise Invalid(f"{source} must hold a JSON object")
        try:
            json.dumps(document, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise Invalid(f"{source} holds half of a \\u surrogate pair") from None
        self._as_written: dict[str, Any] = document
        self.values = {key.removeprefix("--"): value for key, value in document.items()}

    @property
    def gpus(self) -> int:
        value = self.values.get("num_processes")
        return 1 if value in (None, "") else self._whole("num_processes", value)

    @property
    def listed_devices(self) -> list[int]:
        value = self.values.get(_DEVICES_KEY)
        if value is None:
            return []
        items = value if isinstance(value, list) else str(value).strip("[] ").split(",")
        indices = (self._whole(_DEVICES_KEY, item) for item in items if str(item).strip())
        return list(dict.fromkeys(indices))

    @property
    def devices(self) -> tuple[int, ...]:
        """The indices to run on. Too few are ignored."""
        listed = self.listed_devices
        return tuple(listed[: self.gpus]) if len(listed) >= self.gpus else ()

    @property
    def run_name(self) -> str | None:
        value = self.values.get("tracker_run_name")
        return None if value in (None, "") else check_name("tracker_run_name", str(value))

    @property
    def command(self) -> list[str] | None:
        value = self.values.get("command")
        if value is None:
            return None
        if not (isinstance(value, list) and value and all(isinstance(v, str) for v in value)):
            raise Invalid(f'{self._source}: command must be a list of strings, like ["ls", "-l"]')
        return value

    def named_files(self) -> dict[str, str]:
        values = ((key, self.values.get(key)) for key in _FILE_KEYS)
        return {key: path for key, path in values if path and isinstance(path, str)}

    def text_of(self, key: str, snapshot: dict[str, str]) -> str | None:
        """The file that the key names, as the snapshot has it."""
        path = self.named_files().get(key)
        name = path and _snapshot_name(key, path, snapshot)
        return snapshot[name] if name else None

    def warnings(self, snapshot: dict[str, str]) -> list[str]:
        found = [
            f"{key} names {quote(path)}, which was not found, so it is not in the snapshot"
            for key, path in self.named_files().items()
            if _snapshot_name(key, path, snapshot) is None
        ]
        if 0 < len(self.listed_devices) < self.gpus:
            found.append(f"{_DEVICES_KEY} names fewer GPUs than num_processes, so it is ignored")
        return found

    def render(self, snapshot: dict[str, str], folder: str, gpus: Sequence[str]) -> str:
        """The config as its job gets it: with the GPUs granted, and the snapshot's files."""
        granted: str | list[int] = ",".join(gpus)
        if all(map(str.isdigit, gpus)) and not isinstance(self.values.get(_DEVICES_KEY), str):
            granted = [int(gpu) for gpu in gpus]
        updates: dict[str, Any] = {_DEVICES_KEY: granted}
        if len(gpus) != self.gpus:
            updates["num_processes"] = len(gpus)
        for key, path in self.named_files().items():
            if name := _snapshot_name(key, path, snapshot):
                updates[key] = os.path.join(folder, name)
        document = dict(self._as_written)
        dashes = "--" if any(key.startswith("--") for key in document) else ""
        for key, value in updates.items():
            spellings = [spelling for spelling in (key, f"--{key}") if spelling in document]
            document.update(dict.fromkeys(spellings or [dashes + key], value))
        return json.dumps(document, indent=2) + "\n"

    def _whole(self, key: str, value: object) -> int:
        text = str(value).strip().removesuffix(".0")
        if not (text.isascii() and text.isdigit() and len(text) < 7):
            raise Invalid(f"{self._source}: {key} must hold whole numbers, not {quote(value)}")
        return int(text)


def find_named(root: str, name: str) -> str:
    """The path of `ROOT/NAME/config.json`, else of `ROOT/NAME.json`."""
    check_name("the config name", name)
    real_root = os.path.realpath(root)

    def inside_root(path: str) -> bool:
        return os.path.commonpath([real_root, os.path.realpath(path)]) == real_root

    base = os.path.join(root, name)
    if not os.path.isabs(name) and ".." not in name.split("/") and inside_root(base):
        path = find_at(base, name)
        if path is None:
            raise NotFound(f"there is no config {quote(name)} in {root}")
        if inside_root(path):
            return path
    raise Invalid(f"the config name {quote(name)} leads out of the config folder")


def find_at(base: str, name: str) -> str | None:
    for path in (os.path.join(base, CONFIG_FILE), f"{base}.json"):
        if os.path.isfile(path):
            return path
    for suffix in (".toml", ".env"):
        for path in (os.path.join(base, f"config{suffix}"), base + suffix):
            if os.path.isfile(path):
                raise _not_json(name, suffix)
    return None


def read_if_there(path: str) -> str | None:
    return read_text(path) if os.path.isfile(path) else None


def take_snapshot(
    path: str, cwd: str, read: Callable[[str], str | None] = read_if_there
) -> dict[str, str]:
    """The config at `path` and the files that go with it. Its relative paths start at `cwd`."""
    if path.endswith((".toml", ".env")):
        raise _not_json(path, os.path.splitext(path)[1])
    folder = os.path.dirname(path)
    if (text := read(path)) is None:
        raise NotFound(f"there is no config at {quote(path)}")
    snapshot = {CONFIG_FILE: text}
    if (text := read(os.path.join(folder, ENV_FILE))) is not None:
        snapshot[ENV_FILE] = text
    for key, named in TrainingConfig(snapshot[CONFIG_FILE], path).named_files().items():
        for start in (cwd, folder, os.path.dirname(folder)):
            if (text := read(os.path.join(start, named))) is not None:
                snapshot[_free_name(key, named, snapshot)] = text
                break
    return snapshot


def read_text(path: str, most_bytes: int = MAX_BODY_BYTES) -> str:
    """A text file, however an editor saved it."""
    source = 0 if path == STANDARD_INPUT else path
    try:
        with open(source, "rb", closefd=source != 0) as file:
            raw = file.read(most_bytes + 1)
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from None
    return decode_text(raw, path, most_bytes)


def decode_text(raw: bytes, path: str, most_bytes: int = MAX_BODY_BYTES) -> str:
    if len(raw) > most_bytes:
        raise Invalid(f"{path} is larger than the limit of {most_bytes // 2**20} MiB")
    if raw.startswith(b"PK\x03\x04"):
        raise Invalid(f"{path} is a workbook or a zip file, and not text such as CSV, YAML or JSON")
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise Invalid(f"{path} is not UTF-8 text (line {line}); save it as UTF-8") from None


def _not_json(name: str, suffix: str) -> Invalid:
    kind = "TOML" if suffix == ".toml" else "only a .env file"
    return Invalid(f"the config {quote(name)} is {kind}, and dibs reads JSON configs; convert it")


def _free_name(key: str, path: str, snapshot: dict[str, str]) -> str:
    name = os.path.basename(path)
    return f"{key}-{name}" if name in snapshot or name == ENV_FILE else name


def _snapshot_name(key: str, path: str, snapshot: dict[str, str]) -> str | None:
    base = os.path.basename(path)
    names = (name for name in (f"{key}-{base}", base) if name not in (CONFIG_FILE, ENV_FILE))
    return next((name for name in names if name in snapshot), None)
