"""The settings that can change while the server runs."""

import re
import shlex
from collections.abc import Callable, Mapping
from enum import StrEnum
from types import NoneType
from typing import Annotated, Any, get_args, get_type_hints

from msgspec import Struct, structs

from dibs.model.accounting import BudgetAction, Period
from dibs.model.errors import Invalid
from dibs.model.log_limits import LogLimits
from dibs.model.people import Level, check_handle, read_level, read_signup_groups, read_trusted
from dibs.model.text import did_you_mean, quote
from dibs.model.units import exact_duration, exact_size, parse_duration, parse_size, unit_warnings

# Stands for each node's own core count.
CORES = -1
# Stands for a cap of 1 that counts only training configs. Nobody can set it: it is the default.
ONE_CONFIG = -1
_DURATION_NAME = r"_(seconds|time_limit|half_life|grace|timeout|age)$"
_LAUNCHER = "simpletuner train --env {dir} accelerate_extra_args={accelerate_args}"


class QuotaMode(StrEnum):
    AUTO = "auto"
    CAPACITY = "capacity"
    PROPORTION = "proportion"


class Visibility(StrEnum):
    ALL = "all"
    TEAM = "team"
    OWN = "own"


def _refuse(value: object, wanted: str) -> Invalid:
    return Invalid(f"must be {wanted}, not {'none' if value is None else quote(value)}")


def _number(value: object) -> float:
    """Returns the value as a number, or else NaN, which fails every range check."""
    try:
        if isinstance(value, int | float | str) and not isinstance(value, bool):
            number = float(value)
            return int(number) if number.is_integer() else number
    except (ValueError, OverflowError):
        pass
    return float("nan")


def _count(value: object) -> int:
    number = _number(value)
    if not isinstance(number, int) or not 1 <= number < 2**31:
        raise _refuse(value, f"a whole number of at least 1 (and at most {2**31 - 1})")
    return number


def _minutes(value: object) -> float:
    has_unit = isinstance(value, str) and value[:1].isdigit() and value[-1:].isalpha()
    if not 0 < (number := _number(parse_duration(str(value)) / 60 if has_unit else value)) <= 10**7:
        raise _refuse(value, "a number of minutes above 0")
    return number


