"""Exports a model as a GGUF file for llama.cpp, with a Modelfile for Ollama."""

import json
import shlex
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from gguf import GGMLQuantizationType

from tunecli import files
from tunecli.data.tokenize.encoder import ChatEncoder
from tunecli.errors import TunecliError, UserError
from tunecli.events import Events
from tunecli.export import outputs
from tunecli.export.check import Predictor, check_written, predictor_of
from tunecli.export.llama_cpp import modelfile
from tunecli.export.llama_cpp.architecture import Unsupported
from tunecli.export.llama_cpp.families import find_architecture
from tunecli.export.llama_cpp.file import MARK, GgufFile, dtype_before_quantising, load_gguf, model_file
from tunecli.export.llama_cpp.vocabulary import GgufVocabulary
from tunecli.export.merge import open_merged
from tunecli.export.source import Merged, Source, open_source
from tunecli.models.weights import build_skeleton
from tunecli.runs.targets import Target
from tunecli.tasks.base import TaskModel

QUANTS = ("f16", "q8_0", "q4_0", "q4_k_m")
_PRECISION_ADVICE = {
    "f16": "Serve the adapter unmerged, or `tunecli merge-adapter --dtype fp32`, which loses nothing.",
    "q8_0": "Export with --quant f16.",
    "q4_0": "Export with --quant q8_0, or f16.",
    "q4_k_m": "Export with --quant q8_0, or f16.",
}
# Plain prompts, as a chat template. Servers use the file's template before a Modelfile's, and ChatML if it has none.
_PLAIN = (
    "{% for message in messages %}{{ message['content'] }}"
    "{% if message['role'] != 'user' and not loop.last %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
)
_SAMPLE = "I've paid 1234.50 twice, and it's WRONG!\n\n  Why? Grüße, 你好"


def run_gguf_export(
    target: Target, output: Path, quant: str, events: Events, *, overwrite: bool, check: bool
) -> dict[str, Any]:
    if quant not in QUANTS:
        raise UserError(f"There is no quant '{quant}'. Choose from: {', '.join(QUANTS)}.")
    if (needs_quantizer := quant == "q4_k_m") and not shutil.which("llama-quantize"):
        raise UserError(
            f"{quant} needs llama-quantize on the PATH (`conda install -c conda-forge llama.cpp`, or "
            "`brew install llama.cpp`). f16, q8_0 and q4_0 need nothing."
        )
    modelfile_path = _check_outputs(target, output, overwrite)
    source, encoder = cast(tuple[Source, ChatEncoder], open_source(target))
    if source.base.export_format != "gguf":
        raise UserError(f"GGUF is for models that generate text, and {target.name} doesn't. Use --format onnx.")
    tokenizer, stops, template = source.base.tokenizer, source.base.stop_ids, source.base.tokenizer.chat_template
    text = encoder.chat.prompt([{"role": "user", "content": _SAMPLE}]).text if encoder.wraps_prompts else _SAMPLE
    ids = tokenizer.encode(text, add_special_tokens=not encoder.wraps_prompts)

    def create_file(weights: Merged) -> GgufFile:
        title, via = vocabulary.title(Path(target.name).resolve().name), dtype_before_quantising(source, quant)
        file = model_file(weights, source.base, title, "f16" if needs_quantizer else quant, via)
        vocabulary.describe(
            file.writer, weights.config.get_text_config().vocab_size, is_templated=encoder.wraps_prompts
        )
        _add_template(file.writer, _PLAIN if template and not encoder.wraps_prompts else template)
        return file

    try:
        window = find_architecture(build_skeleton(source.base).config).ignored_window
        vocabulary = GgufVocabulary(tokenizer, stops, ids)
        model = create_file(merged := open_merged(source, events))
    except Unsupported as reason:
        raise UserError(f"GGUF export doesn't cover {reason}. {_converter_advice(target, output)}") from None
    if window:
        events.warn(f"llama.cpp ignores this model's sliding window, so answers differ beyond {window:,} tokens.")
    if quant in ("q8_0", "q4_0") and (count := list(model.types.values()).count(GGMLQuantizationType.F16)):
        events.warn(f"{count} tensors stay in f16, since their rows aren't multiples of 32 wide.")
    if source.base.uses_pictures:
        events.warn(
            "The GGUF file has only the language model, and takes no pictures. `tunecli merge-adapter` keeps all."
        )
    system = target.description.system
    added_bos = tokenizer.bos_token if vocabulary.adds_bos else ""
    stop_texts = tokenizer.convert_ids_to_tokens(stops)
    modelfile_text = modelfile.modelfile_text(output.name, _layout(encoder, events), system, stop_texts, added_bos)

    def write(file: GgufFile, path: Path) -> None:
        if not needs_quantizer:
            file.write(path, events)
            return
        file.write(unquantised := path.with_name(f"{path.name}.f16"), events)
        _run("llama-quantize", unquantised.absolute(), path.absolute(), quant.upper())
        unquantised.unlink()

    def load_control(in_fp32: bool) -> Predictor:
        assert source.start
        start = open_merged(source.start, Events())
        with files.staging(stage) as aside:
            write(create_file(start), aside / output.name)
            return _load_written(aside / output.name, replace(source.base, config=start.config), in_fp32)

    has_control = check and source.start is not None and quant != "f16"
    files_at_once = (1 + has_control) / 2 + 1 if needs_quantizer else 1 + has_control  # q4_k_m is under half of f16
    events.say(f"Exporting {target.name} as GGUF in {quant}.")
    with outputs.writing(output, int(model.size * files_at_once)) as stage:
        write(model, stage / output.name)
        if _llama_tokenize(stage / output.name, text.removeprefix(added_bos)) not in (None, ids):
            events.warn("llama.cpp splits a sample prompt into other tokens than training did, so answers may differ.")
        load = partial(_load_written, stage / output.name, replace(source.base, config=merged.config))
        del merged, model
        checked = {"gap": None, "tuning": None}
        if check and source.is_tuned:
            control = load_control if has_control else None
            checked = check_written(
                target, source, encoder, load, _PRECISION_ADVICE[quant], events, control, text_only=True
            )
        modelfile_path = _check_outputs(target, output, overwrite)  # again, as writing takes a while
        (stage / modelfile_path.name).write_text(modelfile_text, encoding="utf-8", newline="")
        if target.adapter:
            target.check_base()  # it may have been rewritten meanwhile
        output.parent.mkdir(parents=True, exist_ok=True)
        files.publish(stage, output.parent)
    return {
        "output": str(output),
        "format": "gguf",
        "quant": quant,
        "bytes": output.stat().st_size,
        "modelfile": str(modelfile_path),
        "chat": encoder.wraps_prompts,
        "system": system,
        **checked,
    }


