"""Puts a path into an argument, which may be a line for a shell."""

import os
import re
from collections.abc import Sequence

from dibs.model.placeholders import quoted_at

# Holds a path's place in an argument, which cannot have a NUL of its own.
MARK = "\0"


def is_script(command: Sequence[str], nth: int) -> bool:
    """Whether that word of a command is the line of `sh -c`, or of a shell like it."""
    if nth < 2 or not re.fullmatch("-[a-z]*c", command[nth - 1]):
        return False
    return any(os.path.basename(word) in ("sh", "bash", "dash", "zsh") for word in command[:nth])


def with_path(text: str, path: str, for_shell: bool) -> str:
    """Returns the text with the path at each `MARK`, quoted for a shell if one will read it."""
    if not for_shell:
        return text.replace(MARK, path)
    return re.sub(MARK, lambda found: quoted_at(text, path, found.start()), text)
