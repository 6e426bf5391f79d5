"""A job's copied script: its checks, and how a launch comes to run it."""

import hashlib
from collections.abc import Collection

from msgspec.structs import replace

from dibs.model.backend_messages import AttemptRef, ScriptCopy
from dibs.model.errors import Invalid
from dibs.model.job import JobSpec, Payload
from dibs.model.placeholders import names_in
from dibs.model.scripts import SCRIPT_PLACEHOLDER, interpreter_of
from dibs.model.text import wire_to_bytes
from dibs.node.keeper.record import PRIVATE_PREFIX

_IN_POD = "/dibs/script"


def checked(spec: JobSpec, payload: Payload, swept: Collection[str]) -> JobSpec:
    """Returns the spec of a job that has a script, or refuses one that would never run it."""
    assert payload.script is not None
    if spec.config or spec.booking:
        raise Invalid("script goes with a command, and not with a config or a booking")
    if "script" in swept:
        raise Invalid("sweep: the name script is taken by --script; call it something else")
    if "script" not in names_in([*spec.command, *payload.env.values()]):
        raise Invalid(
            f"script: {SCRIPT_PLACEHOLDER} is nowhere in the command, so the script would not "
            f"run; to give it arguments, write: -- {SCRIPT_PLACEHOLDER} ARGUMENT..."
        )
    return replace(spec, script_bytes=len(wire_to_bytes(payload.script)))


def copy_for(spec: JobSpec, ref: AttemptRef, text: str) -> ScriptCopy:
    """Returns a replica's copy of the script. Nobody can tell its folder's name beforehand."""
    folder = PRIVATE_PREFIX + hashlib.sha256(ref.handle.encode()).hexdigest()[:16]
    return ScriptCopy(_IN_POD if spec.image else f"/tmp/{folder}/script", text)


def with_interpreter(command: tuple[str, ...], script: ScriptCopy) -> tuple[str, ...]:
    """Puts its interpreter before a script that is the program, since /tmp may be `noexec`."""
    return (*interpreter_of(script.text), *command) if command[0] == script.path else command
