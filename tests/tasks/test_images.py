"""`classify-image`, against plain transformers, on pictures as people have them."""

import csv

import numpy as np
import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoConfig, AutoModel, AutoModelForImageClassification
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import tunecli
from tests import oracle, tiny, tiny_tasks
from tests.stopping import assert_same_run, resume, stop_at
from tunecli.data.tokenize.pictures import open_picture


@pytest.fixture
def pictures(tmp_path):
    return tiny_tasks.write_pictures(tmp_path / "pictures", 8)


@pytest.fixture
def configure(make_config, model_of, pictures):
    def make(architecture="vit", **keys):
        return make_config(None, "classify-image", model=model_of(architecture), **{"data__train": pictures} | keys)

    return make


def plain_logits(model, folder, paths):
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    return model(**processor(images=[Image.open(path) for path in paths], return_tensors="pt")).logits


@pytest.mark.parametrize("architecture", tiny_tasks.VISION)
def test_steps_equal_plain_transformers_and_the_merge_agrees(configure, model_of, pictures, tmp_path, architecture):
    base, paths = model_of(architecture), sorted(pictures.rglob("*.png"))
    start = tunecli.train(configure(architecture, train__learning_rate=0.001), quiet=True)["output"]
    model = AutoModelForImageClassification.from_pretrained(base, num_labels=2)
    model = PeftModel.from_pretrained(model, start, is_trainable=True).eval()

    def loss_of(batch):
        labels = torch.tensor([int(path.parent.name == "red") for path in batch])
        return torch.nn.functional.cross_entropy(plain_logits(model, base, batch), labels)

    expected = oracle.descend(model, [paths[:4], paths[4:]], loss_of)
    for budget in (1, "auto"):
        keys = {"adapter__from": start, "train__head_learning_rate": 0.05, "train__micro_batch_tokens": budget}
        run = tunecli.train(configure(architecture, **tiny.PLAIN_SGD, **keys), quiet=True)
        assert tiny.losses_and_norms(run) == pytest.approx(expected, rel=2e-4)
    assert run["fast_paths"] == ["batching", "fused layers"]

    tunecli.merge_adapter(run["output"], tmp_path / "merged", quiet=True)
    merged = AutoModelForImageClassification.from_pretrained(tmp_path / "merged")
    confidences, classes = plain_logits(merged, tmp_path / "merged", paths).softmax(-1).max(-1)
    results = tunecli.predict(run["output"], data=pictures, quiet=True)
    assert [row["output"] for row in results] == [merged.config.id2label[number] for number in classes.tolist()]
    assert [row["confidence"] for row in results] == pytest.approx(confidences.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", ["qlora", "head", "full"])
def test_it_learns_from_split_folders(configure, tmp_path, kind):
    for seed, split in enumerate(("train", "test")):
        tiny_tasks.write_pictures(tmp_path / "set" / split, 12, seed)
    data = {"data__train": tmp_path / "set", "data__eval": tmp_path / "set"}
    run = tunecli.train(configure(adapter__type=kind, train__learning_rate=0.002, train__epochs=3, **data), quiet=True)
    result = tunecli.evaluate(run["output"], quiet=True)
    assert (result["metrics"]["accuracy"]["tuned"], result["examples"], result["trained_rows"]) == (1, 12, 0)
    tunecli.write_report(run["output"], output=tmp_path / "report.html", quiet=True)
    assert "accuracy" in (tmp_path / "report.html").read_text()


def test_augmentation_changes_training_only_and_resumes_exactly(configure, pictures):
    keys = {"train__epochs": 2, "data__eval": pictures}
    whole, stopped = (configure(method__augment=["crop", "flip", "colour"], **keys) for _ in range(2))
    stop_at(stopped, 3)
    run, plain = tunecli.train(whole, quiet=True), tunecli.train(configure(**keys), quiet=True)
    assert_same_run(run["output"], resume(stopped)["output"])
    assert run["eval_before"] == plain["eval_before"]
    assert run["eval_after"] != plain["eval_after"]


@pytest.mark.parametrize(("mode", "suffix"), [("L", "png"), ("RGBA", "png"), ("P", "gif"), ("CMYK", "jpg")])
def test_every_mode_opens_as_it_looks(tmp_path, mode, suffix):
    Image.new("RGB", (4, 4), (102, 102, 102)).convert(mode).save(path := tmp_path / f"grey.{suffix}")
    assert np.abs(np.asarray(open_picture(str(path))).astype(int) - 102).max() <= 2


def test_transparency_depth_and_rotation(tmp_path):
    Image.new("RGBA", (4, 2), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    assert open_picture(str(tmp_path / "clear.png")).getpixel((0, 0)) == (255, 255, 255)
    Image.fromarray(np.full((2, 2), 0x8000, np.uint16)).save(tmp_path / "deep.png")
    assert open_picture(str(tmp_path / "deep.png")).getpixel((0, 0)) == (128, 128, 128)
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (4, 2)).save(tmp_path / "turned.jpg", exif=exif)
    assert open_picture(str(tmp_path / "turned.jpg")).size == (2, 4)


def test_stray_files_are_ignored_and_a_broken_picture_is_named(configure, pictures):
    for name in (".DS_Store", "red/._00.png", "red/Thumbs.db", "red/notes.txt", "README.md"):
        (pictures / name).write_bytes(b"\0stray")
    assert tunecli.check(configure(), quiet=True)["labels"] == {"green": 4, "red": 4}
    (pictures / "red/00.png").write_bytes((pictures / "red/00.png").read_bytes()[:200])
    with pytest.raises(tunecli.UserError, match=r"red/00\.png can't be read"):
        tunecli.check(configure(), quiet=True)
    assert tunecli.check(configure(data__bad_rows="skip"), quiet=True)["kept"] == 7


def test_a_table_of_paths_equals_its_folder(configure, pictures, model_of, tmp_path):
    with (tmp_path / "table.csv").open("w", newline="") as file:
        rows = [(path.relative_to(tmp_path), path.parent.name) for path in sorted(pictures.rglob("*.png"))]
        csv.writer(file).writerows([("path", "class"), *rows])
    runs = [tunecli.train(configure(data__train=data), quiet=True) for data in (pictures, tmp_path / "table.csv")]
    assert_same_run(runs[0]["output"], runs[1]["output"])
    for data in (pictures, tmp_path / "table.csv"):
        tunecli.init(data, model=str(model_of("vit")), output=tmp_path / "tune.yaml", overwrite=True, quiet=True)
        assert tunecli.check(tmp_path / "tune.yaml", quiet=True)["labels"] == {"green": 4, "red": 4}


def test_a_model_without_linear_layers_trains_its_head(make_config, pictures, tmp_path):
    shape = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
    AutoModel.from_config(AutoConfig.for_model("resnet", **shape)).save_pretrained(tmp_path / "resnet")
    tiny_tasks.VISION["vit"](size={"height": 16, "width": 16}).save_pretrained(tmp_path / "resnet")
    config = make_config(None, "classify-image", model=tmp_path / "resnet", data__train=pictures)
    with pytest.raises(tunecli.UserError, match="no linear layers"):
        tunecli.train(config, quiet=True)
    assert tunecli.train(config, overrides=["adapter=head"], quiet=True)["status"] == "finished"


def test_only_a_model_that_takes_any_size_gets_another(configure):
    assert tunecli.train(configure("dinov2", method__image_size=8), quiet=True)["tokens"] == 8 * 5
    with pytest.raises(tunecli.UserError, match="takes only 16 pixels"):
        tunecli.check(configure(method__image_size=8), quiet=True)
