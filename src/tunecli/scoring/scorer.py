"""A scorer maps sequences to what a method measures, by the plain path or by the fast ones."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from tunecli.data.examples import Tokens, TokenSequence
from tunecli.events import Events
from tunecli.files import cache_root
from tunecli.kernels.attention import IMPLEMENTATION, ForestAttention, placeholder_mask
from tunecli.kernels.cpu.buffers import keep_freed_memory
from tunecli.kernels.cpu.check import checked_ops
from tunecli.kernels.device import to_device, without_autocast
from tunecli.kernels.forest import Forest, forest_size
from tunecli.kernels.gpu.ops import gpu_ops
from tunecli.kernels.last_layer import wanted_rows
from tunecli.kernels.layers import FusedLayers
from tunecli.kernels.mixers import Mixers
from tunecli.kernels.ops import Ops
from tunecli.methods.base import Distillation, Scores
from tunecli.models.adapters import set_dropout
from tunecli.models.structure import is_in_head, language_model, repeated_layers, routers, unwrapped
from tunecli.scoring.pictures import PictureInputs

if TYPE_CHECKING:
    from tunecli.scoring.token_scorer import TokenScorer

Output = Scores | Tensor  # what a model makes of one sequence: its tokens' scores, its logits or its vector


def output_tensor(output: Output) -> Tensor:
    if not isinstance(output, Scores):
        return output
    return output.logprobs if output.divergence is None else output.divergence


def detached_copy(output: Output, device: torch.device | str) -> Output:
    """Returns a copy that is cut off from the graph, and from the micro-batch that it is a view of."""

    def move(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, copy=True)

    if not isinstance(output, Scores):
        return move(output)
    return replace(output, **{name: move(each) for name, each in vars(output).items() if each is not None})


@dataclass(frozen=True)
class _Packed:
    """Holds a pass's forest, with its ids and positions on their way to the device."""

    sequences: Sequence[TokenSequence]
    tokens: int  # without padding
    forest: Forest
    inputs: dict[str, Tensor]


@dataclass(frozen=True)
class Teacher:
    scorer: "TokenScorer"
    settings: Distillation


