"""Rows with pictures, from their files to a merged model."""

import base64
import io
import json
import re
import shutil
from pathlib import Path

import datasets
import pytest
import torch
from PIL import Image
from tokenizers.processors import TemplateProcessing
from transformers import AutoProcessor, AutoTokenizer
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMVisionTransformer

import tunecli
from tests import oracle, stopping, taught, tiny, vision
from tunecli.errors import UserError
from tunecli.models.processor import PictureProcessor
from tunecli.starter import suggestions

command = taught.command
IMAGE, QUESTION = {"type": "image"}, {"type": "text", "text": "how"}
ANSWER = {"role": "assistant", "content": "red"}


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return vision.make("smolvlm", tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture
def model(smolvlm):
    return smolvlm[0]


@pytest.fixture
def check(make_config):
    return lambda *arguments, **keys: tunecli.check(make_config(*arguments, **keys), show=99, quiet=True)


@pytest.fixture
def tower_calls():
    calls = []

    def count(module, *_):
        calls.extend([module] * isinstance(module, SmolVLMVisionTransformer))

    with torch.nn.modules.module.register_module_forward_hook(count):
        yield calls


def chat(*parts, **columns):
    return {"messages": [{"role": "user", "content": list(parts)}, ANSWER], **columns}


def test_every_shape_gives_the_same_tokens(check, tmp_path):
    path = vision.draw(tmp_path / "a b.png", 0)
    encoded = base64.b64encode(Path(path).read_bytes()).decode()
    url = f"data:image/png;base64,{encoded}"
    turns = [{"from": "human", "value": "<image>how"}, {"from": "gpt", "value": "red"}]
    rows = [
        chat(IMAGE, QUESTION, images=["a b.png"]),
        chat(IMAGE | {"text": None, "index": 0}, QUESTION, image=path),
        chat(QUESTION, images=[url]),
        chat(IMAGE | {"image": path}, QUESTION),
        chat(IMAGE | {"path": "a b.png"}, QUESTION, images=["a b.png"]),
        chat(IMAGE | {"url": f"file://{path}"}, QUESTION, images=[]),
        chat({"type": "image_url", "image_url": {"url": url}}, QUESTION),
        chat(IMAGE | {"source": {"type": "base64", "media_type": "image/png", "data": encoded}}, QUESTION),
        chat({"inlineData": {"mimeType": "image/png", "data": encoded}}, QUESTION),
        {"conversations": turns, "images": '["a b.png"]'},
        {"question": "how", "answer": "red", "Image": "a b.png"},
        {"question": "how", "answer": "red", "Image": encoded},
        {"question": "how", "answer": "red", "Image": shutil.copy(path, tmp_path / "no-suffix").name},
        {"instruction": "<image>how", "output": "red", "images": [path]},
    ]
    result = check(rows)
    assert result["duplicates"]["rows"] == len(rows) - 1
    assert result["pictures"] == {"rows": len(rows), "distinct": 1, "tokens": {"min": 20, "median": 20, "max": 20}}
    (sequence,) = result["examples"][0]["sequences"]
    assert sequence["pictures"] == [{"path": path, "width": 40, "height": 24, "tokens": 20}]
    assert sequence["trained"] == ["red<|im_end|>"]
    assert not any("not used" in warning for warning in result["warnings"])


def test_pictures_inside_parquet(check, make_config, tmp_path):
    paths = [vision.draw(tmp_path / f"{seed}.png", seed) for seed in range(2)]
    rows = [{"prompt": "how", "completion": "red", "images": [path]} for path in paths]
    inside = [row | {"images": [Image.open(io.BytesIO(Path(row["images"][0]).read_bytes()))]} for row in rows]
    datasets.Dataset.from_list(inside).to_parquet(tmp_path / "rows.parquet")
    config = make_config(data__train=tmp_path / "rows.parquet")
    assert tiny.step_lines(tunecli.train(config, quiet=True)) == tiny.step_lines(
        tunecli.train(make_config(rows), quiet=True)
    )
    tunecli.predict(config["output"], data=config["data"]["train"], output=tmp_path / "out.csv", max_new_tokens=1)
    assert len(tunecli.predict(config["output"], data=tmp_path / "out.csv", max_new_tokens=1)[1]["images"]) == 1


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (chat(IMAGE, QUESTION, images=["gone.png"]), "gone.png can't be read: No such file"),
        (chat(IMAGE, QUESTION, images=["cut.png"]), "cut.png can't be read"),
        (chat(IMAGE | {"url": "data:image/png;base64,aGVsbG8="}, QUESTION), "it is not a picture"),
        (chat(IMAGE | {"url": "https://example.org/a.png"}, QUESTION), "is an address"),
        (chat(IMAGE, IMAGE, QUESTION, images=["a.png"]), "a place for 2 pictures, and it comes with 1"),
        (chat(IMAGE, QUESTION), "a place for 1 picture, and it comes with 0"),
        ({"prompt": "<image>how", "completion": "red", "images": []}, "a place for 1 picture"),
        ({"prompt": "<image>how", "completion": "red", "images": None}, "a place for 1 picture"),
        (chat(QUESTION, images="gone"), "gone can't be read"),
        ({"prompt": "how", "completion": [IMAGE | {"path": "a.png"}]}, "an answer has a picture"),
    ],
)
def test_a_bad_picture_is_a_bad_row(check, tmp_path, row, reason):
    (tmp_path / "cut.png").write_bytes(Path(vision.draw(tmp_path / "a.png", 0)).read_bytes()[:200])
    rows = [chat(IMAGE, QUESTION, images=["a.png"]), row]
    with pytest.raises(UserError, match=f"line 2: .*{reason}"):
        check(rows)
    assert check(rows, data__bad_rows="skip")["kept"] == 1


