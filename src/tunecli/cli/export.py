"""`merge-adapter` and `export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console

from tunecli import terminal
from tunecli.api.entry import export as api
from tunecli.cli import results
from tunecli.cli.app import Json, Run, app
from tunecli.cli.results import Result


@app.command("merge-adapter")
def merge_adapter(
    run: Run,
    output: Annotated[Path, typer.Option(help="The folder to write.")],
    dtype: Annotated[Literal["bf16", "fp16", "fp32"] | None, typer.Option(help="By default, the base's.")] = None,
    as_json: Json = False,
) -> None:
    """Fold an adapter into its base, as a folder that plain transformers loads."""
    with results.printing(as_json, _show_merge) as show:
        show(api.merge_adapter(run, output, dtype=dtype))


def _show_merge(console: Console, result: Result) -> None:
    gap = result["gap"]
    console.print(terminal.printable(f"Wrote {result['output']} in {result['dtype']}."))
    console.print(
        f"The gap to base plus adapter on sample prompts: KL divergence {gap['kl_divergence']:.1e}, "
        f"the same top token at {gap['same_top_token']:.0%} of positions."
    )
