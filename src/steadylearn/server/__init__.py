"""An HTTP server for a saved learner. It requires the extra `serve`."""

import os
import socket
import sys
from collections.abc import Collection

import python_multipart  # noqa: F401 (FastAPI reports its absence as a RuntimeError.)
import uvicorn

from steadylearn.errors import InputError
from steadylearn.filesystem import expand_user
from steadylearn.server.app import create_app
from steadylearn.server.guards import AccessPolicy
from steadylearn.server.service import LearnerService

__all__ = ["serve"]

_MAX_CONNECTIONS = 256
# A prediction reacquires the GIL after each tensor operation, and waits this long if another thread has it.
_THREAD_SWITCH_SECONDS = 0.0002


def serve(
    path: str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    allowed_hosts: Collection[str] = (),
    reject: float = 0.05,
    device: str = "auto",
) -> None:
    """Print the server's URL, and serve a saved learner until SIGINT or SIGTERM.

    Args:
        path: The saved learner. The server updates this file, and reloads it when another program does.
        host: The address to listen on.
        port: The port to listen on. 0 selects a free port.
        token: The bearer token that clients must send. Required unless `host` is a loopback address.
        allowed_hosts: The DNS names, other than `host` and "localhost", that clients use for this server.
        reject: The fraction of photos of known classes that may be called unknown.
        device: As in `Learner`.

    Raises:
        InputError: If an argument is invalid, `token` is required, or `path` is not a learner of images.
        OSError: If `path` cannot be read, or the address is not available.
    """
    policy = AccessPolicy(host, token, allowed_hosts)
    if not 0 <= port < 1 << 16:
        raise InputError(f"port must be from 0 to 65535, got {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as listener:
        # Accepted connections inherit this. Without it, a delayed ACK adds 40 ms to each response.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        service = LearnerService(expand_user(path), device=device, reject=reject)
        config = uvicorn.Config(
            create_app(service, policy), ws="none", log_level="warning", limit_concurrency=_MAX_CONNECTIONS
        )
        url_host = f"[{host}]" if family == socket.AF_INET6 else host
        print(f"Serving {path} at http://{url_host}:{listener.getsockname()[1]}/", flush=True)
        previous_interval = sys.getswitchinterval()
        sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
        try:
            uvicorn.Server(config).run([listener])
        finally:
            sys.setswitchinterval(previous_interval)
