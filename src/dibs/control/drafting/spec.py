"""Turns a submission into a checked draft of a job. It may read files, and changes nothing."""

import hashlib
import os
import shlex
from itertools import islice
from typing import Any, TypeVar

from msgspec import UNSET, Struct, field, json
from msgspec.structs import replace

from dibs.accounts import Account
from dibs.configs import CONFIG_FILE, ENV_FILE, TrainingConfig
from dibs.control.drafting import (
    annotations,
    bookings,
    interactive,
    launch_checks,
    output_files,
    scripts,
    simpletuner,
    snapshots,
    source_tree,
)
from dibs.control.drafting.cloud import for_cloud
from dibs.control.drafting.config_files import ConfigFolder, Guest, site_variables
from dibs.control.drafting.kubernetes import check_storage, for_cluster, goes_to_cluster
from dibs.control.drafting.resources import apply_request, as_pairs
from dibs.control.drafting.snapshots import SnapshotFacts
from dibs.control.drafting.start_conditions import (
    apply_times,
    dependencies_in,
    states_dependencies,
)
from dibs.model.env_files import read_variables
from dibs.model.errors import Invalid, Malformed
from dibs.model.job import ConfigRef, Dependency, JobRecord, JobSpec, Payload
from dibs.model.last_calls import LastCalls
from dibs.model.notifications import check_job_urls, scheme_of
from dibs.model.options import OPTIONS, check_path, naming
from dibs.model.people import check_priority
from dibs.model.placeholders import fill, names_in, refuse_port_name
from dibs.model.queue import DEFAULT_QUEUE
from dibs.model.resources import Request, Target
from dibs.model.runners import FACTS_VARIABLE, TOKEN_VARIABLE
from dibs.model.scripts import SCRIPT_PLACEHOLDER
from dibs.model.settings import Settings
from dibs.model.shells import is_bare_shell
from dibs.model.submission import JobOptions, Submission
from dibs.model.text import check_name, quote
from dibs.model.units import unit_warnings
from dibs.node.inheritance import least_nice, plain_environment

_COPIED = {
    store: [option for option in OPTIONS.values() if option.store == store]
    for store in ("spec", "payload")
}
# Tokens for dibs or for its cloud are not stored with a job unless `pass_env` names them.
_OWN_SECRETS = frozenset(
    {"DIBS_TOKEN", "DIBS_WORKER_TOKEN", "SIMPLETUNER_API_KEY", "REPLICATE_API_TOKEN"}
)
_LONGEST_FILE_NAME = 255  # bytes
_MOST_ENV_NAMES = 32  # each job of a sweep stores them
_SMALL_SHARE = 10**9
_NONE = (None, None, None)

Options = TypeVar("Options", bound=JobOptions)


class JobDraft(Struct, frozen=True, gc=False):
    """A job whose options are checked, and that has yet to be screened and admitted."""

    spec: JobSpec
    payload: bytes
    payload_digest: str
    priority_override: int | None
    no_wait: bool
    dry_run: bool
    warnings: tuple[str, ...] = ()
    retry_of: str | None = None
    is_only_retry: bool = False  # refuse it if that job has been retried already
    gpus_unstated: bool = False
    wants_approval: bool = False
    hold: bool = False
    group_id: str | None = None  # of the group that a retry joins
    unmet: tuple[Dependency, ...] | None = None  # what the job that it retries still awaited
    earlier_request: int | None = None  # the approval request of the job that it retries


class Context(Struct, frozen=True):
    """What a draft needs to know of the server and of its submitter."""

    settings: Settings
    config_root: str
    queue: str = DEFAULT_QUEUE
    account: Account | None = None  # if their jobs do not run as the server's own
    has_cluster: bool = False
    now: float = 0.0
    ids: dict[str, str] = {}  # of the jobs and groups that it is to follow
    cloud_is_private: bool = False
    lasting_paths: tuple[str, ...] = ()  # where a Pod's writes outlast it
    guest: Guest | None = None  # None for the server's owner
    trusted: bool = True  # whether a server that is not root lets them read its own files
    snapshots: SnapshotFacts = SnapshotFacts()
    last_calls: LastCalls = field(default_factory=LastCalls)

    def home(self) -> str:
        if self.account is None:
            return plain_environment()["HOME"]
        return self.account.home if os.path.isdir(self.account.home) else "/"

    def config_cwd(self) -> str:
        """Returns where a config runs: the config folder's parent, unless that is private."""
        parent = os.path.dirname(self.config_root)
        usable = self.settings.config_cwd or not self.account or self.account.can_enter(parent)
        return (self.settings.config_cwd or parent) if usable else self.home()


