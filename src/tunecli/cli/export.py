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

import tunecli
from tunecli import terminal
from tunecli.cli.app import AllowChangedBase, Json, Result, Run, app, printing

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what this command wrote there before.")]
Check = Annotated[bool, typer.Option(help="Measure how much of the tuning is kept, which loads the whole model.")]


@app.command("merge-adapter")
def merge_adapter(
    run: Run,
    output: Annotated[Path, typer.Option(help="The folder to write.")],
    dtype: Annotated[Literal["bf16", "fp16", "fp32"] | None, typer.Option(help="By default, the base's.")] = None,
    check: Check = True,
    overwrite: Overwrite = False,
    allow_changed_base: AllowChangedBase = False,
    as_json: Json = False,
) -> None:
    """Fold an adapter into its base, as a folder that plain transformers loads."""
    with printing(as_json, _show_merge) as show, _tidy_on_signals():
        show(
            tunecli.merge_adapter(
                run, output, dtype=dtype, overwrite=overwrite, check=check, allow_changed_base=allow_changed_base
            )
        )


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
    check: Check = True,
    overwrite: Overwrite = False,
    allow_changed_base: AllowChangedBase = False,
    as_json: Json = False,
) -> None:
    """Write a run or a model as one file for llama.cpp and Ollama, or for onnxruntime."""
    with printing(as_json, _show_onnx if format == "onnx" else _show_gguf) as show, _tidy_on_signals():
        show(
            tunecli.export_model(
                run,
                output,
                format=format,
                quant=quant,
                overwrite=overwrite,
                check=check,
                allow_changed_base=allow_changed_base,
            )
        )


@contextmanager
def _tidy_on_signals() -> Iterator[None]:
    """By default SIGTERM and SIGHUP end Python on the spot, which would leave gigabytes in a hidden folder."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    previous = {
        number: signal.signal(number, lambda number, _: sys.exit(128 + number))
        for number in numbers
        if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _tuning_lines(result: Result) -> list[str]:
    if not (tuning := result["tuning"]):
        return []
    inputs = "training rows" if tuning["measured_on"] == "training rows" else "sample inputs"
    error = f"Rounding moves the outputs {tuning['error']:,.0%} as far as the tuning did"
    if tuning["kept"] is None:
        return [f"{error}, on {inputs}. That hides how much of the tuning it keeps."]
    return [f"It keeps {max(tuning['kept'], 0):.0%} of the tuning, measured against the base on {inputs}. {error}."]


def _show_merge(console: Console, result: Result) -> None:
    lines = [f"Wrote {result['output']} in {result['dtype']}.", *_tuning_lines(result)]
    console.print(terminal.printable("\n".join(lines)))
    if "relative_error" in (gap := result["gap"] or {}):
        console.print(f"The gap to base plus adapter on sample inputs: relative error {gap['relative_error']:.1e}.")
    elif gap:
        console.print(
            f"The gap to base plus adapter on sample inputs: KL divergence {gap['kl_divergence']:.1e}, "
            f"the same first choice in {gap['same_top_token']:.0%} of cases."
        )


def _show_onnx(console: Console, result: Result) -> None:
    lines = [
        f"Wrote {result['output']} ({result['bytes'] / 2**20:,.1f} MiB). It takes {', '.join(result['inputs'])}.",
        *_tuning_lines(result),
        f"In onnxruntime, its relative error on sample inputs is {result['relative_error']:.1e}.",
    ]
    console.print(terminal.printable("\n".join(lines)))


def _show_gguf(console: Console, result: Result) -> None:
    model, system = result["output"], result["system"]
    if result["chat"]:
        options = ["--jinja", "-st", *(["-sys", system] if system else []), "-p", "Your question"]
    else:
        options = ["-no-cnv", "-p", f"{system}\n\nYour prompt" if system else "Your prompt"]
    lines = [
        f"Wrote {model} ({result['quant']}, {result['bytes'] / 2**20:,.1f} MiB) and {result['modelfile']}.",
        *_tuning_lines(result),
        "To use it:",
        "  " + shlex.join(["llama-completion", "-m", model, "--temp", "0", *options]),
        "  " + shlex.join(["ollama", "create", "my-model", "-f", result["modelfile"]]),
    ]
    console.print(terminal.printable("\n".join(lines)))
