"""ONNX files, run in onnxruntime on inputs that the tokenizer or the image processor made."""

import json

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scipy.special import softmax
from transformers import AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import tunecli
from tests import tiny_tasks

TEXTS = ["red", "green big house by the river", "a cat", "no no no", "why " * 20]


@pytest.mark.parametrize(
    ("architecture", "method"),
    [("bert", "classify"), ("llama", "classify"), ("sentences", "embed"), ("vit", "classify-image")],
)
@pytest.mark.slow
def test_it_gives_what_predict_gives(train, model_of, tmp_path, architecture, method):
    data = {"data__train": tiny_tasks.write_pictures(tmp_path / "pictures", 5)} if method == "classify-image" else {}
    run = train(None, method, model=model_of(architecture), train__learning_rate=0.003, **data)["output"]
    result = tunecli.export_model(run, path := tmp_path / "model.onnx", format="onnx", quiet=True)
    assert (result["tuning"]["kept"], result["tuning"]["measured_on"]) == (pytest.approx(1, abs=1e-3), "training rows")
    if data:
        given = [str(each) for each in tmp_path.rglob("*.png")]
        processor = AutoImageProcessor.from_pretrained(run, backend="pil")
        inputs = processor(images=list(map(Image.open, given)), return_tensors="np")
    else:
        given, inputs = TEXTS, AutoTokenizer.from_pretrained(run)(TEXTS, padding=True, return_tensors="np")
    session, results = onnxruntime.InferenceSession(path), tunecli.predict(run, given, quiet=True)
    (outputs,) = session.run(None, dict(inputs))
    expected = [row["output"] for row in results]
    if method != "embed":
        labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
        outputs, expected = softmax(outputs, -1), [[row["probabilities"][label] for label in labels] for row in results]
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    with pytest.raises(tunecli.UserError, match="pass --overwrite"):
        tunecli.export_model(run, path, format="onnx", quiet=True)


def test_a_language_model_is_sent_to_gguf(model, tmp_path):
    with pytest.raises(tunecli.UserError, match="--format gguf"):
        tunecli.export_model(model, tmp_path / "model.onnx", format="onnx", quiet=True)
