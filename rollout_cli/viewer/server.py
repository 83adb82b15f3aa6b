"""Serves the page and its data to a browser on this machine."""

import asyncio
import os
import socket
import threading
import webbrowser
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from rollout.errors import InputError
from rollout_cli.viewer.page import render_page
from rollout_cli.viewer.run import Cursor, Run
from rollout_cli.viewer.search import Filters

ADDRESS = "127.0.0.1"
LOCAL_NAMES = (ADDRESS, "localhost", "[::1]")
HEADERS = {
    "Cache-Control": "no-store",
    # The page's own policy is in the page, where this directive does not work.
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def serve(run: Run, port: int | None, open_browser: bool, announce: Callable[[str], None]) -> None:
    """Serves the page until Ctrl-C."""

    async def keep_serving() -> None:
        async with serving(run, port) as url:
            announce(url)
            if open_browser and _has_display():
                # It may wait for the browser to exit.
                threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
            await asyncio.Event().wait()

    with suppress(KeyboardInterrupt):
        asyncio.run(keep_serving())


@asynccontextmanager
async def serving(run: Run, port: int | None = None) -> AsyncIterator[str]:
    """Serves the page inside the block, and yields its URL. Without `port`, it takes a free one."""
    try:
        listener = socket.create_server((ADDRESS, port or 0))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(f"cannot listen on port {port} ({reason}): choose another, or leave --port out") from None
    runner = web.AppRunner(_application(run), access_log=None, handler_cancellation=True, shutdown_timeout=0.2)
    with listener:
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            yield f"http://{ADDRESS}:{listener.getsockname()[1]}/"
        finally:
            await runner.cleanup()


def _application(run: Run) -> web.Application:
    document = render_page()

    async def page(_: web.Request) -> web.Response:
        return web.Response(body=document, content_type="text/html", charset="utf-8")

    async def revision(_: web.Request) -> web.Response:
        return await _answer(lambda _: run.revision())

    async def overview(_: web.Request) -> web.Response:
        return await _answer(lambda _: run.overview())

    async def totals(_: web.Request) -> web.Response:
        return await _answer(run.totals)

    async def groups(request: web.Request) -> web.Response:
        query = dict(request.query)
        try:
            filters, start = msgspec.convert(query, Filters, strict=False), msgspec.convert(query, Cursor, strict=False)
        except msgspec.ValidationError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        return await _answer(lambda abandoned: run.page(filters, start, abandoned))

    application = web.Application(middlewares=[_local_only])
    application.router.add_get("/", page)
    for handler in (revision, overview, totals, groups):
        application.router.add_get(f"/api/{handler.__name__}", handler)
    return application


async def _answer(read: Callable[[threading.Event], object]) -> web.Response:
    abandoned = threading.Event()
    try:
        body = await asyncio.to_thread(lambda: msgspec.json.encode(read(abandoned)))
    finally:
        abandoned.set()
    return web.Response(body=body, content_type="application/json")


@web.middleware
async def _local_only(request: web.Request, handler: Handler) -> web.StreamResponse:
    # Another site can point its own name at this address. Any port is fine: a tunnel changes it.
    host = request.headers.get("Host", "").lower()
    name, _, port = host.rpartition(":")
    if (name if port.isdecimal() else host) not in LOCAL_NAMES:
        raise web.HTTPForbidden(text=f"Open this page as {ADDRESS} or localhost.")
    response = await handler(request)
    response.headers.update(HEADERS)
    return response


def _has_display() -> bool:
    # Over SSH, a text browser would take over the terminal.
    return os.uname().sysname == "Darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
