"""Errors whose message is fit to show a user. `code` names the kind on the wire."""


class DibsError(Exception):
    code = "error"


class Invalid(DibsError):
    """A value that dibs cannot accept."""

    code = "invalid"


class Malformed(DibsError):
    """A request of the wrong shape."""

    code = "malformed"


class TooLarge(DibsError):
    code = "too_large"


class WrongState(DibsError):
    """An action that does not apply to the job as it is now."""

    code = "wrong_state"


class Outdated(DibsError):
    """A request that was to be carried out only in a state that no longer holds."""

    code = "outdated"


class Rejected(DibsError):
    """A well-formed job that can never run, or that cannot start now and may not wait."""

    code = "rejected"


class NotFound(DibsError):
    code = "not_found"


class NotListening(DibsError):
    """A job takes no connections on the port that a forward names, or not yet."""

    code = "not_listening"


class Unauthenticated(DibsError):
    code = "unauthenticated"


class Forbidden(DibsError):
    code = "forbidden"


class TooManyTries(DibsError):
    code = "too_many_tries"


class Unavailable(DibsError):
    """The server cannot serve a request now. A retry with the same Idempotency-Key is safe."""

    code = "unavailable"


class DatabaseAway(Unavailable):
    """The server cannot reach its database, and keeps trying."""

    code = "database_away"


class NoRoom(Unavailable):
    """The database's disk is full, and the write was not made."""


class NodeAway(Unavailable):
    """The node that has a job's files cannot be reached."""

    code = "node_away"


class Standby(Unavailable):
    """Another server is the active one."""

    code = "standby"


def error_from_wire(code: object, detail: str) -> DibsError:
    known: list[type[DibsError]] = [*DibsError.__subclasses__(), DatabaseAway, NodeAway, Standby]
    # A program that uses the SDK may have subclasses of its own.
    kinds = {kind.code: kind for kind in known if kind.__module__ == __name__}
    return kinds.get(str(code), DibsError)(detail)


def not_interactive(job_id: str) -> Invalid:
    """Returns the refusal to attach to a job that has no terminal or piped input."""
    return Invalid(
        f"job {job_id} was not started with -i; `dibs logs -f {job_id}` follows its output, "
        f"and `dibs exec -i {job_id}` opens a shell beside it"
    )
