"""Approval rules: editing them, and finding the strictest one that a job matches."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from msgspec import UNSET, Struct, UnsetType, structs

from dibs.control.state.bulk.steps import Steps, at_once, map_in_steps
from dibs.control.state.clock import DAY_SECONDS
from dibs.control.state.live import State
from dibs.control.state.spending import fits
from dibs.control.state.view import StateView
from dibs.model.approvals import ApprovalReason, Demand, Rule, RuleCondition, describe_gpu_hours
from dibs.model.cloud import LOCAL, REPLICATE, split_profile
from dibs.model.errors import Invalid, Malformed, NotFound
from dibs.model.gpu_models import model_of
from dibs.model.job import JobRecord
from dibs.model.people import Level, User, read_level
from dibs.model.text import check_name, did_you_mean, quote

_PROVIDERS = (LOCAL, REPLICATE)
_BY_SIZE = (RuleCondition.COST_EXCEEDS, RuleCondition.GPU_HOURS_EXCEED)


class RuleForm(Struct, kw_only=True, forbid_unknown_fields=True):
    """A rule's fields to set. `type` is another name for `condition`, `enabled` for `is_active`."""

    name: str | UnsetType = UNSET
    description: str | UnsetType | None = UNSET
    condition: str | UnsetType = UNSET
    type: str | UnsetType = UNSET
    threshold: str | int | float | UnsetType | None = UNSET
    is_active: bool | UnsetType = UNSET
    enabled: bool | UnsetType = UNSET
    priority: int | UnsetType = UNSET
    applies_to_provider: str | UnsetType | None = UNSET
    applies_to_level: str | UnsetType | None = UNSET
    exempt_levels: list[str] | UnsetType | None = UNSET
    required_approver_level: str | UnsetType = UNSET
    # These are accepted and ignored, so that a rule that was read can be sent back.
    id: Any = UNSET
    created_at: Any = UNSET
    created_by: Any = UNSET
    success: Any = UNSET
    is_new: Any = UNSET


class _Size(Struct):
    """What a job can use, or all the unfinished jobs of a sweep."""

    gpu_hours: float = 0.0
    usd: float = 0.0


def list_rules(state: StateView, _: User | None = None) -> list[Rule]:
    return sorted(state.rules.values(), key=trying_order)


def trying_order(rule: Rule) -> tuple[bool, int, int]:
    """Returns a sort key with the rules that need an admin first, so that the strictest counts."""
    return rule.required_approver_level is not Level.ADMIN, -rule.priority, rule.id


def find_rule(state: StateView, _: User, rule_id: int) -> Rule:
    if (rule := state.rules.get(str(rule_id))) is None:
        raise NotFound(f"there is no rule {rule_id}; `dibs approval rules` shows them")
    return rule


def add_rule(state: State, caller: User, form: RuleForm) -> Rule:
    """Adds a rule, or returns the one that is there already if the two are alike in everything."""
    stated = _read_form(form, None)
    if "condition" not in stated:
        raise Malformed(f"a rule needs a condition: one of {', '.join(RuleCondition)}")
    stated.setdefault("name", stated["condition"].value)
    rule = _checked(Rule(id=0, created_at=state.clock.wall(), created_by=caller.id, **stated))
    for old in state.rules.values():
        origin = {"id": old.id, "created_at": old.created_at, "created_by": old.created_by}
        if old == structs.replace(rule, **origin):
            return old
    rule = structs.replace(rule, id=state.next_id("rule"))
    state.audit(caller, "rule.add", f"rule {rule.id}", _describe(rule))
    return _store(state, rule)


def change_rule(state: State, caller: User, rule_id: int, form: RuleForm) -> Rule:
    before = find_rule(state, caller, rule_id)
    rule = _checked(structs.replace(before, **_read_form(form, before)))
    state.audit(caller, "rule.set", f"rule {rule.id}", f"{_describe(before)} -> {_describe(rule)}")
    return _store(state, rule)


def delete_rule(state: State, caller: User, rule_id: int) -> Rule:
    rule = find_rule(state, caller, rule_id)
    state.rules.remove(rule_id)
    state.audit(caller, "rule.delete", f"rule {rule_id}", _describe(rule))
    return rule


def matches(
    state: StateView, owner: User, jobs: Sequence[JobRecord]
) -> Steps[list[tuple[Rule, str] | None]]:
    """Returns for each job the strictest rule that it matches, if any, with the reason."""
    if not (rules := _rules_for(state, owner)):
        return [None] * len(jobs)
    sizes, unsized = (yield from _sizes(state, jobs if go_by_size(state, owner) else [])), _Size()

    def first_match(job: JobRecord) -> tuple[Rule, str] | None:
        for rule in rules:
            size = sizes.get(job.group_id or job.id, unsized)
            if _covers(rule, job) and (how := _how_it_matches(state, rule, owner, job, size)):
                return rule, _reason(rule, how)
        return None

    return (yield from map_in_steps(jobs, first_match))


