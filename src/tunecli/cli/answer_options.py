"""The options that the commands which generate have in common."""

from typing import Annotated

import typer

Temperature = Annotated[float, typer.Option(help="0 takes the likeliest token; above it, tokens are drawn at random.")]
System = Annotated[str | None, typer.Option(help="A system prompt in place of the trained one; '' for none.")]
OnlyLabels = Annotated[bool, typer.Option("--only-labels", help="Hold answers to the labels seen in training.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output file if it exists.")]
