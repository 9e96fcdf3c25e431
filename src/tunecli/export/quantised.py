"""The weights that a QLoRA run saw: each quantised and expanded again, as loading does it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from tunecli.models.loading import unquantised_modules


class Quantisation:
    def __init__(self, skeleton: Any, bits: int, dtype: torch.dtype) -> None:
        """`dtype` is the run's precision: weights were cast to it before they were quantised."""
        self._bits, self._dtype = bits, dtype
        skipped = HfQuantizer.get_modules_to_not_convert(
            skeleton, unquantised_modules(skeleton), skeleton._keep_in_fp32_modules
        )
        self._is_transposed = {
            f"{name}.weight": isinstance(module, Conv1D)
            for name, module in skeleton.named_modules()
            if (type(module) is nn.Linear or isinstance(module, Conv1D)) and should_convert_module(name, skipped)
        }

    def apply(self, name: str, weight: Tensor) -> Tensor:
        if name not in self._is_transposed:
            return weight
        return self._round(weight.T).T if self._is_transposed[name] else self._round(weight)

    def _round(self, weight: Tensor) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit
        from bitsandbytes.nn import Int8Params, Params4bit

        # Moving one of these to a device is what quantises it.
        weight = weight.to(self._dtype)
        if self._bits == 4:
            packed = Params4bit(weight, requires_grad=False, compress_statistics=True, quant_type="nf4").to("cpu")
            return dequantize_4bit(packed.data, packed.quant_state).float()
        packed = Int8Params(weight, requires_grad=False, has_fp16_weights=False).to("cpu")
        return packed.data.float().mul_(packed.SCB[:, None] * (1 / 127))
