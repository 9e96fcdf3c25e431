from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tunecli.callbacks.console import reporting
from tunecli.commands import PathLike
from tunecli.errors import UserError
from tunecli.runs.targets import find_target


def export_model(
    run: PathLike,
    output: PathLike,
    *,
    format: str = "gguf",
    quant: str | None = None,
    overwrite: bool = False,
    check: bool = True,
    allow_changed_base: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Write a run, an adapter or a model as one GGUF or ONNX file. `quant` is for `gguf`, and by default f16."""
    if format not in ("gguf", "gguf-lora", "onnx"):
        raise UserError(f"There is no format '{format}'. Choose from: gguf, gguf-lora, onnx.")
    if format != "gguf" and quant:
        raise UserError(f"--quant is for gguf; {format} is written in fp32. Leave it out.")
    if format == "onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("ONNX export needs more packages. Install them: pip install 'tunecli[onnx]'")
    target, path = find_target(run, allow_changed_base), Path(output).expanduser()
    with reporting(quiet) as events:
        if format == "onnx":
            from tunecli.export.onnx import run_onnx_export

            result = run_onnx_export(target, path, events, overwrite=overwrite, check=check)
        elif format == "gguf-lora":
            from tunecli.export.gguf_lora import run_gguf_lora_export

            result = run_gguf_lora_export(target, path, events, overwrite=overwrite, check=check)
        else:
            from tunecli.export.gguf import run_gguf_export

            result = run_gguf_export(target, path, quant or "f16", events, overwrite=overwrite, check=check)
        return result | {"warnings": events.warnings}
