"""`model.add_tokens` in the tokenizer, and how many tokens a saved run has."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from tokenizers import AddedToken

from tunecli.errors import UserError

_WHOLE_EMBEDDINGS = re.compile(r"\.(embed_tokens|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$")


def add_tokens(tokenizer: Any, tokens: Sequence[str]) -> list[int]:
    """Each token's id. One that the tokenizer has already stays as it is, so no other text is split anew."""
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
    """The embedding rows that the model or adapter in a folder needs. Damage is reported when it is loaded."""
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
