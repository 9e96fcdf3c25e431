"""Next-token logits over the shared cache, for a model whose tokens meet in attention alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunecli.data.examples import Tokens
from tunecli.events import Events
from tunecli.inference.cache import SPARE_SLOT, CachedRow, PrefixCache
from tunecli.inference.request import Request
from tunecli.kernels.attention import ForestAttention, placeholder_mask
from tunecli.kernels.cached_attention import CachedPass
from tunecli.kernels.cpu.decoding import FEW_ROWS, MOST_ROWS, NativeBlocks
from tunecli.kernels.cpu.ops import NativeOps
from tunecli.kernels.forest import Forest, Indices
from tunecli.models.devices import free_memory
from tunecli.scoring.token_scorer import TokenScorer

_NARROWS_AFTER = 24  # passes of few rows, whose gain would have paid for a copy of the weights in bf16


class CachedDecoder:
    def __init__(self, scorer: TokenScorer, kept_tokens: int, events: Events) -> None:
        self._scorer, self._events, self._cache = scorer, events, PrefixCache(kept_tokens)
        self._head = scorer.transformer.get_output_embeddings()
        self._rows: dict[Request, CachedRow] = {}
        self._native: NativeBlocks | None = None
        self._passes_of_few = 0

    @property
    def cached_tokens(self) -> int:
        return self._cache.used

    def known_tokens(self, prompt: Tokens) -> int:
        return self._cache.in_use(prompt[:-1])

    def start(self, requests: Sequence[Request]) -> Tensor:
        """Returns [rows, vocabulary]: the logits after each request's tokens. What is cached isn't computed again."""
        scorer, forest = self._scorer, Forest.of([request.tokens for request in requests])
        found, slots = [self._cache.find(request.tokens) for request in requests], np.full(len(forest), -1)
        owners = np.zeros(len(forest), np.int64)
        for number, (known, path) in enumerate(zip(found, forest.paths, strict=True)):
            slots[path[: len(known.slots)]], owners[path] = known.slots, number
        slots[lasts := np.array([path[-1] for path in forest.paths])] = -1  # their logits are needed
        if has_pictures := (forest.ids[slots < 0] < 0).any():  # whose inputs are made for a whole forest
            slots[:] = -1
        new = np.flatnonzero(slots < 0)
        slots[new] = self._cache.free_slots(len(new))
        rows = [CachedRow(each.ids, slots[path], each.offset) for each, path in zip(found, forest.paths, strict=True)]
        for request, row in zip(requests, rows, strict=True):
            row.ids, self._rows[request] = request.tokens, row
            self._cache.add(row)
        if 2 * len(new) < len(forest) and (len(new) <= MOST_ROWS or isinstance(scorer.ops, NativeOps)):
            return self._run(rows, forest.ids[new], owners[new], forest.positions[new], np.searchsorted(new, lasts))

        # Mostly new tokens go faster on the training kernels.
        padded, extra = forest.padded(scorer.ops.token_multiple), -len(new) % scorer.ops.token_multiple
        slots = np.pad(slots, (0, len(padded) - len(forest)), constant_values=SPARE_SLOT)
        if len(new) == len(forest):
            computed, inputs = np.arange(len(padded)), scorer.forest_inputs(padded)
            positions = (
                inputs["position_ids"].flatten(0, -2).amax(0).cpu().numpy() if has_pictures else forest.positions
            )
            for row, path in zip(rows, forest.paths, strict=True):
                row.offset = int(positions[path].max()) + 1 - len(path)
        else:
            computed = np.pad(new, (0, extra), "edge")
            inputs = self._inputs(rows, forest.ids[computed], owners[computed], forest.positions[computed])
        attention = _ForestPass(self._cache, scorer, padded, slots, computed)
        return self._logits(inputs, attention, np.searchsorted(computed, lasts), {})

    def advance(self, requests: Sequence[Request]) -> Tensor:
        """Returns the logits after each answer's latest token."""
        rows, owners = [self._rows[request] for request in requests], np.arange(len(requests))
        positions = np.array([len(row.slots) for row in rows])
        self._cache.extend(rows)
        return self._run(rows, np.array([request.answer.ids[-1] for request in requests]), owners, positions, owners)

    def release(self, request: Request) -> None:
        self._cache.finish(self._rows.pop(request), request.tokens)

    def _run(self, rows: list[CachedRow], ids: Indices, owners: Indices, positions: Indices, wanted: Indices) -> Tensor:
        scorer, width, count = self._scorer, max(len(row.slots) for row in rows), len(wanted)
        if scorer.device.type != "cpu" and len(ids) == len(rows) == count:
            # A few fixed shapes, which a graph can capture. Each extra row repeats the last, and writes what it does.
            width, extra = max(256, 1 << (width - 1).bit_length()), (1 << (count - 1).bit_length()) - count
            rows, owners = rows + [rows[owners[-1]]] * extra, np.r_[owners, count + np.arange(extra)]
            ids, positions, wanted = (np.pad(each, (0, extra), "edge") for each in (ids, positions, wanted))
        table = np.full((len(rows), width), [row.slots[:1] for row in rows])
        for line, row in zip(table, rows, strict=True):
            line[: len(row.slots)] = row.slots
        step = CachedPass(self._cache.pool, scorer.ops, table, owners, positions, scorer.device)
        inputs = self._inputs(rows, ids, owners, positions)
        fused, ops = scorer.fused_layers, scorer.ops
        if not (isinstance(ops, NativeOps) and fused) or scorer.decodes_natively is False or len(ids) > MOST_ROWS:
            return self._logits(inputs, step, wanted, {})[:count]
        self._passes_of_few += len(rows) <= FEW_ROWS
        narrows = (
            len(rows) <= FEW_ROWS and self._passes_of_few == _NARROWS_AFTER and not ops.in_int8 and _has_room(scorer)
        )
        if narrows or not self._native:
            self._native = NativeBlocks(ops, fused, self._head, narrows=narrows)
        if scorer.decodes_natively is None:  # the first pass is the probe
            passes = []
            for blocks in (self._native.blocks, {}):
                passes.append(self._logits(inputs, step, wanted, blocks))
                step.rewind()
            logits, expected = passes
            error = ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median()
            scorer.decodes_natively = bool(error < (0.1 if scorer.is_rounded else 1e-4))
            if not scorer.decodes_natively:
                self._events.say("Native decoding is off, and slower code runs instead: its result differs.")
                return expected
        # Also after the probe, so that the cache has the same bits in a resumed run as in one that never stopped.
        return self._logits(inputs, step, wanted, self._native.blocks)

    def _inputs(self, rows: list[CachedRow], ids: Indices, owners: Indices, positions: Indices) -> dict[str, Tensor]:
        both = self._scorer.tensor(np.stack([ids, positions + np.array([row.offset for row in rows])[owners]]))
        return {"input_ids": both[:1], "position_ids": both[1:]}

    def _logits(self, inputs: dict[str, Any], attention: CachedPass, wanted: Indices, native: dict[Any, Any]) -> Tensor:
        scorer = self._scorer
        assert scorer.transform is not None
        with scorer.replacing_blocks(native):
            hidden = scorer.run_backbone(
                **inputs, attention_mask=placeholder_mask(inputs["input_ids"]), forest=attention
            )
        hidden = hidden[scorer.tensor(wanted)]
        logits = native[self._head](hidden, {}) if self._head in native else None
        return scorer.transform((self._head(hidden) if logits is None else logits).float())


def _has_room(scorer: TokenScorer) -> bool:
    """Tells whether half the weights' memory again can be spared, which in training it can't."""
    weights = list(scorer.parameters())
    return not any(each.requires_grad for each in weights) and sum(each.nbytes for each in weights) < free_memory(
        scorer.device
    )


class _ForestPass(CachedPass):
    """Runs forest attention for some tokens of a forest. The others' keys and values come from the cache."""

    def __init__(
        self, cache: PrefixCache, scorer: TokenScorer, forest: Forest, slots: Indices, computed: Indices
    ) -> None:
        # The forest is one row, in which a token's place stands for its position.
        super().__init__(cache.pool, scorer.ops, slots[None], computed * 0, computed, scorer.device)
        self.positions, self._attend = torch.from_numpy(forest.positions[computed]), ForestAttention(forest, scorer.ops)
        self._is_whole = np.array_equal(computed, np.arange(len(forest)))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        keys, values = self.write(key, value)
        if self._is_whole:
            return self._attend(query, key, value, *options)
        queries = query.new_zeros(self.table.shape[1], *query.shape[1:]).index_copy_(0, self.tokens[1], query)
        return self._attend(queries, keys[self.table[0]], values[self.table[0]], *options)[self.tokens[1]]
