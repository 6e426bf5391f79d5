"""A script in place of a command, as in `dibs submit job.sh ARGS`."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import click

from dibs.cli.output import say
from dibs.client.connection import Connection
from dibs.client.surroundings import surroundings
from dibs.model.errors import Invalid
from dibs.model.scripts import MAX_SCRIPT_BYTES, SCRIPT_PLACEHOLDER, check_script
from dibs.model.text import os_to_wire, quote
from dibs.slurm.batch.script_text import read_file, text_of, to_wire

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh")
_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
_CONFIG_SUFFIXES = (".json", ".toml", ".env")
# These are compiled only when there is a script.
_HAS_DIRECTIVES = r"(?m)^[ \t]*#SBATCH\b"
_SPEAKS_SLURM = r"(?m)^[ \t]*#SBATCH\b|^#(PBS|BSUB) |\$\{?SLURM_|^[ \t]*srun "
_PLACEHOLDERS = {
    "j": "number",
    "J": "number",
    "A": "group_number",
    "a": "index",
    "x": "name",
    "u": "user",
    "N": "node",
}
_FILE_SYMBOL = rf"%[0-9]*([{''.join(_PLACEHOLDERS)}])"


class ScriptCall(NamedTuple):
    path: str
    text: str
    arguments: list[str]


def split_off_script(
    command: click.Command, args: list[str]
) -> tuple[list[str], ScriptCall | None]:
    """Returns dibs's own words, and the script if the first word that is no option names one.

    All that follows a script is its own, as with `sbatch`.
    """
    flags = {
        spelling: not each.is_flag
        for each in command.params
        if isinstance(each, click.Option)
        for spelling in (*each.opts, *each.secondary_opts)
    }
    at = 0
    while at < len(args) and args[at].startswith("-") and args[at] != "--":
        word = args[at]
        # Of short flags in one word, the first that takes a value takes the rest of the word.
        takers = [n for n, letter in enumerate(word) if flags.get(f"-{letter}")]
        is_open = flags.get(word) or (word[:2] != "--" and takers[:1] == [len(word) - 1])
        at += 2 if is_open else 1
    if at >= len(args) or {"--shell", "--script"} & {*args[:at]} or not (text := _script(args[at])):
        return args, None
    arguments = args[at + 1 :]
    if arguments[:1] == ["--"]:
        del arguments[0]
    elif own := [word for word in arguments if word.partition("=")[0] in flags]:
        say(f"{quote(own[0])} goes to the script; dibs's own options stand before it")
    return args[:at], ScriptCall(args[at], text, arguments)


def script_submission(
    connection: Connection, script: ScriptCall, own: dict[str, Any], portable: bool
) -> dict[str, Any]:
    """Returns the submission of a script, given the fields of the flags.

    Only a script that speaks Slurm becomes a job of that kind, since libraries change course when
    they see its variables.
    """
    if re.search(_SPEAKS_SLURM, script.text):
        from dibs.slurm.batch.overrides import submission_of

        body, remarks = submission_of(connection, *script, own, portable)
        say(*remarks)
        return body
    text = check_script(to_wire(script.text))
    command = [SCRIPT_PLACEHOLDER, *map(os_to_wire, script.arguments)]
    name = os_to_wire(os.path.basename(script.path))
    return surroundings() | {"script": text, "command": command, "name": name} | own


def remark_on_unread_directives(command: Sequence[str], script: str | None) -> None:
    """Says so if a command, such as `bash job.sh`, runs a script whose directives nobody reads."""
    is_run_by_shell = bool(command) and os.path.basename(command[0]) in _SHELLS
    words = [word for word in command[1:] if word[:1] != "-"] if is_run_by_shell else command
    for path in filter(None, (*words[:1], script)):
        if (text := _script(path)) and re.search(_HAS_DIRECTIVES, text):
            how = click.get_current_context().command_path
            say(
                f"the #SBATCH lines of {quote(path)} are ignored, since it is run as a command; "
                f"`{how} {path}` reads them"
            )
            return


def number_of(body: dict[str, Any], reply: dict[str, Any]) -> int | None:
    """Returns the number of a batch script's job or array, since Slurm's commands take no id."""
    if "runner" not in body or not reply["success"]:
        return None
    number: int | None = reply["group_number" if "array" in body or "sweep" in body else "number"]
    return number


def advice_on_option(unknown: str, words: Sequence[str]) -> str | None:
    """Returns advice if an option that dibs lacks is `sbatch`'s, and no command's own."""
    from dibs.slurm.batch.own_names import advice_on

    at = next((n for n, word in enumerate(words) if word.startswith(unknown)), 0)
    # A word that follows no option begins a command whose `--` was left out.
    pairs = pairwise(["", *words[:at]])
    in_command = any(word[:1] != "-" and before[:1] != "-" for before, word in pairs)
    return None if in_command else advice_on(unknown)


def remark_on_percent_signs(options: dict[str, Any]) -> None:
    """Says so if a file's name has Slurm's symbols, with which all jobs would share that file."""
    for option in ("output", "error"):
        if found := options[option] and re.search(_FILE_SYMBOL, options[option]):
            say(
                f"--{option} takes {found[0]} as it is, since only sbatch fills that in; "
                f"write {{{_PLACEHOLDERS[found[1]]}}}"
            )


def refuse_missing_script(word: str) -> None:
    """Raises if a word is named like a script and is none, so that it is not taken for a config."""
    if word.endswith(_SUFFIXES) and not os.path.isdir(word):
        text_of(read_file(word))


def _script(path: str) -> str:
    """Returns the text of a shell's script, or of any that has directives; otherwise nothing."""
    if path.endswith(_CONFIG_SUFFIXES) or not os.path.isfile(path):
        return ""
    if not (os.access(path, os.R_OK) and (path.endswith(_SUFFIXES) or _may_be_script(path))):
        return ""
    try:
        text = text_of(read_file(path))
    except Invalid:  # it is no text, and so no script
        return ""
    is_shells = text.startswith("#!") and any(
        os.path.basename(word) in _SHELLS for word in text[2:].partition("\n")[0].split()[:3]
    )
    return text if is_shells or path.endswith(_SUFFIXES) or re.search(_HAS_DIRECTIVES, text) else ""


def _may_be_script(path: str) -> bool:
    with open(path, "rb") as file:
        return b"#" in file.read(8) and os.path.getsize(path) <= MAX_SCRIPT_BYTES
