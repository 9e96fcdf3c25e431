"""`export`: one file that another runtime serves."""

import shlex
from pathlib import Path
from typing import Any

from tunecli import files
from tunecli.api.merging import open_source, stop_ids
from tunecli.api.targets import Target
from tunecli.data.encoder import Encoder
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.export import outputs
from tunecli.export.llama_cpp import modelfile, programs, writing
from tunecli.export.llama_cpp.architecture import Architecture, Unsupported
from tunecli.export.llama_cpp.vocabulary import GgufVocabulary
from tunecli.export.merge import open_merged

QUANTS = ("f16", "q8_0", "q4_0", "q4_k_m")
_SAMPLE = "I've paid 1234.50 twice, and it's WRONG!\n\n  Why? Grüße, 你好"


def run_gguf_export(target: Target, output: Path, quant: str, events: Events, *, overwrite: bool) -> dict[str, Any]:
    if quant not in QUANTS:
        raise UserError(f"There is no quant '{quant}'. Choose from: {', '.join(QUANTS)}.")
    if needs_quantizer := quant == "q4_k_m":
        programs.require_quantizer(quant)
    recipe = _check_outputs(output, overwrite)
    source, encoder = open_source(target)
    if not isinstance(encoder, Encoder):
        raise UserError(f"GGUF is for models that generate text, and {target.name} doesn't. Use --format onnx.")
    tokenizer, stops = source.base.tokenizer, stop_ids(target, source, encoder)
    text = encoder.chat.prompt([{"role": "user", "content": _SAMPLE}]).text if encoder.wraps_prompts else _SAMPLE
    ids = tokenizer.encode(text, add_special_tokens=not encoder.wraps_prompts)
    try:
        window = Architecture(source.base.config).ignored_window
        vocabulary = GgufVocabulary(tokenizer, stops, ids)
        merged = open_merged(source, events)
        model = writing.GgufFile(merged, Path(target.name).resolve().name, "f16" if needs_quantizer else quant)
        vocabulary.describe(model.writer, merged.config.vocab_size, is_templated=encoder.wraps_prompts)
    except Unsupported as reason:
        raise UserError(f"GGUF export doesn't cover {reason}. {_way_on(target, output)}") from None
    if window:
        events.warn(f"llama.cpp ignores this model's sliding window, so answers differ beyond {window:,} tokens.")
    if model.unquantised:
        events.warn(f"{len(model.unquantised)} tensors stay in f16, since their rows aren't multiples of 32 wide.")
    system = target.config.data.system or getattr(target.record, "system", None)
    added_bos = tokenizer.bos_token if vocabulary.adds_bos else ""
    stop_texts = tokenizer.convert_ids_to_tokens(stops)
    recipe_text = modelfile.modelfile_text(output.name, _layout(encoder, events), system, stop_texts, added_bos)

    events.say(f"Exporting {target.name} as GGUF in {quant}.")
    with outputs.writing(output.parent, model.size * 3 // 2 if needs_quantizer else model.size) as stage:
        if needs_quantizer:
            model.write(unquantised := stage / f"{output.name}.f16", events)
            programs.quantize(unquantised, stage / output.name, quant)
            unquantised.unlink()
        else:
            model.write(stage / output.name, events)
        if programs.tokenize(stage / output.name, text.removeprefix(added_bos)) not in (None, ids):
            events.warn("llama.cpp splits a sample prompt into other tokens than training did, so answers may differ.")
        recipe = _check_outputs(output, overwrite)  # again, as writing takes a while
        (stage / recipe.name).write_text(recipe_text, encoding="utf-8", newline="")
        output.parent.mkdir(parents=True, exist_ok=True)
        files.publish(stage, output.parent)
    return {
        "output": str(output),
        "format": "gguf",
        "quant": quant,
        "bytes": output.stat().st_size,
        "modelfile": str(recipe),
        "chat": encoder.wraps_prompts,
        "system": system,
    }


def _check_outputs(output: Path, overwrite: bool) -> Path:
    """Returns the Modelfile's path."""
    outputs.check_file(output, overwrite, writing.MARK.encode())
    if (recipe := modelfile.modelfile_path(output)) == output:
        raise UserError(f"{output} is the name of Ollama's file. Choose one such as model.gguf.")
    outputs.check_file(recipe, overwrite, modelfile.MARK.encode())
    return recipe


def _layout(encoder: Encoder, events: Events) -> modelfile.Layout | None:
    if not encoder.wraps_prompts:
        return modelfile.Layout()
    layout, is_exact = modelfile.find_layout(lambda turns: encoder.chat.prompt(turns).text) or (None, False)
    if layout is None:
        events.warn("The chat template can't be put in Ollama's form, so the Modelfile leaves the choice to Ollama.")
    elif not is_exact:
        events.warn("The Modelfile's template equals the trained one for a single question; later turns may differ.")
    return layout


def _way_on(target: Target, output: Path) -> str:
    folder = "merged" if target.adapter else shlex.quote(target.name)
    merge = f"  tunecli merge-adapter {shlex.quote(target.name)} --output merged\n" if target.adapter else ""
    return (
        "Use the converter in llama.cpp's source, https://github.com/ggml-org/llama.cpp:\n"
        f"{merge}  python convert_hf_to_gguf.py {folder} --outfile {shlex.quote(str(output))}"
    )
