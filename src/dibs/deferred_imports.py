"""Puts off loading the modules that a library imports, and seldom uses."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any


class Placeholder(ModuleType):
    """Stands for a module, and imports that when a name is used which it lacks itself.

    `importlib.util.LazyLoader` would not do, since in Python 3.11 it is not thread-safe.
    """

    def __init__(self, name: str, *functions: str, **own: object) -> None:
        """`functions` can be imported from it by name, and load the module only when called."""
        super().__init__(name)
        vars(self).update({each: partial(self._call, each) for each in functions}, **own)
        if functions:
            self.__path__ = []  # which `from ... import` asks for

    def _call(self, function: str, /, *args: object, **kwargs: object) -> Any:
        return getattr(self.real_module(), function)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real_module(), name)

    def real_module(self) -> ModuleType:
        _withdraw(self)
        return import_module(self.__name__)


@contextmanager
def deferring(*placeholders: Placeholder) -> Iterator[None]:
    """Gives these to whoever imports their modules in the block, unless those are loaded."""
    for each in placeholders:
        package, _, own_name = each.__name__.rpartition(".")
        if sys.modules.setdefault(each.__name__, each) is each and package:
            setattr(import_module(package), own_name, each)
    try:
        yield
    finally:
        for each in placeholders:
            _withdraw(each)


def _withdraw(placeholder: Placeholder) -> None:
    if sys.modules.get(placeholder.__name__) is placeholder:
        del sys.modules[placeholder.__name__]
