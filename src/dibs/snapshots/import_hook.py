"""Makes a job's Python import the snapshot's copy of each module of the working tree.

An editable install, or a line that adds to `sys.path`, names the original by its absolute path. So
a snapshot holds this file as a `sitecustomize.py`, beside the original's path. It runs in the
job's own Python, as old as 3.8, and then hands over to the `sitecustomize` that it hides.
"""

from __future__ import annotations

import importlib
import os
import sys

_FOLDER = os.path.dirname(__file__)

TYPE_CHECKING = False  # importing `typing` would slow every Python of the job
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any


class _SnapshotFinder:
    """Asks the other finders, and swaps a module of the original for its copy."""

    def __init__(self) -> None:
        self._copy = os.path.realpath(os.path.dirname(_FOLDER))
        with open(os.path.join(_FOLDER, "original"), "rb") as file:
            self._original = os.path.join(os.fsdecode(file.read()), "")

    def copy_of(self, path: str) -> str:
        """Returns a path's copy in the snapshot, or the path if it has none (git ignores it)."""
        real = os.path.join(os.path.realpath(path), "")
        if not real.startswith(self._original):
            return path
        there = os.path.normpath(os.path.join(self._copy, real[len(self._original) :]))
        return there if os.path.exists(there) and os.path.realpath(there) == there else path

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next(filter(None, found), None)
        if spec is None or not (spec.has_location and spec.origin):
            return spec
        if (copy := self.copy_of(spec.origin)) == spec.origin:
            return spec
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, copy)


def _start() -> None:
    finder = _SnapshotFinder()
    entries = (entry for entry in sys.path if entry != _FOLDER)
    sys.path[:] = [finder.copy_of(entry) if os.path.isabs(entry) else entry for entry in entries]
    sys.meta_path.insert(0, finder)
    own = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        sys.modules[__name__] = own
        if error.name != __name__:
            raise


if __name__ == "sitecustomize":
    _start()
