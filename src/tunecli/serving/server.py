"""Runs the app on uvicorn until a signal comes."""

import asyncio
import logging
import socket

import uvicorn

from tunecli.events import Events
from tunecli.serving.app import create_app
from tunecli.serving.models import Models

_SECONDS_TO_FINISH = 600  # or a client that has stopped reading would hold the server for good


class Server(uvicorn.Server):
    def __init__(self, models: Models, api_key: str | None, events: Events) -> None:
        app = create_app(models, api_key)
        super().__init__(
            uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=_SECONDS_TO_FINISH)
        )
        self._models, self._events = models, events
        logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        self._models.worker.start()
        try:
            super().run(sockets)
        finally:
            self._models.worker.stop()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            self._events.say("Stopping once the running requests are answered. Ctrl-C leaves at once.")
        await super().shutdown(sockets)


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
