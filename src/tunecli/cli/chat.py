"""Runs the interactive loop of `chat`."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from tunecli import terminal
from tunecli.errors import UserError
from tunecli.inference.options import picture_paths

if TYPE_CHECKING:
    from tunecli.tasks.generate.chat import Chat

_COMMANDS = (
    "/base and /tuned switch the model, /retry answers again, /image FILE adds a picture to the next message, "
    "/clear starts anew, /exit or Ctrl-D leaves."
)


def run_chat(session: "Chat") -> None:
    screen = terminal.console(stderr=True)
    screen.print(_COMMANDS, style="dim")
    while (line := _read_line(session)) not in (None, "/exit", "/quit"):
        try:
            _handle_line(session, line or "", screen.print)
        except UserError as error:
            screen.print(terminal.printable(str(error)), style="yellow")
        except KeyboardInterrupt:  # it ends the answer, not the conversation
            _write("\n")


def _read_line(session: "Chat") -> str | None:
    try:
        return input(("tuned> " if session.is_tuned else "base> ") if sys.stdin.isatty() else "").strip()
    except EOFError:
        _write("\n" if sys.stdin.isatty() else "")
        return None


def _handle_line(session: "Chat", line: str, say: Callable[[str], None]) -> None:
    if line in ("/base", "/tuned"):
        session.switch(tuned=line == "/tuned")
        say(f"The {line[1:]} model answers now." + (" /retry asks it the last message." if session.turns else ""))
    elif line == "/retry":
        session.retry(_write)
    elif line == "/clear":
        session.turns, session.images = [], []
        say("The conversation starts anew.")
    elif line.startswith("/image "):
        session.attach(picture_paths(line.removeprefix("/image ").strip().strip("'\"")))
        say("The picture goes with the next message.")
    elif line.startswith("/") and line[1:].isalpha():
        say(_COMMANDS)
    elif line:
        session.reply(line, _write)


def _write(text: str) -> None:
    terminal.write(terminal.printable(text))
