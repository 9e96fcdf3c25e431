"""The requests of OpenAI's API, with their limits, and how they become prompts and options."""

import secrets
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tunecli.data.layouts.pictures import mark
from tunecli.data.layouts.turns import read_calls, read_tools
from tunecli.data.rows import Message, Prompt
from tunecli.inference.options import InferenceOptions

# docs/serving.md states these.
MOST_BODY_BYTES = 16 * 2**20
MOST_BODY_SECONDS = 60
MOST_TOKENS = 32_768  # of a prompt with its answer
MOST_CHARACTERS = 16 * MOST_TOKENS  # of a request's text, which is refused before it is tokenised
MOST_PICTURES = 16
MOST_ANSWERS = 16  # to one request
MOST_INPUTS = 256  # to embed or classify in one request
MOST_QUEUED = 256  # answers and other requests, running and waiting

# Fields that change an answer and aren't supported, with the values at which they do nothing.
_IDLE = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "min_p": 0, "best_of": 1}
_UNSUPPORTED = ("logit_bias", "logprobs", "top_logprobs", "echo", "suffix", "functions", "dimensions", "audio")


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        kind = {429: "rate_limit_error"}.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Texts = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        return {key: each for key, each in values.items() if each is not None} if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if (name in _UNSUPPORTED and value is not False and value not in ({}, [], "")) or value != _IDLE.get(
                name, value
            ):
                raise ApiError(400, f"'{name}' is not supported. Leave it out.", "unsupported_parameter", name)
        return self


class InputsBody(Body):
    input: Annotated[Texts, Field(min_length=1, max_length=MOST_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: str | None = None
    top_labels: Annotated[int, Field(ge=1)] | None = None


class JsonSchema(BaseModel):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def to_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise ApiError(400, "response_format needs its json_schema.", param="response_format")
        return self.json_schema.definition


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class GenerationBody(Body):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    seed: int | None = None
    n: int = Field(1, ge=1, le=MOST_ANSWERS)
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], BeforeValidator(_listed)] = Field(
        [], max_length=16
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()

    def options(self) -> InferenceOptions:
        return InferenceOptions(
            self.max_completion_tokens or self.max_tokens,
            0.0 if self.top_p == 0 else self.temperature,
            top_p=self.top_p or None,
            top_k=None if self.top_k is None else max(self.top_k, 0),
            seed=secrets.randbits(63) if self.seed is None else self.seed % 2**64,
            samples=self.n,
            stop=tuple(self.stop),
            json_schema=self.response_format.to_schema(),
        )

    def prompts(self) -> list[Any]:
        raise NotImplementedError


class CompletionBody(GenerationBody):
    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: Annotated[int, Field(ge=1)] | None = 16

    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or all(isinstance(each, int) for each in self.prompt)
        prompts: list[Any] = [self.prompt] if is_one else list(self.prompt)
        if len(prompts) * self.n > MOST_ANSWERS:
            raise ApiError(400, f"A request may ask for {MOST_ANSWERS} answers at most.", param="prompt")
        check_characters(sum(map(len, prompts)))
        return prompts


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class PictureUrl(BaseModel):
    url: str


class PicturePart(BaseModel):
    type: Literal["image_url"]
    image_url: PictureUrl


class Turn(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Annotated[TextPart | PicturePart, Field(discriminator="type")]],
        BeforeValidator(lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value or []),
    ] = []
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    reasoning_content: str | None = None

    def to_message(self) -> Message:
        """Builds the message from these fields alone. The readers of data files would follow a path in its text."""
        parts = (
            each.text if isinstance(each, TextPart) else mark(data_url(each.image_url.url)) for each in self.content
        )
        others = self.model_dump(include={"name", "tool_call_id", "reasoning_content"})
        others["tool_calls"] = read_calls(self.tool_calls)
        message = {"role": "system" if self.role == "developer" else self.role, "content": "".join(parts)}
        return message | {key: value for key, value in others.items() if value}


class ChatBody(GenerationBody):
    messages: list[Turn] = Field(min_length=1)
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True

    def options(self) -> InferenceOptions:
        options, has_system = super().options(), self.messages[0].role in ("system", "developer")
        if self.tools and self.tool_choice == "auto" and options.json_schema is not None:
            raise ApiError(400, "An answer that is held to a response_format can't call tools. Give one of the two.")
        return replace(options, system="") if has_system else options  # even if theirs is empty

    @property
    def pictures(self) -> int:
        return sum(isinstance(part, PicturePart) for turn in self.messages for part in turn.content)

    def prompts(self) -> list[Any]:
        if self.pictures > MOST_PICTURES:
            raise ApiError(400, f"A request may have {MOST_PICTURES} pictures at most.", param="messages")
        text = self.model_dump_json(include={"messages", "tools"}, exclude_none=True)
        parts = (part for turn in self.messages for part in turn.content)
        check_characters(len(text) - sum(len(part.image_url.url) for part in parts if isinstance(part, PicturePart)))
        turns = [turn.to_message() for turn in self.messages]
        if turns[-1]["role"] == "assistant":
            raise ApiError(400, "The last message can't be the assistant's.", param="messages")
        tools = read_tools(self.tools) if self.tool_choice == "auto" else None
        if not tools and [turn["role"] for turn in turns] in (["user"], ["system", "user"]) and len(turns[-1]) == 2:
            return [Prompt(turns[-1]["content"], turns[0]["content"] if len(turns) > 1 else None)]  # as `predict` asks
        return [Prompt(turns, tools=tools)]


def data_url(url: str) -> str:
    if not (url.startswith("data:") and url.isascii()):
        raise ApiError(400, "A picture must be a base64 data URL. This server opens no path and fetches no address.")
    return url


def check_characters(count: int) -> None:
    if count > MOST_CHARACTERS:
        message = f"The request has {count:,} characters of text, and may have {MOST_CHARACTERS:,}."
        raise ApiError(400, message, "context_length_exceeded")