def _seconds(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise _refuse(value, "a duration, such as 90s or 2h30m")
    return _number(parse_duration(value))


def _time_limit(value: object) -> float:
    if not (seconds := _seconds(value)):
        raise _refuse(value, "longer than 0s (none lifts it)")
    return seconds


def _age(value: object) -> float:
    """Reads how long something is kept. What is under an hour was surely meant as far longer."""
    if isinstance(value, str) and unit_warnings("it", value):
        raise _refuse(value, f"a duration with its unit, such as {value.strip()}d")
    if (seconds := _time_limit(value)) < 3600:
        raise _refuse(value, "at least 1h, such as 30d (m is minutes, and a number is seconds)")
    return seconds


def read_switch(value: object) -> bool:
    word = str(value).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise _refuse(value, "true or false")
    return word in ("true", "yes", "on", "1")


def _at_least(least: float, example: str) -> Callable[[object], object]:
    def read(value: object) -> float:
        if (seconds := _seconds(value)) < least:
            raise _refuse(value, f"a duration of at least {least:g}s, such as {example}")
        return seconds

    return read


def _price(value: object) -> float:
    if not 0 < (number := _number(value)) <= 1000:
        raise _refuse(value, "a number of dollars above 0")
    return number


def _one_of(choices: type[StrEnum]) -> Callable[[object], object]:
    def read(value: object) -> StrEnum:
        if value not in list(choices):
            raise _refuse(value, f"one of {', '.join(choices)}")
        return choices(str(value))

    return read


def _account(value: object) -> str:
    if not isinstance(value, str) or not value.isprintable() or not 0 < len(value) < 254:
        raise _refuse(value, "the name of a Unix account")
    return value


def _users(value: object, whose: str = "users'") -> str | None:
    entries = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise _refuse(value, f"{whose} names between commas, or all")
    return ",".join(read_trusted(map(str, entries))) or None


def _workers(value: object) -> str | None:
    return _users(value, "workers'")


def _signup_groups(value: object) -> str | None:
    entries = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise _refuse(value, "Unix groups between commas, each GROUP or GROUP:TEAM")
    teams = read_signup_groups(",".join(map(str, entries)))
    return ",".join(f"{group}:{team}" if team else group for group, team in teams.items()) or None


def _signup_role(value: object) -> Level:
    if (level := read_level(str(value))) is Level.ADMIN:
        raise Invalid("cannot be admin, since admins are trusted like root; promote each by name")
    return level


def _team(value: object) -> str:
    if not isinstance(value, str):
        raise _refuse(value, "a team's name")
    return check_handle("the team's name", value)


def _budget_limit(value: object) -> float:
    if not 0 <= (number := _number(value)) <= 10**12:
        raise _refuse(value, "a number from 0 to 10^12")
    return number


def _command_line(value: object) -> str:
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        value = shlex.join(value)
    try:
        if isinstance(value, str) and "\0" not in value and shlex.split(value):
            return value
    except ValueError as error:
        raise Invalid(f"{quote(value)} cannot be split into words: {error}") from None
    raise _refuse(value, "a command line")


def read_image(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[a-z0-9][-\w./:@]{0,511}", value, re.ASCII):
        raise Invalid(f"{quote(value)} is not an image, such as pytorch/pytorch:latest")
    return value


def _size(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | str) or parse_size(value) < 2**20:
        raise _refuse(value, "a size of at least 1Mi, such as 20Gi")
    return parse_size(value)


def _absolute_path(value: object) -> str:
    if not isinstance(value, str) or not value.startswith("/") or "\0" in value:
        raise _refuse(value, "an absolute path")
    return value


class Settings(Struct, frozen=True, kw_only=True):
    # Each is annotated with the reader that checks its value. `none` is read where the type has it.
    local_job_max_concurrent: Annotated[int | None, _count] = ONE_CONFIG
    local_gpu_max_concurrent: Annotated[int | None, _count] = None
    cpu_job_max_concurrent: Annotated[int | None, _count] = CORES
    max_concurrent: Annotated[int, _count] = 5
    user_max_concurrent: Annotated[int, _count] = 2
    team_max_concurrent: Annotated[int, _count] = 10
    enable_fair_share: Annotated[bool, read_switch] = False
    fair_share_half_life: Annotated[float, _at_least(60, "7d")] = 7 * 86400
    user_max_gpus: Annotated[int | None, _count] = None
    quota_mode: Annotated[QuotaMode, _one_of(QuotaMode)] = QuotaMode.AUTO
    preemption: Annotated[bool, read_switch] = False
    min_runtime_seconds: Annotated[float, _seconds] = 0
    starvation_threshold_minutes: Annotated[float, _minutes] = 60
    cancel_settle_seconds: Annotated[float | None, _seconds] = 2
    max_attempts: Annotated[int, _count] = 3
    default_time_limit: Annotated[float | None, _time_limit] = None
    max_time_limit: Annotated[float | None, _time_limit] = None
    max_grace: Annotated[float, _at_least(30, "15m")] = 900
    detached_idle_timeout: Annotated[float | None, _time_limit] = 7200
    enforce_memory: Annotated[bool, read_switch] = False
    worker_heartbeat_seconds: Annotated[float, _at_least(0.05, "30s")] = 30
    worker_timeout_seconds: Annotated[float, _at_least(0.5, "2m")] = 120
    fence: Annotated[bool, read_switch] = False
    drain_after_launch_failures: Annotated[int | None, _count] = 3
    max_snapshot_storage: Annotated[int, _size] = 20 * 2**30
    max_unfetched: Annotated[int | None, _size] = 2**40
    max_log_age: Annotated[float | None, _age] = None
    max_log_storage: Annotated[int | None, _size] = None
    polling_enabled: Annotated[bool, read_switch] = True
    job_visibility: Annotated[Visibility, _one_of(Visibility)] = Visibility.ALL
    viewers_can_submit: Annotated[bool, read_switch] = False
    default_unix_user: Annotated[str | None, _account] = None
    trusted_users: Annotated[str | None, _users] = None  # their names between commas, or "all"
    trusted_workers: Annotated[str | None, _workers] = None  # likewise
    signup_groups: Annotated[str | None, _signup_groups] = None
    signup_role: Annotated[Level, _signup_role] = Level.RESEARCHER
    signup_team: Annotated[str | None, _team] = None
    signup_gpu_hours: Annotated[float | None, _budget_limit] = None
    signup_usd: Annotated[float | None, _budget_limit] = None
    signup_budget_per: Annotated[Period, _one_of(Period)] = Period.MONTH
    signup_budget_action: Annotated[BudgetAction, _one_of(BudgetAction)] = BudgetAction.BLOCK
    launcher: Annotated[str, _command_line] = _LAUNCHER
    default_image: Annotated[str | None, read_image] = None
    config_cwd: Annotated[str | None, _absolute_path] = None
    config_env_file: Annotated[str | None, _absolute_path] = None
    h100_usd_per_gpu_second: Annotated[float, _price] = 0.001525
    l40s_usd_per_gpu_second: Annotated[float, _price] = 0.000972222

    @property
    def log_limits(self) -> LogLimits:
        return LogLimits(self.max_log_age, self.max_log_storage)


_DECLARED = get_type_hints(Settings, include_extras=True)
# The settings that are in seconds, and those that are in bytes.
DURATIONS = frozenset(name for name in _DECLARED if re.search(_DURATION_NAME, name))
SIZES = frozenset(name for name, kind in _DECLARED.items() if get_args(kind)[1] is _size)


class CountedJobs(StrEnum):
    TRAINING_CONFIGS = "training_configs"
    GPU_JOBS = "gpu_jobs"


class ShownSettings(Settings, frozen=True, kw_only=True):
    """The settings as replies give them, with numbers in place of the stand-ins."""

    local_job_cap_counts: CountedJobs  # follows from local_job_max_concurrent, and cannot be set


def show_settings(settings: Settings, cores: int) -> ShownSettings:
    values, counts = structs.asdict(settings), CountedJobs.GPU_JOBS
    if settings.local_job_max_concurrent == ONE_CONFIG:
        values["local_job_max_concurrent"], counts = 1, CountedJobs.TRAINING_CONFIGS
    if settings.cpu_job_max_concurrent == CORES:
        values["cpu_job_max_concurrent"] = cores
    return ShownSettings(**values, local_job_cap_counts=counts)


def without_echo(values: Mapping[str, object], shown: ShownSettings) -> dict[str, object]:
    """Returns the values to set: of a whole reply that a client sends back, only the changes.

    Otherwise the default cap of 1 in that reply would count as set, and hold back commands.
    """
    chosen = {name: value for name, value in values.items() if name != "local_job_cap_counts"}
    if chosen.keys() != _DECLARED.keys():
        return chosen
    return {name: value for name, value in chosen.items() if value != getattr(shown, name)}


def describe_setting(name: str, value: object) -> str:
    """Returns a value in words, for the audit trail."""
    if (name, value) == ("local_job_max_concurrent", ONE_CONFIG):
        return "1 (training configs only)"
    if (name, value) == ("cpu_job_max_concurrent", CORES):
        return "the core count"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and name in DURATIONS:
        return exact_duration(value)
    if isinstance(value, int) and name in SIZES:
        return exact_size(value)
    return str(value)


def restore_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns stored settings with their choices as enums, which are compared by identity."""
    defaults = Settings()
    return {
        name: type(usual)(value) if isinstance(usual := getattr(defaults, name), StrEnum) else value
        for name, value in stored.items()
        if name in _DECLARED  # an earlier release may have stored one that is gone
    }


def read_settings(values: Mapping[str, object]) -> dict[str, Any]:
    """Checks values from JSON, TOML or the environment, and gives them their proper types."""
    checked = {}
    for name, value in values.items():
        kind, read = get_args(_DECLARED[check_setting_name(name)])
        is_none = NoneType in get_args(kind) and str(value).lower() in ("none", "null")
        try:
            checked[name] = None if is_none else read(value)
        except Invalid as error:
            raise Invalid(f"{name}: {error}") from None
    return checked


def check_setting_name(name: str) -> str:
    if name not in _DECLARED:
        raise Invalid(f"there is no setting {quote(name)}{did_you_mean(name, _DECLARED)}")
    return name
