"""Reject requests that lack the secret path prefix or come from another origin."""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",  # keeps the originals out of the browser's disk cache
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AccessControlMiddleware:
    """Requires `secret` as the first path segment, and adds `SECURITY_HEADERS`.

    A cookie is not used, because browsers send it to every port of a host, whoever owns the port.
    """

    def __init__(self, app: ASGIApp, secret: str) -> None:
        self._app, self._root_path = app, f"/{secret}/"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in SECURITY_HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        reason = self._find_rejection_reason(scope["path"], Headers(scope=scope))
        handler = PlainTextResponse(reason, 403) if reason else self._app
        await handler(scope, receive, send_with_headers)

    def _find_rejection_reason(self, path: str, headers: Headers) -> str | None:
        prefix = f"{path}/"[: len(self._root_path)]
        if not secrets.compare_digest(prefix.encode(errors="replace"), self._root_path.encode()):
            return "Open the whole address that MetaCloak printed. It changes at each start."
        own_origin = f"http://{headers.get('host')}"
        is_cross_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        is_navigation = path == self._root_path and headers.get("sec-fetch-dest") == "document"
        if headers.get("origin", own_origin) != own_origin or (is_cross_site and not is_navigation):
            return "Requests from other sites are rejected."
        return None
