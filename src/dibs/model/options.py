"""Every option of a job, declared once.

From an option's row follow its flag, its field in the API, its SDK keyword, its checks, where it is
stored, what an edit of it needs, where it can run and who sees it. After a change here, run
`scripts/generate_options.py`. Rules that span options are code, in `control/drafting`.

The command line imports this module, so it uses only the standard library.
"""

import re
import resource
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

from dibs.model.errors import Invalid
from dibs.model.file_patterns import check_pattern
from dibs.model.scripts import check_script
from dibs.model.text import check_name, quote
from dibs.model.units import Amount, parse_duration, parse_gpus

# The number of each, by the name that `prlimit` gives it. A limit of -1 is no limit.
RLIMITS: dict[str, int] = {
    name: getattr(resource, f"RLIMIT_{name.upper()}")
    for name in ("as", "core", "cpu", "data", "fsize", "memlock", "nofile", "nproc", "stack")
}

TARGETS = ("auto", "local", "worker", "kubernetes", "kubeflow", "cloud")
MOST_TERMINAL_CELLS = 65535  # in a row or a column
_MOST_PASSED = 256
_LONGEST_RUNNER = 32768
_MOST_NODES = 4096


class ValueKind(NamedTuple):
    """A kind of value, in each form that it takes between its author and the stored job."""

    wire: Any  # its type in the API
    sdk: str = ""  # its type in the SDK, as source, if that differs
    # Checks a value on the server, given the option's name, and returns what to store.
    read: Callable[[str, Any], Any] = lambda _option, value: value
    bounds: tuple[int, int | None] | None = None
    # How the command line converts the flag's word, and then checks it before it is sent.
    word: Literal["text", "path", "file", "size", "quantity", "duration", "job", "target"] = "text"
    check_word: Callable[[str], str] = str
    repeats: bool = False  # the flag may be given several times
    none_lifts: bool = False  # for a flag that repeats: `none` sends an empty list
    unstated: Literal["null", "false", "absent"] = "null"  # with "absent", null lifts the option

    @property
    def wire_source(self) -> str:
        return self.wire.__name__ if isinstance(self.wire, type) else str(self.wire)

    @property
    def sdk_source(self) -> str:
        return f"{self.sdk or self.wire_source} | None"


class Option(NamedTuple):
    """One option of a job. The defaults are those of a plain one, and are the cautious choices."""

    name: str  # of the API's field and the SDK's keyword
    kind: ValueKind
    help: str = ""  # for `--help`; an option without it has no flag
    flag: str = ""  # its spellings, if not just `--` and its name
    metavar: str | None = None
    # Whether `dibs book` has the flag too, or only the commands that take a group have it.
    offered: Literal["jobs", "bookings too", "groups"] = "jobs"
    sdk: bool = True
    # Whether drafting copies it to the `JobSpec` or to the `Payload`, or has code for it.
    store: Literal["spec", "payload", "code"] = "spec"
    stored_as: str = ""  # the field there, if not its name
    # "screened" checks limits, budgets and approval rules again. None of them minds a "free" one.
    edit: Literal["screened", "free", "never"] = "screened"
    # If the spec stores it: whether changing it could make the same command run other code.
    alters_code: bool = True
    # The targets that do not honour it, each with its refusal, or with None if it is ignored there.
    not_on: Mapping[str, str | None] = {}
    # Who sees its value: all who see the job, those who see everything of it, or nobody.
    secrecy: Literal["public", "private", "secret"] = "private"
    in_replies: bool = True  # if the spec stores it, a job in a reply has that field
    in_story: bool = True  # the event of an edit mentions it
    # For the reference page, which shows `help` unless there is a `doc`.
    value: str = ""
    default: str = ""
    doc: str = ""

    @property
    def field(self) -> str:
        return self.stored_as or self.name

    @property
    def spellings(self) -> list[str]:
        """Its flags, as click takes them."""
        if not self.help:
            return []
        return self.flag.split() or ["--" + self.name.replace("_", "-")]

    def read(self, value: Any) -> Any:
        """Returns what to store for a stated value, or raises `Invalid`."""
        return self.kind.read(self.name, value)


