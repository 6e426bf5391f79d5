"""Gives a job the snapshot that its client has uploaded, and says where that lets it run."""

from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from dibs.control.drafting.start_conditions import states_dependencies
from dibs.model.errors import Invalid, NotFound
from dibs.model.job import JobSpec
from dibs.model.options import check_path
from dibs.model.resources import Target
from dibs.model.snapshots import Snapshot
from dibs.model.submission import JobOptions
from dibs.model.text import printable
from dibs.snapshots.manifest import DIGEST, is_within

_FIELDS = frozenset({"digest", "original", "copy", "left_out"})
_LONGEST_LIST = 1000


class SnapshotFacts(Struct, frozen=True):
    """What a draft needs to know of its owner's snapshots, and of the nodes."""

    # Whether the server stores a snapshot whole. Asking keeps it for longer.
    is_stored: Callable[[str], bool] = lambda digest: True
    shares_disk: bool = False  # the job's account finds the submitter's copy on this machine
    shared_gpus: int = -1  # the most of any node that shares this machine's files; -1 for no node
    has_other_workers: bool = False
    lines: Mapping[str, str] = {}  # of the owner's jobs with a snapshot that `after` names, by id


def with_sent(spec: JobSpec, options: JobOptions) -> JobSpec:
    """Returns the job with the snapshot that the options name, if they name one."""
    if (sent := options.snapshot_sent) is None:
        return spec
    if sent.keys() != _FIELDS or not DIGEST.fullmatch(sent["digest"]) or not spec.snapshot_of:
        raise Invalid(f"snapshot_sent has {', '.join(sorted(_FIELDS))}, and goes with snapshot_of")
    copy, original = (check_path("snapshot_sent", sent[name]) for name in ("copy", "original"))
    if not is_within(options.cwd or "", copy) or ".." in (options.cwd or "").split("/"):
        raise Invalid("cwd leaves the snapshot")
    return replace(spec, snapshot=Snapshot(sent["digest"], copy, original))


def placed(spec: JobSpec, options: JobOptions, facts: SnapshotFacts) -> tuple[JobSpec, list[str]]:
    """Returns a job that has a snapshot with the nodes that it may go to, and warnings."""
    snapshot, request, warnings = spec.snapshot, spec.request, []
    assert snapshot is not None
    if spec.image or request.target in (Target.KUBERNETES, Target.CLOUD):
        raise Invalid(
            "a snapshot does not go to a Pod or to the cloud; put the code in the image, or on a "
            "volume, and give cwd"
        )
    if not (options.dry_run or facts.is_stored(snapshot.digest)):
        if options.snapshot_sent:
            raise NotFound("snapshot_sent: you have uploaded no snapshot with that digest")
        warnings.append(
            "its snapshot is no longer stored, so it can start only where its tree still is; "
            "--snapshot takes a new one"
        )
    if options.snapshot_sent:
        left_out = printable(options.snapshot_sent["left_out"][:_LONGEST_LIST])
        # A job that would find its data on a shared disk must not land where that is missing.
        stays = bool(left_out) and facts.shares_disk and request.gpus <= facts.shared_gpus
        request = replace(request, portable=not stays)
        may_leave = request.target is Target.WORKER or bool(request.labels)
        if left_out and stays and not may_leave:
            warning = f"not sent, but linked where the disk is shared: {left_out}"
            if facts.has_other_workers and request.target is Target.AUTO:
                warning += "; so the job runs only there, unless you add --target worker"
            warnings.append(warning)
        elif left_out:
            warnings.append(
                f"not sent, since git ignores it or it is a link out of the tree: {left_out}; a "
                "machine that does not share your disk runs the job without"
            )
    if states_dependencies(options):
        lines = {facts.lines.get(each.on) for each in spec.after}
        follows = next(iter(lines)) if len(lines) == 1 else None
        if spec.after and follows is None and request.portable:
            warnings.append(
                "its tree will not have what the earlier steps write: it gets that only from one "
                "job with a snapshot, whose files are still kept"
            )
        snapshot = replace(snapshot, follows=follows)
    return replace(spec, request=request, snapshot=snapshot), warnings
