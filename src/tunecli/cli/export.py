"""`merge-adapter` and `export`."""

import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console

from tunecli import terminal
from tunecli.api.entry import export as api
from tunecli.cli import results
from tunecli.cli.app import Json, Run, app
from tunecli.cli.results import Result

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what this command wrote there before.")]


@app.command("merge-adapter")
def merge_adapter(
    run: Run,
    output: Annotated[Path, typer.Option(help="The folder to write.")],
    dtype: Annotated[Literal["bf16", "fp16", "fp32"] | None, typer.Option(help="By default, the base's.")] = None,
    check: Annotated[bool, typer.Option(help="Compare with base plus adapter, which loads the whole model.")] = True,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Fold an adapter into its base, as a folder that plain transformers loads."""
    with results.printing(as_json, _show_merge) as show, _tidy_on_sigterm():
        show(api.merge_adapter(run, output, dtype=dtype, overwrite=overwrite, check=check))


@app.command()
def export(
    run: Run,
    format: Annotated[
        Literal["gguf", "onnx"],
        typer.Option(help="gguf for llama.cpp and Ollama; onnx for classifiers and embeddings."),
    ],
    output: Annotated[Path, typer.Option(help="The file to write, such as model.gguf.")],
    quant: Annotated[
        Literal["f16", "q8_0", "q4_0", "q4_k_m"] | None,
        typer.Option(case_sensitive=False, help="For gguf; f16 by default. q4_k_m needs llama-quantize."),
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write a run or a model as one file for llama.cpp and Ollama, or for onnxruntime."""
    with results.printing(as_json, _show_onnx if format == "onnx" else _show_gguf) as show, _tidy_on_sigterm():
        show(api.export_model(run, output, format=format, quant=quant, overwrite=overwrite))


@contextmanager
def _tidy_on_sigterm() -> Iterator[None]:
    """By default it ends Python on the spot, which would leave gigabytes in a hidden folder."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _show_merge(console: Console, result: Result) -> None:
    console.print(terminal.printable(f"Wrote {result['output']} in {result['dtype']}."))
    if "relative_error" in (gap := result["gap"] or {}):
        console.print(f"The gap to base plus adapter on sample inputs: relative error {gap['relative_error']:.1e}.")
    elif gap:
        console.print(
            f"The gap to base plus adapter on sample inputs: KL divergence {gap['kl_divergence']:.1e}, "
            f"the same first choice in {gap['same_top_token']:.0%} of cases."
        )


def _show_onnx(console: Console, result: Result) -> None:
    console.print(
        terminal.printable(
            f"Wrote {result['output']} ({result['bytes'] / 2**20:,.1f} MiB). It takes {', '.join(result['inputs'])}.\n"
            f"In onnxruntime, its relative error on sample inputs is {result['relative_error']:.1e}."
        )
    )


def _show_gguf(console: Console, result: Result) -> None:
    model, system = result["output"], result["system"]
    if result["chat"]:
        options = ["--jinja", "-st", *(["-sys", system] if system else []), "-p", "Your question"]
    else:
        options = ["-no-cnv", "-p", f"{system}\n\nYour prompt" if system else "Your prompt"]
    lines = [
        f"Wrote {model} ({result['quant']}, {result['bytes'] / 2**20:,.1f} MiB) and {result['modelfile']}. To use it:",
        "  " + shlex.join(["llama-completion", "-m", model, "--temp", "0", *options]),
        "  " + shlex.join(["ollama", "create", "my-model", "-f", result["modelfile"]]),
    ]
    console.print(terminal.printable("\n".join(lines)))
