"""Opens a worker's connection to a server."""

import ssl
from typing import Any

from websockets.asyncio.client import ClientConnection, connect, unix_connect
from websockets.exceptions import InvalidMessage, InvalidStatus

from dibs.client.endpoint import Endpoint, Untrusted
from dibs.client.tls import check_pin, tls_context, untrusted
from dibs.model.worker_protocol import PATH, PROTOCOL, PROTOCOL_HEADER, TOKEN_HEADER

_CLOSE_SECONDS = 0.2


class ServerUnavailable(Exception):
    """The server cannot take the worker just now."""


class _DirectConnect(connect):
    """Follows no redirect, which would take the token to a server that nobody named."""

    def process_redirect(self, exc: Exception) -> Exception:
        return exc


def _pinned_to(server: Endpoint) -> type[ClientConnection]:
    class PinnedConnection(ClientConnection):
        """Checks the pin before the opening request, which holds the token, is sent."""

        async def handshake(self, *args: Any, **kwargs: Any) -> None:
            check_pin(server, self.transport.get_extra_info("ssl_object"))
            await super().handshake(*args, **kwargs)

    return PinnedConnection


async def dial(server: Endpoint, token: str, patience: float) -> ClientConnection:
    url = f"{'wss' if server.tls else 'ws'}://{server.host}:{server.port}{server.prefix}{PATH}"
    options: dict[str, Any] = {
        "additional_headers": {TOKEN_HEADER: token, PROTOCOL_HEADER: str(PROTOCOL)},
        "open_timeout": max(patience, 1.0),
        "close_timeout": _CLOSE_SECONDS,
        "max_size": None,  # a launch refused as too large would be sent again for ever
        "ping_interval": None,
        "compression": None,
        "proxy": None,
    }
    try:
        if server.socket_path:
            return await unix_connect(server.socket_path, url, **options)
        if server.tls:
            options |= {"ssl": tls_context(server), "create_connection": _pinned_to(server)}
        return await _DirectConnect(url, **options)
    except Untrusted as error:
        raise ServerUnavailable(str(error)) from None
    except ssl.SSLCertVerificationError as error:
        raise ServerUnavailable(str(untrusted(server, error))) from None
    except ssl.SSLError as error:
        raise ServerUnavailable(
            f"TLS failed ({error.reason}); if it serves none, write http://"
        ) from None
    except InvalidMessage:
        hint = "" if server.tls else "; if it serves TLS, write https://"
        raise ServerUnavailable(f"it gave no HTTP answer{hint}") from None
    except InvalidStatus as error:
        status = error.response.status_code
        if status == 503:
            raise ServerUnavailable("it is a standby, or cannot serve just now") from None
        raise ServerUnavailable(
            f"it answered {status}; the URL must be the root of dibs, and any proxy must pass "
            "WebSockets on"
        ) from None


def dialled_address(connection: ClientConnection) -> str | None:
    address = connection.remote_address
    return str(address[0]) if isinstance(address, tuple) else None


def own_address(connection: ClientConnection) -> str:
    """Returns the connection's local address, the best guess at one that other nodes can reach."""
    address = connection.local_address
    return str(address[0]) if isinstance(address, tuple) else "127.0.0.1"
