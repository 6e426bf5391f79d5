"""Tells a submitter when what a job writes would be lost with its Pod."""

import os
from collections.abc import Sequence
from pathlib import PurePath

from dibs.control.drafting import launch_checks, simpletuner
from dibs.control.drafting.cloud_weights import uploads_weights
from dibs.model.errors import Rejected
from dibs.model.job import JobSpec, Payload
from dibs.model.text import listing, quote


def check(spec: JobSpec, payload: Payload, lasting: Sequence[str]) -> list[str]:
    """Warns of output that would be lost, and refuses a training whose weights surely would."""
    folder, trains = spec.cwd, False
    if spec.config:
        stated = launch_checks.output_dir(payload) or ""
        folder = stated if stated.startswith("{") else os.path.join(spec.cwd, stated)
        uploads = uploads_weights(launch_checks.config_of(payload).values)
        trains = simpletuner.trains_snapshot(spec.command) and not uploads
    # Only the image knows where a relative path starts.
    is_known = folder.startswith("/")
    if is_known and any(map(PurePath(os.path.normpath(folder)).is_relative_to, lasting)):
        return []
    if lasting:
        cause = f"only what a Pod writes under {listing(lasting)} outlasts it"
    else:
        cause = "its Pod has no volume that it can write to and that outlasts it"
    if trains and (is_known or not lasting):
        remedy = "put output_dir there" if lasting else "have an admin set the server's --volumes"
        raise Rejected(
            f"its weights would be lost, since {cause}; {remedy}, or give the config push_to_hub "
            "or a publishing_config"
        )
    if not lasting:
        return [f"{cause}, so what it writes is lost when it ends, and only its log is kept"]
    where = f"in {quote(folder)}" if is_known else "elsewhere"
    return [f"{cause}, so what it writes {where} is lost when it ends"]
