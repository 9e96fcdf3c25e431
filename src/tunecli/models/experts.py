"""Adapts a mixture's stacked experts and its routers. They are bare tensors, which peft calls target parameters."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from peft import LoraConfig
from peft.tuners.lora import ParamWrapper
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import Tensor, nn

from tunecli.config.schema import AdapterSettings
from tunecli.errors import UserError, first_line
from tunecli.models.structure import is_within, other_parts, routers, unwrapped


def stacked_experts(model: Any) -> dict[str, Tensor]:
    """Returns the language model's tensors that hold a matrix for each expert, by name."""
    parts = other_parts(model)
    return {
        name: parameter
        for name, parameter in unwrapped(model).named_parameters()
        if parameter.ndim == 3 and ("expert" in name or "moe" in name) and not is_within(name, parts)
    }


def experts_per_token(model: Any) -> int:
    named = (getattr(model.config.get_text_config(), name, None) for name in ("num_experts_per_tok", "top_k_experts"))
    counts = chain(named, (getattr(module, "top_k", None) for module in model.modules()))
    return next((count for count in counts if isinstance(count, int) and count > 0), 1)


def adapted_experts(model: Any) -> list[Tensor]:
    wrappers = (module for module in model.modules() if isinstance(module, ParamWrapper))
    return [wrapper.get_param() for wrapper in wrappers if wrapper.num_experts > 1]


def split_targets(model: Any, settings: AdapterSettings) -> tuple[str | list[str], list[str]]:
    """Returns the part of `adapter.targets` that names layers, and the full names of the tensors to adapt."""
    experts = stacked_experts(model)
    if settings.experts and not experts:
        raise UserError("adapter.experts: the model has no stacked experts. Remove the key.")
    layers, tensors = settings.targets, list(experts) if settings.experts else []
    if isinstance(layers, list):
        layers, named = _split_names(model, layers, experts)
        tensors = list(dict.fromkeys(tensors + named))
    if tensors:
        _check_adaptable(settings)
    for ending in settings.full_modules:
        if tensor := next((name for name in tensors if f".{ending}." in f".{name}"), None):
            raise UserError(f"adapter.full_modules: '{ending}' holds {tensor}, which is to be adapted. Choose one way.")
    return layers, tensors


def _check_adaptable(settings: AdapterSettings) -> None:
    limits = {"DoRA": settings.uses_dora, "adapter.dropout": settings.dropout, "PiSSA": settings.init == "pissa"}
    if unfit := next((name for name, is_used in limits.items() if is_used), None):
        raise UserError(
            f"peft can't adapt stacked experts or their router with {unfit}. Use plain lora or qlora, or leave them "
            "out: see adapter.experts and adapter.targets."
        )


def _split_names(model: Any, names: list[str], experts: Collection[str]) -> tuple[list[str], list[str]]:
    if not experts:
        return names, []
    # In some families, peft takes the names that these tensors once had as layers: `gate_proj`, `w1`, `gate`.
    converted = LoraConfig(target_modules=names)
    try:
        convert_peft_config_for_transformers(converted, model, None)
    except ValueError as error:
        raise UserError(f"adapter.targets: {first_line(error)} Name both, or neither.") from error
    gates, modules = routers(model), dict(model.named_modules())
    linear = [name for name, each in modules.items() if isinstance(each, nn.Linear) and name not in gates]
    tensors = [*experts, *(f"{name}.weight" for name, gate in gates.items() if hasattr(gate, "weight"))]
    found, layers, ambiguous = ending_in(tensors, converted.target_parameters or ()), [], []
    for name in sorted({*converted.target_modules, *(converted.target_parameters or ())}):
        own = [tensor for tensor in tensors if names_tensor(name, tensor)]
        if own and not ending_in(linear, [name]):
            found += own
        else:  # a router without a weight of its own is adapted through the layers in it
            layers += [each for each in linear if is_within(each, ending_in(gates, [name]))] or [name]
            ambiguous += own
    # A bare `down_proj` may be a dense layer's too. It also means the experts' if their other matrix is named.
    return layers, found + (ambiguous if any(name in experts for name in found) else [])


def names_tensor(ending: str, tensor: str) -> bool:
    """Tells whether the ending is that of the tensor's name, or of its module's."""
    return bool(ending_in([tensor, tensor.rpartition(".")[0]], [ending]))


def tensor_options(model: Any, settings: AdapterSettings, tensors: Sequence[str]) -> tuple[list[str], dict[str, int]]:
    """Returns peft's `target_parameters`, and the `rank_pattern` for them."""
    experts, everything = stacked_experts(model), [name for name, _ in model.named_parameters()]
    shared = max(1, settings.rank // experts_per_token(model))  # a token then meets as much rank as in a dense layer
    ranks = {}
    for name in tensors:
        keys = (key for part in (name, name.rpartition(".")[0]) for key in settings.ranks if ending_in([part], [key]))
        ranks[name] = next((settings.ranks[key] for key in keys), shared if name in experts else settings.rank)
    endings = {".".join(name.split(".")[-2:]): rank for name, rank in ranks.items()}
    if ranks == {name: rank for ending, rank in endings.items() for name in ending_in(everything, [ending])}:
        ranks = endings
    return list(ranks), {name: rank for name, rank in ranks.items() if rank != settings.rank}


def ending_in(names: Iterable[str], endings: Iterable[str]) -> list[str]:
    dotted = tuple(f".{ending}" for ending in endings)
    return [name for name in names if f".{name}".endswith(dotted)]


def check_experts(model: Any, settings: AdapterSettings, *, is_quantised: bool) -> Iterator[str]:
    """Refuses settings that an adapted mixture can't take, and yields what its user may not expect."""
    if any(isinstance(module, ParamWrapper) for module in model.modules()):  # as a continued adapter may have
        _check_adaptable(settings)
    if not (experts := stacked_experts(model).values()):
        return
    share = sum(map(Tensor.numel, experts)) / sum(parameter.numel() for parameter in model.parameters())
    if settings.type != "head" and not adapted_experts(model) and not any(each.requires_grad for each in experts):
        way = "In a new LoRA" if settings.start else "With LoRA or QLoRA"
        yield f"The experts stay frozen ({share:.0%} of the weights). {way}, adapter.experts: true adapts them."
    if is_quantised:
        yield (
            f"The experts ({share:.0%} of the weights) aren't quantised, since bitsandbytes can't quantise stacked "
            "tensors. They stay in train.precision, which is 16 bits at the least."
        )
