"""Holds the gRPC port for the front ends that share it."""

import socket
from importlib.util import find_spec

from ..core.errors import ServeError
from ..core.sockets import listen


def reserve_port(host: str, port: int) -> socket.socket:
    """A socket that keeps other servers off the port until it is closed. It takes no calls.

    Give its `getsockname()[:2]` to `serving_grpc`.
    """
    if find_spec("grpc") is None:
        raise ServeError("--grpc-port needs grpcio; install Serrate with its extra, serrate[grpc]")
    # With SO_REUSEPORT from the start, this would join another server and take half its calls.
    with listen(host, port, "--grpc-port") as alone:
        holder = socket.socket(alone.family)
        for each in (alone, holder):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        try:
            holder.bind(alone.getsockname())
        except OSError as error:
            holder.close()
            raise ServeError(
                f"cannot share port {port} of {host!r}: {error.strerror}; connections of an "
                "earlier server may linger for a minute, so wait or choose another --grpc-port"
            ) from None
    return holder
