"""Reads a job as its launch will, so that one that could not be launched is refused at once."""

from collections.abc import Mapping

from msgspec.structs import replace

from dibs.configs import CONFIG_FILE, KEYS_READ
from dibs.control.drafting import simpletuner
from dibs.control.drafting.kubernetes import check_carriable
from dibs.model.errors import Invalid
from dibs.model.job import JobSpec, Payload
from dibs.model.placeholders import fill, names_in
from dibs.model.text import quote

_LONGEST_WORD = 2**17  # Linux's limit on one argument or variable


def check_variables(spec: JobSpec, payload: Payload) -> None:
    """Refuses a config's job whose flags, from whichever variables, could not be read."""
    if not spec.config or spec.cloud:
        return
    if spec.point:
        payload = _with_values(payload, dict(spec.point.values))
    simpletuner.accelerate_args(payload.environment.get(simpletuner.ACCELERATE_ARGS, ""), 0, {})
    if CONFIG_FILE not in payload.config_files:
        simpletuner.config_of(payload)


class SweepTrials:
    """Checks each job of a sweep, and does the costly part only for values that can affect it."""

    def __init__(self, spec: JobSpec, payload: Payload) -> None:
        self._keys = list(simpletuner.config_of(payload).values) if spec.config else []
        variables = payload.environment if spec.config else {}
        flags = [text for name, text in variables.items() if name.endswith("_EXTRA_ARGS")]
        self._decisive = sorted(set(names_in([*self._keys, *flags])))
        self._tried: set[tuple[str | None, ...]] = set()
        self._varying = {k: text for k, text in payload.env.items() if names_in([text])}

    def check(self, spec: JobSpec, payload: Payload, values: Mapping[str, str]) -> None:
        """Refuses a job, given with its command and its `config.json` filled in."""
        words = (*spec.command, *(fill(text, values) for text in self._varying.values()))
        if max(map(len, words)) >= _LONGEST_WORD:
            raise Invalid(
                "an argument or a variable is over 128 KiB, which no program can be given"
            )
        if spec.image:
            check_carriable(spec, _with_values(payload, values))
        if (case := tuple(map(values.get, self._decisive))) not in self._tried:
            self._tried.add(case)
            self._check_keys(values)
            check_variables(spec, payload)

    def _check_keys(self, values: Mapping[str, str]) -> None:
        taken = {key for key in self._keys if fill(key, values) == key}
        for written in self._keys:
            if (key := fill(written, values)) == written:
                continue
            if (key := key.removeprefix("--")) in KEYS_READ:
                raise Invalid(
                    f"the key {quote(written)} becomes {key}, which dibs reads once for all of a "
                    "sweep's jobs; submit those jobs apart"
                )
            if key in taken:
                raise Invalid(f"the config would have the key {quote(key)} twice")
            taken.add(key)


def _with_values(payload: Payload, values: Mapping[str, str]) -> Payload:
    def filled(env: dict[str, str]) -> dict[str, str]:
        return {name: fill(text, values) for name, text in env.items()}

    return replace(payload, env=filled(payload.env), config_env=filled(payload.config_env))


def check_command(command: list[str]) -> tuple[str, ...]:
    if not command or not command[0]:
        raise Invalid("the command is empty")
    if any("\0" in word for word in command):
        raise Invalid("the command contains a NUL character, which no program can be given")
    return tuple(command)


def check_env(option: str, env: dict[str, str]) -> dict[str, str]:
    names = "".join(env)
    if "" not in env and "=" not in names and "\0" not in names + "".join(env.values()):
        return env
    for name, value in env.items():
        # What follows an = in a name is most likely a value, and values are never shown.
        shown = quote(name.partition("=")[0])
        if not name or "=" in name or "\0" in name:
            raise Invalid(f"{option}: a variable's name is empty, or has = or NUL in it: {shown}")
        if "\0" in value:
            raise Invalid(f"{option}: the value of {shown} contains a NUL character")
    return env