def _add_template(writer: Any, template: str | dict[str, str] | None) -> None:
    if isinstance(template, dict):
        writer.add_chat_template([{"name": name, "template": text} for name, text in template.items()])
    elif template:
        writer.add_chat_template(template)


def _load_written(path: Path, base: TaskModel, in_fp32: bool) -> Predictor:
    return predictor_of(load_gguf(path, base, torch.float32 if in_fp32 else torch.float16), base)


def _check_outputs(target: Target, output: Path, overwrite: bool) -> Path:
    """Refuses outputs that would replace something, and returns the Modelfile's path."""
    target.check_output(output)
    outputs.check_file(output, overwrite, MARK.encode())
    if (modelfile_path := modelfile.modelfile_path(output)) == output:
        raise UserError(f"{output} is the name of Ollama's file. Choose one such as model.gguf.")
    target.check_output(modelfile_path)
    outputs.check_file(modelfile_path, overwrite, modelfile.MARK.encode())
    return modelfile_path


def _layout(encoder: ChatEncoder, events: Events) -> modelfile.Layout | None:
    if not encoder.wraps_prompts:
        return modelfile.Layout()
    layout, is_exact = modelfile.find_layout(lambda turns: encoder.chat.prompt(turns).text) or (None, False)
    if layout is None:
        events.warn("The chat template can't be put in Ollama's form, so the Modelfile leaves the choice to Ollama.")
    elif not is_exact:
        events.warn("The Modelfile's template equals the trained one for a single question; later turns may differ.")
    return layout


def _converter_advice(target: Target, output: Path) -> str:
    folder = "merged" if target.adapter else shlex.quote(target.name)
    merge = f"  tunecli merge-adapter {shlex.quote(target.name)} --output merged\n" if target.adapter else ""
    return (
        "Use the converter in llama.cpp's source, https://github.com/ggml-org/llama.cpp:\n"
        f"{merge}  python convert_hf_to_gguf.py {folder} --outfile {shlex.quote(str(output))}"
    )


def _llama_tokenize(model: Path, text: str) -> list[int] | None:
    """Returns the ids that llama.cpp makes of the text, or None if llama.cpp is not installed."""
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
