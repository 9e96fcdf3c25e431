"""The memory plan: whether a run fits, how many tokens go through at once, and whether layers are recomputed."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from tunecli.config.schema import AdapterSettings, TrainSettings
from tunecli.data.dataset.steps import StepSampler, computed_tokens, micro_batches
from tunecli.data.dataset.store import ExampleSet
from tunecli.errors import UserError
from tunecli.models.base import BaseModel
from tunecli.models.experts import adapted_experts, experts_per_token, stacked_experts
from tunecli.models.quantisation import quantisable_layers, quantisable_weights, stored_bits, stored_quantisation
from tunecli.models.structure import language_model, repeated_layers, unwrapped, vision_tower
from tunecli.terminal import gibibytes

_USABLE = 0.85  # of the free memory; the rest is for fragmentation and for this estimate's error
_WORKSPACE = 2**28  # the head's blocks of logits, attention's tiles, the libraries' buffers
_MOST_TOKENS = 16_384  # more gains no speed on any device
_FEWEST_CPU_TOKENS = 768  # a CPU's matmuls are at full speed by here
_SAMPLED_STEPS = 8
_MIXER_BYTES = 40  # that a recurrent layer keeps, in fp32, for a token and a channel of its convolution

Checkpointing = bool | Literal["offload"]


@dataclass(frozen=True)
class Activations:
    """Counts the numbers that a stack of layers keeps for each token."""

    layers: int
    hidden: int
    layer_width: int

    @classmethod
    def of(cls, stack: Any, config: Any, copies: int, extra: int = 0) -> "Activations":
        """Measures a stack, whose layers keep `copies` of what their projections read and write, and `extra` in all."""
        layers = getattr(config, "num_hidden_layers", None) or getattr(config, "depth", 1)
        hidden = getattr(config, "hidden_size", 1024)
        width = sum(max(layer.weight.shape) for layer in quantisable_layers(stack).values()) // layers + 2 * hidden
        return cls(layers, hidden, width * copies + extra // layers)

    def numbers(self, checkpointing: Checkpointing) -> int:
        inputs = (2 if checkpointing == "offload" else self.layers) * self.hidden
        kept = inputs + self.layer_width if checkpointing else self.layers * self.layer_width
        return kept + 2 * self.layer_width


@dataclass(frozen=True)
class Footprint:
    """Estimates a model's memory from its shape."""

    frozen_weights: int
    trained_weights: int
    quantisable_weights: int  # among the frozen ones
    shardable_weights: int  # among the frozen ones, or the trained ones if `is_full`
    adapted_expert_weights: int
    text: Activations
    tower: Activations | None  # if it is trained
    logits_width: int  # bytes of logits for each token, on the plain path
    bytes_per_number: int
    bits: int | None
    is_full: bool
    is_stored_quantised: bool
    patches_per_token: float  # that go through the tower
    shards: int = 1
    host_bytes: int = 0  # that a GPU's activations may be offloaded to
    other_bytes: int = 0  # of a teacher, reward models or the starting weights

    @classmethod
    def of(
        cls,
        skeleton: Any,
        base: BaseModel,
        adapter: AdapterSettings,
        dtype: torch.dtype,
        *,
        fast: bool,
        pictures: float = 0,
    ) -> "Footprint":
        """Measures `skeleton`, the adapted model without weights. `pictures` is their share of the tokens."""
        config, head, text = base.text_config, skeleton.get_output_embeddings(), language_model(skeleton)
        is_full, stored = adapter.type == "full", stored_quantisation(base.config)
        # The fused layers keep about one copy.
        copies = (4 if is_full or not fast else 1 if head is not None else 2) + adapter.uses_dora
        copies += 2 * bool(adapter.dropout)
        tower = vision_tower(skeleton)
        trains_tower = tower is not None and any(parameter.requires_grad for parameter in tower.parameters())
        linear, in_text = quantisable_weights(skeleton, base.config).values(), set(text.modules())
        layers = [layer for layer in repeated_layers(skeleton) if layer in in_text]
        channels = sum(module.out_channels for module in in_text if isinstance(module, nn.Conv1d))
        in_mixers = channels * _MIXER_BYTES * (1 + fast) // dtype.itemsize  # packed, they repeat shared starts
        trained = _count(each for each in skeleton.parameters() if each.requires_grad)
        return cls(
            frozen_weights=_count(skeleton.parameters()) - trained,
            trained_weights=trained,
            quantisable_weights=0 if is_full else _count(each for each in linear if not each.requires_grad),
            shardable_weights=_count(p for layer in layers for p in layer.parameters() if p.requires_grad == is_full),
            adapted_expert_weights=_count(adapted_experts(skeleton)),
            text=Activations.of(text, config, copies, _expert_numbers(skeleton) + in_mixers),
            tower=Activations.of(tower, tower.config, max(copies, 4)) if trains_tower else None,
            logits_width=0 if fast or head is None else 14 * getattr(config, "vocab_size", 0),
            bytes_per_number=dtype.itemsize,
            bits=stored_bits(base.config) if stored else adapter.quantized_bits,
            is_full=is_full,
            is_stored_quantised=bool(stored),
            patches_per_token=pictures * _patches_per_picture_token(base.config) if trains_tower else 0,
        )

    def fixed_bytes(self, checkpointing: Checkpointing) -> int:
        """Counts the frozen weights, and the trained ones in fp32 with their gradients and two moments."""
        size, layers = 4 if self.is_full else self.bytes_per_number, self.text.layers
        quantised = self.bits * 0.13 if self.bits else size  # with their scales
        weights = size * self.frozen_weights + 16 * self.trained_weights - (size - quantised) * self.quantisable_weights
        held = min(1, 1 / self.shards + 2 / layers)  # its own part, the running layer and the next
        elsewhere = (1 - held) * self.shardable_weights * (16 if self.is_full else size)
        # peft adds each update to a copy of the experts, which the backward pass needs and makes a gradient for.
        copies = size * self.adapted_expert_weights * ((1 if checkpointing else layers) + 2) / layers
        return int(weights - elsewhere + copies) + self.other_bytes + _WORKSPACE

    def bytes_per_token(self, checkpointing: Checkpointing) -> int:
        in_tower = int(self.patches_per_token * self.tower.numbers(checkpointing)) if self.tower else 0
        return (self.text.numbers(checkpointing) + in_tower) * self.bytes_per_number + self.logits_width

    def total_bytes(self, tokens: int, checkpointing: Checkpointing) -> int:
        return self.fixed_bytes(checkpointing) + tokens * self.bytes_per_token(checkpointing)

    def tokens_that_fit(self, free: int, checkpointing: Checkpointing) -> int:
        tokens = int(free * _USABLE - self.fixed_bytes(checkpointing)) // self.bytes_per_token(checkpointing)
        if checkpointing != "offload":
            return tokens
        # Pinned memory comes in powers of two, so it may take twice its size.
        on_host = 2 * (self.bytes_per_token(True) - self.bytes_per_token("offload"))
        return min(tokens, int(self.host_bytes * _USABLE) // max(on_host, 1))


def picture_share(examples: ExampleSet) -> float:
    """Returns the largest share of a sequence's tokens that stand for pictures."""
    lengths = np.minimum(examples.column("length"), examples.column("tokens"))
    return float((examples.column("picture_tokens") / lengths).max())


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _expert_numbers(skeleton: Any) -> int:
    """Counts the numbers that the stacked experts of all layers keep for each token."""
    total, chosen = 0, experts_per_token(skeleton)
    for name, weight in stacked_experts(skeleton).items():
        owner = unwrapped(skeleton).get_submodule(name.rpartition(".")[0])
        runs_all = len(inspect.signature(owner.forward).parameters) == 1  # it isn't told which were chosen
        total += (len(weight) if runs_all else chosen) * 2 * sum(weight.shape[1:])
    return total


def _patches_per_picture_token(config: Any) -> float:
    """Returns how many of the tower's patches are merged into a token. Each family has its own word for it."""
    values = config.vision_config.to_dict() | config.to_dict()
    if tokens := values.get("mm_tokens_per_image"):
        return (values["image_size"] // values["patch_size"]) ** 2 / tokens
    names = ("spatial_merge_size", "pooling_kernel_size", "scale_factor", "pixel_shuffle_ratio", "downsample_ratio")
    side = next((values[name] for name in names if isinstance(values.get(name), int | float)), 1)
    return max(side, 1 / side) ** 2


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    checkpointing: Checkpointing
    estimated_bytes: int


def plan_memory(
    footprint: Footprint,
    steps: StepSampler,
    settings: TrainSettings,
    device: torch.device,
    free: int,
    *,
    is_coupled: bool,
    sampled: tuple[int, int] = (1, 0),
) -> MemoryPlan:
    """Chooses the micro-batch size and checkpointing. With `is_coupled`, cutting a step up costs a second pass.

    `sampled` is how many answers a row gets, and their most tokens.
    """
    largest = int(steps.examples.column("tokens").max()) + sampled[1]
    whole_row = largest + (sampled[0] - 1) * sampled[1]
    whole_step = whole_row * settings.batch_size
    asked = None if settings.micro_batch_tokens == "auto" else settings.micro_batch_tokens
    needed = max(largest, min(asked or 0, whole_step))
    checkpointing = settings.activation_checkpointing
    if checkpointing == "auto":
        checkpointing = footprint.tokens_that_fit(free, False) < needed
        if footprint.tokens_that_fit(free, True) < largest <= footprint.tokens_that_fit(free, "offload"):
            checkpointing = "offload"
    most = footprint.tokens_that_fit(free, checkpointing)
    if most < largest <= replace(footprint, host_bytes=2**62).tokens_that_fit(free, checkpointing):
        raise UserError(
            f"The host has {gibibytes(footprint.host_bytes)} free, which takes the offloaded activations of {most:,} "
            f"tokens, and an example has {largest:,}. Lower data.max_length, or remove train.activation_checkpointing."
        )
    if most < largest:
        raise UserError(_refusal(footprint, largest, checkpointing, device, free))
    tokens = asked or min(most, _MOST_TOKENS)
    if asked is None and device.type == "cpu" and not is_coupled:
        tokens = max(_smallest_that_keeps_sharing(steps, tokens), min(whole_row, tokens) if sampled[0] > 1 else 0)
    estimate = footprint.total_bytes(max(largest, min(tokens, whole_step)), checkpointing)
    return MemoryPlan(tokens, checkpointing, estimate)


def _smallest_that_keeps_sharing(steps: StepSampler, most: int) -> int:
    """Returns a CPU's micro-batch size. A larger one is faster only if it computes shared prefixes less often."""
    sample = [steps.batch(step + 1) for step in range(min(steps.total_steps, _SAMPLED_STEPS))]

    def work(budget: int) -> int:
        return sum(computed_tokens(group) for batch in sample for group in micro_batches(batch, budget, shared=True))

    # With pictures most of the time is the tower's, which takes one at a time, so a smaller pass costs next to nothing.
    tokens = _FEWEST_CPU_TOKENS // (3 if steps.examples.column("picture_tokens").any() else 1)
    enough = 1.05 * work(most)
    while tokens < most and work(tokens) > enough:
        tokens *= 2
    return min(tokens, most)


def _refusal(footprint: Footprint, largest: int, checkpointing: Checkpointing, device: torch.device, free: int) -> str:
    ways = []
    if footprint.tokens_that_fit(free, True) >= largest:
        ways.append("train.activation_checkpointing: true")
    elif footprint.tokens_that_fit(free, "offload") >= largest:
        ways.append("train.activation_checkpointing: offload")
    can_quantise = not footprint.is_stored_quantised and footprint.bits != 4
    if footprint.is_full:
        ways.append("adapter.type: lora or qlora, which need a fraction of that")
    elif can_quantise and (quantised := replace(footprint, bits=4)).tokens_that_fit(free, True) >= largest:
        ways.append(f"adapter.type: qlora with 4 bits (about {gibibytes(quantised.total_bytes(largest, True))})")
    if footprint.tokens_that_fit(free, True) < largest:
        if replace(footprint, adapted_expert_weights=0).tokens_that_fit(free, True) >= largest:
            ways.append("frozen experts")
        if replace(footprint, tower=None).tokens_that_fit(free, True) >= largest:
            ways.append("adapter.vision: projector, or a lower model.max_image_size")
    if (length := footprint.tokens_that_fit(free, checkpointing)) >= 64:
        ways.append(f"a data.max_length that keeps an example under {length:,} tokens")
    hopeless = "No adapter would fit" if footprint.is_stored_quantised else "Not even QLoRA would fit"
    spread = "" if footprint.bits else ", or spread it over more GPUs with train.shard"
    return (
        f"This run needs about {gibibytes(footprint.total_bytes(largest, checkpointing) / _USABLE)} of memory, and "
        f"{gibibytes(free)} is free on the {device.type} device. "
        + (f"What would fit: {'; or '.join(ways)}." if ways else f"{hopeless}: choose a smaller model{spread}.")
    )