@contextmanager
def naming(option: str) -> Iterator[None]:
    """Puts the option's name before the message of an `Invalid`."""
    try:
        yield
    except Invalid as error:
        raise Invalid(f"{option}: {error}") from None


def canonical_target(name: str) -> str:
    """Returns the target that a name means: SimpleTuner calls Kubernetes `kubeflow`."""
    return "kubernetes" if name == "kubeflow" else name


def check_path(option: str, path: str) -> str:
    if not path.startswith("/") or "\0" in path or len(path) > 4096:
        raise Invalid(f"{option} must be an absolute path, not {quote(path)}")
    return path


def _integer(least: int, most: int) -> ValueKind:
    def read(option: str, value: int) -> int:
        if not least <= value <= most:
            raise Invalid(f"{option} must be from {least} to {most}, not {quote(value)}")
        return value

    return ValueKind(int, read=read, bounds=(least, most))


def _named(parse: Callable[[Any], Any]) -> Callable[[str, Any], Any]:
    def read(option: str, value: Any) -> Any:
        with naming(option):
            return parse(value)

    return read


def _matching(pattern: str, refusal: str) -> Callable[[str], str]:
    def check(word: str) -> str:
        if not re.fullmatch(pattern, word, re.DOTALL):
            raise Invalid(refusal.format(quote(word)))
        return word

    return check


def _signal_name(given: int | str) -> str:
    """Returns a signal's name, since its number on one machine may not be that on another."""
    word = str(given).strip().upper().removeprefix("SIG")
    for member in signal.Signals:
        if word in (member.name.removeprefix("SIG"), str(member.value)):
            return member.name
    raise Invalid(f"{quote(given)} is not a signal; write it like TERM, INT or USR1")


def _or_none(parse: Callable[[Any], str]) -> Callable[[Any], str | None]:
    """Returns a parser that also takes `none`, which lifts the option."""
    return lambda given: None if given == "none" else parse(given)


def _time_limit(stated: float | str | None) -> float | None:
    """Returns seconds, or None for no limit."""
    if stated is None or str(stated).strip().lower() in ("none", ""):
        return None
    if (seconds := parse_duration(stated)) == 0:
        raise Invalid("it must be longer than 0s; write none for no limit")
    return seconds


def _duration_or_none(word: str) -> str:
    if word.lower() != "none":
        parse_duration(word)
    return word


def split_gpus(given: float | str) -> tuple[str | None, Amount]:
    """Returns the model, if one is named, and the amount in `2`, `0.25` or `a100:0.5`."""
    model, colon, amount = check_name("it", str(given)).strip().lower().rpartition(":")
    if colon and (":" in model or not re.search("[a-z0-9]", model)):
        raise Invalid(f"{quote(given)} is not a model and count like a100:2")
    if not amount.isdecimal() and re.fullmatch(r"[0-9.]+ *[gm]i?b|[0-9.]+ *(gi?|mi)", amount):
        raise Invalid(f"{quote(given)} is a size; --gpu-share asks for that much of a card")
    return model or None, parse_gpus(amount)


def _gpus_word(word: str) -> str:
    split_gpus(word)
    return word


def _passed_names(option: str, names: list[str]) -> tuple[str, ...]:
    if any("=" in name for name in names):
        raise Invalid(f"{option} takes names; env takes NAME=VALUE")
    split = [name.strip() for entry in names for name in entry.split(",") if name.strip()]
    if len(split) > _MOST_PASSED:
        raise Invalid(f"{option} takes at most {_MOST_PASSED} names; a glob covers many")
    return tuple(check_name(f"a name in {option}", name) for name in split)


