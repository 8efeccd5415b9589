"""What every request passes before it is parsed, and the watch for a client that leaves."""

import asyncio
import hmac
import re

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tinyengine.server import connection
from tinyengine.server.errors import ApiError

MAX_BODY_BYTES = 8 * 2**20
LOCAL_HOST = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, is_local: bool) -> None:
        self.app, self.key, self.is_local = app, key, is_local
        self.shutting_down = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._check(request)
            body = await self._wait_for_body(request)
        except ApiError as error:
            return await error.response()(scope, receive, send)
        except ClientDisconnect:
            return None

        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        # After the body, only the end of the connection is left to receive. That cancels the
        # handler wherever it is, even if its request is still queued and has sent nothing.
        handler = asyncio.ensure_future(self.app(scope, inbox.get, send))
        ended = asyncio.ensure_future(receive())
        ended.add_done_callback(lambda _: handler.cancel())
        try:
            await asyncio.wait([handler])
        finally:
            ended.cancel()
        return None if handler.cancelled() else handler.result()

    async def _wait_for_body(self, request: Request) -> bytes:
        seconds = connection.CLIENT_SECONDS
        reading = asyncio.ensure_future(_read_body(request))
        stopping = asyncio.ensure_future(self.shutting_down.wait())
        try:
            await asyncio.wait([reading, stopping], timeout=seconds, return_when="FIRST_COMPLETED")
            if reading.done():
                return reading.result()
            if stopping.done():
                raise ApiError(503, "the server is shutting down")
            raise ApiError(408, f"the body did not arrive within {seconds} seconds")
        finally:
            reading.cancel()
            stopping.cancel()

    def _check(self, request: Request) -> None:
        headers = request.headers
        # A web page can point a name of its own at 127.0.0.1, and can post a form anywhere. It
        # cannot choose the Host header, or send JSON to another site without that site's leave.
        # Nor does it know the key, so a server that has one takes any Host.
        if self.is_local and not self.key and not LOCAL_HOST.fullmatch(headers.get("host", "")):
            hosts = "localhost, 127.0.0.1 or [::1]"
            raise ApiError(
                403, f"the Host header must be {hosts}, unless the server has an API key"
            )
        if self.key and request.scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                key.encode(), self.key.encode()
            ):
                message = "send the server's API key as 'Authorization: Bearer KEY'"
                raise ApiError(401, message, code="invalid_api_key")
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and media_type != "application/json":
            raise ApiError(415, "send the body with 'Content-Type: application/json'")


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES // 2**20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():  # a chunked body does not state its length
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)
