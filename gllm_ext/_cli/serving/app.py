"""Builds transformers' web application with only the routes that concern the one model, and guards its doors."""

import ipaddress
import socket
import sys
from types import SimpleNamespace
from typing import Any

import uvicorn
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from transformers.cli.serving.server import build_server

from gllm_ext._cli.serving.engine import Engine
from gllm_ext._cli.serving.handlers import ChatHandler, CompletionHandler
from gllm_ext._cli.terminal import printable
from gllm_ext._core.errors import Error

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/models")  # The others load models or fetch files.
_BYTES_PER_TOKEN, _LEAST_BODY_BYTES, _MOST_BODY_BYTES = 32, 1 << 19, 1 << 23


def serve(engine: Engine, listener: socket.socket) -> None:
    """Runs until a signal ends it."""
    host, port = listener.getsockname()[:2]
    is_local = ipaddress.ip_address(host).is_loopback

    async def stop_if_dead() -> None:
        server.should_exit |= engine.is_dead

    options: Any = {"log_level": "warning", "timeout_graceful_shutdown": 2, "timeout_notify": 1, "lifespan": "off"}
    server = uvicorn.Server(uvicorn.Config(application(engine, is_local), callback_notify=stop_if_dead, **options))
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    print(printable(f"Serving {engine.model_id} at {address} {engine.description}.", sys.stderr), file=sys.stderr)
    if not is_local:
        print("Anyone who can reach this address can use the model, and nothing is encrypted.", file=sys.stderr)
    try:
        server.run([listener])
    finally:
        engine.runner.close()
    if engine.is_dead:
        raise Error(f"the model has stopped: {engine.fatal_error}")


def application(engine: Engine, is_local: bool) -> Any:
    listed = {
        "id": engine.model_id,
        "object": "model",
        "created": 0,
        "owned_by": "local",
        "max_model_len": engine.context,
    }
    unused: Any = None
    app: FastAPI = build_server(
        SimpleNamespace(list_models=lambda: [listed]),  # type: ignore[arg-type]
        ChatHandler(engine),
        CompletionHandler(engine),
        *[unused] * 3,
    )
    app.router.routes[:] = [route for route in app.router.routes if getattr(route, "path", None) in _ROUTES]

    @app.get("/health")
    async def health() -> JSONResponse:
        state = {"status": "dead" if engine.is_dead else "ok", "requests": len(engine.pending_requests)}
        return JSONResponse(state | engine.runner.load(), 503 if engine.is_dead else 200)

    async def refuse(_: Any, error: Exception) -> JSONResponse:
        if isinstance(error, HTTPException):
            return _refusal(error.status_code, error.detail)
        is_body = isinstance(error, RequestValidationError | RecursionError)
        return _refusal(400, "the body must be a JSON object, sent as application/json" if is_body else str(error))

    for kind in (HTTPException, ValueError, RequestValidationError, RecursionError):
        app.add_exception_handler(kind, refuse)
    return _Guard(app, min(max(engine.context * _BYTES_PER_TOKEN, _LEAST_BODY_BYTES), _MOST_BODY_BYTES), is_local)


def _refusal(status: int, message: str) -> JSONResponse:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return JSONResponse({"error": {"message": message[:1000], "type": kind, "param": None, "code": None}}, status)


class _Guard:
    """Reads a body before the application does, since that would hold one of any size."""

    def __init__(self, app: Any, max_bytes: int, is_local: bool) -> None:
        self._app, self._max_bytes, self._is_local = app, max_bytes, is_local

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return None
        headers = Headers(scope=scope)
        # A web page can point its own name at this machine, and the browser would then let it read the answers.
        if self._is_local and not _is_address(headers.get("host", "localhost")):
            message = "on loopback, this server answers only to 'localhost' or an IP address in the Host header"
            return await _refusal(403, message)(scope, receive, send)
        body, has_more = bytearray(), True
        while has_more and max(len(body), int(headers.get("content-length", 0))) <= self._max_bytes:
            if (part := await receive())["type"] != "http.request":
                return None
            body += part["body"]
            has_more = part.get("more_body", False)
        if has_more or len(body) > self._max_bytes:
            return await _refusal(413, f"a request may have at most {self._max_bytes} bytes")(scope, receive, send)

        unread = [{"type": "http.request", "body": bytes(body)}]

        async def receive_again() -> Any:
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_again, send)
        return None


def _is_address(host: str) -> bool:
    name = (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower()
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    return True