def _with_home(options: Options, context: Context) -> Options:
    """Returns the options with a leading `~` of the directory spelt out, as a shell would."""
    if options.cwd is None or options.cwd.partition("/")[0] != "~":
        return options
    home = context.account.home if context.account else context.home()
    return replace(options, cwd=home.rstrip("/") + options.cwd[1:] or "/")


def draft_submission(submission: Submission, context: Context) -> JobDraft:
    submission = _with_home(submission, context)
    if submission.time_limit is None:  # a new job has no limit for null to lift
        submission = replace(submission, time_limit=UNSET)
    if submission.booking:
        return _apply(bookings.spec_for(submission, context.queue), Payload(), submission, context)
    if submission.preferred_node is not None:
        raise Malformed("preferred_node goes with booking")
    draft = _draft_program(submission, context)
    if (submission.git_commit, submission.git_root, submission.snapshot_of) == _NONE:
        return draft
    spec = source_tree.with_origin(draft.spec, submission, context.now)
    draft = replace(draft, spec=source_tree.with_snapshot_words(spec, submission))
    return _with_snapshot(draft, submission, context)


def _with_snapshot(draft: JobDraft, options: JobOptions, context: Context) -> JobDraft:
    if draft.spec.snapshot is None:
        return draft
    spec, warnings = snapshots.placed(draft.spec, options, context.snapshots)
    return replace(draft, spec=spec, warnings=(*draft.warnings, *warnings))


def _draft_program(submission: Submission, context: Context) -> JobDraft:
    line = submission.shell if isinstance(submission.shell, str) else None
    programs = submission.command, line, submission.config_name
    if programs == _NONE and submission.script is not None:
        return _draft_program(replace(submission, command=[SCRIPT_PLACEHOLDER]), context)
    if sum(program is not None for program in programs) != 1:
        raise Malformed("give exactly one of command, shell and config_name")
    if submission.config_name is not None:
        return _draft_config(submission, submission.config_name, context)
    if submission.config_files is not None:
        raise Malformed("config_files goes with config_name")
    command = submission.command or []
    if submission.shell is not False:
        if len(command) > 1:
            raise Invalid("a shell takes one line; put it in quotes, as in --shell 'a | b'")
        line = "".join(command) if line is None else line
        shell = "sh" if goes_to_cluster(submission) else "bash"  # not every image has bash
        command = [shell, "-c", line] if line.strip() else []
    spec = JobSpec(
        command=launch_checks.check_command(command),
        cwd=context.home(),
        cwd_optional=True,
        queue=context.queue,
        shell=submission.shell is not False,
    )
    draft = _apply(spec, Payload(), submission, context)
    return replace(draft, gpus_unstated=submission.gpus is None)


def draft_retry(
    job: JobRecord, payload: Payload, options: JobOptions, context: Context, refused: bool = False
) -> JobDraft:
    spec = _without_default_limit(job.spec)
    if spec.config and spec.config.uses_launcher:
        # A wrong launcher may be the very thing that has been mended.
        spec = replace(spec, command=tuple(shlex.split(context.settings.launcher)))
    draft = redraft(spec, payload, options, context)
    # A retry must not be a way around an approval that the job never got.
    unapproved = refused or (job.approval_id is not None and not job.attempts)
    if unapproved and options.requires_approval is False:
        raise Invalid(f"requires_approval: job {job.id} was not approved, so its retry must be")
    wants_approval = draft.wants_approval or unapproved
    if spec.snapshot_of and draft.spec.cwd == spec.cwd:
        note = "it runs in the same snapshot, without later edits; --snapshot takes a new one"
        draft = replace(draft, warnings=(*draft.warnings, note))
    if draft.spec.interactive:
        draft = replace(draft, warnings=(*draft.warnings, interactive.how_to_enter(draft.spec)))
    if snapshot := draft.spec.snapshot:
        snapshot = replace(snapshot, line=snapshot.line or job.id)
        draft = replace(draft, spec=replace(draft.spec, snapshot=snapshot))
    if not states_dependencies(options):
        draft = replace(draft, unmet=job.awaits)
    draft = replace(draft, earlier_request=job.approval_id)
    return replace(draft, retry_of=job.id, wants_approval=wants_approval, group_id=job.group_id)