class Scorer(nn.Module):
    """Runs a model on sequences. It starts on the plain path: the model's own forward pass, one at a time."""

    filler: TokenSequence  # for a process that has nothing to score
    teacher: Teacher | None = None  # if a language model's scores are to have their divergence from one
    temperature = 1.0  # of a language model's log-probabilities
    keeps_only_class = False  # of a classifier's logits, which would take memory for rows times labels

    def __init__(self, model: Any, dtype: torch.dtype, pictures: PictureInputs | None = None) -> None:
        super().__init__()
        self.pictures = pictures  # for sequences with pictures among their tokens
        self.model = model
        self.dtype = dtype
        self.device: torch.device = model.device
        self.packs = False  # whether sequences are packed into a forest
        self.ops = Ops()  # what the fast paths are made of
        self.uses_int8 = False  # for training and for generated answers; losses are measured without
        self.checkpoints_activations = False
        self.offloads_activations = False
        self.computed_tokens = 0
        self._skips_unread = True  # in the last layer
        self._prefetched: _Packed | None = None
        self._fused: FusedLayers | None = None
        self._mixers: Mixers | None = None
        head = self.transformer.get_output_embeddings()
        self._backbone_has_head = any(module is head for module in self.transformer.base_model.modules())
        self._plain_attention = self.language_model.config._attn_implementation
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
    def language_model(self) -> Any:
        return language_model(self.model)

    @property
    def layer_configs(self) -> list[Any]:
        """Returns the text config, or one for each layer if they differ."""
        config = self.language_model.config
        return list(config.per_layer_config) if config.is_heterogeneous else [config]

    @property
    def fast_paths(self) -> list[str]:
        return ["packing"] * self.packs + ["fused layers"] * bool(self._fused) + ["int8"] * self.uses_int8

    @property
    def fused_layers(self) -> FusedLayers | None:
        return self._fused

    @property
    def has_native_kernels(self) -> bool:
        return self.ops.is_native and bool(self.packs or self._fused)

    @property
    def is_causal(self) -> bool:
        return any(getattr(module, "is_causal", False) for module in self.model.modules())

    @property
    def is_rounded(self) -> bool:
        """Tells whether two paths may differ by more than fp32's rounding."""
        is_quantised = self.ops.in_int8 or (self.device.type != "cpu" and hasattr(self.model, "hf_quantizer"))
        return self.dtype != torch.float32 or is_quantised

    @property
    def batches(self) -> bool:
        """Tells whether one call of the model takes all the sequences."""
        return self.packs

    @property
    def decodes_forests(self) -> bool:
        """Tells whether tokens meet in forest attention alone, so that keys and values are all there is to cache."""
        return self.packs and not self._mixers

    def enable_fast_paths(
        self, longest: int, events: Events, ops: Ops | None = None, *, are_proven: bool = False
    ) -> None:
        """Turns on the fast paths on which this model gives what its own forward pass gives.

        `longest` is the most tokens that a sequence will have. `ops` are by default the device's fastest. If all
        paths `are_proven` on this model and the native kernels, they aren't compared again.
        """
        is_on_cpu = self.device.type == "cpu"
        if ops is not None:
            self.ops = ops
        elif not is_on_cpu:
            self.ops = gpu_ops(self.device, self.dtype, events.say)
        else:
            self.ops = checked_ops(self.dtype, cache_root() / "kernels", events.say)
        must_run_alone = any(_rotary_follows_length(config, longest) for config in self.layer_configs)
        if are_proven and self.ops.is_native and not (must_run_alone or self.autocasts):
            self.use_proven_paths(events)
        else:
            self.probe([] if must_run_alone else [self.ops], events)
        if is_on_cpu:
            keep_freed_memory()

    def probe(self, backends: Sequence[Ops], events: Events) -> None:
        """Tries the fast paths, and keeps those that pass. No `backends` means that sequences can't share a pass."""

    def use_proven_paths(self, events: Events) -> None:
        """Turns on all fast paths. A scorer whose probe is quick just runs it."""
        self.probe([self.ops], events)

    def use(self, packing: Ops | None, *, fused: bool) -> None:
        """Packs sequences on that back end, or else runs the model's own attention."""
        if packing and not self.language_model._can_set_attn_implementation():
            raise NotImplementedError("it doesn't let its attention be replaced")
        for replacement in (self._fused, self._mixers):
            if replacement:
                replacement.detach()
        self.packs, self.ops = packing is not None, packing or self.ops
        self._set_attention(packed=self.packs)
        layers = repeated_layers(self.language_model)
        self._mixers = Mixers(layers) if packing else None
        # A router's balancing loss reads every token, and rows that a mixture gathers are not the forest's.
        last = layers[-1] if layers and packing and not routers(self.model) else None
        self._fused = FusedLayers(self.transformer, self.language_model, self.ops, last) if fused else None

    @contextmanager
    def own_attention(self) -> Iterator[None]:
        """Lets the model be called as transformers has it, with a batch and a cache, and no backward pass."""
        self._set_attention(packed=False)
        try:
            yield
        finally:
            self._set_attention(packed=self.packs)

    @contextmanager
    def in_int8(self) -> Iterator[None]:
        """Has frozen layers multiply in 8-bit integers, if this scorer uses them."""
        before, self.ops.in_int8 = self.ops.in_int8, self.uses_int8
        try:
            yield
        finally:
            self.ops.in_int8 = before

    @contextmanager
    def replacing_blocks(self, blocks: dict[nn.Module, Any]) -> Iterator[None]:
        """Has these fused blocks run by other code, for a pass without gradients."""
        if self._fused:
            self._fused.native = blocks
        try:
            yield
        finally:
            if self._fused:
                self._fused.native = {}

    def _set_attention(self, *, packed: bool) -> None:
        """Sets it on the text config alone: towers keep their own."""
        self.language_model.config._attn_implementation = {"": IMPLEMENTATION if packed else self._plain_attention}

    def fusions(self) -> tuple[bool, ...]:
        """Returns the values of `fused` to try. Autocast would override the fused functions' own dtypes."""
        return (False,) if self.autocasts else (True, False)

    def checkpoint_activations(self, *, offload: bool = False) -> None:
        """Keeps only each layer's input for the backward pass. With `offload`, it waits in the host's memory."""
        for layer in () if self.checkpoints_activations else repeated_layers(self.transformer):
            layer.forward = partial(self._checkpoint, layer.forward)
        self.checkpoints_activations, self.offloads_activations = True, offload

    def _checkpoint(self, forward: Any, /, *inputs: Any, **options: Any) -> Any:
        # Copies that don't block go through pinned memory, in order with the device's other work.
        offloading = saved_tensors_hooks(
            lambda tensor: (tensor.device, tensor.to("cpu", non_blocking=True)),
            lambda saved: saved[1].to(saved[0], non_blocking=True),
        )
        with offloading if self.offloads_activations else nullcontext():
            return checkpoint(forward, *inputs, use_reentrant=False, **options)

    def set_dropout(self, active: bool) -> None:
        if active != self._dropout:
            set_dropout(self.model, active)
            self._dropout = active

    def weights_changed(self) -> None:
        if self._fused:
            self._fused.recast()

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype) if self.autocasts else without_autocast(self.device)

    def forward(self, sequences: Sequence[Any]) -> list[Any]:
        """Returns an `Output` for each sequence."""
        raise NotImplementedError

    def raw_outputs(self, sequence: TokenSequence) -> Tensor:
        """Returns [positions, outputs], on which an export is compared with the trained model."""
        return torch.stack(self([sequence]))

    def hidden_states(self, sequences: Sequence[TokenSequence], positions: Sequence[Any]) -> Tensor:
        """Returns what the head reads at these positions of each sequence, as [all positions, width]."""
        if not self.packs:
            self.computed_tokens += sum(map(len, sequences))
            states = (self.run_backbone(**self.sequence_inputs(each.ids)) for each in sequences)
            return torch.cat([state[self.tensor(where)] for state, where in zip(states, positions, strict=True)])
        packed = self._pack(sequences)
        forest = packed.forest
        self.computed_tokens += packed.tokens
        inputs = packed.inputs | self._picture_inputs(forest)
        if not self._mixers:  # which would apply it
            inputs["attention_mask"] = placeholder_mask(inputs["input_ids"])
        nodes = np.concatenate([path[where] for path, where in zip(forest.paths, positions, strict=True)])
        wanted = wanted_rows(nodes, len(forest), self.ops.token_multiple) if self._skips_unread else None
        attention = ForestAttention(forest, self.ops, None if wanted is None else self.tensor(wanted))
        hidden = self.run_backbone(**inputs, forest=attention)
        if attention.ran_after_skip:
            self._skips_unread, self.computed_tokens = False, self.computed_tokens - packed.tokens
            return self.hidden_states(sequences, positions)
        return hidden.index_select(0, self.tensor(nodes))

    def prefetch(self, sequences: Sequence[TokenSequence]) -> None:
        """Does the part of a coming pass that doesn't depend on the weights."""
        self._prefetched = self._pack(sequences) if self.packs and sequences else None

    def _pack(self, sequences: Sequence[TokenSequence]) -> _Packed:
        if self._prefetched and list(map(id, self._prefetched.sequences)) == list(map(id, sequences)):
            return self._prefetched
        inputs, least = [sequence.inputs for sequence in sequences], self.ops.least_saving
        forest = Forest.of(inputs, shares=not least or forest_size(inputs) < (1 - least) * sum(map(len, inputs)))
        padded = forest.padded(self.ops.token_multiple)
        return _Packed(sequences, len(forest), padded, self._token_inputs(padded))

    def sequence_inputs(self, ids: Tokens) -> dict[str, Any]:
        """Returns the model's arguments for one sequence, as a batch of one row."""
        if self.pictures and ids.min() < 0:
            return self.pictures.of_sequence(ids)
        return {"input_ids": self.tensor(ids)[None]}

    def forest_inputs(self, forest: Forest) -> dict[str, Any]:
        return self._token_inputs(forest) | self._picture_inputs(forest)

    def _token_inputs(self, forest: Forest) -> dict[str, Any]:
        return {"input_ids": self.tensor(forest.ids)[None], "position_ids": self.tensor(forest.positions)[None]}

    def _picture_inputs(self, forest: Forest) -> dict[str, Any]:
        return self.pictures.of_forest(forest) if self.pictures and forest.ids.min() < 0 else {}

    def run_backbone(self, **inputs: Any) -> Tensor:
        """Returns what the head reads, as [tokens, width], for the model's own inputs with a batch of one row."""
        if "forest" in inputs and any(name.endswith("token_type_ids") for name in inputs):
            # Types may change who sees whom. Given a mask, transformers states that rule without guessing at packing.
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        backbone, states = self.transformer.base_model, []
        if not self._backbone_has_head:
            return backbone(**inputs, use_cache=False)[0][0]
        with self.language_model.register_forward_hook(lambda _, __, output: states.append(output[0][0])):
            backbone(**inputs, use_cache=False, logits_to_keep=1)
        return states[0]

    def prediction(self, output: Tensor) -> Tensor:
        """Returns what an evaluation keeps of a sequence's logits or vector."""
        return (output.argmax(0, keepdim=True) if self.keeps_only_class else output).to("cpu", copy=True)

    def tensor(self, integers: Any) -> Tensor:
        return to_device(integers.astype(np.int64), self.device)


def _rotary_follows_length(config: Any, longest: int) -> bool:
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        kind = rope.get("rope_type", "")
        if kind == "longrope" or "dynamic" in kind:
            original = rope.get("original_max_position_embeddings") if kind == "longrope" else None
            if longest > (original or config.max_position_embeddings):
                return True
    return False
