"""Keeps out other sites' pages, and whoever lacks the token."""

import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import unquote, urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cafcn_deploy.serve.responses import Refusal

TRUSTED = "cafcn.trusted"
"""The key in a request's scope that says whether it may see more than the public paths."""
_POLICY = "default-src 'self'; img-src 'self' blob: data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"
_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"content-security-policy", _POLICY.encode()),
    (b"cross-origin-resource-policy", b"same-origin"),  # so that no other site can embed the camera's picture
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]


class Guard:
    """ASGI middleware. Without a token, it answers only under a loopback name."""

    def __init__(self, app: ASGIApp, token: str | None, public: Collection[str]) -> None:
        self._app, self._token, self._public = app, token, public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        refusal = self._refusal(scope)
        await (refusal.response() if refusal else self._app)(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> Refusal | None:
        headers = Headers(scope=scope)
        # A site whose name has been pointed at 127.0.0.1 still sends that name.
        if not self._token and not is_loopback(_host_name(headers)):
            return Refusal(403, "without a token, this server answers only as localhost or 127.0.0.1")
        if _is_from_another_site(headers, scope["method"]):
            return Refusal(403, "another site's page may not call this server")
        scope[TRUSTED] = not self._token or hmac.compare_digest(_token(headers, scope).encode(), self._token.encode())
        if scope[TRUSTED] or scope["path"] in self._public:
            return None
        advice = "send the token as `Authorization: Bearer TOKEN`, or add ?token=TOKEN to the address"
        return Refusal(401, advice, {"WWW-Authenticate": "Bearer"})


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _host_name(headers: Headers) -> str | None:
    try:
        return urlsplit("//" + headers.get("host", "")).hostname
    except ValueError:
        return None


def _is_from_another_site(headers: Headers, method: str) -> bool:
    """Browsers say so in `Sec-Fetch-Site` on loopback and HTTPS, and elsewhere in `Origin`. A link may be followed."""
    site, origin = headers.get("sec-fetch-site"), headers.get("origin")
    if site is not None:
        follows_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
        return site not in ("same-origin", "none") and not follows_link
    return origin is not None and origin.partition("://")[2] != headers.get("host")


def _token(headers: Headers, scope: Scope) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    pairs = scope["query_string"].decode("latin-1").split("&")  # not as a form, in which a token's + would be a space
    return next((unquote(pair.removeprefix("token=")) for pair in pairs if pair.startswith("token=")), "")
