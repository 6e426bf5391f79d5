"""Decides whether a server's certificate is trusted: by a pinned fingerprint, or an authority."""

import socket
import ssl

from dibs.client.endpoint import Endpoint, Untrusted
from dibs.model.errors import Invalid
from dibs.model.fingerprints import fingerprint_of


def secure(connection: socket.socket, endpoint: Endpoint) -> ssl.SSLSocket:
    """Returns the connection under TLS, once the server is known to be the one that is meant."""
    try:
        secured = tls_context(endpoint).wrap_socket(connection, server_hostname=endpoint.bare_host)
    except ssl.SSLCertVerificationError as error:
        raise untrusted(endpoint, error) from None
    try:
        check_pin(endpoint, secured)
    except Untrusted:
        secured.close()
        raise
    return secured


def tls_context(endpoint: Endpoint) -> ssl.SSLContext:
    """Returns the context to connect with. `check_pin` must follow, before anything is sent."""
    if endpoint.fingerprints:
        return _trusting_any()
    try:
        return ssl.create_default_context(cafile=endpoint.ca_cert)
    except OSError as error:
        raise Invalid(
            f"cannot read a certificate in {endpoint.ca_cert}: {error.strerror}"
        ) from None


def check_pin(endpoint: Endpoint, secured: ssl.SSLSocket | ssl.SSLObject) -> None:
    """Raises if the endpoint has pins, and the server's certificate is none of them."""
    if endpoint.fingerprints and (shown := _fingerprint(secured)) not in endpoint.fingerprints:
        raise Untrusted(
            f"the certificate of {endpoint.url} has changed, or another machine answers there, so "
            f"nothing was sent: it is {shown}, which is not pinned. If `dibs server status` on "
            "the server shows that fingerprint, give it to `dibs login` or `dibs worker` as "
            "--fingerprint; a proxy with a certificate from an authority needs none"
        )


def untrusted(endpoint: Endpoint, error: ssl.SSLCertVerificationError) -> Untrusted:
    remedy = (
        "pin it with --fingerprint or DIBS_FINGERPRINT, as `dibs server status` shows it on the "
        "server, or name a certificate to trust with --ca-cert or DIBS_CA_CERT"
    )
    if "mismatch" in error.verify_message:
        remedy = "use a name that the certificate has"
    return Untrusted(
        f"the certificate of {endpoint.url} is not trusted ({error.verify_message}); {remedy}"
    )


def fetch_fingerprint(connection: socket.socket, endpoint: Endpoint) -> str:
    """Returns the fingerprint of whatever certificate is shown, and closes the connection."""
    with _trusting_any().wrap_socket(connection, server_hostname=endpoint.bare_host) as secured:
        return _fingerprint(secured)


def _fingerprint(secured: ssl.SSLSocket | ssl.SSLObject) -> str:
    return fingerprint_of(secured.getpeercert(binary_form=True) or b"")


def _trusting_any() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
