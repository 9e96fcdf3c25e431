"""Tiny random encoders, sentence-embedding models and image models, and pictures for them."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tokenizers import processors
from transformers import AutoConfig, AutoModel, BitImageProcessorPil, PreTrainedTokenizerFast, ViTImageProcessorPil

from tests import tiny

_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODERS = {
    "bert": _SHAPE,
    "roberta": _SHAPE | {"type_vocab_size": 1},
    "mpnet": _SHAPE,
    "distilbert": {"dim": 64, "hidden_dim": 128, "n_layers": 2, "n_heads": 4},
    "deberta-v2": _SHAPE | {"relative_attention": True, "pooler_hidden_size": 64},
    "modernbert": _SHAPE | {"local_attention": 4, "classifier_pooling": "mean", "cls_token_id": 0, "sep_token_id": 2},
}
VISION = {"vit": ViTImageProcessorPil, "dinov2": BitImageProcessorPil}


def make_any(folder, name):
    if name in VISION:
        return make_vision(folder, name)
    if name == "sentences":
        return add_pooling(make_encoder(folder, "bert"))
    return make_encoder(folder, name) if name in ENCODERS else tiny.make_model(folder, name)


def _save(folder, config, processor):
    torch.manual_seed(0)
    model = AutoModel.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)


def make_encoder(folder, architecture="bert"):
    backend = tiny.make_tokenizer().backend_tokenizer
    backend.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A <|im_end|>",
        pair="<|endoftext|> $A <|im_end|> $B:1 <|im_end|>:1",
        special_tokens=[("<|endoftext|>", 0), ("<|im_end|>", 2)],
    )
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (architecture == "bert")]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<|im_start|>", sep_token="<|im_end|>", model_input_names=names
    )
    common = {"vocab_size": len(tokenizer), "initializer_range": 0.1, "max_position_embeddings": 64}
    tokens = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    return _save(folder, AutoConfig.for_model(architecture, **common, **tokens, **ENCODERS[architecture]), tokenizer)


def add_pooling(folder):
    """Mean pooling and normalising, as the published sentence-transformers models spell them."""
    parts = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(parts.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 48}')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"word_embedding_dimension": 64, "pooling_mode_mean_tokens": true}')
    return folder


def make_vision(folder, architecture="vit"):
    config = AutoConfig.for_model(architecture, **_SHAPE, image_size=16, patch_size=4, initializer_range=0.1)
    square = {"height": 16, "width": 16}
    sizes = {"size": square} if architecture == "vit" else {"size": {"shortest_edge": 18}, "crop_size": square}
    return _save(folder, config, VISION[architecture](**sizes))


def write_pictures(folder, count, seed=0):
    """A folder for each of two classes, which differ in colour."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        path = Path(folder, ("red", "green")[index % 2], f"{index:02}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(100, size=(20, 24, 3), dtype=np.uint8)
        pixels[..., index % 2] += 150
        Image.fromarray(pixels).save(path)
    return Path(folder)
