"""Adds tokens to a tokenizer, makes room for them in the embeddings, and chooses the rows that are trained."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from safetensors import SafetensorError, safe_open
from tokenizers import AddedToken

from tunecli.errors import UserError


@torch.no_grad()
def fit_embeddings(model: Any, config: Any, added_ids: Sequence[int]) -> None:
    """Grows the embeddings to the base's vocabulary, and notes on the model which rows its adapter is to train."""
    model.added_token_ids = list(added_ids)
    wanted, rows = (getattr(each.get_text_config(), "vocab_size", None) for each in (config, model.config))
    if not (wanted and rows and wanted > rows):
        return
    lengths = {name: len(parameter) for name, parameter in model.named_parameters() if parameter.ndim}
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(wanted, mean_resizing=False)
    # The mean row is the same on every load, and its logit never exceeds the best of the old tokens'.
    for name, parameter in model.named_parameters():  # some models have further tables, such as one for each layer
        if name in lengths and (old := lengths[name]) < len(parameter):
            parameter[old:] = parameter[:old].mean(0, dtype=torch.float32)


def rows_to_train(model: Any, in_full: Collection[Any]) -> dict[str, list[int]] | None:
    """Returns peft's `trainable_token_indices`. peft follows a tied head, and must be told of an untied one."""
    if not (ids := getattr(model, "added_token_ids", None)):
        return None
    ends, head = [model.get_input_embeddings()], model.get_output_embeddings()
    if head is not None and head.weight is not ends[0].weight:
        ends.append(head)
    return {
        name: list(ids) for name, module in model.named_modules() if module in ends and module not in in_full
    } or None


def check_head_bias(model: Any) -> None:
    """Refuses a head with trained rows and a bias, where peft would leave the bias out of the logits."""
    layers = (each for each in model.modules() if isinstance(each, TrainableTokensLayer))
    if peft.__version__.startswith("0.21.") and any(
        getattr(each.base_layer, "bias", None) is not None for each in layers
    ):
        raise UserError(
            f"The head of {model.name_or_path} has a bias, which peft {peft.__version__} drops when an adapter adds "
            "tokens. Install peft 0.22 or later."
        )


def check_continued_rows(model: Any, folder: Path) -> None:
    if (ids := getattr(model, "added_token_ids", ())) and frozen_rows(model.get_input_embeddings(), ids):
        raise UserError(
            f"The adapter in {folder} has no rows for the tokens that model.add_tokens or model.tokenizer adds, and "
            "a continued adapter keeps its shape. Merge it with `tunecli merge-adapter`, and train on the result."
        )


def frozen_rows(layer: Any, ids: Iterable[int]) -> list[int]:
    if layer is None:
        return []
    for module in layer.modules():
        if isinstance(module, TrainableTokensLayer):
            return [number for number in ids if not any(number in rows for rows in module.token_indices.values())]
    return [] if any(parameter.requires_grad for parameter in layer.parameters()) else list(ids)


_WHOLE_EMBEDDINGS = re.compile(r"\.(embed_tokens|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$")


def add_tokens(tokenizer: Any, tokens: Sequence[str]) -> list[int]:
    """Adds the tokens and returns their ids. A known token stays as it is, so that no other text is split anew."""
    templates = tokenizer.chat_template or ""
    written = "".join(templates.values()) if isinstance(templates, dict) else templates
    ids = []
    for token in tokens:
        if (number := _single_id(tokenizer, token)) is None:
            is_control = token in written and not token.strip().isalnum()
            tokenizer.add_tokens([AddedToken(token, special=is_control, normalized=False)], special_tokens=is_control)
            number = _single_id(tokenizer, token)
        if number is None:
            raise UserError(f"model.add_tokens: this tokenizer can't hold {token!r} as one token. Remove it.")
        ids.append(number)
    return ids


def _single_id(tokenizer: Any, token: str) -> int | None:
    ids = tokenizer.encode(token, add_special_tokens=False)
    is_whole = len(ids) == 1 and tokenizer.decode(ids).strip() == token.strip()
    return ids[0] if is_whole else None


def saved_row_count(folder: Path) -> int:
    """Counts the embedding rows that the model or adapter in a folder needs. Damage is reported on loading."""
    counts = [0]
    with suppress(OSError, ValueError, TypeError, AttributeError):
        config = json.loads((folder / "config.json").read_bytes())
        counts.append(int((config.get("text_config") or config).get("vocab_size")))
    with suppress(OSError, ValueError, TypeError, AttributeError):
        indices = json.loads((folder / "adapter_config.json").read_bytes()).get("trainable_token_indices")
        counts += [int(max(ids)) + 1 for ids in (indices.values() if isinstance(indices, dict) else [indices])]
    # Other tools save resized embeddings whole.
    with suppress(OSError, SafetensorError), safe_open(folder / "adapter_model.safetensors", "numpy") as tensors:
        counts += [tensors.get_slice(name).get_shape()[0] for name in filter(_WHOLE_EMBEDDINGS.search, tensors.keys())]
    return max(counts)