def test_a_picture_may_be_the_whole_prompt(check, tmp_path):
    row = {"image": vision.draw(tmp_path / "a.png", 0), "caption": "red"}
    with pytest.raises(UserError, match=r"columns: \{prompt: image, completion: caption\}"):
        check([row])
    named = check([row], data__columns={"prompt": "image", "completion": "caption"})
    empty = check([{"image": "a.png", "prompt": "", "completion": "red"}])
    marked = check([chat(IMAGE, images=["a.png"])])
    assert named["examples"][0]["sequences"] == empty["examples"][0]["sequences"] == marked["examples"][0]["sequences"]


def test_rows_with_and_without_pictures_get_the_bos_that_the_processor_adds(check, model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(folder := shutil.copytree(model, tmp_path / "model"))
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
    tokenizer.save_pretrained(folder)
    examples = check(vision.rows(tmp_path), model=folder)["examples"]
    assert {each["sequences"][0]["text"].partition("user")[0] for each in examples} == {"<|endoftext|><|im_start|>"}


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_typed_placeholder_is_text_beside_rows_with_pictures(train, tmp_path, wrapped):
    rows = [{"prompt": "how", "completion": "an <image> tag", "image": None}, {"prompt": "why", "completion": "red"}]
    rows[1]["image"] = vision.draw(tmp_path / "a.png", 0)
    assert train(rows, data__chat=wrapped)["status"] == "finished"


def test_predict_and_eval_keep_the_column_of_pictures_and_name_a_broken_one(make_config, tmp_path):
    path = vision.draw(tmp_path / "a.png", 0)
    rows = [{"prompt": "how", "completion": "red", "scan": name} for name in ("gone.png", "a.png")]
    run = tunecli.train(make_config(rows[1:], data__columns={"images": "scan"}), quiet=True)["output"]
    data = tiny.write_rows(tmp_path / "asked.jsonl", rows)
    with pytest.raises(UserError, match=r"line 1: .*gone\.png can't be read"):
        tunecli.evaluate(run, data=data, quiet=True)
    broken, sound = tunecli.predict(run, data=data, column="prompt", max_new_tokens=1, quiet=True)
    assert (broken["output"], sound["images"]) == (None, [path])
    assert sound["confidence"]


def test_pictures_that_touch_are_refused_where_they_would_be_read_as_one(check, tmp_path):
    with pytest.raises(UserError, match="line 5: two pictures touch"):
        check(vision.rows(tmp_path), model=vision.make("qwen3_vl", tmp_path / "qwen")[0], data__chat=False)


def test_a_text_model_refuses_pictures_and_no_other_column_called_image(check, model_of, tmp_path):
    rows = [{"prompt": "<image> is a tag", "completion": "yes", "image": "ubuntu:24.04"}]
    assert "<image> is a tag" in check(rows, model=model_of("llama"))["examples"][0]["sequences"][0]["text"]
    rows = [{"prompt": "how", "completion": "red", "image": vision.draw(tmp_path / "a.png", 0)}]
    with pytest.raises(UserError, match=r"line 1: it has a picture, and the model takes only text.*`images: none`"):
        check(rows, model=model_of("llama"))
    assert check(rows, model=model_of("llama"), data__columns={"images": "none"})["kept"] == 1


def test_text_rows_load_no_processor(train, monkeypatch):
    monkeypatch.setattr(PictureProcessor, "__init__", None)
    assert train([{"prompt": "<image> is a tag", "completion": "yes"}])["status"] == "finished"


def test_no_picture_is_cut_in_half(check, tmp_path):
    turns = [{"role": "user", "content": "<image>"}, ANSWER] * 2
    row = {"messages": turns, "images": [vision.draw(tmp_path / "a.png", 0)] * 2}
    (whole,) = check([row])["examples"][0]["sequences"]
    (cut,) = check([row], data__max_length=whole["tokens"] - 20)["examples"][0]["sequences"]
    assert (len(whole["pictures"]), len(cut["pictures"])) == (2, 1)
    assert cut["text"].endswith("red<|im_end|>")


def test_a_changed_picture_is_read_again(make_config, tmp_path):
    config = make_config([chat(IMAGE, QUESTION, images=[name]) for name in ("a.png", "b.png")], data__bad_rows="skip")
    vision.draw(tmp_path / "a.png", 0)
    assert tunecli.check(config, quiet=True)["kept"] == 1
    for seed, distinct in [(0, 1), (1, 2)]:
        vision.draw(tmp_path / "b.png", seed)
        result = tunecli.check(config, quiet=True)
        assert (result["kept"], result["pictures"]["distinct"]) == (2, distinct)


@pytest.mark.parametrize(("method", "parts"), [("orpo", "frozen"), ("dpo", "projector")])
def test_a_frozen_tower_sees_each_picture_once(train, tower_calls, tmp_path, method, parts):
    train(vision.rows(tmp_path, pairs=True), method, train__epochs=2, adapter__vision=parts)
    assert len(tower_calls) == 3


def test_a_full_cache_changes_only_the_work(train, tower_calls, tmp_path):
    rows, notices = vision.rows(tmp_path), tiny.Notices()
    small = train(rows, train__epochs=2, train__picture_cache_gb=6e-6, listeners=[notices])
    assert len(tower_calls) > 3
    assert notices.mention("The picture cache is full, with 1 ")
    stopping.assert_same_run(small["output"], train(rows, train__epochs=2)["output"])


def test_kto_and_every_weight(train, tmp_path):
    rows = [row | {"label": index % 2 == 0} for index, row in enumerate(vision.rows(tmp_path))]
    run = train(rows, "kto", adapter__type="full", adapter__vision="tower")
    assert tunecli.predict(run["output"], "how", images=tmp_path / "a.png", max_new_tokens=1, quiet=True)


def test_a_stopped_run_resumes_to_the_same_bits_unless_a_picture_has_changed(make_config, tmp_path):
    stopped, straight = (make_config(vision.rows(tmp_path), train__epochs=2) for _ in range(2))
    stopping.stop_at(stopped, 3)
    vision.draw(tmp_path / "a.png", 7)
    with pytest.raises(UserError, match="data"):
        stopping.resume(stopped)
    vision.draw(tmp_path / "a.png", 0)
    stopping.assert_same_run(stopping.resume(stopped)["output"], tunecli.train(straight, quiet=True)["output"])


def test_init_picks_a_vision_model(model, tmp_path, monkeypatch):
    monkeypatch.setattr(suggestions, "_VISION_MODEL", str(model))
    tunecli.init(tiny.write_rows(tmp_path / "rows.jsonl", vision.rows(tmp_path)), output=tmp_path / "tune.yaml")
    assert tunecli.check(tmp_path / "tune.yaml", quiet=True)["pictures"]["distinct"] == 3
    captions = tiny.write_rows(tmp_path / "captions.jsonl", [{"image": "a.png", "text": "red"}])
    tunecli.init(captions, output=tmp_path / "captions.yaml")
    assert tunecli.check(tmp_path / "captions.yaml", quiet=True)["pictures"]["distinct"] == 1


def test_the_whole_path(command, train, tmp_path):
    base, _ = vision.make("llava", tmp_path / "base")
    colours = {name: str(tmp_path / f"{name}.png") for name in ("red", "green")}
    for name, path in colours.items():
        Image.new("RGB", (30, 20), name).save(path)
    rows = [{"prompt": "how", "completion": name, "image": path} for name, path in colours.items()]
    held_out = tiny.write_rows(tmp_path / "held-out.jsonl", rows)
    settings = {"train__max_steps": 40, "train__learning_rate": 0.01, "adapter__vision": "projector"}
    run = train(rows, model=base, data__eval=held_out, **settings)["output"]

    assert command("predict", run, "how", "--image", colours["green"])[:2] == (0, "green\n")
    typed = f"how\n/clear\n/image gone.png\n/image {colours['green']}\nhow\n"
    status, out, err = command("chat", run, "--image", colours["red"], "--temperature", 0, stdin=typed)
    assert (status, out) == (0, "red\ngreen\n")
    assert "gone.png does not exist" in err

    result = tunecli.evaluate(run, generate=True, output=tmp_path / "rows.json", quiet=True)
    assert result["metrics"]["exact_match"]["tuned"] == 1
    first = json.loads((tmp_path / "rows.json").read_text())[0]
    assert (first["input"], first["images"]) == ("<image>how", [colours["red"]])
    tunecli.write_report(run, output=tmp_path / "report.html", quiet=True)
    assert len(re.findall('<img class="thumbnail" src="data:image/jpeg', (tmp_path / "report.html").read_text())) == 2

    merged = tunecli.merge_adapter(run, tmp_path / "merged", quiet=True)
    assert merged["tuning"]["kept"] == pytest.approx(1, abs=0.02)
    processor = AutoProcessor.from_pretrained(merged["output"], backend="pil")
    whole = oracle.load_base(merged["output"])
    assert [vision.greedy(whole, processor, "<image>how", [path], 8) for path in colours.values()] == list(colours)


def test_a_size_limit_holds_in_the_merged_model_too(train, check, tmp_path):
    rows = vision.rows(tmp_path)
    run = train(rows, model__max_image_size=32)
    merged = tunecli.merge_adapter(run["output"], tmp_path / "merged", quiet=True)["output"]
    assert check(rows)["pictures"]["tokens"]["max"] == 20
    assert check(rows, model=merged)["pictures"]["tokens"]["max"] == 4
    with pytest.raises(UserError, match=r"model\.max_image_size has no effect"):
        check(rows, model=vision.make("gemma3", tmp_path / "gemma")[0], model__max_image_size=32)