def redraft(spec: JobSpec, payload: Payload, options: JobOptions, context: Context) -> JobDraft:
    options = _with_home(options, context)
    _refuse_idle_options(spec, payload, options)
    if spec.point and options.name:
        options = replace(options, name=fill(options.name, dict(spec.point.values)))
    if options.queue not in (None, spec.queue) or options.target:
        spec = _without_default_limit(spec)
    moves = options.cwd not in (None, spec.cwd)
    new = replace(spec, cwd=options.cwd or "", checkout=None, snapshot_of=None) if moves else spec
    if moves and spec.snapshot:
        request = replace(spec.request, portable=spec.config is not None)
        new = replace(new, snapshot=None, request=request)
    new = source_tree.with_origin(new, options, context.now)
    if spec.snapshot and new.snapshot:
        kept = {"line": spec.snapshot.line, "follows": spec.snapshot.follows}
        new = replace(new, snapshot=replace(new.snapshot, **kept))
    if moves:
        new = source_tree.with_snapshot_words(new, options)
        new, payload = source_tree.out_of_snapshot(spec, new, payload)
    return _with_snapshot(_apply(new, payload, options, context), options, context)


def _refuse_idle_options(spec: JobSpec, payload: Payload, options: JobOptions) -> None:
    """Refuses what a retry or an edit could accept only to change nothing."""
    if options.env is not None and not options.env and payload.env:
        raise Invalid("env adds to the job's variables, so an empty one would remove none")
    if options.timezone and options.at is None and options.window is None:
        raise Invalid("timezone goes with at or window; state that again")
    if options.hardware_profile is not None and not (
        options.hardware_profile and (options.target or spec.request.target) == Target.CLOUD
    ):
        raise Invalid("hardware_profile names a machine, for a job whose target is cloud")
    passed = OPTIONS["pass_env"].read(options.pass_env or [])
    lost = _OWN_SECRETS.intersection(passed).difference(spec.pass_env)
    if lost and options.inherited_env is None:
        raise Invalid(f"pass_env: {min(lost)} was not kept with the job; give it with env")


def _without_default_limit(spec: JobSpec) -> JobSpec:
    """Drops a time limit that was a default, so that screening gives the one that applies now."""
    return replace(spec, time_limit=None, limit_is_default=False) if spec.limit_is_default else spec


def _draft_config(submission: Submission, name: str, context: Context) -> JobDraft:
    settings, snapshot = context.settings, submission.config_files
    cwd = context.config_cwd() if submission.cwd is None else check_path("cwd", submission.cwd)
    known = plain_environment(context.account) | (submission.inherited_env or {})
    known |= {"PWD": cwd} | as_pairs("env", submission.env)
    site_env: dict[str, str] = {}
    warnings: list[str] = []
    if snapshot is None:
        if path := settings.config_env_file:
            site_env, warnings = site_variables(path, known, context.guest)
        folder = ConfigFolder(context.config_root, context.account, context.guest, context.trusted)
        name, snapshot = folder.snapshot(name, cwd, known | site_env)
    _check_snapshot(snapshot)
    own_env = read_variables(snapshot.get(ENV_FILE, ""), known | site_env, ENV_FILE)
    config_env = launch_checks.check_env(ENV_FILE, site_env | own_env)
    config = TrainingConfig.of(snapshot, own_env, f"the config {quote(name)}")
    spec = JobSpec(
        command=launch_checks.check_command(config.command or shlex.split(settings.launcher)),
        cwd=cwd,
        request=Request(gpus=config.gpus, devices=config.devices, portable=True),
        cwd_optional=True,
        name=config.run_name,
        queue=context.queue,
        config=ConfigRef(check_name("the config name", name), config.command is None),
    )
    if simpletuner.trains_snapshot(spec.command):
        simpletuner.check_variables(own_env, snapshot)
    draft = _apply(spec, Payload(config_env=config_env, config_files=snapshot), submission, context)
    warnings += [*config.warnings(snapshot), *simpletuner.warnings(draft.spec, config)]
    return replace(draft, warnings=(*warnings, *draft.warnings))


