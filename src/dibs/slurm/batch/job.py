"""Makes the submission of a batch script, for `sbatch` and for `dibs submit SCRIPT`."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from dibs.client.connection import Connection
from dibs.model.errors import Invalid
from dibs.model.scripts import SCRIPT_PLACEHOLDER, interpreter_of
from dibs.model.text import os_to_wire
from dibs.slurm import annotations
from dibs.slurm.batch.file_names import output_fields, reading_input
from dibs.slurm.batch.script import BatchScript
from dibs.slurm.batch.script_text import to_wire
from dibs.slurm.options import from_variables
from dibs.slurm.parser import Given
from dibs.slurm.request import JobRequest, read_request
from dibs.slurm.submission import Translation, translate
from dibs.slurm.values import JobArray

_LOADS_MODULE = re.compile(r"^[ \t]*(?:module[ \t]+(?:load|add)|ml)[ \t]", re.MULTILINE)
_SIGNS_OF_MODULES = ("BASH_FUNC_module%%", "BASH_FUNC_module()", "MODULEPATH", "MODULESHOME")


def request_of(
    script: BatchScript, command_line: Given, without: Collection[str] = ()
) -> JobRequest:
    """Returns what the job asks for: the command line beats variables, which beat the script."""
    sources = script.directives, from_variables("sbatch", os.environ), command_line
    return read_request("sbatch", *([o for o in each if o[0] not in without] for each in sources))


def remarks_on(script: BatchScript, request: JobRequest) -> list[str]:
    """Returns what is amiss with a script, or refuses one that is meant for another scheduler."""
    remarks = list(script.remarks)
    if script.foreign and not request.has("ignore-pbs"):
        if not script.directives:
            raise Invalid(
                f"dibs reads no #{script.foreign} lines; write them as #SBATCH, or leave them out "
                "with --ignore-pbs"
            )
        remarks.append(f"its #{script.foreign} lines have no effect: dibs reads only #SBATCH")
    has_modules = any(name in os.environ for name in _SIGNS_OF_MODULES)
    if not has_modules and (found := _LOADS_MODULE.search(script.text)):
        line = script.text.count("\n", 0, found.start()) + 1
        remarks.append(
            f"line {line} loads a module, and your shell has no `module` command; activate what "
            "the job needs before you submit it, or in the script"
        )
    return remarks


def batch_job(
    connection: Connection,
    script: BatchScript,
    request: JobRequest,
    path: str | None,
    arguments: Sequence[str],
    portable: bool = False,
) -> Translation:
    """Returns the whole submission. `path` is where the script was read, if from a file."""
    remarks = remarks_on(script, request)
    unnamed = os.path.basename(path) if path else "wrap" if request.has("wrap") else "sbatch"
    request = request._replace(name=request.name or unnamed)
    made = translate(connection, request, portable)
    text, in_array = to_wire(script.text), request.array is not None
    command = [SCRIPT_PLACEHOLDER, *map(os_to_wire, arguments)]
    if redirection := reading_input(request, in_array):
        command = [*map(os_to_wire, redirection), *interpreter_of(text), *command]
    fields: dict[str, Any] = made.fields | {"script": text, "command": command}
    fields |= output_fields(request, in_array)
    if path:
        fields["annotations"][annotations.SCRIPT_PATH] = os_to_wire(os.path.abspath(path))
    if array := request.array:
        fields["array"] = ",".join(_ranges(array))
        # A limit that cannot be reached may be larger than the server takes.
        if array.max_parallel:
            fields["max_parallel"] = min(array.max_parallel, len(array.indices))
    if request.has("test-only"):
        fields["dry_run"] = True
    return made._replace(fields=fields, remarks=remarks + made.remarks)


def _ranges(array: JobArray) -> Iterator[str]:
    """Yields the indices as ranges, since a list of a large array would not fit in a request."""
    indices, at = array.indices, 0
    while at < len(indices) - 1:
        first, step = indices[at], indices[at + 1] - indices[at]
        while at + 1 < len(indices) and indices[at + 1] - indices[at] == step:
            at += 1
        yield f"{first}-{indices[at]}:{step}"
        at += 1
    yield from map(str, indices[at:])
