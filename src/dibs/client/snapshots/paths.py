"""Points the paths in a job's command and variables at its snapshot.

A path to code or to a file that was copied goes to the copy. One to an output, to what git ignores
or to nothing stays with the original, where its owner will look for the results.
"""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, product

from dibs.client.checkout import git
from dibs.client.snapshots.scan import TreeCopy
from dibs.model.placeholders import MARK, fill, is_script, names_in, quoted_at, with_path
from dibs.snapshots.manifest import is_within

_NAMES_AN_OUTPUT = re.compile(
    r"(^|[-_.])(o|out(put)?s?|save|logs?|logging|dest|dst|results?|export|cache|checkpoints?|ckpt"
    r"|work|run)([-_.]?(dir|directory|folder|file|path|root|to|prefix|json|csv))?$",
    re.IGNORECASE,
)
# What stands before a path in a line: a redirection, or the name of an option or a variable.
_BEFORE_A_PATH = re.compile(
    r"""(?:(?P<writes>>|\btee(?:\ -a)?\ |\bmkdir(?:\ -p)?\ )|(?P<name>[\w.-]+)(?:=|["']:)"""
    r"""|(?<![\w-])(?P<option>-[\w.-]+))\s*["']?$"""
)
_REST = r"""(?P<rest>(?:/[^\s'"`;&|<>(),:=\]\\]*)?)(?![\w.+~-])"""
_START = r"(?:(?<![\w./~}$-])|(?<=(?<![\w-])-[A-Za-z]))"
_UPWARDS = re.compile(rf"(?<![\w./~}}$-])(?:\./)?\.\.(?=/){_REST}")
_AFTER_FIRST_CD = re.compile(r"\b(?:cd|pushd)\s+\S+")
_SOURCE_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml")
# These variables say where the submitter is, and not what the job reads.
_OF_THE_LOGIN = ("HOME", "PWD", "OLDPWD", "_")
_MOST_FILLINGS = 1000


