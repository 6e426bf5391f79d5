"""Keeps apart the output folders of a sweep's Hydra jobs, or warns that they may share one.

Hydra names a run's folder after the second in which it starts, so jobs that start together write
into one. Only an override on the command line can change that from outside. It is added where
nothing says that the program chooses its own folder, or reads its arguments itself.
"""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from dibs.client.surroundings import in_image
from dibs.model.text import quote, wire_to_os

# Hydra's default, with the job's id after it.
OWN_FOLDER = "hydra.run.dir=outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${oc.env:DIBS_JOB_ID}"

_MOST_BYTES, _MOST_CONFIGS = 2**20, 2000
_DECORATOR = re.compile(r"^[ \t]*@hydra\.main\(([^()]*)\)", re.MULTILINE)
_USES_HYDRA = re.compile(r"^[^#\n]*\bhydra\.main\(|^from hydra import .*\bmain\b", re.MULTILINE)
_DOES_MORE = re.compile(r"\b(argv|argparse|click|typer|fire|absl|ConfigStore|hydra_zen|RunDir)\b")
_CONFIG_PATH = re.compile(r"""config_path\s*=\s*(?:None|(["'])([^"']*)\1)\s*(?:,|$)""")
_CONFIGURES_HYDRA = re.compile(r"^[^#\n]*\bhydra\b(?![:\w.]*\})|@package +hydra", re.MULTILINE)
_LAUNCHER = re.compile(r"python[0-9.]*|torchrun|accelerate|uv|poetry|pixi|conda|mamba|micromamba")


def kept_apart(body: dict[str, Any], warn: Callable[[str], None]) -> dict[str, Any]:
    """Returns a sweep's submission, in which Hydra jobs get their own folders if that is safe."""
    if not (body.get("sweep") or body.get("array")) or in_image(body) or "cwd" not in body:
        return body
    words, is_line = _words_of(body)
    if inner := _words_in_shell_script(body, words):
        words, is_line = [*inner, *words], True
    # The server warns if a folder that the command names is the same for several jobs.
    if any(re.search(r"hydra\.(run|sweep)\.dir=", word) for word in words):
        return body
    for nth, path in _scripts_in(words, wire_to_os(body["cwd"])):
        if not _USES_HYDRA.search(source := _read(path)):
            continue
        before, arguments = words[:nth], words[nth + 1 :]
        if not is_line and _is_run_plainly(before, arguments) and _has_default_folder(path, source):
            warn("each job gets a folder of its own from Hydra: outputs/DATE/TIME-JOB_ID")
            return body | {"command": [*words[: nth + 1], OWN_FOLDER, *arguments]}
        override = OWN_FOLDER
        if {"-m", "--multirun"}.intersection(arguments):
            override = override.replace("run.dir=outputs", "sweep.dir=multirun")
        warn(
            f"{quote(words[nth])} uses Hydra, whose jobs share an output folder if they start in "
            f"one second, unless its config prevents that; to keep them apart, add '{override}'"
        )
        break
    return body


def _words_of(body: dict[str, Any]) -> tuple[list[str], bool]:
    """Returns a command's words, and whether they are those of a shell's line."""
    command = [word for word in body.get("command", ()) if isinstance(word, str)]
    if command and (body.get("shell") or command[-2:-1] in (["-c"], ["-lc"], ["-ec"])):
        with suppress(ValueError):
            return shlex.split(command[-1]), True
        return command[-1].split(), True
    return command, False


def _words_in_shell_script(body: dict[str, Any], words: Sequence[str]) -> list[str]:
    """Returns the words of the job's own script, or of the `.sh` file that its command runs."""
    text = body.get("script")
    if not isinstance(text, str):
        # After a Python file, such a name is only an argument.
        name = next((word for word in words if word.endswith((".sh", ".py"))), "")
        path = os.path.join(wire_to_os(body["cwd"]), wire_to_os(name))
        text = _read(path) if name.endswith(".sh") and os.path.isfile(path) else ""
    return re.findall(r"""[^\s"';&|()\0]+""", re.sub(r"(?<!\S)#.*", "", text))


def _scripts_in(words: Sequence[str], cwd: str) -> list[tuple[int, str]]:
    """Returns each word that names a Python file or module under `cwd`, with that file's path."""
    found = []
    for nth, word in enumerate(map(wire_to_os, words)):
        names = [word] if word.endswith(".py") else []
        if nth and words[nth - 1] in ("-m", "--module"):
            module = word.replace(".", "/")
            names = [f"{r}{module}{end}.py" for r in ("", "src/") for end in ("", "/__main__")]
        paths = (os.path.join(cwd, name) for name in names)
        found += [(nth, path) for path in islice(filter(os.path.isfile, paths), 1)]
    return found


def _is_run_plainly(before: Sequence[str], arguments: Sequence[str]) -> bool:
    """Whether the script is what runs, with no flag and no override that concerns Hydra itself."""
    is_program = not before or _LAUNCHER.fullmatch(os.path.basename(before[0]))
    is_argument = any(word.endswith(".py") for word in before) or "-m" in before[:-1]
    only_overrides = all(re.match(r"(?!hydra)(~|\+{0,2}\w[^=]*=)(?!hydra)", a) for a in arguments)
    return bool(is_program and not is_argument and only_overrides)


def _has_default_folder(script: str, source: str) -> bool:
    """Whether a script surely leaves its arguments and its output folder to Hydra."""
    decorators = _DECORATOR.findall(source)
    # With `version_base`, Hydra is recent enough to know `oc.env`.
    if len(decorators) != 1 or "version_base" not in decorators[0] or _DOES_MORE.search(source):
        return False
    if (stated := _CONFIG_PATH.search(decorators[0].strip())) is None:
        return False
    if stated[2] is None:
        # A config that has a name and no folder is made in Python, perhaps in another module.
        return "config_name" not in decorators[0]
    folder, count = os.path.join(os.path.dirname(os.path.realpath(script)), stated[2]), 0
    for root, folders, files in os.walk(folder, followlinks=True):
        # Each earlier run has left a copy of Hydra's own config in a hidden folder.
        folders[:] = [name for name in folders if not name.startswith(".") and name != "outputs"]
        configs = [os.path.join(root, name) for name in files if name.endswith((".yaml", ".yml"))]
        count += 1 + len(configs)
        if count > _MOST_CONFIGS or any(_CONFIGURES_HYDRA.search(_read(c)) for c in configs):
            return False
    return count > 0


def _read(path: str) -> str:
    with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read(_MOST_BYTES)
    return ""
