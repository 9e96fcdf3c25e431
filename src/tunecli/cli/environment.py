"""`env`."""

from rich.console import Console

from tunecli.cli.app import Json, Result, app, printing
from tunecli.commands.env import environment
from tunecli.terminal import gibibytes


@app.command()
def env(as_json: Json = False) -> None:
    """Show devices, memory, precisions, fast paths and versions. A bug report starts with it."""
    with printing(as_json, _show) as show:
        show(environment())


def _show(console: Console, result: Result) -> None:
    console.print(f"{result['platform']}, {result['threads']} thread(s)")
    for device in result["devices"]:
        console.print(f"\n{device['device']}: {device['name']}", style="bold")
        lines = [
            f"memory      {gibibytes(device['free_bytes'])} free of {gibibytes(device['memory_bytes'])}",
            f"precisions  {', '.join(device['precisions'])} at full speed; auto takes {device['precision']}",
            f"fast paths  {', '.join(device['fast_paths']) or 'none'}"
            + ", on native kernels" * device["native_kernels"],
            *device["notes"],
        ]
        console.print("\n".join(f"  {line}" for line in lines))
    console.print("\n" + "\n".join(f"{name:<13} {version}" for name, version in result["versions"].items()))