def go_by_size(state: StateView, owner: User) -> bool:
    """Whether some rule for the owner goes by what a job, or its whole sweep, can use."""
    return any(rule.condition in _BY_SIZE for rule in _rules_for(state, owner))


def daily_limit_grounds(
    state: StateView, owner: User, jobs: Sequence[JobRecord], new: int
) -> Steps[list[tuple[ApprovalReason, ...]]]:
    """Returns for each job the daily limits that it exceeds, counting these jobs as the latest.

    `new` is how many of the jobs are not yet counted among the day's submissions.
    """
    if not (rules := _daily_limits(state, owner)):
        return [()] * len(jobs)
    first = _submitted_in_last_day(state, owner) + new - len(jobs) + 1
    how = "it is its submitter's job number {} in 24 hours, above {}"

    def grounds(nth: int) -> tuple[ApprovalReason, ...]:
        return tuple(
            ApprovalReason(_reason(rule, how.format(first + nth, rule.threshold)), rule.id)
            for rule in rules
            if first + nth > float(rule.threshold) and _covers(rule, jobs[nth])
        )

    return (yield from map_in_steps(range(len(jobs)), grounds))


def within_daily_limits(state: StateView, owner: User, count: int) -> int:
    """Returns how many of so many new jobs each daily limit would let pass, added up."""
    rules = _daily_limits(state, owner)
    earlier = _submitted_in_last_day(state, owner) if rules else 0
    return sum(min(count, max(0, int(float(rule.threshold)) - earlier)) for rule in rules)


def _daily_limits(state: StateView, owner: User) -> list[Rule]:
    return [r for r in _rules_for(state, owner) if r.condition is RuleCondition.DAILY_JOBS_EXCEED]


def _store(state: State, rule: Rule) -> Rule:
    """Stores a rule. If it needs an admin, so do the open requests whose jobs match it."""
    state.rules.put(rule.id, rule)
    if rule.required_approver_level is not Level.ADMIN:
        return rule
    by_owner: dict[int, list[JobRecord]] = defaultdict(list)
    for request in state.approvals.values():
        if request.approver_level is not Level.ADMIN:
            by_owner[request.user_id].append(state.jobs[request.job_id])
    for user_id, jobs in by_owner.items():
        found = at_once(matches(state, state.directory.user(user_id), jobs))
        for job, match in zip(jobs, found, strict=True):
            if match and match[0] == rule and job.approval_id:
                request = state.approvals[job.approval_id]
                stricter = {"rule_id": rule.id, "reason": match[1], "approver_level": Level.ADMIN}
                state.note_approval(structs.replace(request, **stricter))
    return rule


def _sizes(state: StateView, jobs: Sequence[JobRecord]) -> Steps[dict[str, _Size]]:
    """Returns the size of each lone job and each whole sweep, so that splitting evades no rule."""
    groups = {job.group_id for job in jobs if job.group_id}
    members = {job.id: job for group_id in groups for job in state.unfinished_in(group_id)}
    sizes: dict[str, _Size] = defaultdict(_Size)

    def add(job: JobRecord) -> None:
        size, demand = sizes[job.group_id or job.id], Demand.of(job.spec)
        size.gpu_hours += demand.gpu_hours
        size.usd += demand.usd

    yield from map_in_steps(list((members | {job.id: job for job in jobs}).values()), add)
    return sizes


def _rules_for(state: StateView, owner: User) -> list[Rule]:
    return [
        rule
        for rule in list_rules(state)
        if rule.is_active and rule.applies_to_level in (None, owner.level)
        if owner.level not in rule.exempt_levels
    ]


def _covers(rule: Rule, job: JobRecord) -> bool:
    return rule.applies_to_provider in (None, job.spec.provider)


def _reason(rule: Rule, how: str) -> str:
    return f"rule {quote(rule.name)}: {how}"


def _how_it_matches(
    state: StateView, rule: Rule, owner: User, job: JobRecord, size: _Size
) -> str | None:
    spec, threshold = job.spec, rule.threshold
    whose = "its sweep's" if job.group_id else "its"
    match rule.condition:
        case RuleCondition.COST_EXCEEDS if not fits(size.usd, float(threshold)):
            return f"{whose} estimate of ${size.usd:,.2f} is above ${float(threshold):,.2f}"
        case RuleCondition.GPU_HOURS_EXCEED if not fits(size.gpu_hours, float(threshold)):
            most = describe_gpu_hours(float(threshold))
            return f"{'its sweep' if job.group_id else 'it'} may use more than {most}"
        case RuleCondition.HARDWARE_TYPE:
            for name in _hardware(state, job):
                if fnmatchcase(name.lower(), threshold.lower()):
                    return f"it may run on {name}"
        case RuleCondition.PROVIDER if spec.provider == threshold:
            return f"its provider is {threshold}"
        case RuleCondition.USER_LEVEL if not owner.level.reaches(Level(threshold)):
            return f"its submitter is below {threshold}"
        # Every job matches until one is admitted, or submitting twice would evade the rule.
        case RuleCondition.FIRST_JOB:
            providers = [rule.applies_to_provider] if rule.applies_to_provider else _PROVIDERS
            if all(f"{owner.id} {p}" not in state.directory.admitted_before for p in providers):
                return "its submitter has had no job let in yet"
        case RuleCondition.CONFIG_PATTERN if spec.config:
            name = spec.config.name
            if re.search(threshold, name) if _is_regex(threshold) else fnmatchcase(name, threshold):
                return f"its config matches {threshold}"
    return None


