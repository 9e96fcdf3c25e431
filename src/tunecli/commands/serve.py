import ipaddress
import os
import socket
import tempfile
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from tunecli.callbacks.console import reporting
from tunecli.commands import PathLike
from tunecli.errors import UserError
from tunecli.runs.targets import Target, find_target


def serve(
    runs: PathLike | Iterable[PathLike],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    allow_changed_base: bool = False,
    quiet: bool = False,
) -> None:
    """Serve runs through OpenAI's API until a signal comes. The key may also be in TUNECLI_API_KEY."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise UserError('serve needs FastAPI and uvicorn. In the clone, run: pip install ".[serve]"')
    if api_key == "":  # most likely a variable that was never set
        raise UserError("--api-key is empty. Give a key, or leave it out.")
    api_key, targets = api_key or os.environ.get("TUNECLI_API_KEY"), dict[str, Target]()
    for run in [runs] if isinstance(runs, str | os.PathLike) else runs:
        target = find_target(run, allow_changed_base)
        folder = target.folder.path if target.folder else Path(target.name)
        name = Path(os.path.abspath(folder)).name if folder.is_dir() else target.name  # noqa: PTH100 (links keep their names)
        if targets.setdefault(name, target) is not target:
            raise UserError(f"Two of the runs have the name '{name}'. Rename one's folder, or link to it.")
    if not targets:
        raise UserError("There is no run to serve.")
    with _bind(host, port) as listener, reporting(quiet) as events, tempfile.TemporaryDirectory() as scratch:
        address, port = listener.getsockname()[:2]
        if not (api_key or ipaddress.ip_address(address).is_loopback):
            events.warn(f"Anyone who can reach {host} can use the models, since there is no key. Set TUNECLI_API_KEY.")
        from tunecli.serving.models import Models
        from tunecli.serving.server import Server

        server = Server(Models(targets, Path(scratch), events), api_key, events)
        listener.listen()
        events.say(f"Serving {', '.join(targets)} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        server.run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Takes the port before any model is loaded, and lets nobody in yet."""
    # asyncio sends small writes at once only on a socket that names its protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(
        socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix"
    )  # on Windows it would share the port
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise UserError(f"Can't listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
    return listener
