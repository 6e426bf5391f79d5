"""The text by which a job is found, which is stored beside its spec.

It is folded here, since neither database ignores case beyond ASCII.
"""

import unicodedata

from dibs.model.job import JobSpec
from dibs.model.placeholders import fill


def folded(text: str) -> str:
    """Returns the text without case, and with one spelling for each accented letter."""
    return unicodedata.normalize("NFKC", text).casefold()


def search_columns(spec: JobSpec, error_line: str | None = None) -> dict[str, str]:
    """Returns the words that all who see the job may search, and those for its readers alone."""
    public, private = [spec.name or "", spec.config.name if spec.config else ""], [*spec.command]
    if error_line:
        private.append(error_line)
    if point := spec.point:
        private += [f"{name}={value}" for name, value in point.values]
        # A group that was never named goes by its command.
        is_named = spec.name == fill(point.title, dict(point.values))
        (public if is_named else private).append(point.title)
    return {"public_words": folded(" ".join(public)), "private_words": folded(" ".join(private))}