def _hardware(state: StateView, job: JobRecord) -> list[str]:
    """Returns every name of the hardware that the job could get, so "any GPU" evades no rule."""
    request = job.spec.request
    if job.spec.cloud:
        names = [job.spec.cloud.profile, split_profile(job.spec.cloud.profile)[0]]
        return names + [f"gpu-{name}" for name in names]
    cards = [name for _, name in state.scheduler.gpu_kinds(request)] if request.gpus else []
    return list(filter(None, [*cards, *map(model_of, cards), request.gpu_model]))


def _is_regex(pattern: str) -> bool:
    return pattern.startswith("^") or pattern.endswith("$")


def _submitted_in_last_day(state: StateView, owner: User) -> int:
    uncommitted = sum(count for user, _, count in state.changes.submissions if user == owner.id)
    with state.store.read() as reader:
        return uncommitted + reader.jobs_submitted(owner.id, state.clock.wall() - DAY_SECONDS)


def _read_form(form: RuleForm, before: Rule | None) -> dict[str, Any]:
    stated = {key: value for key, value in structs.asdict(form).items() if value is not UNSET}
    for alias, name in (("type", "condition"), ("enabled", "is_active")):
        # If a field and its alias disagree in a rule that was sent back, the changed one counts.
        if alias in stated and stated.get(name, old := getattr(before, name, None)) == old:
            stated[name] = stated[alias]
    readers: dict[str, Any] = {
        "name": lambda name: check_name("the rule's name", name),
        "description": lambda text: (text or "")[:2000],
        "condition": _condition,
        "threshold": lambda value: "" if value is None else str(value).strip(),
        "is_active": bool,
        "priority": lambda number: max(-(2**31), min(number, 2**31)),
        "applies_to_provider": lambda name: _provider(name) if name else None,
        "applies_to_level": lambda word: read_level(word) if word else None,
        "exempt_levels": lambda words: tuple(dict.fromkeys(map(read_level, words or ()))),
        "required_approver_level": read_level,
    }
    return {key: read(stated[key]) for key, read in readers.items() if key in stated}


def _checked(rule: Rule) -> Rule:
    condition, threshold = rule.condition, rule.threshold
    if not rule.required_approver_level.reaches(Level.LEAD):
        raise Invalid("required_approver_level must be lead or admin, since no one else approves")
    if condition is RuleCondition.FIRST_JOB:
        return rule
    check_name(f"the threshold of {condition}", threshold)
    if condition in (*_BY_SIZE, RuleCondition.DAILY_JOBS_EXCEED):
        threshold = threshold.removeprefix("$")
        if not re.fullmatch(r"[0-9]+\.?[0-9]*|\.[0-9]+", threshold) or math.isinf(float(threshold)):
            raise Invalid(f"the threshold of {condition} must be a number, not {quote(threshold)}")
    elif condition is RuleCondition.USER_LEVEL:
        if (threshold := read_level(threshold).value) == Level.VIEWER:
            raise Invalid(
                "user_level matches those below its threshold, and nobody is below viewer"
            )
    elif condition is RuleCondition.PROVIDER:
        threshold = _provider(threshold)
    elif condition is RuleCondition.CONFIG_PATTERN and _is_regex(threshold):
        try:
            re.compile(threshold)
        except (re.error, OverflowError, ValueError, RecursionError) as error:
            raise Invalid(f"{quote(threshold)} is not a regular expression: {error}") from None
    return structs.replace(rule, threshold=threshold)


def _condition(word: str) -> RuleCondition:
    if word not in list(RuleCondition):
        hint = did_you_mean(word, RuleCondition) or f"; choose from {', '.join(RuleCondition)}"
        raise Invalid(f"there is no condition {quote(word)}{hint}")
    return RuleCondition(word)


def _provider(name: str) -> str:
    if name.lower() not in _PROVIDERS:
        raise Invalid(f"there is no provider {quote(name)}; use {LOCAL} or {REPLICATE}")
    return name.lower()


def _describe(rule: Rule) -> str:
    parts = [
        f"{rule.name}: {rule.condition} {rule.threshold}".rstrip(),
        rule.applies_to_provider and f"only {rule.applies_to_provider}",
        rule.applies_to_level and f"only {rule.applies_to_level}",
        rule.exempt_levels and f"not {' or '.join(rule.exempt_levels)}",
        f"priority {rule.priority}, approved by {rule.required_approver_level}",
        not rule.is_active and "off",
    ]
    return ", ".join(str(part) for part in parts if part)
