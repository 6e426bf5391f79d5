"""The dashboard's files, under an address that changes whenever one of them does."""

import hashlib
from functools import cache
from pathlib import Path
from string import Template
from typing import NamedTuple

_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# The style sheets, in the order in which they apply.
_STYLES = ("base", "frame", "parts", "charts", "pages")


class File(NamedTuple):
    content: bytes
    media_type: str
    immutable: bool


@cache
def site_files() -> dict[str, File]:
    """Returns the files by path. All are read at once, so an upgrade cannot mix two releases."""
    found = sorted(path for path in _FOLDER.rglob("*") if path.suffix in _MEDIA_TYPES)
    contents = {path.relative_to(_FOLDER): path.read_bytes() for path in found}
    styles = (contents.pop(Path("css", f"{name}.css")) for name in _STYLES)
    contents[Path("all.css")] = b"\n".join(styles)
    static = f"static/{hashlib.sha256(b''.join(contents.values())).hexdigest()[:12]}"
    files = {
        f"/{static}/{name}": File(content, _MEDIA_TYPES[name.suffix], immutable=True)
        for name, content in contents.items()
    }
    # Without these links, the browser would find the modules one level of imports at a time.
    modules = (name for name in contents if name.parts[0] in ("core", "parts"))
    links = [f'<link rel="modulepreload" href="{static}/{name}">' for name in modules]
    page = Template((_FOLDER / "index.html").read_text("utf-8"))
    html = page.substitute(static=static, links="\n    ".join(links))
    return files | {"/": File(html.encode(), "text/html", immutable=False)}
