"""llama.cpp's own programs, where they are installed."""

import json
import shutil
import subprocess
from pathlib import Path

from tunecli.errors import TunecliError, UserError


def require_quantizer(quant: str) -> None:
    if not shutil.which("llama-quantize"):
        raise UserError(
            f"{quant} needs llama-quantize on the PATH (`conda install -c conda-forge llama.cpp`, or "
            "`brew install llama.cpp`). f16, q8_0 and q4_0 need nothing."
        )


def quantize(source: Path, target: Path, quant: str) -> None:
    _run("llama-quantize", source.absolute(), target.absolute(), quant.upper())


def tokenize(model: Path, text: str) -> list[int] | None:
    """The ids that llama.cpp makes of the text; None without llama.cpp."""
    if not shutil.which("llama-tokenize"):
        return None
    output = _run("llama-tokenize", "--model", model.absolute(), "--ids", "--no-escape", "--stdin", text=text)
    return json.loads(output.splitlines()[-1])


def _run(*command: str | Path, text: str = "") -> str:
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    if done.returncode:
        complaint = " ".join(done.stderr.decode(errors="replace").strip().splitlines()[-3:])
        raise TunecliError(f"{command[0]} failed with status {done.returncode}: {complaint}")
    return done.stdout.decode(errors="replace")
