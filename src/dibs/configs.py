"""Training configs in SimpleTuner's layout: finding one, taking a snapshot, and reading it.

A snapshot maps file names to texts. The command line takes one of a config that it finds
itself, and the server takes one of a config under its root. A TOML config becomes JSON in it, and
one that is only variables has no `config.json`.
"""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from dibs.model.errors import Invalid, NotFound
from dibs.model.size_limits import MAX_BODY_BYTES, check_json_nesting
from dibs.model.text import check_name, quote

CONFIG_FILE = "config.json"
ENV_FILE = "config.env"
STANDARD_INPUT = "standard input"
_TOO_LARGE = "is nested too deeply, or holds too long a number"

# Keys that name a file which belongs in the snapshot.
_FILE_KEYS = ("data_backend_config", "lycoris_config")
_DEVICES_KEY = "accelerate_visible_devices"
# SimpleTuner's web UI and dibs read these, and the trainer refuses a config that has one.
_NOT_FOR_THE_TRAINER = (_DEVICES_KEY, "accelerate_strategy", "command")
# The values of these keys decide a job's GPUs, files and name when it is submitted.
KEYS_READ = frozenset(
    {*_FILE_KEYS, *_NOT_FOR_THE_TRAINER, "num_processes", "tracker_run_name", "_metadata"}
)
# The trainer looks for this beside a config that names no dataloader.
_DEFAULT_DATALOADER = "multidatabackend.json"
# A config's formats, in the order in which SimpleTuner prefers them.
_SUFFIXES = (".json", ".toml", ".env")
_PROCESSES_VARIABLE, _EXTRA_ARGS_VARIABLE = "TRAINING_NUM_PROCESSES", "TRAINER_EXTRA_ARGS"
# The keys that dibs itself reads, as a config of variables spells them.
_VARIABLES = {
    "data_backend_config": "DATALOADER_CONFIG",
    "lycoris_config": "LYCORIS_CONFIG",
    "tracker_run_name": "TRACKER_RUN_NAME",
    "output_dir": "OUTPUT_DIR",
    "push_to_hub": "PUSH_TO_HUB",
    "max_train_steps": "MAX_NUM_STEPS",
    "resume_from_checkpoint": "RESUME_CHECKPOINT",
    "checkpointing_steps": "CHECKPOINTING_STEPS",
    "checkpoint_step_interval": "CHECKPOINT_STEP_INTERVAL",
    "checkpoint_epoch_interval": "CHECKPOINT_EPOCH_INTERVAL",
}


