"""The memory plan: whether a run fits, how many tokens go through at once, and whether layers are recomputed."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tunecli.config.schema import AdapterSettings, TrainSettings
from tunecli.data.dataset.steps import StepSampler, computed_tokens, micro_batches
from tunecli.errors import UserError
from tunecli.terminal import gibibytes

_USABLE = 0.85  # of the free memory; the rest is for fragmentation and for this estimate's error
_WORKSPACE = 2**28  # the head's blocks of logits, attention's tiles, the libraries' buffers
_MOST_TOKENS = 16_384  # more gains no speed on any device
_FEWEST_CPU_TOKENS = 768  # a CPU's matmuls are at full speed by here
_SAMPLED_STEPS = 8


@dataclass(frozen=True)
class Footprint:
    """Estimates a model's memory from its shape."""

    linear_weights: int  # those that can be quantised
    other_weights: int
    trained_weights: int
    embedding_weights: int  # which are never sharded
    layers: int
    hidden: int
    layer_width: int  # numbers that a layer keeps for each token
    logits_width: int  # bytes of logits for each token, on the plain path
    bytes_per_number: int
    bits: int | None
    is_full: bool
    shards: int = 1

    @classmethod
    def of(cls, skeleton: Any, adapter: AdapterSettings, dtype: torch.dtype, *, fast: bool) -> "Footprint":
        """Measures `skeleton`, the adapted model without weights."""
        config, head = skeleton.config.get_text_config(), skeleton.get_output_embeddings()
        linear = [
            module.weight
            for name, module in skeleton.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and module is not head and "lora_" not in name
        ]
        layers, hidden = getattr(config, "num_hidden_layers", 1), getattr(config, "hidden_size", 1024)
        experts = getattr(config, "num_experts_per_tok", None) or 0
        expert_width = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", 0)
        # The fused layers keep about one copy of what their projections read and write.
        width = sum(max(weight.shape) for weight in linear) // layers + 2 * hidden
        width += experts * (4 * expert_width + 2 * hidden) if experts and isinstance(expert_width, int) else 0
        is_full = adapter.type == "full"
        is_fused = fast and not is_full
        copies = (4 if not is_fused else 1 if head is not None else 2) + adapter.uses_dora + 2 * bool(adapter.dropout)
        weights = sum(parameter.numel() for parameter in skeleton.parameters())
        trained = sum(parameter.numel() for parameter in skeleton.parameters() if parameter.requires_grad)
        quantisable = 0 if is_full else sum(weight.numel() for weight in linear)
        return cls(
            linear_weights=quantisable,
            other_weights=weights - trained - quantisable,
            trained_weights=trained,
            embedding_weights=2 * getattr(config, "vocab_size", 0) * hidden,
            layers=layers,
            hidden=hidden,
            layer_width=width * copies,
            logits_width=0 if fast or head is None else 14 * getattr(config, "vocab_size", 0),
            bytes_per_number=dtype.itemsize,
            bits=adapter.quantized_bits,
            is_full=is_full,
        )

    @property
    def fixed_bytes(self) -> int:
        """Counts the frozen weights, and the trained ones in fp32 with their gradients and two moments."""
        per_linear = {4: 0.52, 8: 1.0, None: self.bytes_per_number}[self.bits]
        held = min(1, 1 / self.shards + 2 / self.layers)  # its own part, the running layer and the next
        frozen = self.linear_weights * per_linear * held + self.other_weights * self.bytes_per_number
        elsewhere = (1 - held) * max(0, self.trained_weights - self.embedding_weights) if self.is_full else 0
        return int(frozen + 16 * (self.trained_weights - elsewhere)) + _WORKSPACE

    def bytes_per_token(self, checkpointing: bool) -> int:
        kept = self.layers * self.hidden + self.layer_width if checkpointing else self.layers * self.layer_width
        return (kept + 2 * self.layer_width) * self.bytes_per_number + self.logits_width

    def total_bytes(self, tokens: int, checkpointing: bool) -> int:
        return self.fixed_bytes + tokens * self.bytes_per_token(checkpointing)

    def tokens_that_fit(self, free: int, checkpointing: bool) -> int:
        return int(free * _USABLE - self.fixed_bytes) // self.bytes_per_token(checkpointing)


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    checkpointing: bool
    estimated_bytes: int


def plan_memory(
    footprint: Footprint,
    steps: StepSampler,
    settings: TrainSettings,
    device: torch.device,
    free: int,
    *,
    is_coupled: bool,
) -> MemoryPlan:
    """Chooses the micro-batch size and checkpointing. With `is_coupled`, cutting a step up costs a second pass."""
    largest = int(steps.examples.column("tokens").max())
    whole_step = largest * settings.batch_size
    asked = None if settings.micro_batch_tokens == "auto" else settings.micro_batch_tokens
    needed = max(largest, min(asked or 0, whole_step))
    checkpointing = settings.activation_checkpointing
    if checkpointing == "auto":
        checkpointing = footprint.tokens_that_fit(free, False) < needed
    most = footprint.tokens_that_fit(free, checkpointing)
    if most < largest:
        raise UserError(_refusal(footprint, largest, checkpointing, device, free))
    tokens = asked or min(most, _MOST_TOKENS)
    if asked is None and device.type == "cpu" and not is_coupled:
        tokens = _smallest_that_keeps_sharing(steps, tokens)
    estimate = footprint.total_bytes(max(largest, min(tokens, whole_step)), checkpointing)
    return MemoryPlan(tokens, checkpointing, estimate)


def _smallest_that_keeps_sharing(steps: StepSampler, most: int) -> int:
    """Returns a CPU's micro-batch size. A larger one is faster only if it computes shared prefixes less often."""
    sample = [steps.batch(step + 1) for step in range(min(steps.total_steps, _SAMPLED_STEPS))]

    def work(budget: int) -> int:
        return sum(computed_tokens(group) for batch in sample for group in micro_batches(batch, budget, shared=True))

    tokens, enough = _FEWEST_CPU_TOKENS, 1.05 * work(most)
    while tokens < most and work(tokens) > enough:
        tokens *= 2
    return min(tokens, most)


def _refusal(footprint: Footprint, largest: int, checkpointing: bool, device: torch.device, free: int) -> str:
    ways = []
    if not checkpointing and footprint.tokens_that_fit(free, True) >= largest:
        ways.append("train.activation_checkpointing: true")
    if footprint.is_full:
        ways.append("adapter.type: lora or qlora, which need a fraction of that")
    elif footprint.bits != 4 and (quantised := replace(footprint, bits=4)).tokens_that_fit(free, True) >= largest:
        ways.append(f"adapter.type: qlora with 4 bits (about {gibibytes(quantised.total_bytes(largest, True))})")
    if (length := footprint.tokens_that_fit(free, checkpointing)) >= 64:
        ways.append(f"a data.max_length that keeps an example under {length:,} tokens")
    return (
        f"This run needs about {gibibytes(footprint.total_bytes(largest, checkpointing) / _USABLE)} of memory, and "
        f"{gibibytes(free)} is free on the {device.type} device. "
        + (f"What would fit: {'; or '.join(ways)}." if ways else "Not even QLoRA would fit: choose a smaller model.")
    )
