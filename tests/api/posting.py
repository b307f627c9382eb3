"""The routes, on an `Engine` that is running already."""

import asyncio
import json
from contextlib import suppress

from headrace.server.app import create_app


def post(engine, path, body, raised=()):
    """The reply's text. `raised` is what the route may pass on for the server to log."""
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    async def exchange():
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        scope = {"type": "http", "method": "POST", "path": path, "headers": []}
        scope["query_string"] = b""
        with suppress(raised):
            await create_app(engine._client)(scope, messages.get, send)

    engine._run(exchange())
    return b"".join(sent).decode()
