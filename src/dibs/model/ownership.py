"""The words with which someone else's job is refused."""

from collections.abc import Iterator
from contextlib import contextmanager

from dibs.model.errors import Forbidden

ONLY_READERS = "is someone else's; only leads and admins can look into it"
ONLY_OWNER = "is someone else's; only its owner or an admin can do that"


@contextmanager
def needing_ownership() -> Iterator[None]:
    """Rewords the refusal of a look-up, where it is for something that a lead may not do either."""
    try:
        yield
    except Forbidden as refusal:
        raise Forbidden(str(refusal).replace(ONLY_READERS, ONLY_OWNER)) from None