def _node_names(option: str, names: list[str]) -> tuple[str, ...]:
    split = {name.strip() for entry in names for name in entry.split(",")}
    if len(split) > _MOST_NODES:
        raise Invalid(f"{option} takes at most {_MOST_NODES} names")
    return tuple(sorted(check_name(f"a name in {option}", name) for name in split))


def _runner_words(option: str, words: list[str]) -> tuple[str, ...]:
    if words and not re.fullmatch(r"dibs(\.[a-z_]+)+\.runner", words[0]):
        raise Invalid(f"{option}: {quote(words[0])} is not one of dibs's runners")
    if "\0" in (whole := "".join(words)) or len(whole) > _LONGEST_RUNNER:
        raise Invalid(f"{option} has a NUL character, or is over {_LONGEST_RUNNER} characters long")
    return tuple(words)


def _check_rlimits(rlimits: dict[str, int]) -> dict[str, int]:
    for name, value in rlimits.items():
        if name not in RLIMITS:
            raise Invalid(f"{quote(name)} is none of {', '.join(RLIMITS)}")
        if not -1 <= value < 2**63:
            raise Invalid(f"{name} must be a whole number from 0 up, or -1 for no limit")
    return rlimits


def _terminal_size(size: list[int]) -> tuple[int, int]:
    if len(size) != 2 or not all(0 < each <= MOST_TERMINAL_CELLS for each in size):
        raise Invalid(f"it must be rows and columns from 1 to {MOST_TERMINAL_CELLS}, like [24, 80]")
    return size[0], size[1]


def _pairs(wire: Any, shape: str) -> ValueKind:
    """Returns the kind of an object that the command line writes as `NAME=VALUE` words."""
    check = _matching(r"[^=]+=.+", "{} is not " + shape)
    return ValueKind(wire | list[str], check_word=check, repeats=True, none_lifts=True)


# fmt: off
_TEXT, _SWITCH, _FLAG = ValueKind(str), ValueKind(bool), ValueKind(bool, unstated="false")
_NAME = ValueKind(str, read=lambda _option, name: check_name("the name", name))
_PATH = ValueKind(str, "str | os.PathLike[str]", check_path, word="path")
_SIZE, _QUANTITY = ValueKind(int | str, word="size"), ValueKind(int | float | str, word="quantity")
_DURATION = ValueKind(int | float | str, "float | str | timedelta", _named(parse_duration),
                      word="duration")
_TIME_LIMIT = _DURATION._replace(read=_named(_time_limit), word="text",
                                 check_word=_duration_or_none, unstated="absent")
_SIGNAL = ValueKind(int | str, "str | Signals", _named(_signal_name), check_word=_signal_name)
_WARNING = _SIGNAL._replace(read=_named(_or_none(_signal_name)),
                            check_word=lambda word: _or_none(_signal_name)(word) or word)
_PATTERN = ValueKind(str, "str | os.PathLike[str]", _named(_or_none(check_pattern)),
                     check_word=check_pattern)
_SCRIPT = ValueKind(str, "str | bytes | os.PathLike[str]", lambda _, text: check_script(text),
                    word="file")
_NODES = ValueKind(list[str], "str | Sequence[str]", _node_names, repeats=True, none_lifts=True)
_GPUS = ValueKind(int | float | str, "float | str", check_word=_gpus_word)
_DEVICES = ValueKind(list[int] | str, "Sequence[int]", check_word=_matching(
    r" *[0-9]+( *, *[0-9]+)* *", "{} is not a list of GPU indices like 0,1"))
_VARIABLES = ValueKind(dict[str, str] | list[str], "Mapping[str, str | os.PathLike[str]]",
                       check_word=_matching(r"[^=]+=.*", "write it as NAME=VALUE"), repeats=True)
_ANNOTATIONS = _VARIABLES._replace(sdk="Mapping[str, str]", none_lifts=True)
_NAMES = ValueKind(list[str], "Sequence[str]", _passed_names, repeats=True, none_lifts=True)
# An empty word is most likely a shell's variable, after a submission that failed.
_JOBS = ValueKind(list[str], "Handle | str | Sequence[Handle | str]", word="job", repeats=True,
                  check_word=_matching(".+", "it is empty; name a job or a group"))
