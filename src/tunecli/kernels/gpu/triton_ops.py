"""`Ops` on the Triton kernels. Importing this needs Triton, which torch brings on Linux."""

from typing import Any

import torch
import triton
from torch import Tensor

from tunecli.kernels.gpu import triton_kernels as kernels
from tunecli.kernels.ops import Activation, Ops

_BLOCK = 2048  # numbers that a program takes at once, unless a row has more


class TritonOps(Ops):
    def launch(self, kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
        with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device
            kernel[(programs,)](*arguments, **constants)

    def _over_rows(self, kernel: Any, width: int, tensors: list[Tensor], rows: int, *numbers: float) -> None:
        columns = triton.next_power_of_2(width)
        at_once, warps = max(1, _BLOCK // columns), min(16, max(4, columns // 512))
        shape = {"WIDTH": width, "ROWS": at_once, "COLUMNS": columns}
        self.launch(kernel, triton.cdiv(rows, at_once), *tensors, rows, *numbers, **shape, num_warps=warps)

    def _over_numbers(self, kernel: Any, activation: Activation, *tensors: Tensor) -> None:
        count, is_gelu = tensors[0].numel(), activation == "gelu_tanh"
        self.launch(kernel, triton.cdiv(count, _BLOCK), *tensors, count, IS_GELU=is_gelu, BLOCK=_BLOCK, num_warps=8)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> tuple[Tensor, Tensor]:
        if weight.shape != x.shape[-1:]:
            return super().rms_norm(x, weight, epsilon, offset)
        output, inverse_rms = x.new_empty(x.shape), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
        tensors = [x.contiguous(), weight.contiguous(), output, inverse_rms]
        self._over_rows(kernels.rms_norm, len(weight), tensors, inverse_rms.numel(), float(epsilon), float(offset))
        return output, inverse_rms

    def rms_norm_backward(
        self, d_output: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor, offset: float = 0.0
    ) -> Tensor:
        if weight.shape != x.shape[-1:]:
            return super().rms_norm_backward(d_output, x, weight, inverse_rms, offset)
        tensors = [*(each.contiguous() for each in (d_output, x, weight, inverse_rms)), d_x := x.new_empty(x.shape)]
        self._over_rows(kernels.rms_norm_backward, len(weight), tensors, inverse_rms.numel(), float(offset))
        return d_x

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        tokens, heads, width = x.shape
        if not (cos.shape == sin.shape == (tokens, 1, width) and cos.dtype == x.dtype):
            return super().rotary(x, cos, sin, direction)
        tensors = [*(each.contiguous() for each in (x, cos, sin)), output := x.new_empty(x.shape)]
        self._over_rows(kernels.rotary, width // 2, tensors, tokens * heads, heads, float(direction))
        return output

    def glu(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        product = gate.new_empty(gate.shape)
        self._over_numbers(kernels.glu, activation, gate.contiguous(), up.contiguous(), product)
        return product

    def glu_backward(
        self, d_product: Tensor, gate: Tensor, up: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor, Tensor]:
        gradient, d_up, product = d_product.contiguous(), up.new_empty(up.shape), up.new_empty(up.shape)
        tensors = gradient, gate.contiguous(), up.contiguous(), d_up, product
        self._over_numbers(kernels.glu_backward, activation, *tensors)
        return gradient, d_up, product

    def exponentiate(self, logits: Tensor, scale: float, floors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, peaks, masses = logits.contiguous(), floors.new_empty(floors.shape), floors.new_empty(floors.shape)
        arguments = logits, floors.contiguous(), peaks, masses, float(scale)
        self.launch(kernels.exponentiate, len(logits), *arguments, WIDTH=logits.shape[1], BLOCK=_BLOCK, num_warps=8)
        return logits, peaks, masses
