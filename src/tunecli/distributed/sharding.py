"""Shards a model's layers over the processes with FSDP2.

Adapters, embeddings and the head stay whole in every process: adapters are small, and the other two would have to be
gathered for all of each pass anyway. So does a vision tower, which only the processes that have pictures would call.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from tunecli.distributed.processes import Processes
from tunecli.errors import UserError
from tunecli.models.structure import language_model, repeated_layers, unwrapped


def shard(model: Any, dtype: torch.dtype, device: torch.device, processes: Processes) -> None:
    """Casts, moves and shards one layer at a time of a model that is memory-mapped from its files."""
    group: Any = processes.tensor_group or distributed.group.WORLD
    mesh = DeviceMesh.from_group(group, device.type)
    inner = unwrapped(model)
    body = language_model(inner)
    layers = [layer for layer in repeated_layers(inner) if layer in set(body.modules())]
    if not layers:
        raise UserError(f"train.shard needs a model with repeated layers, and {type(inner).__name__} declares none.")
    adapter = {each for each in model.parameters() if each.requires_grad} if model is not inner else set()
    in_layers = {parameter for layer in layers for parameter in layer.parameters()}
    outside = set(model.parameters()) - in_layers

    def place(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = parameter.data.to(device, None if parameter in adapter else dtype, copy=True)

    place(outside)
    for layer in layers:
        place(layer.parameters())
        sharded = fully_shard(layer, mesh=mesh, reshard_after_forward=True, ignored_params=adapter)
        if model is inner:  # each process's loss is its part of a sum, so the gradients add up
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
    fully_shard(body, mesh=mesh, ignored_params=adapter | outside)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device, copy=True)


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules())


def is_dtensor(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """Returns a copy on the CPU. If the tensor is sharded, every process must call this."""
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).to("cpu", copy=True).contiguous()


def unshard(model: Any, processes: Processes) -> Any:
    """Gathers the sharded weights on the main process's CPU. The model can then be saved, but no longer run."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if is_dtensor(parameter):
                weight = full_tensor(parameter)
                setattr(module, name, nn.Parameter(weight) if processes.is_main else None)
    return model


def distribute_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Moves a tensor to the parameter's device, and shards it alike if it has the same shape."""
    if isinstance(parameter, DTensor) and tensor.shape == parameter.shape:
        return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return tensor.to(parameter.device, copy=True)


def reduce_gradients(parameters: Sequence[Tensor], processes: Processes) -> list[Tensor]:
    """Sums the processes' gradients; FSDP has summed those of sharded weights already.

    Returns the norms of the parts that this process answers for. The norm of all processes' norms is the gradient's.
    """
    replicated, sharded = list[Tensor](), list[Tensor]()
    for parameter in parameters:
        if parameter.grad is None:  # the step had no example for this process
            parameter.grad = torch.zeros_like(parameter)
        (sharded if is_dtensor(parameter) else replicated).append(local_shard(parameter.grad))
    processes.all_reduce(replicated)
    parts = filter(None, (replicated if processes.is_main else [], sharded))
    return [torch.linalg.vector_norm(torch.stack(torch._foreach_norm(part))) for part in parts]