_TARGET = ValueKind(str, 'Literal["auto", "local", "worker", "kubernetes"]', word="target")
_AMOUNTS = dict[str, int | float | str]

# Values for `not_on`. A new one of the `RunOptions` has the last without saying so.
_SIZES_A_MACHINE = {"cloud": "{} is not for cloud jobs; hardware_profile chooses their machine"}
_CHOSEN_BY_KUBERNETES = {
    "kubernetes": "{}: Kubernetes chooses a Pod's GPUs itself; ask for a count with gpus"}
_IGNORED_WITHOUT_KEEPER = dict.fromkeys(("kubernetes", "cloud"))
NEEDS_KEEPER = {"kubernetes": "{} is not for jobs in a Pod", "cloud": "{} is not for cloud jobs"}

# Families of options: those that size a job, say when it starts, or cannot change its code.
_sizing = partial(Option, store="code", not_on=_SIZES_A_MACHINE, secrecy="public")
_timing = partial(Option, store="code", edit="free", secrecy="public")
_harmless = partial(Option, alters_code=False, secrecy="public")
_automatic = partial(Option, sdk=False, store="code")  # the commands and the SDK fill these in

# In the order of `--help`.
_TABLE = (
    _sizing("gpus", _GPUS, "GPUs, or a part of one like 0.25. A command gets none unless it asks.",
            flag="-g --gpus", metavar="[MODEL:]N", offered="bookings too",
            value='`2`, `0.25` or `"a100:2"`', default="0, or its config's",
            doc="[GPUs](gpus.md), or [a part of one](../guides/sharing-a-gpu.md), optionally of "
            "one model. A command gets none unless it asks"),
    _sizing("gpu_share", _SIZE, "So much of one GPU's memory, such as 5GB; others share the rest.",
            offered="bookings too",
            doc="[A part of one GPU](../guides/sharing-a-gpu.md), as so much of its memory"),
    _sizing("gpu_memory", _SIZE, "The least memory on each GPU, such as 40GB.",
            offered="bookings too"),
    _sizing("devices", _DEVICES, "Exactly these GPU indices.", metavar="0,1",
            offered="bookings too", not_on=_SIZES_A_MACHINE | _CHOSEN_BY_KUBERNETES,
            value="`[0, 1]`", doc="Exactly these GPU indices, in this order"),
    Option("any_gpu", _FLAG, "Ignore the indices that a config names.", sdk=False, store="code",
           doc="Ignore the indices of a config, or of the job that is retried"),
    _sizing("cpus", _QUANTITY, "Cores to set aside, and threads to use, such as 4 or 500m.",
            offered="bookings too"),
    _sizing("memory", _SIZE, "Memory to set aside, such as 16Gi.", offered="bookings too"),
    _sizing("resource", _pairs(_AMOUNTS, "NAME=QUANTITY"),
            "Any other resource that the server offers.", metavar="NAME=QTY", sdk=False,
            value='`{"licence": 1}`'),
    _sizing("resources", ValueKind(_AMOUNTS, "Mapping[str, float | str]"),
            value='`{"licence": 1}`', doc="The SDK's name for `resource`"),
    _harmless("queue", _TEXT, "The queue to join.", flag="-q --queue", offered="bookings too",
              default="Your team's, or `default`", doc="The [queue](queues.md) to join"),
    _harmless("name", _NAME, "A name, which can stand for the id.", flag="-n --name",
              offered="bookings too", edit="free"),
    _timing("priority", _integer(0, 50), "Higher goes first. For leads and admins.",
            offered="bookings too", default="Your role's"),
    Option("env", _VARIABLES, "A variable, on top of your present environment.",
           metavar="NAME=VALUE", store="code", secrecy="secret", value='`{"SEED": "1"}`'),
    Option("cwd", _PATH, "Where it runs, if not here.", metavar="DIR",
           default="Here; in the API, the home of the account that the job runs as",
           doc="Where it runs; `~` is that home. The commands and the SDK refuse one that is "
           "missing, unless the job goes to a worker or follows another"),
    Option("script", _SCRIPT, "Copy this file now; run the copy, or give it as {script}.",
           metavar="FILE", store="payload", secrecy="secret",
           not_on={"cloud": "{} is not for cloud jobs"},
           value="Text, up to 512 KiB; in the SDK also bytes, or a `Path` to read",
           doc="[A script](../guides/scripts-and-output.md#scripts) that is copied at submission. "
           "It is the command, or `{script}` in it"),
    Option("output", _PATTERN, "Write its output to this file too, such as {name}-{number}.out.",
           flag="-o --output", metavar="FILE", in_replies=False,
           value='`"{number}.out"`, or `none`',
           doc="Write its output to [this file](../guides/scripts-and-output.md#output-files) as "
           "well as to its log"),
    Option("error", _PATTERN, "Write its standard error to this file instead.", metavar="FILE",
           in_replies=False, value='`"{number}.err"`, or `none`', default="Its `output`",
           doc="The file for its standard error"),
    Option("append_output", _SWITCH, "Add to those files, if they exist; or empty them first.",
           flag="--append-output/--replace-output",
           doc="Keep what those files hold. A later attempt and a retry always do"),
    Option("interactive", _SWITCH, "Connect its standard input: a terminal, or what is piped in.",
           flag="-i --interactive", sdk=False, secrecy="public",
           doc="Give it [a terminal, or piped input](../guides/interactive.md)"),
    Option("port", _SWITCH, "Give it a free port, as {port} and in DIBS_JOB_PORT.",
           flag="--port/--no-port", stored_as="wants_port",
           not_on={"cloud": "{} is not for cloud jobs"},
           doc="Give it [a free port](../guides/ports.md), as `{port}` and in `DIBS_JOB_PORT`"),
    Option("no_wait", _FLAG, "Reject it if it cannot start now.",
           offered="bookings too", store="code", edit="never",
           doc="Reject it, leaving nothing behind, if it cannot start now without an eviction"),
    Option("hold", _FLAG, "Queue it held, until `dibs release`.", store="code", edit="never",
           doc="Queue it [held](../guides/editing-jobs.md#holding-a-job), so that it starts only "
           "once it is released"),
    Option("dry_run", _FLAG, "Only say what would happen.", sdk=False, store="code", edit="never"),
    Option("target", _TARGET, "Where it may run: auto, local, worker, kubernetes or cloud.",
           flag="-t --target", metavar="TARGET", offered="bookings too", store="code",
           secrecy="public", default="`auto`",
           doc="[Where it runs](../admin/workers.md#where-a-job-runs): `auto`, `local` or "
           "`worker`. `cloud` runs a config on [Replicate](../admin/cloud.md). `kubernetes`, or "
           "`kubeflow`, takes `default_image`"),
    Option("image", _TEXT, "Run it in this container image, on Kubernetes.", store="code",
           doc="Run it in this image, on [Kubernetes](../admin/kubernetes.md#jobs-in-pods)"),
    Option("label", _pairs(dict[str, str], "KEY=GLOB"), "A label that a worker must match.",
           metavar="KEY=GLOB", offered="bookings too", sdk=False, store="code", secrecy="public",
           value='`{"room": "b*"}`'),
    Option("worker_labels", ValueKind(dict[str, str], "Mapping[str, str]"), store="code",
           secrecy="public", value='`{"room": "b*"}`', doc="The SDK's name for `label`"),
    Option("node", _NODES, "Run it only on these nodes.", metavar="NAME,...", store="code",
           secrecy="public", not_on={"cloud": "{} is not for cloud jobs"}, value='`["gpu1"]`',
           doc="Run it [only on these nodes](../admin/workers.md#where-a-job-runs)"),
    Option("exclude_node", _NODES, "Never run it on these nodes.", metavar="NAME,...",
           store="code", secrecy="public", not_on={"cloud": "{} is not for cloud jobs"},
           value='`["gpu2"]`'),
    _harmless("nodes", _integer(1, 4096), "Run so many replicas together, as for torchrun.",
              metavar="N", stored_as="replicas", in_replies=False, default="1",
              doc="[The number of replicas](../admin/workers.md#multi-node-jobs), each with what "
              "the job asks for"),
    Option("pass_env", _NAMES, "Your variables that it gets even on a machine without your files.",
           metavar="NAME,...", in_replies=False, value='`["HF_TOKEN"]`',
           doc="Your variables that it gets even on a worker without `--shared-fs`, or in a Pod"),
    _harmless("fence", _SWITCH, "If its worker is cut off, stop it and queue it again.",
              flag="--fence/--no-fence", default="The setting `fence`",
              doc="[Stop it and queue it again](../admin/workers.md#fencing) if its worker is cut "
              "off"),
    _timing("after", _JOBS, "Start once this has completed."),
    _timing("after_any", _JOBS, "Once it has ended in any way.",
            doc="Start once this has ended in any way"),
    _timing("after_failed", _JOBS, "Once it has failed or been cancelled.",
            doc="Start once this has failed or been cancelled, and never if it completes"),
    _harmless("one_at_a_time", _SWITCH, "Wait for your earlier jobs of the same name.",
              flag="--one-at-a-time/--side-by-side", edit="free",
              doc="Start once your earlier jobs [of the same name]"
              "(../guides/dependencies-and-hours.md#one-at-a-time) have ended"),
    _timing("at", ValueKind(str, "str | datetime | timedelta"),
            "Not before 22:00, a date and time, or +2h.", metavar="TIME", offered="bookings too",
            value='`"22:00"`; in the SDK also a `datetime`, or a `timedelta` from now'),
    _timing("window", _TEXT, "Only start in these hours.", metavar="22:00-07:00",
            value='`"22:00-07:00"`'),
    _timing("timezone", _TEXT, in_story=False, value='`"Europe/Paris"` or `"+01:00"`',
            default="The commands and the SDK send yours", doc="For `at` and `window`"),
    Option("time_limit", _TIME_LIMIT, "Stop an attempt after this long, or `none`.",
           metavar="DURATION", store="code", secrecy="public", value="Duration, or `none`",
           default="Its queue's, or the server's",
           doc="Stop an attempt after this long. `none` asks for no limit, whatever the default; a "
           "`max_time_limit` refuses that. It can be edited while the job runs"),
    _harmless("warn_signal", _WARNING, "Send this signal ahead of the time limit.",
              metavar="SIGNAL", value='`"USR1"`, or `none`',
              doc="[Warn its main process](jobs.md#a-warning-before-the-time-limit) of the time "
              "limit with this signal"),
    _harmless("warn_before", _DURATION, "How long ahead.  [default: 1m]", default="`1m`",
              doc="How long before the time limit `warn_signal` is sent"),
    _harmless("retries", _integer(0, 1000), "More runs if it fails.", default="0",
              doc="How many more times it may run if it fails"),
    _harmless("grace", _DURATION, "From the stop signal to SIGKILL.  [default: 30s]",
              default="`30s`", doc="From the stop signal to SIGKILL"),
    _harmless("stop_signal", _SIGNAL, "To stop it.  [default: TERM]", metavar="SIGNAL",
              value='`"INT"`; in the SDK also `signal.SIGINT`', default="`TERM`",
              doc="The signal that [stops](jobs.md#stopping) it"),
    _harmless("no_preempt", ValueKind(bool, read=lambda _option, value: not value),
              "Never evict it; or allow that again.", flag="--no-preempt/--preemptible",
              stored_as="preemptible", doc="Never evict it; it then [may not borrow]"
              "(../explain/decisions.md#jobs-that-cannot-be-evicted)"),
    Option("notify", ValueKind(list[str] | str, "str | Sequence[str]", repeats=True),
           "Send a message there when it ends; `none` for no message at all.", metavar="URL",
           store="code", edit="free", secrecy="secret", value="A URL, a list of them, or `none`",
           doc="Send [messages](../guides/notifications.md) there; `none` silences the job. The "
           "job shows only their schemes"),
    Option("annotations", _ANNOTATIONS, "A note that is kept with the job, and that dibs ignores.",
           flag="--annotation", metavar="KEY=VALUE", store="code", edit="free",
           value='`{"ticket": "ML-7"}`',
           doc="[Notes](jobs.md#annotations) that are kept with the job, for you or your tools"),
    Option("hardware_profile", _TEXT, "In the cloud: h100 or l40s, alone or with -x2, -x4, -x8.",
           metavar="PROFILE", sdk=False, store="code", secrecy="public"),
    Option("requires_approval", _SWITCH, "Wait for a lead's yes.", flag="--for-approval",
           store="code", secrecy="public",
           doc="Wait for a lead's [approval](../admin/budgets.md#approvals)"),
    _timing("max_parallel", ValueKind(int, bounds=(1, None)), "Of a sweep: so many at once.",
            doc="The most jobs of a sweep that run at once. In the SDK, `sweep` takes it",
            metavar="N", offered="groups", sdk=False),
    _automatic("inherited_env", ValueKind(dict[str, str]), secrecy="secret", value="An object",
               doc="The submitter's environment, which `env` overrides"),
    _automatic("umask", _integer(0, 0o777), store="spec", in_replies=False,
               default="18, that is 022", doc="The submitter's umask"),
    _automatic("runner", ValueKind(list[str], read=_runner_words), store="spec", in_replies=False,
               value="A module of dibs, and its arguments",
               doc="What each node runs in the command's place: [its runner](glossary.md)"),
    _automatic("terminal", ValueKind(list[int], read=_named(_terminal_size)), store="spec",
               in_story=False, value="`[24, 80]`",
               doc="With `interactive`: its terminal's rows and columns. Without it, the job reads "
               "from a pipe"),
    _automatic("rlimits", ValueKind(dict[str, int], read=_named(_check_rlimits)), store="payload",
               not_on=_IGNORED_WITHOUT_KEEPER, value='`{"nofile": 4096}`',
               doc=f"The submitter's soft limits, with -1 for none: `{'`, `'.join(RLIMITS)}`"),
    _automatic("nice", _integer(0, 19), store="payload", not_on=_IGNORED_WITHOUT_KEEPER,
               default="0", doc="The submitter's niceness"),
    _automatic("git_root", _PATH, in_story=False, doc="The git work tree that its code came from"),
    _automatic("git_commit", _TEXT, doc="With `git_root`: the whole hash"),
    _automatic("snapshot_of", _PATH, doc="The directory of which the client has made a snapshot, "
               "which it gives as `cwd`"),
    _automatic("snapshot_words", ValueKind(dict[str, str]), in_story=False, value="An object",
               doc="With `snapshot_of`: words of the command, each with the one that replaces it"),
    _automatic("snapshot_sent", ValueKind(dict[str, str]), in_story=False, value="An object",
               doc="With `snapshot_of`: the `digest` of the uploaded snapshot, the tops of its "
               "`original` and of its still empty `copy`, and a list of what it has `left_out`"),
    _automatic("import_hook", _PATH, store="payload", in_story=False,
               doc="With `snapshot_of`: a folder for the end of `PYTHONPATH`"),
)
# fmt: on

OPTIONS = {option.name: option for option in _TABLE}
DEPENDENCY_OPTIONS = tuple(option.name for option in _TABLE if option.kind is _JOBS)
