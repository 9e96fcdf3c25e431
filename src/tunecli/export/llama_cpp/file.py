"""Writes a GGUF file one tensor at a time, and reads it back into a transformers model."""

import math
from collections.abc import Callable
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
from tunecli.export.llama_cpp.architecture import Architecture
from tunecli.export.source import Merged, Source
from tunecli.export.tensors import Shape, rounded
from tunecli.models.base import BaseModel
from tunecli.models.weights import build_skeleton

MARK = "tunecli.version"


class GgufFile:
    """A GGUF file to write. Its header is laid out first, so that what doesn't fit is found before any writing."""

    def __init__(self, merged: Merged, name: str, quant: str, via: torch.dtype = torch.float32) -> None:
        """`quant` is f16, q8_0 or q4_0. Matrices are first rounded to `via`; see `dtype_before_quantising`."""
        architecture = Architecture(merged.config)
        self.writer = writer = gguf.GGUFWriter(None, architecture.name)
        writer.add_string(MARK, version("tunecli"))
        writer.add_name(name)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quant.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        architecture.describe(writer)

        def read(key: str, dtype: torch.dtype) -> Tensor:
            first = via if via != torch.float32 and len(merged.shapes[key]) > 1 else dtype
            return architecture.permute(key, merged.read(key, first))

        tensors: dict[str, tuple[Shape, Callable[[torch.dtype], Tensor]]] = {
            key: (tuple(tensor.shape), tensor.to) for key, tensor in architecture.extra_tensors().items()
        }
        tensors |= {architecture.tensor_name(key): (shape, partial(read, key)) for key, shape in merged.shapes.items()}
        head = "output.weight" if "output.weight" in tensors else "token_embd.weight"
        self._tensors = []
        self.size = 0
        self.unquantised: list[str] = []
        for key, (shape, reader) in tensors.items():
            kind = _type_for(shape, Type[quant.upper()], is_head=key == head)
            block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            size = math.prod(shape) // block * block_bytes
            writer.add_tensor_info(key, shape, np.dtype(np.float32), size, raw_dtype=kind)
            self._tensors.append((key, kind, reader))
            self.size += size
            if kind == Type.F16 and quant != "f16":
                self.unquantised.append(key)

    def write(self, path: Path, events: Events) -> None:
        try:
            self.writer.write_header_to_file(path)
            self.writer.write_kv_data_to_file()
            self.writer.write_ti_data_to_file()
            for done, (name, kind, read) in enumerate(self._tensors, 1):
                dtype = torch.float16 if kind == Type.F16 else torch.float32
                tensor = rounded(name, read(dtype), dtype)
                self.writer.write_tensor_data(gguf.quantize(tensor.numpy(), kind))
                events.emit(Progress("Writing", done, len(self._tensors)))
        finally:
            self.writer.close()


def dtype_before_quantising(source: Source, quant: str) -> torch.dtype:
    """Returns the type that merged weights are rounded to before they are quantised: the base's own.

    A quantiser rounds to nearest, and a base's few distinct values often tie. The least update breaks a tie, for a
    whole step, and does nothing elsewhere. Rounded stochastically to those values, it keeps its size.
    """
    if not source.is_tuned or quant == "f16":
        return torch.float32
    start = source.start or source
    return start.trained_in if start.bits == 4 else start.base.config.dtype or torch.float32


def _type_for(shape: Shape, wanted: Any, *, is_head: bool) -> Any:
    if len(shape) == 1:
        return Type.F32
    if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
        return Type.F16
    return Type.Q8_0 if is_head and wanted == Type.Q4_0 else wanted  # the head's errors go straight into the logits


def load_gguf(path: Path, base: BaseModel, dtype: torch.dtype) -> Any:
    """Loads a written file, expanding quantised tensors. `base` has the merged model's config."""
    stored, architecture = {each.name: each for each in gguf.GGUFReader(path).tensors}, Architecture(base.config)
    model, tensors = build_skeleton(base), {}
    for name, _ in model.named_parameters():
        entry = stored[architecture.tensor_name(name)]
        tensor = torch.tensor(gguf.dequantize(entry.data, entry.tensor_type))
        tensors[name] = architecture.permute(name, tensor.to(dtype) if tensor.ndim > 1 else tensor, back=True)
    model.load_state_dict(tensors, strict=False, assign=True)  # a tied head is not among them
    model.tie_weights()
    return model
