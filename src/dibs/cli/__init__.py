"""The `dibs` command: parse, ask the server, print.

Most of a command's time goes to imports, so click is loaded here, in the cheapest way.
"""

import gc

# A command's objects mostly come from its imports, and stay. Looking for garbage among them would
# add a tenth to its time.
gc.set_threshold(30_000)


def _load_click() -> None:
    """Imports click without `inspect`, `uuid` and `gettext`, which take a fifth of a command."""
    from dibs.deferred_imports import Placeholder, deferring

    def cleandoc(text: str) -> str:
        """Cleans an option's help, which click does for each one. Most are a plain line."""
        return text.lstrip() if text.isprintable() else str(inspect.real_module().cleandoc(text))

    def ngettext(one: str, many: str, count: int) -> str:
        return one if count == 1 else many

    inspect = Placeholder("inspect", cleandoc=cleandoc)
    uuid = Placeholder("uuid", UUID=object)  # as it loads, click names it only as a type's argument
    # dibs speaks only English. `from gettext import ...` also asks for a path.
    gettext = Placeholder("gettext", gettext=str, ngettext=ngettext, __path__=[])
    with deferring(inspect, uuid, gettext):
        import click  # noqa: F401
    del uuid.UUID


_load_click()
