"""Writes a GGUF file one tensor at a time, and reads it back into a transformers model."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tunecli.events import Events, Progress
from tunecli.export.llama_cpp.architecture import Architecture, text_names
from tunecli.export.llama_cpp.families import find_architecture
from tunecli.export.rounding import rounded
from tunecli.export.source import Merged, Source
from tunecli.models.base import BaseModel
from tunecli.models.stored import Shape, tied_names
from tunecli.models.weights import build_skeleton

MARK = "tunecli.version"

_IN_FP32 = ("ssm_conv1d.weight", "ffn_gate_inp.weight")  # beside vectors, as llama.cpp's own converter leaves them


class GgufFile:
    """A GGUF file to write. Its header is laid out first, so that what doesn't fit is found before any writing."""

    def __init__(self, architecture: Architecture, header: Mapping[str, Any]) -> None:
        self.writer = gguf.GGUFWriter(None, architecture.name)
        self.writer.add_string(MARK, version("tunecli"))
        for name, value in header.items():
            if value is not None:
                getattr(self.writer, f"add_{name}")(value)
        self.size = 0
        self.types: dict[str, Any] = {}
        self._readers: dict[str, Callable[[torch.dtype], Tensor]] = {}

    def add(self, key: str, shape: Shape, read: Callable[[torch.dtype], Tensor], kind: Any = Type.F32) -> None:
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(shape) // block * block_bytes
        self.writer.add_tensor_info(key, shape, np.dtype(np.float32), size, raw_dtype=kind)
        self.types[key], self._readers[key] = kind, read
        self.size += size

    def write(self, path: Path, events: Events) -> None:
        try:
            self.writer.write_header_to_file(path)
            self.writer.write_kv_data_to_file()
            self.writer.write_ti_data_to_file()
            for done, (key, kind) in enumerate(self.types.items(), 1):
                dtype = torch.float16 if kind == Type.F16 else torch.float32
                tensor = rounded(key, self._readers[key](dtype), dtype)
                self.writer.write_tensor_data(gguf.quantize(tensor.numpy(), kind))
                events.emit(Progress("Writing", done, len(self.types)))
        finally:
            self.writer.close()


def model_file(merged: Merged, base: BaseModel, title: str, quant: str, via: torch.dtype) -> GgufFile:
    """Lays out the language model in f16, q8_0 or q4_0. For `via`, see `dtype_before_quantising`."""
    architecture, names = find_architecture(merged.config), text_names(build_skeleton(base))
    general = {"name": title, "file_type": gguf.LlamaFileType[f"MOSTLY_{quant.upper()}"]}
    file = GgufFile(architecture, general | {"quantization_version": gguf.GGML_QUANT_VERSION} | architecture.header())

    def read(name: str, dtype: torch.dtype) -> Tensor:
        first = via if via != torch.float32 and len(merged.shapes[name]) > 1 else dtype
        return architecture.convert(names[name], merged.read(name, first))

    for key, tensor in architecture.extra_tensors().items():
        file.add(key, tuple(tensor.shape), tensor.to)
    keys = {name: architecture.tensor_name(names[name]) for name in merged.shapes if name in names}
    head = "output.weight" if "output.weight" in keys.values() else "token_embd.weight"
    for name, key in keys.items():
        shape = merged.shapes[name]
        if key.endswith(("ssm_conv1d.weight", "ffn_gate_inp_shexp.weight")):
            shape = shape[:-2] + shape[-1:]  # llama.cpp drops their dimension of one
        file.add(key, shape, partial(read, name), _type_for(key, shape, Type[quant.upper()], is_head=key == head))
    return file


def dtype_before_quantising(source: Source, quant: str) -> torch.dtype:
    """Returns the type that merged weights are rounded to before they are quantised: the base's own.

    A quantiser rounds to nearest, and a base's few distinct values often tie. The least update breaks a tie, for a
    whole step, and does nothing elsewhere. Rounded stochastically to those values, it keeps its size.
    """
    if not source.is_tuned or quant == "f16":
        return torch.float32
    start = source.start or source
    return start.trained_in if start.bits == 4 else start.base.config.dtype or torch.float32


def _type_for(key: str, shape: Shape, wanted: Any, *, is_head: bool) -> Any:
    if len(shape) == 1 or key.endswith(_IN_FP32):
        return Type.F32
    if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
        return Type.F16
    return Type.Q8_0 if is_head and wanted == Type.Q4_0 else wanted  # the head's errors go straight into the logits


def read_gguf(path: Path) -> dict[str, Callable[[], Tensor]]:
    """Returns a function for each of a file's tensors, which reads it in fp32."""

    def read(entry: Any) -> Tensor:
        return torch.tensor(gguf.dequantize(entry.data, entry.tensor_type))

    return {entry.name: partial(read, entry) for entry in gguf.GGUFReader(path).tensors}


def load_gguf(path: Path, base: BaseModel, dtype: torch.dtype) -> Any:
    """Loads a written file, expanding quantised tensors. `base` has the merged model's config."""
    stored, architecture, model = read_gguf(path), find_architecture(base.config), build_skeleton(base)
    names, state = text_names(model), model.state_dict()
    tensors = {name: torch.zeros(state[name].shape) for name in state.keys() - names.keys()}  # no text reaches these
    for name in {tied[0] for tied in tied_names(model).values()} & names.keys():
        tensor = stored[architecture.tensor_name(names[name])]().view(state[name].shape)
        tensor = architecture.convert(names[name], tensor, back=True)
        tensors[name] = tensor.to(dtype) if tensor.ndim > 1 else tensor
    model.load_state_dict(tensors, strict=False, assign=True)
    model.tie_weights()
    return model.eval()
