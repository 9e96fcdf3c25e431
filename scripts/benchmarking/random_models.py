"""Random models in the shapes of Llama 3.2 1B and Llama 3.1 8B, for the words of the made-up workloads."""

import json
import math
from pathlib import Path

from benchmarking.workloads import WORDS

TEMPLATE = (
    "{% for turn in messages %}<start> {{ turn.role }} {{ turn.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start> assistant{% endif %}"
)
_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": False}
_TINY = {"vocab_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
SHAPES = {
    "1b": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "tiny": _LLAMA | _TINY | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1},
}


def tensor_shapes(size: str) -> list[dict[str, tuple[int, ...]]]:
    """Returns the tensors outside the layers, and then those of each layer."""
    shape = SHAPES[size]
    hidden, inner, words = shape["hidden_size"], shape["intermediate_size"], shape["vocab_size"]
    keys = hidden // shape["num_attention_heads"] * shape["num_key_value_heads"]
    outside = {"model.embed_tokens.weight": (words, hidden), "model.norm.weight": (hidden,)}
    head = {} if shape["tie_word_embeddings"] else {"lm_head.weight": (words, hidden)}
    layer = {f"self_attn.{name}_proj": (keys if name in "kv" else hidden, hidden) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    numbers = range(shape["num_hidden_layers"])
    return [outside | head, *({f"model.layers.{n}.{name}.weight": layer[name] for name in layer} for n in numbers)]


def count_weights(size: str) -> tuple[int, int]:
    """Returns how many lie outside the layers, and how many in them."""
    outside, *layers = (sum(map(math.prod, part.values())) for part in tensor_shapes(size))
    return outside, sum(layers)


def weight_bytes(size: str, adapter: str = "lora") -> float:
    outside, inside = count_weights(size)
    return 2 * outside + (0.52 if adapter == "qlora" else 2) * inside


def count_tokens(rows: list[dict]) -> int:
    """A word is a token, and the template adds three to a turn. A pair's prompt counts once."""
    return sum(len(turn["content"].split()) + 3 for row in rows for turns in row.values() for turn in turns)


def write_model(size: str, folder: Path, device: object) -> None:
    """Writes a layer at a time, so that neither the device nor the host ever holds the model."""
    import torch
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    def draw(shape: tuple[int, ...]) -> torch.Tensor:
        tensor = torch.ones(shape, dtype=torch.bfloat16, device=device)
        return (tensor.normal_(std=0.02) if len(shape) > 1 else tensor).cpu()

    words = ["<start>", "<end>", "system", "user", "assistant", *WORDS]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="the"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(words[:2])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE).save_pretrained(folder)
    tokens = {"bos_token_id": None, "eos_token_id": 1}
    LlamaConfig(**SHAPES[size], **tokens, architectures=["LlamaForCausalLM"], dtype="bfloat16").save_pretrained(folder)
    torch.manual_seed(0)
    files = {}
    for number, part in enumerate(tensor_shapes(size)):
        name = f"model-{number:05}.safetensors"
        save_file({key: draw(shape) for key, shape in part.items()}, folder / name, {"format": "pt"})
        files |= dict.fromkeys(part, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
