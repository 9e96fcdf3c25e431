import random
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from transformers import LlamaConfig

import tunecli
from tests import oracle, tiny
from tunecli.models import devices
from tunecli.scoring.token_scorer import TokenScorer
from tunecli.training import plan

GIB = 2**30
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


def resolved(run):
    return yaml.safe_load(Path(run["output"], "config.yaml").read_text())["train"]


@pytest.fixture
def with_free(monkeypatch):
    return lambda count: monkeypatch.setattr(plan, "free_memory", lambda device: int(count))


@pytest.mark.parametrize(("free", "advice"), [(12, "qlora"), (3, "smaller model"), (18.9, "data.max_length")])
def test_a_model_that_cannot_fit_is_refused_before_loading(make_config, tmp_path, with_free, free, advice):
    LlamaConfig(**LLAMA_8B).save_pretrained(tmp_path / "8b")  # and no weights
    tiny.make_tokenizer().save_pretrained(tmp_path / "8b")
    with_free(free * GIB)
    config = make_config([{"text": "big " * 2000}], model=tmp_path / "8b", train__precision="bf16")
    with pytest.raises(tunecli.UserError, match=advice):
        tunecli.train(config)
    assert not Path(config["output"]).exists()


def test_auto_follows_the_free_memory(make_config, with_free):
    config, plans = make_config([{"text": f"{index} " + "big " * 400} for index in range(4)]), []

    def plan_with_ever_less():
        for megabytes in range(316, 0, -1):
            with_free(megabytes * 2**20)
            memory = tunecli.check(config, quiet=True)["memory"]
            assert memory["estimated_bytes"] < megabytes * 2**20
            plans.append((memory["micro_batch_tokens"] < 768, memory["activation_checkpointing"]))

    with pytest.raises(tunecli.UserError, match="This run needs about"):
        plan_with_ever_less()
    assert list(dict.fromkeys(plans)) == [(False, False), (True, False), (True, True)]


def test_a_long_shared_prompt_is_computed_once_a_step(train, tmp_path):
    base = tiny.make_model(tmp_path / "base", max_position_embeddings=2048)
    run = train(tiny.answer_rows(8), model=base, data__system="big " * 1200, train__batch_size=8)
    assert run["tokens"] > 8 * 1200
    assert run["computed_tokens"] < 1200 + 8 * 50


def test_micro_batches_keep_the_rows_that_share_together(train):
    systems = [{"role": "system", "content": f"{word} " * 100} for word in ("cat", "dog")]
    rows = [
        {"prompt": [systems[index % 2], {"role": "user", "content": str(index)}], "completion": "yes"}
        for index in range(8)
    ]
    assert train(rows, train__batch_size=8, train__micro_batch_tokens=180)["computed_tokens"] < 2 * 180


@pytest.mark.parametrize("room", [70, 0])
def test_out_of_memory_retries_the_step_with_the_same_result(train, model, tmp_path, monkeypatch, room):
    keys = tiny.PLAIN_SGD | {"adapter__from": oracle.make_adapter(model, tmp_path / "start")}
    roomy, forward, passes = train(**keys), TokenScorer.forward, []

    def cramped(scorer, sequences):
        passes.append(len(sequences))
        if len(passes) == 3 or (sum(map(len, sequences)) > room and not scorer.checkpoints_activations):
            raise torch.OutOfMemoryError
        return forward(scorer, sequences)

    monkeypatch.setattr(TokenScorer, "forward", cramped)
    tight = train(**keys)
    assert any("Memory ran out" in warning for warning in tight["warnings"])
    folders = (keys["adapter__from"], roomy["output"], tight["output"])
    assert oracle.update_error(*map(oracle.saved_tensors, folders)) < 1e-4


@pytest.mark.parametrize(
    ("folder", "files"),
    [
        ("jobs", {"memory.max": "900", "memory.current": "500", "memory.stat": "inactive_file 200"}),
        ("memory", {"memory.limit_in_bytes": "900", "memory.usage_in_bytes": "300", "memory.stat": "cache 0"}),
    ],
)
def test_a_containers_limit_is_read(tmp_path, folder, files):
    (tmp_path / folder).mkdir()
    for name, content in files.items():
        (tmp_path / folder / name).write_text(content)
    (tmp_path / "cgroup").write_text("0::/jobs/mine\n")
    assert devices.cgroup_free_bytes(tmp_path, tmp_path / "cgroup") == [600]


def test_a_cpu_without_bf16_instructions_gets_fp32():
    assert devices.cpu_precision({"avx512_f": True, "avx512_bf16": False}) == "fp32"


def test_memory_stays_flat_over_hundreds_of_steps_of_varying_length(train):
    class Resident(list):
        def on_step_end(self, event):
            self.append(psutil.Process().memory_info().rss)

    rng, sizes = random.Random(0), Resident()
    rows = [{"text": tiny.sentence(rng, 1, 200)} for _ in range(800)]
    train(rows, data__eval="none", train__batch_size=2, train__precision="auto", listeners=[sizes])
    assert max(sizes[300:]) - max(sizes[:200]) < 15 * 2**20