def _apply(spec: JobSpec, payload: Payload, options: JobOptions, context: Context) -> JobDraft:
    """Returns the draft of a job with the stated options applied, and checked for its target."""
    spec = replace(spec, **_copied("spec", options), request=apply_request(spec.request, options))
    spec = replace(spec, request=replace(spec.request, spread=spec.replicas > 1))
    spec = interactive.checked(spec, options)
    if options.annotations is not None:
        spec = replace(spec, annotations=annotations.merged(spec.annotations, options.annotations))
    if options.fence is not None:
        spec = replace(spec, unfenced=not options.fence)
    if options.cwd is not None:
        # A shell is of use on a machine that lacks its submitter's directory, too.
        is_shell = spec.interactive and (spec.booking or is_bare_shell(spec.command))
        spec = replace(spec, cwd_optional=is_shell and not options.snapshot_of)
    if options.time_limit is not UNSET:
        spec = with_stated_limit(spec, options.time_limit)
    once = context.last_calls.result
    if states_dependencies(options):
        named = options.after, options.after_any, options.after_failed
        spec = replace(spec, after=once(dependencies_in, *named, context.ids))
    spec = apply_times(spec, options, context.now)
    payload = once(_with_variables, payload, options.inherited_env, options.env, spec.pass_env)
    if options.env:
        spec = replace(spec, env_names=tuple(islice(payload.env, _MOST_ENV_NAMES)))
    payload = replace(payload, **_copied("payload", options))
    if options.notify is not None:
        with naming("notify"):
            urls = check_job_urls(options.notify)
        spec = replace(spec, notify=tuple(map(scheme_of, urls)))
        payload = replace(payload, notify=urls)
    encoded, digest = once(_encoded, payload)
    priority = check_priority(options.priority)
    warnings: list[str] = []
    source_tree.check_snapshot_options(options)
    if spec.wants_port and spec.point:
        refuse_port_name(dict(spec.point.values))
    if options.hold and (options.no_wait or spec.booking):
        raise Invalid("hold goes neither with no_wait nor with a booking")
    if spec.booking:
        bookings.check(spec, options)
    swept = _swept_names(spec, options)
    output_files.check(spec, options, swept)
    if payload.script is not None:
        spec = scripts.checked(spec, payload, swept)
    if options.warn_before is not None and not spec.warn_signal:
        raise Invalid("warn_before goes with warn_signal, which names the signal, such as USR1")
    if spec.one_at_a_time and not spec.name:
        raise Invalid("one_at_a_time goes by the job's name, and it has none; give it one")
    if spec.image or goes_to_cluster(options):
        spec, warnings = for_cluster(spec, payload, options, context.settings, context.has_cluster)
        warnings += check_storage(spec, payload, context.lasting_paths)
    if spec.request.target is Target.CLOUD:
        if spec.unlimited:
            raise Invalid("a cloud job must have a time limit, since nothing else bounds its bill")
        spec, warnings = for_cloud(
            spec, payload, options, context.settings, context.account, context.cloud_is_private
        )
    else:
        spec = replace(spec, cloud=None)
        if options.hardware_profile:
            warnings.append("hardware_profile is ignored, since only --target cloud uses the cloud")
    launch_checks.check_variables(spec, payload)
    warnings += unit_warnings("the time limit", options.time_limit)
    warnings += unit_warnings("the grace", options.grace)
    warnings += unit_warnings("warn_before", options.warn_before)
    if options.at and options.at.strip().startswith("+"):
        warnings += unit_warnings("the delay", options.at.strip()[1:])
    if "CUDA_VISIBLE_DEVICES" in as_pairs("env", options.env) and not spec.image:
        warnings.append("dibs sets CUDA_VISIBLE_DEVICES itself; --devices chooses the GPUs")
    if options.gpu_share is not None and (spec.request.gpu_share or 0) < _SMALL_SHARE:
        warnings.append("a CUDA context alone takes about 0.5GB, and that counts against the share")
    if least_nice() > payload.nice and spec.request.target in (Target.AUTO, Target.LOCAL):
        warnings.append(
            f"the server was started at nice {least_nice()}, so its jobs run at that; "
            "`dibs server restart` from an ordinary shell ends it"
        )
    if options.at and spec.not_before and spec.not_before.at < context.now - 60:
        if spec.booking:
            raise Invalid(f"at: {spec.not_before} is in the past; leave it out to book from now")
        warnings.append(f"{spec.not_before} has passed, so the job need not wait for it")
    is_filled = spec.wants_port or "port" in swept
    if not is_filled and "port" in names_in([*spec.command, *payload.env.values()]):
        warnings.append("{port} stays as it is written, since only --port fills it in")
    if spec.request.labels and spec.request.target is Target.AUTO:
        warnings.append(
            "labels choose among workers, and the job may still run on the server's machine"
        )
    return JobDraft(
        spec,
        encoded,
        digest,
        priority,
        options.no_wait,
        options.dry_run,
        tuple(warnings),
        wants_approval=bool(options.requires_approval),
        hold=options.hold,
    )


