"""The command of a job that is its user's shell, on whichever machine it runs."""

from collections.abc import Sequence

# Has the directory that a worker lacks, if it has started the shell in its own instead.
MISSING_DIRECTORY = "DIBS_MISSING_DIRECTORY"
# The user's shell may be missing on the job's machine, or lie elsewhere there.
_FIND_SHELL = (
    f'[ -z "${MISSING_DIRECTORY}" ] || '
    f'printf "dibs: this machine has no %s, so you are in %s\\n" "${MISSING_DIRECTORY}" "$PWD"; '
    f"unset {MISSING_DIRECTORY}; "
    'for s in "$0" "${0##*/}" bash; do command -v "$s" >/dev/null && exec "$s"; done; exec sh'
)


def command_for_shell(shell: str) -> list[str]:
    return ["sh", "-c", _FIND_SHELL, shell]


def is_bare_shell(command: Sequence[str]) -> bool:
    """Whether the command only starts a shell, which is then its last word."""
    return len(command) == 4 and list(command) == command_for_shell(command[-1])
