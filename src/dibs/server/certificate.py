"""The certificate that a server makes for itself when it listens beyond loopback."""

import base64
import ipaddress
import os
import re
import secrets
import socket
import ssl
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

import psutil

from dibs.home import Home, replace_file
from dibs.model.errors import Invalid
from dibs.model.fingerprints import fingerprint_of

_FILE = "tls-key.pem"
_CERTIFICATE = re.compile(r"-----BEGIN (?:\w+ )?CERTIFICATE-----([^-]*)")
_HOST_NAME = re.compile(r"[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*")
# RFC 5280's date for a certificate that never expires. A renewal would break every pin.
_NEVER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


def keep_own_certificate(home: Home, names: Iterable[str]) -> str:
    """Returns the file that holds the home's certificate and its key.

    The first call makes it, for `names` and this machine's own.
    """
    path = os.path.join(home.lasting, _FILE)
    try:
        if not os.path.lexists(path):
            replace_file(path, _make({*names, *_names_of_this_machine()}))
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(path, password=lambda: "")
    except ssl.SSLError:
        raise Invalid(
            f"{path} is damaged; restore it, or remove it to get a new certificate, which every "
            "login and worker must then pin anew"
        ) from None
    except OSError as error:
        raise Invalid(f"cannot keep a certificate in {path}: {error.strerror}") from None
    return path


def read_certificate(path: str) -> tuple[str, str]:
    """Returns the first certificate in a file that OpenSSL has loaded, and its fingerprint."""
    with open(path, errors="replace") as file:
        der = base64.b64decode(_CERTIFICATE.findall(file.read())[0])
    return ssl.DER_cert_to_PEM_cert(der), fingerprint_of(der)


def _names_of_this_machine() -> list[str]:
    addresses = [
        each.address.partition("%")[0]
        for interface in psutil.net_if_addrs().values()
        for each in interface
        if each.family in (socket.AF_INET, socket.AF_INET6)
    ]
    return ["localhost", socket.gethostname(), socket.getfqdn(), *addresses]


def _make(names: set[str]) -> bytes:
    """Returns a new key and its self-signed certificate, as PEM."""
    # Imported here, so that later starts do without its memory.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    hosts: list[x509.GeneralName] = []
    for name in sorted(names):
        try:
            hosts.append(x509.IPAddress(ipaddress.ip_address(name)))
        except ValueError:
            if _HOST_NAME.fullmatch(name):
                hosts.append(x509.DNSName(name))
    key = ec.generate_private_key(ec.SECP256R1())
    public = key.public_key()
    # A unique subject, since a file of several servers' certificates is searched by subject.
    subject = x509.Name.from_rfc4514_string(f"CN=dibs {secrets.token_hex(4)}")
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(public)
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - timedelta(days=1))  # a client's clock may be behind
        .not_valid_after(_NEVER)
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        # Whoever trusts it must not thereby let this server vouch for other hosts.
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(public), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret + certificate.public_bytes(pem)
