"""The same app as replicas in Ray Serve: `serve run serrate.server.replicas:build engines=...`"""

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray import serve
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .cli import setup_from_flags
from .core.engines import Engines
from .core.errors import DeviceLostError, ServeError
from .core.process_setup import set_up_logging, wants_gpu
from .core.settings import Settings
from .http.app import create_app
from .http.connection import DISCONNECTED

_SWITCHES = ("allow_token_arrays", "no_merging", "auto_truncate", "sigmoid_scores", "access_log")
_VALUES = (
    "device",
    "max_body_size",
    "max_queue_size",
    "timeout",
    "default_prompt_name",
    "kv_cache_size",
    "threads",
    "log_level",
)
_NO_RELOAD = "a reload would reach only one replica; deploy the application again with Ray Serve"


def build(args: Mapping[str, Any]) -> serve.Application:
    """`engines` is a list of folders, or text with commas. See docs/deploying.md for the others."""
    folders, settings = setup_from_flags(_flags(args))
    if settings.device not in (None, "cpu", "cuda"):
        raise ServeError(
            f"device is {settings.device!r} but Ray chooses each replica's GPU; give cpu or cuda"
        )
    replicas = str(args.get("replicas", 1))
    if not (replicas.isdecimal() and int(replicas) >= 1):
        raise ServeError(f"replicas is {replicas!r} but must be a whole number of at least 1")
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="serrate",
        num_replicas=int(replicas),
        ray_actor_options={"num_gpus": int(wants_gpu(folders.values(), settings))},
        # Ray's default of 5 would leave the batcher almost nothing to merge.
        max_ongoing_requests=settings.max_queue_size,
        max_queued_requests=settings.max_queue_size,
        graceful_shutdown_timeout_s=settings.timeout,
    )
    return deployment.bind(folders, settings)


def _flags(args: Mapping[str, Any]) -> list[str]:
    known = ("engines", "replicas", *_VALUES, *_SWITCHES)
    if unknown := sorted(args.keys() - set(known)):
        raise ServeError(f"{unknown[0]!r} is not an argument; the arguments are {', '.join(known)}")
    if not (engines := args.get("engines")):
        raise ServeError("there is no engine to serve; give engines=FOLDER")
    flags = [f"--{name}={args[name]}" for name in _VALUES if name in args]
    for name in _SWITCHES:
        if (value := str(args.get(name, False)).lower()) not in ("true", "false"):
            raise ServeError(f"{name} is {value!r} but must be true or false")
        flags += [f"--{name}"] * (value == "true")
    return [*flags, "--", *(engines.split(",") if isinstance(engines, str) else map(str, engines))]


class Replica:
    """Ray sends it requests only once it has loaded, and replaces it if `check_health` raises."""

    def __init__(self, folders: dict[str, Path], settings: Settings) -> None:
        set_up_logging(settings)
        self._repository = Engines(folders, settings)
        self._repository.load_all()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        replica = serve.get_replica_context().replica_id.unique_id
        # Ray's proxy echoes the id, and a second header would double it.
        return _behind_ray(create_app(self._repository, echo_request_id=False), replica)

    def check_health(self) -> None:
        if (fault := self._repository.device_fault) is not None:
            raise DeviceLostError(f"the GPU has failed ({fault})")


def _behind_ray(app: ASGIApp, replica: str) -> ASGIApp:
    header = (b"serrate-replica", os.fsencode(replica))

    async def served(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return

        async def send_with_header(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), header]}
            await send(message)

        if scope["path"].startswith("/v2/repository/models/"):
            await JSONResponse({"error": _NO_RELOAD}, 400)(scope, receive, send_with_header)
            return
        # This future is never done, because Ray cancels the task when a client leaves.
        scope[DISCONNECTED] = asyncio.get_running_loop().create_future()
        await app(scope, receive, send_with_header)

    return served
