"""PiSSA (Meng et al., 2024) on an unchanged base.

The paper trains BA from the principal part B₀A₀ of a weight, and subtracts that part from the base. Here the
subtraction is a frozen second half of the adapter: W + [B, -B₀] [A; A₀]. So every saved state is a plain LoRA.
"""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.utils import parametrize

from tunecli.errors import UserError
from tunecli.kernels.linear import ADAPTER
from tunecli.kernels.weights import dense_weight, is_frozen_linear


class _WithFrozenHalf(nn.Module):
    frozen: Tensor

    def __init__(self, frozen: Tensor, dimension: int) -> None:
        super().__init__()
        self.register_buffer("frozen", frozen, persistent=False)
        self.dimension = dimension

    def forward(self, trained: Tensor) -> Tensor:
        return torch.cat([trained, self.frozen], self.dimension)


@torch.no_grad()
def init_pissa(model: Any) -> None:
    """Starts each layer's adapter from its weight's principal part. The adapter has twice the trained rank."""
    for name, layer in list(model.named_modules()):
        if not isinstance(layer, LoraLayer):
            continue
        rank = layer.r[ADAPTER] // 2
        if not is_frozen_linear(layer.base_layer) or rank > min(layer.in_features, layer.out_features):
            raise UserError(
                f"adapter.init: pissa needs linear layers that are at least as wide as the rank, and "
                f"{name.removeprefix('base_model.model.')} is not. Narrow adapter.targets, or lower the rank."
            )
        weight = dense_weight(layer.base_layer, torch.float32)
        left, values, right = torch.linalg.svd(weight.cpu() if weight.is_mps else weight, full_matrices=False)
        left, values, right = left[:, :rank], values[:rank], right[:rank]
        # A singular vector's sign is arbitrary, and a resumed run or another process must find the same frozen half.
        signs = right.gather(1, right.abs().argmax(1, keepdim=True)).sign()[:, 0]
        roots = signs * (values / layer.scaling[ADAPTER]).sqrt()
        a, b = (roots[:, None] * right).to(weight.device), (left * roots).to(weight.device)
        for holder, start, frozen, dimension in ((layer.lora_A, a, a, 0), (layer.lora_B, b, -b, 1)):
            holder[ADAPTER].weight = nn.Parameter(start.clone(memory_format=torch.contiguous_format))
            parametrize.register_parametrization(
                holder[ADAPTER], "weight", _WithFrozenHalf(frozen, dimension), unsafe=True
            )


def plain_state(model: Any) -> dict[str, Tensor]:
    """Returns the model's state dict, with the two halves of each factor joined."""
    state = model.state_dict()
    for name, module in model.named_modules():
        if "lora_" in name and state.pop(f"{name}.parametrizations.weight.original", None) is not None:
            state[f"{name}.weight"] = module.weight
    return state