class TrainingConfig:
    def __init__(self, text: str, source: str, variables: Mapping[str, str] | None = None) -> None:
        self._source = source
        check_json_nesting(text.encode(), source)
        try:
            document = json.loads(text.removeprefix("\ufeff"))
        except json.JSONDecodeError as error:
            if not text.strip():
                raise Invalid(f"{source} is empty") from None
            where = f"line {error.lineno}, column {error.colno}"
            before, after = error.doc[: error.pos], error.doc[error.pos :]
            if before.rstrip().endswith(",") and after[:1] in "]}":
                where += " (a comma may not come last)"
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
        self._variables = variables or {}

    @classmethod
    def of(
        cls, snapshot: dict[str, str], variables: Mapping[str, str], source: str
    ) -> "TrainingConfig":
        """Returns the config in a snapshot. `variables` are what its `config.env` sets."""
        if CONFIG_FILE in snapshot:
            return cls(snapshot[CONFIG_FILE], source, variables)
        values = {key: variables[name] for key, name in _VARIABLES.items() if name in variables}
        flags = f" {variables.get(_EXTRA_ARGS_VARIABLE, '')}".split(" --")[1:]
        for key, _, value in (flag.replace("=", " ", 1).partition(" ") for flag in flags):
            if key not in (*_FILE_KEYS, *_NOT_FOR_THE_TRAINER):
                values[key] = value.strip()
        return cls(json.dumps(values), source, variables)

    @property
    def gpus(self) -> int:
        counts = self._stated_counts()
        return counts[0] if counts else 1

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
        """The indices of the GPUs to run on; none if the config lists fewer than it needs."""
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
        """Returns the text, from the snapshot, of the file that a key names."""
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
        if len(set(counts := self._stated_counts())) > 1:
            found.append(
                f"num_processes is {counts[0]}, so the {_PROCESSES_VARIABLE}={counts[1]} of "
                f"{ENV_FILE} is ignored"
            )
        return found

    def render(
        self, snapshot: dict[str, str], folder: str, gpus: int, defaults: Mapping[str, Any]
    ) -> str:
        """Returns the job's `config.json`, with its number of GPUs and the copied files' paths."""
        updates: dict[str, Any] = {**defaults, **self._copies(snapshot, folder)}
        if gpus != self.gpus:
            updates["num_processes"] = gpus
        document = {
            key: value
            for key, value in self._as_written.items()
            if key.removeprefix("--") not in _NOT_FOR_THE_TRAINER
        }
        dashes = "--" if any(key.startswith("--") for key in document) else ""
        for key, value in updates.items():
            spellings = [spelling for spelling in (key, f"--{key}") if spelling in document]
            document.update(dict.fromkeys(spellings or [dashes + key], value))
        return json.dumps(document, indent=2) + "\n"

    def render_variables(
        self, snapshot: dict[str, str], folder: str, defaults: Mapping[str, Any]
    ) -> dict[str, str]:
        """Returns `render`'s changes as variables, for a config that is only variables."""
        found = {_VARIABLES[key]: path for key, path in self._copies(snapshot, folder).items()}
        if defaults:
            flags = [f"--{key}={json.dumps(value)}" for key, value in defaults.items()]
            own = self._variables.get(_EXTRA_ARGS_VARIABLE, "")
            found[_EXTRA_ARGS_VARIABLE] = " ".join([*flags, own]).strip()
        return found

    def _copies(self, snapshot: dict[str, str], folder: str) -> dict[str, str]:
        names = ((k, _snapshot_name(k, path, snapshot)) for k, path in self.named_files().items())
        return {key: os.path.join(folder, name) for key, name in names if name}

    def _stated_counts(self) -> list[int]:
        stated = {
            "num_processes": self.values.get("num_processes"),
            _PROCESSES_VARIABLE: self._variables.get(_PROCESSES_VARIABLE),
        }
        return [self._whole(key, value) for key, value in stated.items() if value not in (None, "")]

    def _whole(self, key: str, value: object) -> int:
        text = str(value).strip().removesuffix(".0")
        if not (text.isascii() and text.isdigit() and len(text) < 7):
            raise Invalid(f"{self._source}: {key} must hold whole numbers, not {quote(value)}")
        return int(text)


def find_named(root: str, name: str) -> str:
    """Returns the path of the config of that name, which may not lead out of the root."""
    check_name("the config name", name)
    real_root = os.path.realpath(root)

    def inside_root(path: str) -> bool:
        return os.path.commonpath([real_root, os.path.realpath(path)]) == real_root

    base = os.path.join(root, name)
    if not os.path.isabs(name) and ".." not in name.split("/") and inside_root(base):
        path = find_at(base)
        if path is None:
            raise NotFound(f"there is no config {quote(name)} in {root}")
        if inside_root(path):
            return path
    raise Invalid(f"the config name {quote(name)} leads out of the config folder")


def find_at(base: str) -> str | None:
    """Returns the first file of `BASE/config.json`, `BASE.json`, and the same as .toml and .env."""
    paths = (stem + end for end in _SUFFIXES for stem in (os.path.join(base, "config"), base))
    return next(filter(os.path.isfile, paths), None)


def name_of(path: str) -> str:
    """Returns a config's name: the base for which `find_at` finds its file."""
    stem = os.path.splitext(path)[0] if suffix_of(path) else path
    folder, name = os.path.split(stem)
    return folder or "." if name in ("config", ".env") else stem


