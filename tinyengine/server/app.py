"""The routes, and one request's way through the engine."""

import asyncio
import json
import logging
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from tinyengine.llm import LLM
from tinyengine.server.bodies import Body, ChatBody, CompletionBody
from tinyengine.server.errors import ApiError, json_response
from tinyengine.server.guard import Guard
from tinyengine.server.metrics import Metrics
from tinyengine.server.replies import ChatReply, CompletionReply, Json, Reply, Spelling

MAX_OPEN_CHOICES = 1024  # running or waiting; a request has n for each of its prompts
log = logging.getLogger("uvicorn.error")


async def _until_sent() -> AsyncIterator[AsyncExitStack]:
    async with AsyncExitStack() as stack:
        yield stack


Cleanup = Annotated[AsyncExitStack, Depends(_until_sent)]  # it runs however the response ends


class Routes:
    def __init__(self, llm: LLM, name: str) -> None:
        self.llm, self.name, self.started = llm, name, int(time.time())
        self.metrics, self.spelling = Metrics(llm), Spelling(llm.tokenizer)
        self.num_open_choices = 0

    async def health(self) -> Json:
        return {"status": "ok"}

    async def prometheus(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self.name)]}

    async def model(self, name: str) -> Json:
        if name != self.name:
            message = f"there is no model {name[:200]!r} here, only {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")
        fields = {"object": "model", "created": self.started, "owned_by": "tinyengine"}
        return {"id": name, **fields, "max_model_len": self.llm.max_model_len}

    async def completions(self, body: CompletionBody, cleanup: Cleanup) -> Response:
        return await self._answer(body, CompletionReply, cleanup)

    async def chat(self, body: ChatBody, cleanup: Cleanup) -> Response:
        return await self._answer(body, ChatReply, cleanup)

    async def _answer(self, body: Body, kind: type[Reply], cleanup: AsyncExitStack) -> Response:
        arrived = time.perf_counter()
        await self.model(body.model or self.name)
        self._take_places(body.num_choices(), cleanup)
        try:
            generations = await asyncio.to_thread(body.take, self.llm.intake)
        except (TypeError, ValueError) as error:
            named = (name for name in body.model_fields_set if str(error).startswith(f"{name} "))
            raise ApiError(400, str(error), next(named, None)) from error
        for generation in generations:
            generation.is_paced = True  # streamed or not, since another request may come any time
        reply = kind(body, generations, self.name, self.spelling)
        if body.stream:
            events = await cleanup.enter_async_context(aclosing(self._events(reply, arrived)))
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        try:
            await self.llm.async_calls.complete(generations)
        except Exception as error:
            raise self._failure(error) from error
        self.metrics.request.observe(time.perf_counter() - arrived)
        return await asyncio.to_thread(lambda: json_response(reply.whole()))  # it can be large

    async def _events(self, reply: Reply, arrived: float) -> AsyncGenerator[str, None]:
        try:
            for choice in reply.opening_choices():
                yield _event(reply.chunk(choice))
            async with aclosing(self.llm.async_calls.deliveries(reply.generations)) as deliveries:
                async for delivery in deliveries:
                    if delivery.number == delivery.tokens.start == 0:
                        self.metrics.first_token.observe(time.perf_counter() - arrived)
                    yield _event(reply.chunk(reply.choice(delivery)))
                    await asyncio.sleep(0)  # many may be ready, and other requests must get a turn
            self.metrics.request.observe(time.perf_counter() - arrived)
            if reply.body.stream_options.include_usage:
                yield _event(reply.usage_chunk())
        except Exception as error:  # the status has been sent, so the error is an event
            yield _event(self._failure(error).body)
        yield "data: [DONE]\n\n"

    def _take_places(self, count: int, cleanup: AsyncExitStack) -> None:
        if count > MAX_OPEN_CHOICES:
            raise ApiError(400, f"prompts times n is {count}, and the limit is {MAX_OPEN_CHOICES}")
        if self.num_open_choices + count > MAX_OPEN_CHOICES:
            message = f"the queue has no room: it holds {MAX_OPEN_CHOICES} choices; try again soon"
            raise ApiError(429, message, code="rate_limit_exceeded")

        def add(change: int) -> None:
            self.num_open_choices += change

        add(count)
        cleanup.callback(add, -count)

    def _failure(self, error: Exception) -> ApiError:
        if self.llm.dispatcher.closed:
            return ApiError(503, "the server is shutting down")
        log.error("A request failed", exc_info=error)
        return ApiError(500, f"the engine failed with {type(error).__name__}; see the server's log")


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


async def _refuse(request: Request, error: Any) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"][1:])) if first["type"] != "json_invalid" else ""
        error = ApiError(400, f"{param or 'the body'}: {first['msg']}", param or None)
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    elif not isinstance(error, ApiError):  # uvicorn logs it
        error = ApiError(500, f"the server failed with {type(error).__name__}; see its log")
    return error.response()


def new_app(llm: LLM, name: str, key: str | None, is_local: bool) -> Guard:
    routes, app = Routes(llm, name), FastAPI(openapi_url=None)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.prometheus)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.post("/v1/completions")(routes.completions)
    app.post("/v1/chat/completions")(routes.chat)
    for kind in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    return Guard(app, key, is_local)


class Server(uvicorn.Server):
    def __init__(self, llm: LLM, name: str, key: str | None, is_local: bool) -> None:
        # No access log: a client may put its key in a URL.
        options: dict[str, Any] = {"log_level": "warning", "access_log": False, "lifespan": "off"}
        app = new_app(llm, name, key, is_local)
        super().__init__(uvicorn.Config(app, ws="none", timeout_graceful_shutdown=5, **options))
        self.llm = llm

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self.llm.close)  # open requests get a 503, and need no waiting for
        await super().shutdown(sockets)
