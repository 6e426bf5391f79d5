"""Imports the server's libraries without the parts that would only take up its memory."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from opcode import opmap
from types import CodeType, FunctionType, ModuleType
from typing import cast

from dibs.deferred_imports import Placeholder, deferring

# Litestar would load these wherever they are installed, for many MiB, and dibs uses none of them.
_NEVER_USED = ("attrs", "attr", "pydantic")
# These take 3 MiB, for features that a server seldom or never uses. With each are the functions
# that are imported from it by name.
_SELDOM_USED = {
    "pdb": (),
    "yaml": (),
    "logging.config": (),
    "html": ("escape",),
    "statistics": ("fmean", "median"),
    "uvicorn.supervisors": ("ChangeReload", "Multiprocess"),
}
# Their docstrings, with those of what they import, take 3 MiB.
_LARGE = (
    *("asyncio", "litestar", "litestar.exceptions.responses", "uvicorn", "psutil"),
    *("sqlalchemy.dialects.sqlite", "sqlalchemy"),
)
# The instructions that use a function's first constant, which is where its docstring is kept.
_USES_OF_FIRST = [bytes([opmap[name], 0]) for name in opmap.keys() & {"LOAD_CONST", "RETURN_CONST"}]


@contextmanager
def importing_leanly() -> Iterator[None]:
    """Loads the large libraries, and then runs the block, which is to import the server.

    In that order, the server's own modules fill the holes that the libraries' docstrings leave.
    """
    gc.disable()  # what is imported stays, so the collector need not keep looking through it
    sys.modules.update(dict.fromkeys(_NEVER_USED, cast(ModuleType, None)))
    try:
        with deferring(*(Placeholder(name, *names) for name, names in _SELDOM_USED.items())):
            for name in _LARGE:
                import_module(name)
            _forget_docstrings(of_classes=True)
            gc.collect()
            gc.freeze()
            yield
        _forget_docstrings(of_classes=False)  # the OpenAPI document has those of dibs's classes
    finally:
        gc.freeze()
        gc.enable()


def _forget_docstrings(of_classes: bool) -> None:
    """Drops the docstrings of all that is loaded and not frozen, as `python -OO` would have.

    That flag itself would skip assertions too, and needs bytecode that no installer writes.
    """
    for thing in gc.get_objects():
        kind = type(thing)
        if kind is FunctionType and (text := thing.__doc__):
            thing.__doc__, code = None, thing.__code__
            if code.co_consts[:1] == (text,) and not _uses_first_constant(code):
                thing.__code__ = code.replace(co_consts=(None, *code.co_consts[1:]))
        elif kind is ModuleType or kind is property:
            thing.__doc__ = None
        elif of_classes and issubclass(kind, type) and isinstance(vars(thing).get("__doc__"), str):
            with suppress(TypeError):  # a class that is written in C cannot be changed
                type.__setattr__(thing, "__doc__", None)


def _uses_first_constant(code: CodeType) -> bool:
    """Whether the body may have a string equal to its docstring, since the two are one constant."""
    return any(use in code.co_code for use in _USES_OF_FIRST)
