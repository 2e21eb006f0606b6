"""Access control: the Host, Origin and token checks, which run before a request's body is read."""

import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from steadylearn.errors import InputError

_HOST_HEADER_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([0-9a-z._-]+))(?::[0-9]+)?")
_TOKEN_PATTERN = re.compile(r"[!-~]+")
# A browser loads these without the token. They contain nothing of the learner.
_PUBLIC_PATH_PATTERN = re.compile(r"/(|docs|health|openapi\.json|static/[a-z.]+)")
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class AccessPolicy:
    """Who may use a server that listens on `host`. The arguments are those of `serve`."""

    host: str = "127.0.0.1"
    token: str | None = None
    allowed_hosts: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.token is None:
            for name in (self.host, *self.allowed_hosts):
                if not _is_loopback(name):
                    raise InputError(
                        f"The host {name!r} is not a loopback address, so it requires a token. "
                        "Set STEADYLEARN_TOKEN for the command, or pass token= to serve."
                    )
        elif not _TOKEN_PATTERN.fullmatch(self.token):
            raise InputError("token must be one or more printable ASCII characters, without spaces.")

    def check_request(self, path: str, headers: Headers) -> JSONResponse | None:
        """Return the error response for a request that is not allowed, or None."""
        host = headers.get("host", "").lower()
        if not self._allows_host(host):
            return _make_error(
                400, f"The Host header {host!r:.100} is not allowed. Add it with --allow-host and a token."
            )
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return _make_error(403, f"The Origin header {origin!r:.100} differs from this server's origin.")
        if self.token is None or _PUBLIC_PATH_PATTERN.fullmatch(path):
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and secrets.compare_digest(token.encode(), self.token.encode()):
            return None
        response = _make_error(401, "The header 'Authorization: Bearer TOKEN' is missing or incorrect.")
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def _allows_host(self, header: str) -> bool:
        """Reject unknown names, which DNS rebinding would make same-origin. An address cannot be rebound."""
        if not (match := _HOST_HEADER_PATTERN.fullmatch(header)):
            return False
        name = match[1] or match[2]
        if _is_loopback(name) or name in map(str.lower, (self.host, *self.allowed_hosts)):
            return True
        return self.token is not None and _parse_address(name) is not None


class AccessMiddleware:
    """Enforces an `AccessPolicy`, and adds the security headers to every response."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app = app
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        error_response = None
        if scope["type"] == "http":
            error_response = self._policy.check_request(scope["path"], Headers(scope=scope))
        await (error_response or self._app)(scope, receive, send_with_headers)


def _make_error(status_code: int, message: str) -> JSONResponse:
    return JSONResponse({"detail": message}, status_code)


def _is_loopback(name: str) -> bool:
    address = _parse_address(name)
    return name.lower() == "localhost" if address is None else address.is_loopback


def _parse_address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None
