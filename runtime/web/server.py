"""The fleet's HTTP routes."""

from contextlib import nullcontext

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from runtime.agent.mcp_server import open_tool_server
from runtime.agent.startup import list_missing_dependencies
from runtime.control.fleet import Fleet
from runtime.web import api
from runtime.web.dashboard import static_files
from runtime.web.hosting import serve_app
from runtime.web.report_gauges import ReportGauges
from runtime.web.webhooks import handle_webhook


async def serve_fleet(fleet: Fleet) -> None:
    assert fleet.listener is not None and fleet.tools_listener is not None
    tools_address = fleet.tools_listener.getsockname()
    app = create_app(fleet)
    async with nullcontext(app) if fleet.mode.dry_run else open_tool_server(fleet.runs.get) as tools:

        async def route_request(scope: Scope, receive: Receive, send: Send) -> None:
            is_for_tools = scope["server"] == tools_address or scope["path"] == "/mcp"
            await (tools if is_for_tools else app)(scope, receive, send)

        await serve_app(route_request, fleet.listener, fleet.tools_listener)


def create_app(fleet: Fleet) -> Starlette:
    routes = [
        Route("/metrics", serve_metrics),
        Route("/healthz", serve_liveness),
        Route("/readyz", serve_readiness),
        Route("/webhooks/{tracker}", handle_webhook, methods=["POST"]),
        Route("/api/{name:path}", api.serve_api, methods=["GET", "POST"]),
        Route("/", static_files.serve_file),
        Route("/dashboard/{name}", static_files.serve_file),
    ]
    app = Starlette(routes=routes)
    app.state.fleet, app.state.report_gauges = fleet, ReportGauges(fleet)
    return app


async def serve_metrics(request: Request) -> Response:
    state = request.app.state
    await state.report_gauges.refresh_reports()
    body = generate_latest(state.fleet.metrics.registry) + generate_latest(state.report_gauges)
    return Response(body, media_type=CONTENT_TYPE_LATEST)


async def serve_liveness(request: Request) -> Response:
    return PlainTextResponse("ok\n")


async def serve_readiness(request: Request) -> Response:
    fleet: Fleet = request.app.state.fleet
    if fleet.stop.is_set():
        return PlainTextResponse("stopping\n", 503)
    if not fleet.ready.is_set():
        missing = " and ".join(list_missing_dependencies(fleet))
        return PlainTextResponse(f"starting: waiting for {missing}\n" if missing else "starting\n", 503)
    if error := fleet.store.get_storage_error():
        return PlainTextResponse(f"{error}\n", 503)
    if rejecting := [board.name for board in fleet.boards if board.credential_errors]:
        return PlainTextResponse(f"the token is refused by the tracker {' and '.join(rejecting)}\n", 503)
    return PlainTextResponse("ready\n")
