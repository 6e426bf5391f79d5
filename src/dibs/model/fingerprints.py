"""Fingerprints of certificates, by which a client pins a server."""

import re
from collections.abc import Sequence

from dibs.model.errors import Invalid


def fingerprint_of(der: bytes) -> str:
    """Returns the certificate's SHA-256, which a browser and `openssl x509` also show."""
    import hashlib  # here, since a command that uses the Unix socket need not load it

    return f"sha256:{hashlib.sha256(der).hexdigest()}"


def parse_fingerprints(written: str | Sequence[str], source: str) -> tuple[str, ...]:
    """Reads fingerprints from a list or a text with commas, in `fingerprint_of`'s form."""
    words = written.split(",") if isinstance(written, str) else written
    found = []
    for word in filter(None, (str(word).strip().lower() for word in words)):
        digits = word.removeprefix("sha256:").replace(":", "")
        if not re.fullmatch("[0-9a-f]{64}", digits):
            # The value is not shown, since a token is easily pasted in its place.
            raise Invalid(
                f"{source} must be sha256: and 64 hexadecimal digits, as `dibs server status` "
                "shows it on the server"
            )
        found.append(f"sha256:{digits}")
    return tuple(found)
