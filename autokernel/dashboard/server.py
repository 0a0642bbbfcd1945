"""Serves a session's pages on loopback, and follows its log."""

import asyncio
import gc
import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from autokernel.core.errors import SetupError
from autokernel.dashboard.assets import own_asset, plotly_js
from autokernel.dashboard.history import History, read_history
from autokernel.dashboard.pages import Pages, render
from autokernel.store.folder import SessionFolder

_LOOPBACK = "127.0.0.1"
_SWITCH_S = 0.0005  # the longest that the replay keeps the server's thread waiting
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def make_app(replay: Future[History]) -> Starlette:
    """Once it has the session a handler awaits nothing, so no two use it at once."""
    # Read now: during the replay, a handler waits for the GIL after each system call.
    files = {
        "/": (render("dashboard").encode(), "text/html"),
        "/plotly.js": (plotly_js(), "text/javascript"),
        "/app.js": (own_asset("app.js"), "text/javascript"),
        "/style.css": (own_asset("style.css"), "text/css"),
    }

    async def static(request: Request) -> Response:
        body, kind = files[request.url.path]
        return Response(body, headers=_HEADERS, media_type=kind)

    async def page(request: Request) -> Response:
        """Answers 204 while the session is still at the version that the browser has seen."""
        history = await asyncio.wrap_future(replay)
        try:
            history.catch_up()
            version = f"{history.length}-{history.running}"
            if request.query_params.get("seen") == version:
                return Response(status_code=204, headers=_HEADERS)
            pages = Pages(history)
            html = pages.page(request.query_params.get("name", ""))
        except SetupError as error:
            return Response(str(error), 503, _HEADERS, "text/plain")
        body = html or pages.missing("This session has no such page.")
        return Response(body, 200 if html else 404, _HEADERS | {"X-Version": version}, "text/html")

    return Starlette(
        routes=[Route("/page", page), *(Route(path, static) for path in files)],
        # A page from elsewhere could point its own host name at this machine, and then read the answers.
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=[_LOOPBACK, "localhost"])],
    )


def listen(port: int) -> socket.socket:
    """Port 0 is any free one."""
    try:
        return socket.create_server((_LOOPBACK, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise SetupError(f"Cannot listen on port {port}: {cause}. Give another --port, or none.") from error


def serve(path: Path | None, port: int, announce: Callable[[str], None]) -> None:
    """Until an interrupt. It answers at once, so a browser loads its scripts while a long log replays."""
    folder, replay = SessionFolder.find(path), Future[History]()
    listener = listen(port)
    config = uvicorn.Config(make_app(replay), log_level="warning", lifespan="off", ws="none")
    config.load()
    server = threading.Thread(target=uvicorn.Server(config).run, args=([listener],), daemon=True)
    server.start()
    announce(f"http://{_LOOPBACK}:{listener.getsockname()[1]}/")
    sys.setswitchinterval(_SWITCH_S)
    gc.disable()  # a replay makes no garbage, and very many objects to search for it
    with read_history(folder.path) as history:
        gc.freeze()
        gc.enable()
        replay.set_result(history)
        server.join()
