"""Exports an adapter alone as a GGUF file, for llama.cpp's `--lora`."""

import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from tunecli import files
from tunecli.data.tokenize.encoder import ChatEncoder
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.export import outputs
from tunecli.export.check import Predictor, check_written, load_predictor, predictor_of
from tunecli.export.in_memory import load_dense_base
from tunecli.export.llama_cpp.architecture import Unsupported
from tunecli.export.llama_cpp.file import MARK
from tunecli.export.llama_cpp.lora import GgufLora, Inexpressible
from tunecli.export.source import Source, open_source
from tunecli.models.weights import build_skeleton
from tunecli.runs.targets import Target
from tunecli.tasks.loading import open_model


def run_gguf_lora_export(
    target: Target, output: Path, events: Events, *, overwrite: bool, check: bool
) -> dict[str, Any]:
    _check_output(target, output, overwrite)
    source, encoder = cast(tuple[Source, ChatEncoder], open_source(target))
    if source.base.export_format != "gguf":
        raise UserError(f"GGUF is for models that generate text, and {target.name} doesn't. Use --format onnx.")
    if source.adapter is None:
        raise UserError(f"{target.name} is a whole model, and --format gguf-lora is for adapters. Use --format gguf.")
    try:
        lora = GgufLora(build_skeleton(source.base), source.adapter)
        file = lora.file(Path(target.name).resolve().name)
    except Unsupported as reason:
        raise UserError(
            f"GGUF export doesn't cover {reason}. Use the converter in llama.cpp's source, "
            f"https://github.com/ggml-org/llama.cpp:\n  python convert_lora_to_gguf.py {shlex.quote(target.name)} "
            f"--outfile {shlex.quote(str(output))}"
        ) from None
    except Inexpressible as reason:
        raise UserError(
            f"llama.cpp's --lora can't apply {reason}. Use --format gguf, which merges the adapter into its base."
        ) from None
    _warn_of_prompts(target, source, events)

    plain = Source(source.base)  # what llama.cpp applies it to, also after QLoRA

    def load(in_fp32: bool) -> Predictor:
        model = load_dense_base(plain, torch.float32 if in_fp32 else plain.base.config.dtype or torch.float32)
        lora.apply(stage / output.name, model)
        return predictor_of(model, source.base)

    events.say(f"Exporting the adapter of {target.name} as GGUF.")
    with outputs.writing(output, file.size) as stage:
        file.write(stage / output.name, events)
        checked = {"gap": None, "tuning": None}
        if check:
            advice = "Export with --format gguf, which has the base's weights as they were in training."
            start = replace(cast(Source, source.start), bits=None)
            control = partial(load_predictor, start) if source.bits else None
            checked = check_written(target, source, encoder, load, advice, events, control, text_only=True)
        _check_output(target, output, overwrite)  # again, as checking takes a while
        output.parent.mkdir(parents=True, exist_ok=True)
        files.publish(stage, output.parent)
    return {
        "output": str(output),
        "format": "gguf-lora",
        "bytes": output.stat().st_size,
        "base": target.config.model.name,
        "chat": encoder.wraps_prompts,
        "system": target.description.system,
        **checked,
    }


def _check_output(target: Target, output: Path, overwrite: bool) -> None:
    target.check_output(output)
    outputs.check_file(output, overwrite, MARK.encode())


def _warn_of_prompts(target: Target, source: Source, events: Events) -> None:
    """Warns of what llama.cpp takes from the base's file, and training changed."""
    own, trained = open_model(target.config.model), source.base
    changed = {
        "tokenizer": own.tokenizer.get_vocab() != trained.tokenizer.get_vocab(),
        "chat template": own.tokenizer.chat_template != trained.tokenizer.chat_template,
        "stop tokens": not set(trained.stop_ids) <= set(own.stop_ids),
    }
    if parts := [part for part, differs in changed.items() if differs]:
        events.warn(
            f"llama.cpp takes the {' and the '.join(parts)} from the base's file, and training had others. "
            "--format gguf has them as trained."
        )
