"""Joins the modules that pages share into one file, since each request slows a first visit.

It knows only the forms that the dashboard uses: `import { a, b } from "PATH";`, `export { a, b };`,
and `export` before a `const`, a `function` or a `class`. Shared modules may form no cycle.
"""

import posixpath
import re
from collections.abc import Mapping

# It lies among the parts, so that an `import()` in one of them finds the same file as before.
BUNDLE = "parts/all.js"

_SHARED = ("core/", "parts/")
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "([^"]+)";', re.MULTILINE)
_EXPORT = re.compile(
    r"^export (?:(?P<kept>(?:const|class|(?:async )?function\*?) (?P<name>\w+))"
    r"|\{ (?P<names>.*) \};)",
    re.MULTILINE,
)
# Each module runs when it is first asked for, and only once.
_LOADER = """const made = {};
export const sharedModule = (name) => (made[name] ??= makers[name]());
"""


def bundled(modules: Mapping[str, str]) -> dict[str, str]:
    """Returns what to serve for these modules, by path. A shared one only points to the bundle."""
    served, makers = {}, []
    for name, text in modules.items():
        body = _importing_from_bundle(name, text)
        if name.startswith(_SHARED):
            exported = ", ".join(
                found["name"] or found["names"] for found in _EXPORT.finditer(body)
            )
            body = _EXPORT.sub(r"\g<kept>", body)
            makers.append(f'"{name}"() {{\n{body}return {{ {exported} }};\n}},\n')
            body = f'export const {{ {exported} }} = sharedModule("{name}");\n'
        to_root = "../" * name.count("/") or "./"
        served[name] = f'import {{ sharedModule }} from "{to_root}{BUNDLE}"; {body}'
    return served | {BUNDLE: f"{_LOADER}const makers = {{\n{''.join(makers)}}};\n"}


def _importing_from_bundle(name: str, text: str) -> str:
    def rewritten(statement: re.Match[str]) -> str:
        path = posixpath.normpath(posixpath.join(posixpath.dirname(name), statement[2]))
        if not path.startswith(_SHARED):
            return statement[0]
        return f'const {statement[1]} = sharedModule("{path}");'

    return _IMPORT.sub(rewritten, text)
