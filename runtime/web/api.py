"""The control API: `runtime.control` over HTTP, for the command line and the dashboard.

A query is `GET /api/<tag>?field=value`, and an action is `POST /api/<tag>` with a JSON object. A failure is
`{"error": "One sentence."}`. The token travels only in a header, which no other site can make a browser send.
"""

import hmac

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from runtime.control import handlers, requests
from runtime.control.fleet import Fleet
from runtime.control.items import UnknownName
from runtime.control.report_views import CsvFile
from runtime.domain.errors import BoardmateError, Unavailable
from runtime.domain.text.formatting import mask_secrets
from runtime.web import origin_checks
from runtime.web.webhooks import read_limited_body

MAX_BODY_BYTES = 2**20
_REQUEST_TYPES = {
    requests.get_path(request_type): request_type
    for request_type in (*handlers.STORE_QUERIES, *handlers.ASYNC_HANDLERS)
}
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def _is_operator(request: Request) -> bool:
    """Check the bearer token. It is required even on loopback, which agents can reach."""
    token: str = request.app.state.fleet.operator_token
    scheme, _, credential = request.headers.get("authorization", "").partition(" ")
    return (
        bool(token) and scheme.lower() == "bearer" and hmac.compare_digest(credential.strip().encode(), token.encode())
    )


async def serve_api(request: Request) -> Response:
    fleet: Fleet = request.app.state.fleet

    def reject(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
        return _build_json_response(status, {"error": mask_secrets(message, fleet.settings.secrets)}, headers)

    host_error = origin_checks.get_host_error(request.headers, fleet.settings.server)
    if message := host_error or origin_checks.get_origin_error(request.headers):
        return reject(403, message)
    if not _is_operator(request):
        message = "This needs the operator's token, which is in the file operator-token in the state directory."
        return reject(401, message, {"WWW-Authenticate": "Bearer"})
    if (request_type := _REQUEST_TYPES.get(f"/api/{request.path_params['name']}")) is None:
        return reject(404, f"There is no such request; the API has {', '.join(_REQUEST_TYPES)}.")
    if request.method != (method := "POST" if issubclass(request_type, requests.Action) else "GET"):
        return reject(405, f"{requests.get_path(request_type)} takes {method}.", {"Allow": method})
    try:
        if method == "GET":
            parsed = msgspec.convert(dict(request.query_params), request_type, strict=False)
        elif (body := await read_limited_body(request, MAX_BODY_BYTES)) is None:
            return reject(413, "The body is larger than 1 MB.", {"Connection": "close"})
        else:
            parsed = msgspec.json.decode(body or b"{}", type=request_type)
    except (ValueError, RecursionError, ClientDisconnect) as error:
        return reject(400, requests.describe_validation_error(error))
    try:
        view = await handlers.handle_request(fleet, parsed)
        if isinstance(view, CsvFile):
            headers = _HEADERS | {"Content-Disposition": 'attachment; filename="boardmate-report.csv"'}
            return Response(view.content, headers=headers, media_type="text/csv")
        return _build_json_response(200, view)
    except BoardmateError as error:
        return reject(
            404 if isinstance(error, UnknownName) else 503 if isinstance(error, Unavailable) else 409, str(error)
        )


def _build_json_response(status: int, value: object, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, _HEADERS | (headers or {}), "application/json")
