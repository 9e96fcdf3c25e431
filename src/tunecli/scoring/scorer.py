"""A scorer maps sequences to what a method measures, by the plain path or by the fast ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tunecli.data.examples import TokenSequence
from tunecli.events import Events
from tunecli.files import cache_root
from tunecli.kernels.attention import IMPLEMENTATION, ForestAttention
from tunecli.kernels.cpu.buffers import keep_freed_memory
from tunecli.kernels.cpu.check import checked_ops
from tunecli.kernels.cuda import CudaOps
from tunecli.kernels.forest import Forest
from tunecli.kernels.layers import FusedLayers
from tunecli.kernels.ops import Ops
from tunecli.kernels.tiled_attention import BLOCK
from tunecli.methods import Scores
from tunecli.models.adapters import set_dropout
from tunecli.models.structure import is_in_head, repeated_layers, unwrapped

Output = Scores | Tensor  # what a model makes of one sequence: its tokens' scores, its logits or its vector


def output_tensor(output: Output) -> Tensor:
    return output.logprobs if isinstance(output, Scores) else output


def detached_copy(output: Output, device: torch.device | str) -> Output:
    """Returns a copy that is cut off from the graph, and from the micro-batch that it is a view of."""

    def move(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, copy=True)

    if not isinstance(output, Scores):
        return move(output)
    reference = None if output.reference is None else move(output.reference)
    return replace(output, logprobs=move(output.logprobs), correct=move(output.correct), reference=reference)


class Scorer(nn.Module):
    """Runs a model on sequences. It starts on the plain path: the model's own forward pass, one at a time."""

    filler: TokenSequence  # for a process that has nothing to score
    keeps_only_class = False  # of a classifier's logits, which would take memory for rows times labels

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype
        self.device: torch.device = model.device
        self.packs = False  # whether sequences are packed into a forest
        self.ops = Ops()  # what the fast paths are made of
        self.checkpoints_activations = False
        self.computed_tokens = 0
        self._fused: FusedLayers | None = None
        self._plain_attention = self.transformer.config._attn_implementation
        # Adapters and heads cast for themselves; whole fp32 modules in a half-precision pass need autocast.
        self.autocasts = dtype != torch.float32 and any(
            parameter.dtype == torch.float32 and (parameter.requires_grad or "modules_to_save" in name)
            for name, parameter in model.named_parameters()
            if "lora_" not in name and "trainable_tokens" not in name and not is_in_head(self.transformer, name)
        )
        self._dropout = False
        set_dropout(model, False)

    @property
    def transformer(self) -> Any:
        return unwrapped(self.model)

    @property
    def fast_paths(self) -> list[str]:
        return ["packing"] * self.packs + ["fused layers"] * bool(self._fused)

    @property
    def has_native_kernels(self) -> bool:
        return self.ops.is_native and bool(self.packs or self._fused)

    @property
    def is_causal(self) -> bool:
        return any(getattr(module, "is_causal", False) for module in self.model.modules())

    @property
    def is_rounded(self) -> bool:
        """Tells whether two paths may differ by more than fp32's rounding."""
        return self.dtype != torch.float32 or (self.device.type != "cpu" and hasattr(self.model, "hf_quantizer"))

    @property
    def batches(self) -> bool:
        """Tells whether one call of the model takes all the sequences."""
        return self.packs

    def enable_fast_paths(self, longest: int, events: Events, backends: Sequence[Ops] = ()) -> None:
        """Turns on the fast paths on which this model gives what its own forward pass gives.

        `longest` is the most tokens that a sequence will have. `backends` are by default the device's, the best first.
        """
        is_on_cpu = self.device.type == "cpu"
        if is_on_cpu and self.is_causal:
            self.ops = checked_ops(self.dtype, cache_root() / "kernels", events.say)
        backends = backends or ([CudaOps(), self.ops] if self.device.type == "cuda" else [self.ops])
        must_run_alone = _rotary_follows_length(self.transformer.config.get_text_config(), longest)
        self.probe([] if must_run_alone else backends, events)
        if is_on_cpu:
            keep_freed_memory()

    def probe(self, backends: Sequence[Ops], events: Events) -> None:
        """Tries the fast paths, and keeps those that pass. No `backends` means that sequences can't share a pass."""

    def use(self, packing: Ops | None, *, fused: bool) -> None:
        """Packs sequences on that back end, or else runs the model's own attention."""
        if self._fused:
            self._fused.detach()
        if packing or self.packs:
            self.transformer.set_attn_implementation(IMPLEMENTATION if packing else self._plain_attention)
        self.packs, self.ops = packing is not None, packing or self.ops
        self._fused = FusedLayers(self.transformer, self.ops, attention=self.packs) if fused else None

    def fusions(self) -> tuple[bool, ...]:
        """Returns the values of `fused` to try. Autocast would override the fused functions' own dtypes."""
        return (False,) if self.autocasts else (True, False)

    def checkpoint_activations(self) -> None:
        self.checkpoints_activations = True
        for layer in repeated_layers(self.transformer):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def set_dropout(self, active: bool) -> None:
        if active != self._dropout:
            set_dropout(self.model, active)
            self._dropout = active

    def weights_changed(self) -> None:
        if self._fused:
            self._fused.clear_cache()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype if self.autocasts else None, enabled=self.autocasts)

    def forward(self, sequences: Sequence[Any]) -> list[Any]:
        """Returns an `Output` for each sequence."""
        raise NotImplementedError

    def raw_outputs(self, sequence: TokenSequence) -> Tensor:
        """Returns [positions, outputs], on which an export is compared with the trained model."""
        return torch.stack(self([sequence]))

    def hidden_states(self, sequences: Sequence[TokenSequence], positions: Sequence[Any]) -> Tensor:
        """Returns what the head reads at these positions of each sequence, as [all positions, width]."""
        backbone = self.transformer.base_model
        if not self.packs:
            self.computed_tokens += sum(map(len, sequences))
            states = (backbone(input_ids=self.tensor(each.ids)[None], use_cache=False)[0][0] for each in sequences)
            return torch.cat([state[self.tensor(where)] for state, where in zip(states, positions, strict=True)])
        forest = Forest.of([sequence.inputs for sequence in sequences])
        self.computed_tokens += len(forest)
        forest = forest.padded(BLOCK)
        hidden = backbone(
            input_ids=self.tensor(forest.ids)[None],
            position_ids=self.tensor(forest.positions)[None],
            use_cache=False,
            forest=ForestAttention(forest, self.ops),
        )[0][0]
        nodes = np.concatenate([path[where] for path, where in zip(forest.paths, positions, strict=True)])
        return hidden.index_select(0, self.tensor(nodes))

    def prediction(self, output: Tensor) -> Tensor:
        """Returns what an evaluation keeps of a sequence's logits or vector."""
        return (output.argmax(0, keepdim=True) if self.keeps_only_class else output).to("cpu", copy=True)

    def tensor(self, integers: Any) -> Tensor:
        return torch.from_numpy(integers.astype(np.int64)).to(self.device)


def _rotary_follows_length(config: Any, longest: int) -> bool:
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        kind = rope.get("rope_type", "")
        if kind == "longrope" or "dynamic" in kind:
            original = rope.get("original_max_position_embeddings") if kind == "longrope" else None
            if longest > (original or config.max_position_embeddings):
                return True
    return False
