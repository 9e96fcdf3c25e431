"""Real processes over gloo on loopback. Each group trains many configs."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
import yaml
from torch.distributed import TCPStore

import tunecli
from tests import oracle, rewarding, tiny, tiny_tasks
from tests.processes import Python
from tests.stopping import checkpoints_of, record_of, resume, stop_at

pytestmark = pytest.mark.slow
WORKER = """
import faulthandler, json, sys, tunecli
for config in json.load(open(sys.argv[1])):
    faulthandler.dump_traceback_later(300, exit=True)  # for each run, so that a hang fails and a slow machine doesn't
    print("training", config["output"], file=sys.stderr)
    tunecli.train(config, resume=True, quiet=True)
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@contextmanager
def running(processes):
    with ExitStack() as stack:
        yield [stack.enter_context(process) for process in processes]


@contextmanager
def group(size, *arguments):
    """Without a launcher, which would itself end the others when one has ended."""
    # As torchrun does, hold the port from the start: one that is only found free may be taken while they import.
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    shared["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    with running(Python(*arguments, **shared, RANK=str(rank)) for rank in range(size)) as processes:
        yield processes


def outputs_of(processes, status=0, timeout=400):
    with ThreadPoolExecutor(len(processes)) as readers:  # or one with a full pipe would hold up the others
        outputs = list(readers.map(lambda process: process.communicate(timeout=timeout), processes))
    assert [process.returncode for process in processes] == [status] * len(processes), [err for _, err in outputs]
    return outputs


def alone(config):
    return tunecli.train(config, overrides=[f"output={config['output']}-alone"], quiet=True)["output"]


def assert_equal_up_to_rounding(first, second):
    torch.testing.assert_close(oracle.saved_tensors(first), oracle.saved_tensors(second), rtol=1e-4, atol=2e-6)
    lines = (tiny.read_rows(Path(folder, "metrics.jsonl")) for folder in (first, second))
    for ours, theirs in zip(*lines, strict=True):
        assert ours.get("eval", ours) == pytest.approx(theirs.get("eval", theirs), rel=1e-4, abs=1e-5), first
    assert record_of(first)["tokens"] == record_of(second)["tokens"]


@pytest.mark.parametrize("size", [2, 3])
def test_several_processes_equal_one(make_config, model_of, family_of, tmp_path, size):
    # The second step has one example and the held-out set one row: fewer than there are processes.
    rows, held_out = tiny.pair_rows(6), tiny.write_rows(tmp_path / "held-out.jsonl", tiny.pair_rows(1, seed=7))
    common = tiny.PLAIN_SGD | {"train__batch_size": 5, "train__epochs": 2, "data__eval": str(held_out)}
    common |= {"train__max_grad_norm": 0.5, "train__micro_batch_tokens": 60}
    variants = [{"method": method, "train__shard": shard} for method in ("sft", "dpo", "orpo") for shard in (0, 1)]
    others = [
        {"adapter__type": "qlora"},
        {"adapter__type": "full", "method": "dpo"},
        {"adapter__type": "full", "train__shard": 1, "train__optimizer": {"name": "sgd", "momentum": 0.5}},
        {"adapter__type": "dora", "train__shard": 1, "train__activation_checkpointing": True},
        {"method": "dpo", "train__shard": 1, "train__fast": False},
        {"train__shard": 1, "model": model_of("mixtral"), "adapter__targets": "experts,gate", "train__router_loss": 1},
        {"train__shard": 1, "model": model_of("gpt2"), "adapter__type": "full"},
        {"train__shard": 1, "model": tiny.make_model(tmp_path / "half", dtype="bfloat16")},
        {"train__shard": 1, "model": family_of("gemma4"), "adapter__type": "full"},
        {"train__shard": 1, "model": family_of("llama4")},
    ]
    configs = [make_config(rows, **common | variant) for variant in variants + others[size % 2 :: 2]]
    keys, pictures = common | {"data__eval": 0.15, "train__shard": size == 2}, tmp_path / "pictures"
    tiny_tasks.write_pictures(pictures, 7)
    configs += [
        make_config(tiny.feedback_rows(7), "kto", **keys),
        make_config(tiny.label_rows(7), "classify", model=model_of("bert"), **keys),
        make_config(tiny.anchor_rows(8), "embed", model=model_of("sentences"), **keys),
        make_config(rows, "classify-image", model=model_of("vit"), data__train=str(pictures), **keys),
        make_config(rows, "simpo", adapter__init="pissa", **keys),
    ]
    rewarded = {
        "method__rewards": "tests.rewarding:by_ids",
        "method__beta": 0.1,
        "method__updates": 2,
    } | rewarding.SHORT
    taught = {"method__teacher": str(model_of("qwen3")), "method__on_policy": 0.5, "method__max_new_tokens": 4}
    configs += [
        make_config(rewarding.rows(["plain", "flat", "gaps"] * 2), "grpo", **keys, **rewarded),
        make_config(tiny.answer_rows(7), "distill", **keys, **taught),
    ]
    for variant in ({}, {"adapter__type": "full", "train__shard": 1, "train__optimizer": {"name": "adam", "eps": 1}}):
        configs.append(make_config(rows, "dpo", **common | variant))
        stop_at(configs[-1], 1)  # begun by one process, and resumed by several
    (tmp_path / "configs.json").write_text(json.dumps(configs))
    with group(size, "-c", WORKER, tmp_path / "configs.json") as processes:
        outputs_of(processes, timeout=None)
    for config in configs:
        assert record_of(config["output"])["processes"] == size
        assert_equal_up_to_rounding(config["output"], alone(config))


def config_file(config, folder):
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    return folder / "run.yaml"


def test_a_signal_to_any_process_saves_and_one_process_resumes(make_config, tmp_path):
    keys = tiny.PLAIN_SGD | {"train__optimizer": {"name": "sgd", "momentum": 0.5}, "train__learning_rate": 0.001}
    config = make_config(None, "dpo", adapter__type="full", train__shard=True, train__max_steps=40, **keys)
    with group(2, "-m", "tunecli", "train", config_file(config, tmp_path)) as (main, other):
        assert any(line.startswith("Step") for line in main.stderr)
        other.send_signal(signal.SIGTERM)
        outputs_of([main, other], status=143)
    run = record_of(config["output"])
    assert (run["status"], checkpoints_of(config["output"])) == ("stopped", [run["steps"]])
    assert_equal_up_to_rounding(resume(config)["output"], alone(config))


def test_a_process_that_dies_ends_the_others(make_config, tmp_path):
    config = make_config(train__max_steps=10**6)
    with group(2, "-m", "tunecli", "train", config_file(config, tmp_path)) as (main, other):
        assert any(line.startswith("Step") for line in main.stderr)
        other.send_signal(signal.SIGKILL)
        assert main.wait(30) == 1
        assert "Another process has ended" in main.stderr.read()
    assert record_of(config["output"])["status"] == "failed"


def test_two_torchrun_nodes_train_together_and_one_process_prints(make_config, tmp_path):
    config = make_config(tiny.answer_rows(3), **tiny.PLAIN_SGD | {"train__batch_size": 2})
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = ["-m", "tunecli", "train", config_file(config, tmp_path), "--json"]
    with running(Python(*launcher, f"--node-rank={node}", *command) for node in (0, 1)) as nodes:
        (printed, _), (silent, _) = outputs_of(nodes)
    assert (json.loads(printed)["processes"], silent) == (2, "")
    assert_equal_up_to_rounding(config["output"], alone(config))
