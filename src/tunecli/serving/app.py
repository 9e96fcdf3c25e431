"""The routes, the key, the limit on bodies, and errors in OpenAI's shape."""

import asyncio
import base64
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import AsyncExitStack
from typing import Any, TypeVar

import numpy as np
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tunecli.data.rows import BadRow
from tunecli.errors import UserError
from tunecli.inference.options import InferenceOptions
from tunecli.serving import responses
from tunecli.serving.models import Models
from tunecli.serving.protocol import (
    MOST_BODY_BYTES,
    MOST_BODY_SECONDS,
    ApiError,
    Body,
    ChatBody,
    CompletionBody,
    GenerationBody,
    InputsBody,
)
from tunecli.tasks.base import TooLong

AnyBody = TypeVar("AnyBody", bound=Body)
T = TypeVar("T")
Json = dict[str, Any]


def create_app(models: Models, api_key: str | None) -> FastAPI:
    started = int(time.time())

    async def check_key(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.encode("latin-1"), (api_key or "").encode())
        if api_key and not (is_right and scheme.lower() == "bearer"):
            raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")

    app, v1 = FastAPI(openapi_url=None), APIRouter(prefix="/v1", dependencies=[Depends(check_key)])

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok", "queued": models.queued}

    @v1.get("/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [await one_model(name) for name in models.trained]}

    @v1.get("/models/{name:path}")
    async def one_model(name: str) -> Json:
        models.find(name)
        return {"id": name, "object": "model", "created": started, "owned_by": "tunecli"}

    @v1.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await _generate(models, request, await _read(request, ChatBody))

    @v1.post("/completions")
    async def complete(request: Request) -> Response:
        return await _generate(models, request, await _read(request, CompletionBody))

    async def predict(request: Request, route: str) -> tuple[InputsBody, list[Json], Json]:
        body = await _read(request, InputsBody)
        options = InferenceOptions(prompt_name=body.prompt_name, top_labels=body.top_labels, counts_tokens=True)
        results = await _while_connected(request, models.predict(body.model, route, body.input, options))
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(result.pop("tokens") for result in results))
        return body, results, {"object": "list", "model": body.model, "usage": usage}

    @v1.post("/embeddings")
    async def embed(request: Request) -> Response:
        body, results, envelope = await predict(request, "/v1/embeddings")
        vectors = [result["output"] for result in results]
        if body.encoding_format == "base64":
            vectors = [base64.b64encode(np.array(vector, "<f4").tobytes()).decode() for vector in vectors]
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors)]
        return JSONResponse(envelope | {"data": data})

    @v1.post("/classify")
    async def classify(request: Request) -> Response:
        _, results, envelope = await predict(request, "/v1/classify")
        rows = (
            {key: dict(each.items()) if isinstance(each, Mapping) else each for key, each in row.items()}
            for row in results
        )
        return JSONResponse(envelope | {"data": [{"index": index} | row for index, row in enumerate(rows)]})

    app.include_router(v1)
    for kind in (ApiError, UserError, BadRow, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


async def _read(request: Request, kind: type[AnyBody]) -> AnyBody:
    content = bytearray()
    try:
        async with asyncio.timeout(MOST_BODY_SECONDS):
            async for chunk in request.stream():
                content += chunk
                if max(len(content), int(request.headers.get("content-length", 0))) > MOST_BODY_BYTES:
                    raise ApiError(413, f"A request may have {MOST_BODY_BYTES >> 20} MiB at most.", "request_too_large")
    except TimeoutError:
        raise ApiError(408, f"A request's body must arrive within {MOST_BODY_SECONDS} seconds.") from None
    try:
        return kind.model_validate_json(content)
    except ValidationError as failure:
        error = failure.errors(include_input=False)[0]
        place = ".".join(map(str, error["loc"]))
        raise ApiError(400, f"{place or 'The body'}: {error['msg']}."[:500], param=place or None) from None


async def _generate(models: Models, request: Request, body: GenerationBody) -> Response:
    async with AsyncExitStack() as stack:
        generation = await stack.enter_async_context(models.generate(body))
        if body.stream:
            return _EventStream(responses.events(body, generation), stack.pop_all())
        return JSONResponse(await _while_connected(request, responses.whole(body, generation)))


class _EventStream(StreamingResponse):
    """Closes the stack however it ends, even if the client has left before the first event."""

    def __init__(self, events: AsyncIterator[str], stack: AsyncExitStack) -> None:
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._stack = stack

    async def __call__(self, *arguments: Any) -> None:
        async with self._stack:
            await super().__call__(*arguments)


async def _while_connected(request: Request, work: Awaitable[T]) -> T:
    """Awaits the work, unless the client hangs up. Its body has been read, so nothing else can come from it."""
    task, hangup = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, hangup], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        hangup.cancel()


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}.")
    elif isinstance(error, UserError):
        error = ApiError(400, str(error), "context_length_exceeded" if isinstance(error, TooLong) else None)
    elif isinstance(error, BadRow):
        error = ApiError(400, f"The request can't be used: {error}.")
    elif not isinstance(error, ApiError):
        error = ApiError(
            400 if isinstance(error, ClientDisconnect) else 500, f"The request failed: {type(error).__name__}."
        )
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(error.body, error.status, headers)
