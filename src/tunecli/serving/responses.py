"""Writes answers in the shapes of OpenAI's API, whole or as server-sent events."""

import json
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

from tunecli.serving.models import Generation
from tunecli.serving.protocol import ApiError, ChatBody, GenerationBody
from tunecli.tasks.base import Reply

Json = dict[str, Any]


async def whole(body: GenerationBody, generation: Generation) -> Json:
    replies, choices = {number: reply async for number, reply in generation.replies}, []
    for number, reply in sorted(replies.items()):
        message: Json = {"role": "assistant", "content": reply.content or (None if reply.calls else "")}
        message |= _delta(reply, {"content": reply.content}) | ({"tool_calls": _calls(reply)} if reply.calls else {})
        choices.append(
            _choice(number, reply, {"message": message} if isinstance(body, ChatBody) else {"text": reply.content})
        )
    return _envelope(body) | {"choices": choices, "usage": _usage(generation, replies)}


async def events(body: GenerationBody, generation: Generation) -> AsyncIterator[str]:
    envelope, latest, sent = _envelope(body), {}, defaultdict[int, dict[str, str]](dict)
    try:
        async for number, reply in generation.replies:
            delta = ({} if number in latest else {"role": "assistant"}) | _delta(reply, sent[number])
            delta |= (
                {"tool_calls": [call | {"index": place} for place, call in enumerate(_calls(reply))]}
                if reply.calls
                else {}
            )
            latest[number] = reply
            if delta or reply.stopped is not None:
                text = {"delta": delta} if isinstance(body, ChatBody) else {"text": delta.get("content", "")}
                yield _event(envelope | {"choices": [_choice(number, reply, text)]})
        if body.stream_options.include_usage:
            yield _event(envelope | {"choices": [], "usage": _usage(generation, latest)})
    except ApiError as error:  # the status has been sent
        yield _event(error.body)
    yield "data: [DONE]\n\n"


def _delta(reply: Reply, sent: dict[str, str]) -> Json:
    """Returns the text that has not been sent, and notes it as sent."""
    delta = {}
    for name, text in {"reasoning_content": reply.reasoning, "content": reply.content}.items():
        earlier = sent.get(name, "")
        # Text starts anew only where its end has shown that all before was reasoning.
        if not earlier.startswith(text):
            delta[name], sent[name] = text.removeprefix(earlier), text
    return delta


def _calls(reply: Reply) -> list[Json]:
    functions = (
        {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)} for call in reply.calls
    )
    return [
        {"id": uuid.uuid4().hex[:9], "type": "function", "function": each} for each in functions
    ]  # as Mistral's ids


def _choice(number: int, reply: Reply, text: Json) -> Json:
    reason = {None: None, False: "length", True: "tool_calls" if reply.calls else "stop"}[reply.stopped]
    return {"index": number, **text, "logprobs": None, "finish_reason": reason}


def _envelope(body: GenerationBody) -> Json:
    chat = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
    prefix, kind = chat if isinstance(body, ChatBody) else ("cmpl", "text_completion")
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": body.model}


def _usage(generation: Generation, replies: dict[int, Reply]) -> Json:
    asked, answered = generation.prompt_tokens, sum(reply.tokens for reply in replies.values())
    return {"prompt_tokens": asked, "completion_tokens": answered, "total_tokens": asked + answered}


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
