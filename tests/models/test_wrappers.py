"""Checkpoints that hold towers beside their language model."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from tests import oracle, tiny
from tests.stopping import resume, stop_at
from tunecli.config.schema import AdapterSettings, ModelSettings
from tunecli.errors import UserError
from tunecli.models.adapters import add_adapter, load_adapter
from tunecli.models.weights import build_skeleton, load_weights
from tunecli.tasks.loading import open_model

CPU = torch.device("cpu")
ROWS = tiny.answer_rows(4)


def opened(folder, **fields):
    return replace(open_model(ModelSettings(name=str(folder))), **fields)


def towers_in(names):
    return {tower for tower in ("vision_tower", "audio_tower", "visual") if any(tower in name for name in names)}


@pytest.mark.parametrize(("pictures", "expected"), [(False, set()), (True, {"vision_tower"})])
def test_only_the_towers_that_the_rows_need_are_loaded(family_of, pictures, expected):
    base = opened(family_of("gemma4"), uses_pictures=pictures)
    assert towers_in(load_weights(base, torch.float32, CPU).state_dict()) == expected
    assert towers_in(build_skeleton(base).state_dict()) == expected
    assert towers_in(build_skeleton(base, whole=True).state_dict()) == {"vision_tower", "audio_tower"}


@pytest.mark.parametrize("kind", ["lora", "full"])
@pytest.mark.parametrize("vision", ["frozen", "projector", "tower"])
@pytest.mark.parametrize(
    ("name", "projector", "tower"),
    [
        ("qwen3_vl", "merger", "visual.blocks"),
        ("gemma4", "embed_vision", "vision_tower"),
        ("smolvlm", "connector", "vision_model"),
    ],
)
def test_what_trains_with_pictures(family_of, name, projector, tower, vision, kind):
    skeleton = build_skeleton(opened(family_of(name), uses_pictures=True), whole=True)
    in_projector = sum(each.numel() for key, each in skeleton.named_parameters() if projector in key)
    model = add_adapter(skeleton, AdapterSettings(type=kind, vision=vision), "CAUSAL_LM")
    trained = {key: each.numel() for key, each in model.named_parameters() if each.requires_grad}
    assert sum(size for key, size in trained.items() if projector in key) == in_projector * (vision != "frozen")
    assert any(tower in key for key in trained) == (vision == "tower")
    assert not any("audio" in key for key in trained)


def test_qlora_spares_a_projector_only_if_it_trains(family_of):
    def quantised(model):
        return {name for name, module in model.named_modules() if type(module).__name__ == "Linear4bit"}

    stock, base = quantised(oracle.load_base(family_of("llava"), 4)), opened(family_of("llava"), uses_pictures=True)
    assert quantised(load_weights(base, torch.float32, CPU, 4)) == stock
    base = replace(base, trained_names={"model.multi_modal_projector.linear_1.weight"})
    assert stock - quantised(load_weights(base, torch.float32, CPU, 4)) == {
        "model.multi_modal_projector.linear_1",
        "model.multi_modal_projector.linear_2",
    }


def test_short_names_reach_the_language_model_and_a_tower_is_named(train, family_of):
    base, notices = family_of("gemma3"), tiny.Notices()
    keys = {"adapter__targets": ["q_proj", "encoder.layers.1.mlp.fc1"], "adapter__full_modules": ["norm"]}
    run = train(ROWS, model=base, listeners=[notices], **keys)["output"]
    in_tower = {name for name in oracle.saved_tensors(run) if "vision" in name}
    assert len(in_tower) == 2 and all("layers.1.mlp.fc1" in name for name in in_tower)
    assert notices.mention("learns nothing from text")
    oracle.load_tuned(base, run)
    assert "AutoModelForImageTextToText" in Path(run, "README.md").read_text()


def stock_adapter(model, folder, **options):
    adapted = get_peft_model(model, LoraConfig(r=4, task_type="CAUSAL_LM", init_lora_weights=False, **options))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


def test_a_stock_adapter_with_a_tower_continues_and_keeps_it(train, family_of, tmp_path):
    base, start = family_of("gemma3"), tmp_path / "start"
    stock_adapter(oracle.load_base(base), start, target_modules="all-linear")
    run = train(ROWS, model=base, adapter__from=start, **tiny.PLAIN_SGD)
    _, expected = oracle.train(base, ROWS, "sft", adapter=start)
    assert towers_in(expected)
    assert oracle.update_error(oracle.saved_tensors(start), expected, oracle.saved_tensors(run["output"])) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5", "llama4"])
def test_an_adapter_of_the_text_only_class_gives_the_same_logits(family_of, tmp_path, name):
    text_only = AutoModelForCausalLM.from_pretrained(family_of(name))
    options = {"target_modules": r"model\.layers\..*(q_proj|down_proj)", "modules_to_save": ["model.norm", "lm_head"]}
    stock = stock_adapter(text_only, tmp_path, rank_pattern={"model.layers.1.self_attn.q_proj": 2}, **options)
    ours = load_adapter(load_weights(opened(family_of(name)), torch.float32, CPU, whole=True), tmp_path)
    ids = torch.arange(5, 15)[None]
    torch.testing.assert_close(ours(input_ids=ids).logits, stock(input_ids=ids).logits)


def test_a_run_that_stopped_as_the_text_only_class_resumes(make_config, family_of, monkeypatch):
    whole, stopped = (make_config(ROWS, model=family_of("qwen3_5"), train__batch_size=2) for _ in range(2))
    with monkeypatch.context() as earlier:
        earlier.setattr("tunecli.tasks.generate.model.generating_class", lambda _: AutoModelForCausalLM)
        expected = oracle.saved_tensors(resume(whole)["output"])
        stop_at(stopped, 1)
    actual = oracle.saved_tensors(resume(stopped)["output"])
    renamed = {key.replace(".layers.", ".language_model.layers."): tensor for key, tensor in expected.items()}
    torch.testing.assert_close(actual, renamed)


def test_added_tokens_start_the_same_in_every_table(family_of):
    base = open_model(ModelSettings(name=str(family_of("gemma4")), add_tokens=["<new>"]))
    text = load_weights(base, torch.float32, CPU).get_decoder()
    for table in (text.embed_tokens.weight, text.embed_tokens_per_layer.weight):
        assert len(table) == len(base.tokenizer)
        torch.testing.assert_close(table[-1], table[:-1].mean(0))


def test_other_tasks_work_or_say_that_they_cannot(train, family_of):
    run = train(tiny.label_rows(4), "classify", model=family_of("gemma3"))["output"]
    assert not towers_in(oracle.saved_tensors(run))
    for method in ("classify", "embed"):
        with pytest.raises(UserError, match="transformers has no class of it for this method"):
            train(method=method, model=family_of("llama4"))


def test_a_wrapper_that_needs_a_picture_for_every_pass_is_refused(tmp_path):
    AutoConfig.for_model("blip-2").save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="needs a causal language model"):
        opened(tmp_path).check_supported()
