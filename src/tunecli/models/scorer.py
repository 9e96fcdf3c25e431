"""The one module that maps token sequences to scores, by the plain path or the fast ones."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tunecli.data.examples import TokenSequence
from tunecli.fast.attention import IMPLEMENTATION, ForestAttention, Kernel
from tunecli.fast.forest import Forest
from tunecli.fast.layers import FusedLayers
from tunecli.fast.logprobs import LogitTransform, chunked_logprobs, plain_logprobs
from tunecli.fast.native.ops import NativeOps
from tunecli.fast.ops import Ops
from tunecli.fast.tiled_attention import BLOCK
from tunecli.methods import Scores
from tunecli.models.adapters import set_dropout
from tunecli.models.heads import is_in_head
from tunecli.models.structure import repeated_layers, unwrapped


class Scorer(nn.Module):
    """It starts on the plain path: the model's own forward pass, one sequence at a time."""

    filler = TokenSequence(np.zeros(2, np.int32), np.array([False, True]))  # for a process that has nothing to score

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype
        self.device: torch.device = model.device
        self.transform: LogitTransform | None = None  # when known, the head runs in chunks on trained tokens only
        self.kernel: Kernel | None = None  # when set, sequences are packed into a forest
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
        paths = {"chunked head": self.transform, "packing": self.kernel, "fused layers": self._fused}
        return [name for name, is_on in paths.items() if is_on]

    @property
    def has_native_kernels(self) -> bool:
        return isinstance(self.ops, NativeOps) and bool(self.transform or self.kernel or self._fused)

    @property
    def is_rounded(self) -> bool:
        """Whether two paths may differ by more than fp32's rounding."""
        return self.dtype != torch.float32 or (self.device.type != "cpu" and hasattr(self.model, "hf_quantizer"))

    @property
    def batches(self) -> bool:
        """Whether one call of the model takes all the sequences."""
        return self.kernel is not None

    def use(self, kernel: Kernel | None, *, fused: bool) -> None:
        if self._fused:
            self._fused.detach()
        if kernel or self.kernel:
            self.transformer.set_attn_implementation(IMPLEMENTATION if kernel else self._plain_attention)
        self.kernel = kernel
        self._fused = FusedLayers(self.transformer, self.ops, attention=kernel is not None) if fused else None

    def layers(self) -> list[nn.Module]:
        return repeated_layers(self.transformer)

    def checkpoint_activations(self) -> None:
        self.checkpoints_activations = True
        for layer in self.layers():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def set_dropout(self, active: bool) -> None:
        if active != self._dropout:
            set_dropout(self.model, active)
            self._dropout = active

    def weights_changed(self) -> None:
        if self._fused:
            self._fused.forget_weights()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype if self.autocasts else None, enabled=self.autocasts)

    def forward(self, sequences: Sequence[TokenSequence]) -> list[Any]:
        positions = [np.flatnonzero(sequence.trained) for sequence in sequences]
        targets = [sequence.ids[where] for sequence, where in zip(sequences, positions, strict=True)]
        with self.autocast():
            if self.transform is None:
                return list(map(self._plain_scores, sequences, positions, targets))
            hidden = self.hidden_states(sequences, [where - 1 for where in positions])
            head = self.transformer.get_output_embeddings()
            wanted = self.tensor(np.concatenate(targets))
            logprobs, correct = chunked_logprobs(self.ops, hidden, wanted, head, self.transform)
        sizes = list(map(len, positions))
        return list(map(Scores, logprobs.split(sizes), correct.split(sizes)))

    def hidden_states(self, sequences: Sequence[TokenSequence], positions: Sequence[Any]) -> Tensor:
        """[all positions, width]: what the head reads at these positions of each sequence."""
        backbone = self.transformer.base_model
        if self.kernel is None:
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
            forest=ForestAttention(forest, self.kernel, self.ops),
        )[0][0]
        nodes = np.concatenate([path[where] for path, where in zip(forest.paths, positions, strict=True)])
        return hidden.index_select(0, self.tensor(nodes))

    def prediction(self, output: Tensor) -> Tensor:
        """What an evaluation keeps of a sequence's logits or vector."""
        return output.to("cpu", copy=True)

    def tensor(self, integers: Any) -> Tensor:
        return torch.from_numpy(integers.astype(np.int64)).to(self.device)

    def _plain_scores(self, sequence: TokenSequence, positions: Any, targets: Any) -> Scores:
        self.computed_tokens += len(sequence)
        logits = self.model(input_ids=self.tensor(sequence.ids)[None], use_cache=False).logits[0]
        return Scores(*plain_logprobs(logits[self.tensor(positions - 1)], self.tensor(targets)))
