"""Opens a port, or says why it cannot be opened."""

import os
import socket

from .errors import ServeError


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


def address_text(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
