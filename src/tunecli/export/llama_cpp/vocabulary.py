"""Translates a tokenizer into llama.cpp's terms. It is read as transformers loaded it, which is how it was trained."""

import json
import re
from collections.abc import Sequence
from typing import Any

from gguf import TokenType

from tunecli.export.llama_cpp.architecture import Unsupported

_SPACE = "\u2581"
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_O200K = _TEKKEN.replace("+|[^", f"+{_ENDINGS}?|[^", 1).replace(r"*|\p{N}|", rf"*{_ENDINGS}?|\p{{N}}{{1,3}}|")
_QWEN35 = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}|" + _REST.replace(r"\p{L}", r"\p{L}\p{M}")
# llama.cpp knows ways to split text by name. The key: whether a word in the vocabulary skips merging; the patterns.
_SPLITTERS: dict[tuple[Any, ...], str] = {
    (False, _GPT2): "gpt-2",
    (False, r"\p{N}", _GPT2): "smollm",
    (False, rf"{_WORDS}|\p{{N}}|{_REST}"): "qwen2",
    (False, rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}"): "dbrx",
    (True, rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}"): "llama-bpe",
    (False, _QWEN35): "qwen35",
    (False, _O200K): "gpt-4o",
    (True, _TEKKEN): "tekken",
    (False, _TEKKEN): "tekken",  # as some of transformers' conversions leave it
}


class GgufVocabulary:
    def __init__(self, tokenizer: Any, stop_ids: Sequence[int], prompt: Sequence[int]) -> None:
        """`prompt` is a sample in the trained format. It settles what llama.cpp is to put before a text."""
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
        self._model, self._added = definition["model"], {token["id"]: token for token in definition["added_tokens"]}
        if self._model["type"] != "BPE":
            raise Unsupported(f"{self._model['type']} tokenizers")
        self._merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in self._model["merges"]]
        steps = [*_flatten(definition["normalizer"]), *_flatten(definition["pre_tokenizer"])]
        self._splitter = self._find_splitter(steps) if any(step["type"] == "ByteLevel" for step in steps) else None
        if not self._splitter:
            self._check_sentencepiece(steps)
        bos = tokenizer.bos_token_id
        self.adds_bos = bos is not None and tokenizer.encode("a")[0] == bos == prompt[0]

    def describe(self, writer: Any, rows: int, *, is_templated: bool) -> None:
        """Adds the tokenizer to the header. `rows` is the embeddings' count, which may exceed the tokenizer's."""
        tokenizer = self._tokenizer
        texts = {number: text for text, number in self._model["vocab"].items()}
        texts |= {number: token["content"] for number, token in self._added.items()}
        if max(texts) >= rows:
            raise Unsupported(f"a tokenizer of {max(texts) + 1:,} tokens on a model of {rows:,}")
        tokens = [texts.get(number, f"[PAD{number}]") for number in range(rows)]
        writer.add_tokenizer_model("gpt2" if self._splitter else "llama")
        writer.add_tokenizer_pre(self._splitter or "default")
        writer.add_token_list(tokens)
        writer.add_token_types([self._type(number, texts.get(number)) for number in range(rows)])
        if self._splitter:
            writer.add_token_merges([" ".join(pair) for pair in self._merges])
        else:
            # llama.cpp joins the pair whose result scores highest, so an earlier merge gets a higher score.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self._merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(self._merges))) for token in tokens])
            writer.add_add_space_prefix(self._adds_space(is_templated))
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        # EOS stays the tokenizer's, since templates print it. Generation ends at any of the three.
        stops = [number for number in dict.fromkeys([tokenizer.eos_token_id, *self._stop_ids]) if number is not None]
        named = {"bos": tokenizer.bos_token_id, "unk": tokenizer.unk_token_id, "pad": tokenizer.pad_token_id}
        for role, number in (named | dict(zip(("eos", "eot", "eom"), stops, strict=False))).items():
            if number is not None:
                getattr(writer, f"add_{role}_token_id")(number)

    def title(self, name: str) -> str:
        """Returns the name for the header, by which llama.cpp decides whether tokens strip spaces as Phi-3's do."""
        name = re.sub("(?i)(phi)-?3", r"\1_3", name)
        has_all = {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= self._tokenizer.get_vocab().keys()  # or it fails to load
        return f"{name} (Phi-3)" if has_all and any(token["rstrip"] for token in self._added.values()) else name

    def _type(self, number: int, text: str | None) -> Any:
        if text is None:
            return TokenType.UNUSED
        if not self._splitter and _BYTE.fullmatch(text):
            return TokenType.BYTE
        if number not in self._added:
            return TokenType.NORMAL
        is_control = self._added[number]["special"] or number in self._stop_ids
        if not is_control and _SPACE in text and text in self._model["vocab"]:  # Gemma's runs of spaces
            return TokenType.NORMAL
        return TokenType.CONTROL if is_control else TokenType.USER_DEFINED

    def _adds_space(self, is_templated: bool) -> bool:
        """llama.cpp puts a space before every run of text or before none; some tokenizers, before the first only.

        A template's text follows control tokens, so that case decides for it.
        """
        before = (self._tokenizer.eos_token or "") if is_templated else ""
        return any(token.startswith(_SPACE) for token in self._tokenizer.tokenize(f"{before}a"))

    def _find_splitter(self, steps: list[dict[str, Any]]) -> str:
        patterns = []
        for step in steps:
            match step:
                case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
                    patterns += [_GPT2] * splits
                case {"type": "Digits", "individual_digits": True}:
                    patterns.append(r"\p{N}")
                case {"type": "Split", "pattern": {"Regex": pattern}} if _keeps_matches(step):
                    patterns.append(pattern)
                case {"type": kind} if kind != "NFC":
                    raise Unsupported(f"this tokenizer's {kind} step")
        if not (name := _SPLITTERS.get((bool(self._model.get("ignore_merges")), *patterns))):
            raise Unsupported("the way in which this tokenizer splits text")
        return name

    def _check_sentencepiece(self, steps: list[dict[str, Any]]) -> None:
        if not self._model.get("byte_fallback") or sum(map(bool, map(_BYTE.fullmatch, self._model["vocab"]))) < 256:
            raise Unsupported("a tokenizer that can't spell every byte")
        # Gemma splits at spaces, when none are left.
        if [step.get("pattern") for step in steps] == [{"String": " "}] * 2 and steps[0]["type"] == "Replace":
            steps = steps[:1]
        if other := [step["type"] for step in steps if step["type"] not in ("Metaspace", "Prepend", "Replace")]:
            raise Unsupported(f"this tokenizer's {other[0]} step")


def _keeps_matches(split: dict[str, Any]) -> bool:
    return (split["behavior"], split["invert"]) in (("Isolated", False), ("Removed", True))


def _flatten(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        return [
            inner for part in step.get("normalizers") or step.get("pretokenizers") or () for inner in _flatten(part)
        ]
    return [step] if step else []
