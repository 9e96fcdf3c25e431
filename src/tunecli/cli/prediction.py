"""`predict` and `chat`."""

import sys
import textwrap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from tunecli import terminal
from tunecli.cli.app import (
    AllowChangedBase,
    Json,
    OnlyLabels,
    Overwrite,
    Result,
    Run,
    System,
    Temperature,
    app,
    printing,
)
from tunecli.commands.chat import open_chat
from tunecli.commands.predict import predict_compactly
from tunecli.errors import UserError

if TYPE_CHECKING:
    from tunecli.tasks.generate.chat import Chat

Base = Annotated[bool, typer.Option("--base", help="Ask the model as it was before the run.")]

_COMMANDS = "/base and /tuned switch the model, /retry answers again, /clear starts anew, /exit or Ctrl-D leaves."


@app.command("predict")
def predict(
    run: Run,
    texts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TEXT]...", help="Without any, each line of standard input; - is all of it as one."),
    ] = None,
    data: Annotated[str | None, typer.Option(help="A file with an input in each row.")] = None,
    column: Annotated[str | None, typer.Option(help="The column of --data that holds the input.")] = None,
    output: Annotated[
        Path | None, typer.Option(help="Write the rows with their answers to a .csv, .tsv, .jsonl or .json file.")
    ] = None,
    overwrite: Overwrite = False,
    only_labels: OnlyLabels = False,
    prompt_name: Annotated[
        str | None, typer.Option(help="One of an embedding model's own prompts, such as query.")
    ] = None,
    top_labels: Annotated[
        int | None, typer.Option(metavar="N", help="Give a classifier's N likeliest labels instead of all.")
    ] = None,
    base: Base = False,
    max_new_tokens: Annotated[int | None, typer.Option(help="The longest answer; 256 by default.")] = None,
    temperature: Temperature = 0.0,
    system: System = None,
    allow_changed_base: AllowChangedBase = False,
    as_json: Json = False,
) -> None:
    """Answer, classify or embed texts, pictures, the rows of a file, or standard input."""
    if texts:
        texts = [_read_input() if text == "-" else text for text in texts]
    elif data is None and not sys.stdin.isatty():
        texts = [line.removesuffix("\r") for line in _read_input().split("\n") if line.strip()]
    with printing(as_json, None if output else _show) as show:
        show(
            predict_compactly(
                run,
                texts or (),
                data=data,
                column=column,
                base=base,
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                system=system,
                only_labels=only_labels,
                prompt_name=prompt_name,
                output=output,
                overwrite=overwrite,
                top_labels=top_labels,
                allow_changed_base=allow_changed_base,
            )
        )


def _read_input() -> str:
    try:
        return sys.stdin.read().removeprefix("\ufeff").rstrip("\r\n")
    except UnicodeDecodeError:
        raise UserError("Standard input is not UTF-8 text. Save it as a file, and give that to --data.") from None


def _show(console: Console, rows: list[Result]) -> None:
    """One answer stands alone; several stand under their inputs."""
    for row in rows:
        answer = terminal.printable(_spelled(row))
        if len(rows) > 1:
            asked = row["input"] or ""
            if isinstance(asked, list):  # turns, or a pair of texts
                asked = asked[-1]["content"] if isinstance(asked[-1], dict) else " | ".join(asked)
            asked = " ".join(asked.split())
            console.print(terminal.printable(asked if len(asked) <= 200 else f"{asked[:197]}..."), style="dim")
            answer = textwrap.indent(answer, "  ")
        console.print(answer)


def _spelled(row: Result) -> str:
    if row.get("probabilities"):
        return f"{row['output']} ({row['confidence']:.1%})"
    return "" if row["output"] is None else str(row["output"])


@app.command("chat")
def chat(
    run: Run,
    base: Base = False,
    max_new_tokens: Annotated[int | None, typer.Option(help="The longest answer; 1024 by default.")] = None,
    temperature: Temperature = 0.7,
    system: System = None,
    allow_changed_base: AllowChangedBase = False,
) -> None:
    """Talk to the tuned model, and switch to its base to compare."""
    screen = terminal.console(stderr=True)
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives input() line editing and history)
    with open_chat(
        run,
        base=base,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        system=system,
        allow_changed_base=allow_changed_base,
    ) as session:
        screen.print(_COMMANDS, style="dim")
        while (line := _ask(session)) not in (None, "/exit", "/quit"):
            try:
                _obey(session, line or "", screen.print)
            except UserError as error:
                screen.print(terminal.printable(str(error)), style="yellow")
            except KeyboardInterrupt:  # it ends the answer, not the conversation
                _write("\n")


def _ask(session: "Chat") -> str | None:
    try:
        return input(("tuned> " if session.is_tuned else "base> ") if sys.stdin.isatty() else "").strip()
    except EOFError:
        _write("\n" if sys.stdin.isatty() else "")
        return None


def _obey(session: "Chat", line: str, say: Callable[[str], None]) -> None:
    if line in ("/base", "/tuned"):
        session.switch(tuned=line == "/tuned")
        say(f"The {line[1:]} model answers now." + (" /retry asks it the last message." if session.turns else ""))
    elif line == "/retry":
        session.retry(_write)
    elif line == "/clear":
        session.turns = []
        say("The conversation starts anew.")
    elif line.startswith("/") and line[1:].isalpha():
        say(_COMMANDS)
    elif line:
        session.reply(line, _write)


def _write(text: str) -> None:
    terminal.write(terminal.printable(text))