def _swept_names(spec: JobSpec, options: JobOptions) -> list[str]:
    """Returns the names of the values that a job has in its sweep, or is about to get."""
    if spec.point:
        return [name for name, _ in spec.point.values]
    if not isinstance(options, Submission):
        return []
    return [*(options.sweep or ()), *([] if options.array is None else ["index"])]


def with_files_kept(drafts: list[JobDraft]) -> list[JobDraft]:
    """Returns a group's drafts, made to append if some would empty each other's output file."""
    if not (warning := output_files.shared_among([draft.spec for draft in drafts])):
        return drafts
    if all(draft.spec.append_output for draft in drafts):
        return drafts
    warnings = (*drafts[0].warnings, warning)
    return [replace(d, spec=replace(d.spec, append_output=True), warnings=warnings) for d in drafts]


def _with_variables(
    payload: Payload,
    inherited_env: dict[str, str] | None,
    env: dict[str, str] | list[str] | None,
    pass_env: tuple[str, ...],
) -> Payload:
    if inherited_env is not None:
        inherited = launch_checks.check_env("inherited_env", inherited_env)
        withheld = _OWN_SECRETS.difference(pass_env) | {TOKEN_VARIABLE, FACTS_VARIABLE}
        kept = {name: value for name, value in inherited.items() if name not in withheld}
        payload = replace(payload, inherited_env=kept)
    return replace(payload, env=payload.env | launch_checks.check_env("env", as_pairs("env", env)))


def _encoded(payload: Payload) -> tuple[bytes, str]:
    return (encoded := json.encode(payload)), digest_of(encoded)


def digest_of(payload: bytes) -> str:
    return hashlib.sha256(payload).hexdigest()[:32]


def _copied(store: str, options: JobOptions) -> dict[str, Any]:
    """Returns the stated options that go straight into the spec or the payload, by their fields."""
    return {
        option.field: option.read(value)
        for option in _COPIED[store]
        if (value := getattr(options, option.name)) is not None
    }


def with_stated_limit(spec: JobSpec, stated: float | str | None) -> JobSpec:
    """Returns the spec with a time limit of its own, or with none whatever the default."""
    limit = OPTIONS["time_limit"].read(stated)
    return replace(spec, time_limit=limit, unlimited=limit is None, limit_is_default=False)


def _check_snapshot(snapshot: dict[str, str]) -> None:
    if CONFIG_FILE not in snapshot and ENV_FILE not in snapshot:
        raise Invalid(f"config_files must hold {CONFIG_FILE} or {ENV_FILE}")
    for name in snapshot:
        if "/" in check_name("a name in config_files", name) or name in (".", ".."):
            raise Invalid(f"config_files: {quote(name)} is not a plain file name")
        if len(name.encode()) > _LONGEST_FILE_NAME:
            raise Invalid(f"config_files: {quote(name)} is too long for a file's name")