class Redirection:
    """Rewrites one job's paths. `moved` lists those that now name the copy, as first written."""

    def __init__(self, snapshot: TreeCopy, cwd: str, sweep: Mapping[str, Sequence[str]]) -> None:
        self._snapshot, self._cwd, self._sweep = snapshot, os.path.realpath(cwd), sweep
        spellings = sorted(_spellings(snapshot.original, cwd), key=len, reverse=True)
        self._into_tree = re.compile(f"{_START}(?:{'|'.join(map(re.escape, spellings))}){_REST}")
        self.moved: list[str] = []

    def command(self, words: Sequence[str]) -> list[str]:
        return [
            self._in_text(word, for_shell=True)
            if is_script(words, nth)
            else self._in_word(word, words[nth - 1] if nth else "")
            for nth, word in enumerate(words)
        ]

    def variable(self, name: str, value: str) -> str:
        if name in _OF_THE_LOGIN or _NAMES_AN_OUTPUT.search(name):
            return value
        entries = value.split(":")
        if name == "PYTHONPATH":
            return ":".join(self._snapshot.inside(self._from_here(entry)) for entry in entries)
        return ":".join(self._whole_path(entry, is_output=False) or entry for entry in entries)

    def _in_word(self, word: str, before: str) -> str:
        """Rewrites an argument, first as one path, since that may have spaces or commas in it."""
        name, equals, value = word.partition("=")
        if not (equals and re.fullmatch(r"[+\w.-]+", name)):
            name, value = before if re.fullmatch(r"-[\w.-]+", before) else "", word
        is_output = bool(_NAMES_AN_OUTPUT.search(name))
        if path := self._whole_path(value, is_output):
            return word.removesuffix(value) + path
        return word if is_output else self._in_text(word, for_shell=False)

    def _whole_path(self, written: str, is_output: bool) -> str | None:
        """Returns what to write in place of a path, or None if it stays."""
        path = self._from_here(written)
        if os.path.isabs(path) and not (is_output or MARK in path):
            real = os.path.realpath(path)
            inside = self._into_tree.match(path)
            # A link in the tree keeps its own name, which a program may go by.
            spelt = self._snapshot.original + path[inside.start("rest") :] if inside else real
            if is_within(os.path.normpath(spelt), self._snapshot.original):
                real = spelt
            if is_within(real, self._snapshot.original):
                rest = real.removeprefix(self._snapshot.original)
                if self._is_input(rest):
                    self.moved.append(written)
                    return self._snapshot.copy + rest
        return None if path == written else path

    def _from_here(self, path: str) -> str:
        """Makes a relative path absolute if it leaves the tree, whose neighbours the copy lacks."""
        below = os.path.relpath(self._cwd, self._snapshot.original)
        if os.path.isabs(path) or os.path.normpath(os.path.join(below, path)).split("/")[0] != "..":
            return path
        whole = os.path.normpath(os.path.join(self._cwd, path))
        return os.path.join(whole, "") if path.endswith("/") else whole

    def _in_text(self, text: str, for_shell: bool) -> str:
        """Changes only the start of each path in a line, so that quotes and globs still hold."""

        def is_output(found: re.Match[str]) -> bool:
            before = _BEFORE_A_PATH.search(found.string[max(0, found.start() - 80) : found.start()])
            if before is None:
                return False
            return bool(
                before["writes"] or _NAMES_AN_OUTPUT.search(before["name"] or before["option"])
            )

        def into_tree(found: re.Match[str]) -> str:
            if is_output(found) or not self._is_input(found["rest"]):
                return found[0]
            self.moved.append(found[0])
            return MARK + found["rest"]

        def upwards(found: re.Match[str]) -> str:
            # After a `cd`, nothing tells where a relative path starts.
            cd = _AFTER_FIRST_CD.search(found.string)
            if (cd and found.start() >= cd.end()) or self._from_here(found[0]) == found[0]:
                return found[0]
            path = self._whole_path(found[0], is_output(found)) or found[0]
            # What the path gains is quoted. Its own end may hold a glob or a variable.
            ends = (found[0][slash.start() :] for slash in re.finditer("/", found[0]))
            own = next(filter(path.endswith, ends), "")
            start = path.removesuffix(own)
            return (quoted_at(found.string, start, found.start()) if for_shell else start) + own

        if MARK in text:  # the server refuses it
            return text
        text = with_path(self._into_tree.sub(into_tree, text), self._snapshot.copy, for_shell)
        return _UPWARDS.sub(upwards, text)

    def _is_input(self, rest: str) -> bool:
        """Whether a path below the top of the tree names a copied file, or a folder of code."""
        for path in self._matches(rest):
            real = os.path.realpath(path)
            if not is_within(real, self._snapshot.original):
                continue
            below = real.removeprefix(self._snapshot.original).lstrip("/")
            if below in self._files or below in self._folders_of_code:
                return True
        return False

    def _matches(self, rest: str) -> Iterator[str]:
        """Yields what the path may name in the tree, as it is, for a sweep, or as a glob."""
        names = sorted(self._sweep.keys() & names_in([rest]))
        for values in islice(product(*(self._sweep[name] for name in names)), _MOST_FILLINGS):
            filled = fill(rest, dict(zip(names, values, strict=True)))
            yield self._snapshot.original + filled
            if "*" in filled or "?" in filled:
                yield from glob.iglob(glob.escape(self._snapshot.original) + filled)

    @cached_property
    def _files(self) -> set[str]:
        return {file.path for file in self._snapshot.manifest.files}

    @cached_property
    def _folders_of_code(self) -> set[str]:
        """The snapshot's folders that hold sources or what git tracks, not just past results."""
        listed = git(self._snapshot.original, "ls-files", "-z") or b""
        tracked, found = set(os.fsdecode(listed).split("\0")), set[str]()
        for path in self._files:
            folder, _, name = path.rpartition("/")
            if name.startswith((".", "README")):
                continue
            if path in tracked or name.endswith(_SOURCE_SUFFIXES):
                while folder not in found:
                    found.add(folder)
                    folder = folder.rpartition("/")[0]
        return found


def _spellings(root: str, cwd: str) -> set[str]:
    """Returns the ways in which a line may name the top of the tree."""
    found = {root}
    for folder in (cwd, os.environ.get("PWD", "")):
        while len(folder) > 1 and os.path.isabs(folder):
            if os.path.realpath(folder) == root:
                found.add(folder)
            folder = os.path.dirname(folder.rstrip("/"))
    home = os.path.expanduser("~").rstrip("/")
    for path in [path for path in found if home and is_within(path, home)]:
        found |= {start + path.removeprefix(home) for start in ("~", "$HOME", "${HOME}")}
    return found | {re.sub(r"[^\w@%+=:,./~${}-]", r"\\\g<0>", path) for path in found}
