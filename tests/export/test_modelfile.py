"""The Modelfile's Go template against the Jinja one that it was rebuilt from."""

from pathlib import Path

import pytest
import trl

from tests import tiny
from tunecli.export.llama_cpp.modelfile import Layout, find_layout, modelfile_text

TEMPLATES = Path(trl.__file__).parent / "chat_templates"


def renderer(template):
    tokenizer = tiny.make_tokenizer(template, bos_token="<|endoftext|>")
    return lambda turns: tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize("name", ["llama3", "qwen2_5", "qwen3"])
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_the_layout_rebuilds_a_conversation(name, system):
    render = renderer((TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8"))
    layout, is_exact = find_layout(render)
    turns = [("system", system)] * bool(system) + [("user", "Why?"), ("assistant", "Because."), ("user", "How?")]
    start = layout.before_system + system + layout.after_system if system else layout.opening
    rebuilt = f"{start}Why?{layout.before_answer}Because.{layout.after_answer}How?{layout.closing}"
    assert rebuilt == render([{"role": role, "content": text} for role, text in turns])
    assert is_exact


def test_a_template_that_numbers_its_turns_is_known_to_differ():
    layout, is_exact = find_layout(
        renderer("{% for turn in messages %}{{ loop.index }}. {{ turn.content }}{% endfor %}")
    )
    assert (layout.opening, is_exact) == ("1. ", False)


def test_quotes_and_braces_in_a_system_prompt_stay_text():
    text = modelfile_text("model.gguf", Layout(), 'Use {{ this }} and """\nthat"""', [], "")
    assert text.count('"""') == 2
    assert r'Use {{ "{" }}{ this }} and {{ "\x22\x22\x22" }}' in text
