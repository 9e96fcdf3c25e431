"""Loads the runs that are served, and has the worker ask them."""

import asyncio
import base64
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunecli.data.rows import Prompt
from tunecli.events import Events
from tunecli.inference.inputs import Input
from tunecli.inference.options import InferenceOptions
from tunecli.inference.request import Request
from tunecli.inference.trained import SharedWeights, TrainedModel
from tunecli.runs.targets import Target
from tunecli.serving.protocol import MOST_QUEUED, MOST_TOKENS, ApiError, GenerationBody, check_characters, data_url
from tunecli.serving.worker import Worker
from tunecli.tasks.base import Completer, Reply


@dataclass(frozen=True)
class Generation:
    prompt_tokens: int
    answers: int
    replies: AsyncIterator[tuple[int, Reply]]  # each with its answer's number, until all are over


class Models:
    def __init__(self, targets: Mapping[str, Target], scratch: Path, events: Events) -> None:
        shared, self._scratch, self.queued = SharedWeights(), scratch, 0
        self.trained = {name: TrainedModel(target, shared) for name, target in targets.items()}
        self._completers: dict[str, Completer] = {}
        for number, (name, trained) in enumerate(self.trained.items()):
            if trained.generates:
                place = scratch / str(number)
                self._completers[name] = trained.base.start_serving(
                    trained, MOST_TOKENS, 1 / len(targets), place, events
                )
            else:
                trained.load_scorer(trained.config.data.max_length, events, tuned=True)
        self.worker = Worker(list(self._completers.values()), events)

    def find(self, name: str, route: str | None = None) -> TrainedModel:
        if name not in self.trained:
            message = f"There is no model '{name[:200]}'. This server has: {', '.join(self.trained)}."
            raise ApiError(404, message, "model_not_found", "model")
        own = self.trained[name].base.route
        if route not in (None, own):
            raise ApiError(400, f"The model '{name}' answers at {own}.", "model_not_supported", "model")
        return self.trained[name]

    @contextmanager
    def _places(self, count: int) -> Iterator[None]:
        if self.queued + count > MOST_QUEUED:
            raise ApiError(429, f"The queue of {MOST_QUEUED} is full. Try again shortly.", "rate_limit_exceeded")
        self.queued += count
        try:
            yield
        finally:
            self.queued -= count

    @asynccontextmanager
    async def generate(self, body: GenerationBody) -> AsyncIterator[Generation]:
        """Starts the answers, or raises what is wrong with the request. Leaving cancels those that aren't over."""
        self.find(body.model, "/v1/chat/completions").require(pictures=getattr(body, "pictures", 0))
        completer, prompts, options = self._completers[body.model], body.prompts(), body.options()
        inbox, requests = asyncio.Queue[tuple[int, Reply] | ApiError](), list[Request]()
        loop = asyncio.get_running_loop()

        def post(item: tuple[int, Reply] | ApiError) -> None:
            loop.call_soon_threadsafe(inbox.put_nowait, item)

        def on_reply(number: int, reply: Reply) -> None:
            post(
                (number, reply if getattr(body, "parallel_tool_calls", True) else replace(reply, calls=reply.calls[:1]))
            )

        def submit() -> None:
            for prompt in prompts:  # all are checked before any starts
                requests.extend(completer.requests(prompt, options, on_reply, first=len(requests), streams=body.stream))
            for request in requests:
                self.worker.submit(completer, request, post)

        def cancel() -> None:
            while requests:
                completer.engine.cancel(requests.pop())

        async def replies(left: int) -> AsyncIterator[tuple[int, Reply]]:
            while left:
                if isinstance(item := await inbox.get(), ApiError):
                    raise item
                left -= item[1].stopped is not None
                yield item

        with self._places(count := len(prompts) * body.n):
            try:
                await asyncio.wrap_future(self.worker.call(submit))
                yield Generation(sum(len(each.prompt) for each in requests[:: body.n]), count, replies(count))
            finally:
                self.worker.call(cancel)

    async def predict(self, name: str, route: str, texts: list[str], options: InferenceOptions) -> list[dict[str, Any]]:
        """Embeds or classifies. A model of pictures takes data URLs."""
        trained = self.find(name, route)
        trained.require(prompt_name=options.prompt_name, top_labels=options.top_labels)
        has_pictures = trained.base.input_kind.has_pictures
        check_characters(0 if has_pictures else sum(map(len, texts)))

        def run() -> list[dict[str, Any]]:
            with ExitStack() as stack:
                given = texts
                if has_pictures:
                    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self._scratch)))
                    given = [_saved(url, folder / str(number)) for number, url in enumerate(texts)]
                inputs = [Input(f"input[{number}]", {}, Prompt(text)) for number, text in enumerate(given)]
                results = trained.base.predict(trained, inputs, options, Events())
            return [results[number] for number in range(len(texts))]

        with self._places(1):
            return await asyncio.wrap_future(self.worker.call(run))


def _saved(url: str, path: Path) -> str:
    try:
        path.write_bytes(base64.b64decode(data_url(url).partition(",")[2] + "=="))
    except ValueError:
        raise ApiError(400, "A picture's data URL is not base64.", param="input") from None
    return str(path)
