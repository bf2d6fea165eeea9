"""Decides from its headers whether a request may reach the routes, and bounds the body of one that does."""

import asyncio
import ipaddress
import re
import secrets
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import ApiError
from .metrics import Metrics
from .options import ServeOptions

BODY_SECONDS = 120
PROBES = ("/health", "/health_generate", "/liveness")
# Names that no site can point anywhere. The last two are how a container reaches its host.
_LOCAL_NAMES = ("", "localhost", "host.docker.internal", "host.containers.internal")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob: data:; "
    "media-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_ALWAYS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]


class Guard:
    def __init__(self, app: ASGIApp, options: ServeOptions, page: Collection[str], metrics: Metrics) -> None:
        self._app = app
        self._options = options
        self._page = page
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], *_ALWAYS]}
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        headers = Headers(scope=scope)
        limit = self._options.max_body_mib << 20
        if scope["method"] == "HEAD":  # uvicorn has the original, and leaves the body out.
            scope = {**scope, "method": "GET"}
        try:
            self._check_site(scope["path"], headers)
            self._check_key(scope["path"], headers)
            _check_length(int(headers.get("content-length", 0)), limit)
        except ApiError as refusal:
            await refusal.response()(scope, receive, sending)
        else:
            await self._app(scope, _bounded(receive, limit), sending)

    def _check_site(self, path: str, headers: Headers) -> None:
        options = self._options
        host = headers.get("host", "").lower()
        foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        follows_a_link = path in self._page and headers.get("sec-fetch-mode") == "navigate"
        origin = headers.get("origin", f"http://{host}").lower()
        if (foreign and not follows_a_link) or origin not in (f"http://{host}", f"https://{host}"):
            raise ApiError(403, "cross_origin", "this server takes no requests from other sites' pages")
        # A site can point its own name at this machine, and its pages are then of the same origin. It has no key.
        name = re.sub(r":\d*$", "", host).strip("[]").removesuffix(".")
        if not (options.api_key or options.allow_unauthenticated or _is_ours(name, options)):
            message = f"with no --api-key, this server answers to {name[:60]!r} only if --allowed-hosts lists it"
            raise ApiError(403, "unknown_host", message)

    def _check_key(self, path: str, headers: Headers) -> None:
        if not self._options.api_key or path in PROBES or path in self._page:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(token.encode(), self._options.api_key.encode()):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})


def _is_ours(name: str, options: ServeOptions) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in (*_LOCAL_NAMES, options.host.lower(), *options.allowed_hosts) or name.endswith(".localhost")
    return True


def _check_length(length: int, limit: int) -> None:
    if length > limit:
        raise ApiError(413, "body_too_large", f"the request is larger than this server's limit of {limit >> 20} MiB")


def _bounded(receive: Receive, limit: int) -> Receive:
    """A chunked body declares no length, and any body may stall."""
    clock = asyncio.get_running_loop().time
    received = 0
    whole = False
    deadline = clock() + BODY_SECONDS

    async def receiving() -> Message:
        nonlocal received, whole
        if whole:
            return await receive()
        try:
            message = await asyncio.wait_for(receive(), deadline - clock())
        except asyncio.TimeoutError:
            late = f"the body did not arrive within {BODY_SECONDS} seconds"
            raise ApiError(408, "body_too_slow", late, headers={"Connection": "close"}) from None
        received = received + len(message.get("body", b""))
        whole = not message.get("more_body")
        _check_length(received, limit)
        return message

    return receiving
