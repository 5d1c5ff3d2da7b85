"""Opens a port, or says why it cannot be opened."""

import os
import socket

from .errors import ServeError

Address = tuple[str, int]


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        reason = getattr(error, "strerror", None) or "not a host name"
        raise ServeError(
            f"cannot listen on {host!r}, port {port}: {reason}; "
            f"choose another --host or {flag} (0 takes a free port)"
        ) from None
    return listener


def listen_together(host: str, port: int, count: int) -> list[socket.socket]:
    """Sockets on one port, among which Linux spreads the connections."""
    # With SO_REUSEPORT from the start, this would join another server and take half its calls.
    listeners = [first := listen(host, port)]
    for _ in range(count - 1):
        first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        address, family = first.getsockname(), first.family
        both = family == socket.AF_INET6
        listeners.append(
            socket.create_server(address, family=family, reuse_port=True, dualstack_ipv6=both)
        )
    return listeners


def address_text(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
