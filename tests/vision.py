"""Tiny vision models with their families' own processors, rows with pictures, and the plain way to score those."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests import families, tiny

_TOKENS = {f"{name}_token": f"<{name}>" for name in ("image", "video", "audio", "boi", "eoi", "boa", "eoa")}
_SQUARE = {"height": 32, "width": 32}


def _without_video(own, *parts, **settings):
    """A video processor, and the check that there is one, need torchvision."""
    unchecked = type(own.__name__, (own,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked(*parts, video_processor=None, **settings)


def _template(picture):
    return (
        "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
        "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
        "{% if part['type'] == 'image' %}" + picture + "{% else %}{{ part['text'] }}{% endif %}{% endfor %}{% endif %}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _processor(name, tokenizer):
    if name == "llava":
        pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=_SQUARE)
        return transformers.LlavaProcessor(pictures, tokenizer, 8, "default", num_additional_image_tokens=1)
    if name == "smolvlm":  # in up to four tiles and an overview
        pictures = transformers.SmolVLMImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        return _without_video(transformers.SmolVLMProcessor, pictures, tokenizer, image_seq_len=4)
    if name == "gemma3":
        pictures = transformers.Gemma3ImageProcessorPil(size=_SQUARE)
        return transformers.Gemma3Processor(pictures, tokenizer, image_seq_length=4)
    if name.startswith("gemma4"):
        pictures = transformers.Gemma4ImageProcessorPil(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
        sounds = transformers.Gemma4AudioFeatureExtractor()
        return _without_video(transformers.Gemma4Processor, sounds, pictures, tokenizer)
    pictures = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    return _without_video(transformers.Qwen3VLProcessor, pictures, tokenizer)


def make(name, folder, **overrides):
    """Saves a model with its processor, and returns the folder and that processor."""
    picture = "<boi><image><eoi>" if name.startswith("qwen") else "<boi>" if name == "gemma3" else "<image>"
    tokenizer = tiny.make_tokenizer(_template(picture), extra_special_tokens=_TOKENS)
    tokenizer.add_tokens(["<fake_token_around_image>", "<global-img>"], special_tokens=True)
    folder = families.make(name, folder, tokenizer, **overrides)
    processor = _processor(name, transformers.AutoTokenizer.from_pretrained(folder))
    processor.chat_template = tokenizer.chat_template
    Path(folder, "processor_config.json").write_text(json.dumps(processor.to_dict()))
    return folder, processor


def draw(path, seed, size=(40, 24)):
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)).save(path)
    return str(path)


def rows(folder, pairs=False):
    """Eight rows: some differ only in their picture, some share one, one has two, and one has none."""
    a, b, tall = draw(folder / "a.png", 0), draw(folder / "b.png", 1), draw(folder / "tall.png", 2, (16, 48))
    asked = [
        ("the cat <image> sees", [a]),
        ("the cat <image> sees", [b]),
        ("the cat <image> likes", [a]),
        ("why", []),
        ("<image><image> how", [tall, a]),
        ("<image><image> how", [tall, b]),
        ("<image>red", [tall]),
        ("<image> and <image>", [b, b]),
    ]
    answers = [{"chosen": "yes dog", "rejected": "no"} if pairs else {"completion": "yes dog"} for _ in asked]
    return [{"prompt": text, "images": images} | answer for (text, images), answer in zip(asked, answers, strict=True)]


def prompt_inputs(processor, text, images, answer=None):
    """What the processor makes of a question, and perhaps its answer."""
    first, *rest = ({"type": "text", "text": piece} for piece in text.split("<image>"))
    turns = [{"role": "user", "content": [first, *(part for piece in rest for part in ({"type": "image"}, piece))]}]
    turns += [{"role": "assistant", "content": [{"type": "text", "text": answer}]}] if answer else []
    rendered = processor.tokenizer.apply_chat_template(turns, add_generation_prompt=not answer, tokenize=False)
    pictures = [[Image.open(path) for path in images]] if images else None
    return processor(text=[rendered], images=pictures, return_tensors="pt")


def answer_logprobs(model, processor, row, side="completion"):
    inputs = prompt_inputs(processor, row["prompt"], row["images"], row[side])
    context = prompt_inputs(processor, row["prompt"], row["images"])["input_ids"].shape[1]
    logprobs = model(**inputs, use_cache=False).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, inputs["input_ids"][0, 1:, None])[context - 1 : -1, 0]


@torch.no_grad()
def greedy(model, processor, text, images, tokens):
    inputs = prompt_inputs(processor, text, images)
    ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.tokenizer.decode(ids[ids != processor.tokenizer.eos_token_id])