def suffix_of(path: str) -> str | None:
    """Returns the suffix that gives a config's format, in lower case, or None if it has none."""
    return next(filter(path.lower().endswith, _SUFFIXES), None)


def read_if_there(path: str) -> str | None:
    return read_text(path) if os.path.isfile(path) else None


def take_snapshot(
    path: str,
    cwd: str,
    env: Mapping[str, str] | None,
    read: Callable[[str], str | None] = read_if_there,
) -> dict[str, str]:
    """Reads the config at `path` and the files that it names. Relative paths start at `cwd`."""
    folder = os.path.dirname(path)
    if (text := read(path)) is None:
        raise NotFound(f"there is no config at {quote(path)}")
    beside = None if os.path.basename(path) == ENV_FILE else read(os.path.join(folder, ENV_FILE))
    snapshot = {} if beside is None else {ENV_FILE: beside}
    variables: dict[str, str] = {}
    if (suffix := suffix_of(path)) == ".env":
        from dibs.model.env_files import read_variables

        # Each file is first read alone, so that a refusal has the right name and line.
        earlier = read_variables(beside or "", env, os.path.join(folder, ENV_FILE))
        if not read_variables(text, None if env is None else {**env, **earlier}, path):
            raise Invalid(f"{path} sets no variable")
        snapshot[ENV_FILE] = text if beside is None else f"{beside}\n{text}"
        variables = read_variables(snapshot[ENV_FILE], env, path)
    else:
        snapshot[CONFIG_FILE] = _toml_as_json(text, path) if suffix == ".toml" else text
    files = TrainingConfig.of(snapshot, variables, path).named_files()
    for key, named in files.items():
        for start in (cwd, folder, os.path.dirname(folder)):
            if (text := read(os.path.join(start, named))) is not None:
                snapshot[_free_name(key, named, snapshot)] = text
                break
    dataloader = os.path.join(folder, _DEFAULT_DATALOADER)
    if "data_backend_config" not in files and (text := read(dataloader)):
        snapshot.setdefault(_DEFAULT_DATALOADER, text)
    return snapshot


def read_text(path: str, most_bytes: int = MAX_BODY_BYTES) -> str:
    """Reads a text file, or standard input, of a limited size."""
    source = 0 if path == STANDARD_INPUT else path
    try:
        with open(source, "rb", closefd=source != 0) as file:
            raw = file.read(most_bytes + 1)
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from None
    return decode_text(raw, path, most_bytes)


def decode_text(raw: bytes, path: str, most_bytes: int = MAX_BODY_BYTES) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    if len(raw) > most_bytes:
        raise Invalid(f"{path} is larger than the limit of {most_bytes // 2**20} MiB")
    if raw.startswith(b"PK\x03\x04"):
        raise Invalid(f"{path} is a workbook or a zip file, and not text such as CSV, YAML or JSON")
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise Invalid(f"{path} is not UTF-8 text (line {line}); save it as UTF-8") from None


def parse_toml(text: str, path: str) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise Invalid(f"{path} is not valid TOML: {error}") from None
    except (RecursionError, ValueError):
        raise Invalid(f"{path} {_TOO_LARGE}") from None


def _toml_as_json(text: str, path: str) -> str:
    if not (document := parse_toml(text, path)):
        raise Invalid(f"{path} is empty")
    try:
        return json.dumps(document, indent=2, default=str)
    except (RecursionError, ValueError):  # dotted keys and hexadecimal pass the parser's limits
        raise Invalid(f"{path} {_TOO_LARGE}") from None


def _free_name(key: str, path: str, snapshot: dict[str, str]) -> str:
    name = os.path.basename(path)
    return f"{key}-{name}" if name in snapshot or name in (CONFIG_FILE, ENV_FILE) else name


def _snapshot_name(key: str, path: str, snapshot: dict[str, str]) -> str | None:
    base = os.path.basename(path)
    names = (name for name in (f"{key}-{base}", base) if name not in (CONFIG_FILE, ENV_FILE))
    return next((name for name in names if name in snapshot), None)
