"""Serves the dashboard's files. They contain no fleet data, so they need no token."""

import hmac
from functools import cache
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from runtime.control.fleet import Fleet
from runtime.web.origin_checks import get_host_error

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@cache
def _load_files() -> dict[str, bytes]:
    entries = (files("runtime.web.dashboard") / "static").iterdir()
    return {file.name: file.read_bytes() for file in entries if file.name.rpartition(".")[2] in _MEDIA_TYPES}


async def serve_file(request: Request) -> Response:
    fleet: Fleet = request.app.state.fleet
    name = request.path_params.get("name", "index.html")
    if error := get_host_error(request.headers, fleet.settings.server):
        return PlainTextResponse(error + "\n", 403, _HEADERS)
    if name == "proof":  # that this server knows the token, so a page never sends it to the port's next owner
        message = f"dashboard {request.query_params.get('nonce', '')}".encode()
        return PlainTextResponse(hmac.new(fleet.operator_token.encode(), message, "sha256").hexdigest(), 200, _HEADERS)
    if name not in _load_files():
        return PlainTextResponse("The dashboard has no such file.\n", 404, _HEADERS)
    return Response(_load_files()[name], 200, _HEADERS, _MEDIA_TYPES[name.rpartition(".")[2]])
