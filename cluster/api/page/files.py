"""Serves the page's files. They are the same on every server, so they need no key: the page asks for one itself."""

from importlib.resources import files
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from latentserve.cluster.api.paths import SENT_PATH, segments
from latentserve.cluster.observability.records import RECORD

MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# With Trusted Types required and no policy allowed, a browser refuses to parse any string as HTML.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}
JAVA_ACCEPTS = "text/html, image/gif"  # The start of what HttpURLConnection sends by default.


class PageFiles:
    """It takes canonical paths, in which a base URL is /health, and a path with no route begins with /v1."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.files = {
            f"/v1/page/{file.name}": (file.read_bytes(), media_type)
            for file in (files(__package__) / "static").iterdir()
            if (media_type := MEDIA_TYPES.get(file.name.rpartition(".")[2]))
        }
        self.index = self.files.pop("/v1/page/index.html")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = self._response(scope) if scope.get("method") == "GET" else None
        await (response or self.app)(scope, receive, send)

    def _response(self, scope: Scope) -> Response | None:
        if scope["path"] in self.files:
            scope[RECORD].route = "/page/{name}"
            content, media_type = self.files[scope["path"]]
        elif not is_visit(scope):
            return None
        elif scope[SENT_PATH].endswith("/"):
            content, media_type = self.index
        else:  # The page's URLs are relative, so that they work under any proxy's prefix.
            return RedirectResponse(f"./{quote(scope[SENT_PATH].rpartition('/')[2])}/", headers=HEADERS)
        return Response(content, headers=HEADERS, media_type=media_type)


def is_visit(scope: Scope) -> bool:
    """Whether a browser is opening the base URL."""
    if scope["path"] != "/health" or segments(scope[SENT_PATH])[-1:] == ["health"]:
        return False
    accepted = Headers(scope=scope).get("accept", "").lower()
    return accepted.partition(",")[0].strip() == "text/html" and not accepted.startswith(JAVA_ACCEPTS)
