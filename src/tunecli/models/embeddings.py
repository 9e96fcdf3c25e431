"""The embedding rows of added tokens: making room for them, and choosing those that an adapter trains."""

import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer

from tunecli.errors import UserError
from tunecli.models.base import BaseModel


@torch.no_grad()
def fit_embeddings(model: Any, base: BaseModel) -> None:
    """Grows the embeddings to the base's vocabulary, and notes on the model which rows its adapter is to train."""
    model.added_token_ids = list(base.added_ids)
    wanted, rows = (getattr(config.get_text_config(), "vocab_size", None) for config in (base.config, model.config))
    if not (wanted and rows and wanted > rows):
        return
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(wanted, mean_resizing=False)
    # The mean row is the same on every load, and its logit never exceeds the best of the old tokens'.
    for end in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for parameter in end.parameters():
            parameter[rows:] = parameter[:rows].mean(0, dtype=torch.float32)


def rows_to_train(model: Any, in_full: Collection[Any]) -> dict[str, list[int]] | None:
    """peft's `trainable_token_indices`. It follows a tied head by itself, and must be told of an untied one."""
    if not (ids := getattr(model, "added_token_ids", None)):
        return None
    ends, head = [model.get_input_embeddings()], model.get_output_embeddings()
    if head is not None and head.weight is not ends[0].weight:
        ends.append(head)
    return {
        name: list(ids) for name, module in model.named_modules() if module in ends and module not in in_full
    } or None


def check_continued_rows(model: Any, folder: Path) -> None:
    if (ids := getattr(model, "added_token_ids", ())) and _frozen_rows(model.get_input_embeddings(), ids):
        raise UserError(
            f"The adapter in {folder} has no rows for the tokens that model.add_tokens or model.tokenizer adds, and "
            "a continued adapter keeps its shape. Merge it with `tunecli merge-adapter`, and train on the result."
        )


def stop_warnings(model: Any, base: BaseModel, stop_ids: Iterable[int]) -> Iterator[str]:
    """For a model with its adapter. A base model's row for a token that it never produced is often all but blank."""
    known = base.generation.eos_token_id
    # Another tokenizer's EOS says nothing about these weights.
    familiar = (
        (known if isinstance(known, list) else [known]) if base.settings.tokenizer and known is not None else None
    )
    unfamiliar = [number for number in stop_ids if number not in (familiar or base.stop_ids)]
    if frozen := _frozen_rows(model.get_output_embeddings(), unfamiliar):
        tokens = [base.tokenizer.decode([number]) for number in frozen]
        setting = json.dumps([*base.settings.add_tokens, *tokens], ensure_ascii=False)
        yield (
            f"Answers end in {' or '.join(tokens)}, which {base.settings.name} doesn't stop at and may never have "
            f"learnt, so the tuned model may not stop. Set `model.add_tokens: {setting}` to train its embeddings."
        )


def _frozen_rows(layer: Any, ids: Iterable[int]) -> list[int]:
    if layer is None:
        return []
    for module in layer.modules():
        if isinstance(module, TrainableTokensLayer):
            return [number for number in ids if not any(number in rows for rows in module.token_indices.values())]
    return [] if any(parameter.requires_grad for parameter in layer.parameters()) else list(ids)
