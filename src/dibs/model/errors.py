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


class Rejected(DibsError):
    """A well-formed job that can never run, or that cannot start now and may not wait."""

    code = "rejected"


class NotFound(DibsError):
    code = "not_found"


class Unauthenticated(DibsError):
    code = "unauthenticated"


class Forbidden(DibsError):
    code = "forbidden"


class TooManyTries(DibsError):
    code = "too_many_tries"


class Unavailable(DibsError):
    """The server cannot do it for now. Nothing was changed, and trying again is safe."""

    code = "unavailable"


def error_from_wire(code: object, detail: str) -> DibsError:
    kinds = {kind.code: kind for kind in DibsError.__subclasses__()}
    return kinds.get(str(code), DibsError)(detail)
