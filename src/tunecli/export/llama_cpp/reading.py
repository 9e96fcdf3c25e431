"""A written GGUF file's weights, in a transformers model."""

from pathlib import Path
from typing import Any

import gguf
import torch

from tunecli.export.llama_cpp.architecture import Architecture
from tunecli.models.base import BaseModel
from tunecli.models.loading import build_skeleton


def load_gguf(path: Path, base: BaseModel, dtype: torch.dtype) -> Any:
    """`base` has the merged model's config. Quantised tensors are expanded."""
    stored, architecture = {each.name: each for each in gguf.GGUFReader(path).tensors}, Architecture(base.config)
    model, tensors = build_skeleton(base), {}
    for name, _ in model.named_parameters():
        entry = stored[architecture.tensor_name(name)]
        tensor = torch.tensor(gguf.dequantize(entry.data, entry.tensor_type))
        tensors[name] = architecture.arranged(name, tensor.to(dtype) if tensor.ndim > 1 else tensor, back=True)
    model.load_state_dict(tensors, strict=False, assign=True)  # a tied head is not among them
    model.tie_weights()
    return model
