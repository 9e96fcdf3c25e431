"""The command line: parse, call the API, print."""

import logging
import shlex
import sys

from tunecli import terminal
from tunecli.cli.app import app
from tunecli.cli.habits import check_habits
from tunecli.distributed import launch
from tunecli.errors import Interrupted, TunecliError, first_line
from tunecli.imports import skip_teardown


def _resume_command(arguments: list[str]) -> str:
    program = ["tunecli"]
    if launch.size() > 1:
        if launch.size() > launch.local_size():
            return "the same command on each machine, with --resume and without --overwrite"
        program = ["torchrun", f"--nproc-per-node={launch.size()}", "-m", "tunecli"]
    return shlex.join([*program, *(word for word in arguments if word not in ("--resume", "--overwrite")), "--resume"])


def main() -> None:
    # Taken out here, so that it may stand before or after the command.
    arguments = [argument for argument in sys.argv[1:] if argument != "--debug"]
    debug = len(arguments) < len(sys.argv) - 1
    if debug:
        logging.getLogger("tunecli").setLevel(logging.DEBUG)
    try:
        check_habits(arguments)
        app(arguments, prog_name="tunecli")
    except Interrupted as stop:
        if launch.rank() == 0:
            terminal.console(stderr=True).print(terminal.printable(f"{stop} To go on:\n  {_resume_command(arguments)}"))
        sys.exit(stop.exit_status)
    except Exception as error:
        if debug:
            raise
        is_ours = isinstance(error, TunecliError)
        message = str(error) if is_ours else f"{type(error).__name__}: {first_line(error)}\n--debug shows where."
        terminal.console(stderr=True).print(f"Error: {terminal.printable(message)}", style="red")
        sys.exit(error.exit_status if isinstance(error, TunecliError) else 1)


def program() -> None:
    """Runs `main` as all that this process does."""
    try:
        main()
    except SystemExit as end:
        if not end.code and sys.argv[1:2] == ["predict"]:  # which is often short, and run many times
            skip_teardown()
        raise
