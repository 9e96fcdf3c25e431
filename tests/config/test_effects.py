"""Every key that the config accepts changes something that can be seen. A new key needs a line in EFFECTS."""

import functools
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

import tunecli
from tests import tiny, tiny_tasks, vision
from tunecli.callbacks import BUILT_IN as CALLBACKS
from tunecli.callbacks import import_dotted
from tunecli.callbacks.trackers import Tracker
from tunecli.config import Config
from tunecli.config.loading import schema_at
from tunecli.config.optimizers import OPTIMIZERS
from tunecli.methods import BUILT_IN as METHODS
from tunecli.methods import find_method


@dataclass
class Effect:
    """With the overrides in `given`, setting the key to `value` changes what is `seen`: to `expected`, if stated."""

    value: str
    seen: str
    expected: object = None
    given: list[str] = field(default_factory=list)


DPO = ["data=pairs.jsonl", "method=dpo"]
KTO = ["data=feedback.jsonl", "method=kto"]
CLASSIFY = ["data=labels.jsonl", "method=classify", "model=sentences"]
GRPO = ["method={name: grpo, rewards: 'tests.rewarding:by_ids', generations: 3, max_new_tokens: 4}"]
UPDATES = [*GRPO, "method.updates=2"]
DISTILL = ["method={name: distill, teacher: qwen3}"]
PICTURES = ["data=pictures", "method=classify-image", "model=dinov2"]
VISION = ["data=vision.jsonl", "model=smolvlm"]
SGD = ["train.optimizer=sgd"]
MOMENTUM = [*SGD, "train.optimizer.momentum=0.9"]
HELD_OUT = ["data.eval=rows.jsonl"]
WATCHED = [*HELD_OUT, "train.eval_every=1"]
SHORT = ["data=uneven.jsonl", "data.max_length=40"]

EFFECTS = {
    "model.name": Effect("qwen3", "losses"),
    "model.revision": Effect("other", "losses", given=["model=tiny/cached"]),
    "model.tokenizer": Effect("untemplated", "tokens"),
    "model.chat_template": Effect("wordy.jinja", "tokens"),
    "model.chat_template_kwargs": Effect("{terse: true}", "tokens", given=["model.chat_template=wordy.jinja"]),
    "model.add_tokens": Effect("[red green, a cat, the, 0, 1]", "weights"),
    "model.max_image_size": Effect("32", "tokens", given=VISION),
    "model.trust_remote_code": Effect("true", "refused", False, ["model=custom"]),
    "method.name": Effect("dpo", "losses", given=["data=pairs.jsonl"]),
    "method.beta (dpo)": Effect("0.5", "losses", given=["data=pairs.jsonl", "method=dpo"]),
    "method.loss (dpo)": Effect("hinge", "losses", given=DPO),
    "method.label_smoothing (dpo)": Effect("0.2", "losses", given=DPO),
    "method.sft_weight (dpo)": Effect("1", "losses", given=DPO),
    "method.beta (simpo)": Effect("1", "losses", given=["data=pairs.jsonl", "method=simpo"]),
    "method.gamma (simpo)": Effect("1", "losses", given=["data=pairs.jsonl", "method=simpo"]),
    "method.beta (orpo)": Effect("0.5", "losses", given=["data=pairs.jsonl", "method=orpo"]),
    "method.nll_on_prompt (orpo)": Effect("true", "losses", given=["data=pairs.jsonl", "method=orpo"]),
    "method.beta (kto)": Effect("1", "losses", given=KTO),
    "method.desirable_weight (kto)": Effect("2", "losses", given=KTO),
    "method.undesirable_weight (kto)": Effect("2", "losses", given=KTO),
    "method.rewards (grpo)": Effect("[length]", "weights", given=GRPO),
    "method.generations (grpo)": Effect("2", "examples", 12, GRPO),
    "method.max_new_tokens (grpo)": Effect("2", "tokens", given=GRPO),
    "method.temperature (grpo)": Effect("0.5", "weights", given=GRPO),
    "method.beta (grpo)": Effect("1", "weights", given=GRPO),
    "method.normalizer (grpo)": Effect(
        "constant", "weights", given=[*GRPO, *SGD, "method.max_new_tokens=999", "data.max_length=48"]
    ),
    "method.scale_rewards (grpo)": Effect("false", "weights", given=GRPO),
    "method.mask_truncated (grpo)": Effect("true", "weights", given=GRPO),
    "method.updates (grpo)": Effect("2", "weights", given=GRPO),
    "method.clip (grpo)": Effect("0.001", "weights", given=UPDATES),
    "method.clip_high (grpo)": Effect("0.001", "weights", given=UPDATES),
    "method.teacher (distill)": Effect("earlier", "losses", given=DISTILL),
    "method.divergence (distill)": Effect("reverse", "losses", given=DISTILL),
    "method.temperature (distill)": Effect("2", "losses", given=DISTILL),
    "method.on_policy (distill)": Effect("1", "tokens", given=[*DISTILL, "data.max_length=48"]),
    "method.max_new_tokens (distill)": Effect(
        "2", "tokens", given=[*DISTILL, "method.on_policy=1", "data.max_length=48"]
    ),
    "method.regression (classify)": Effect("true", "losses", given=CLASSIFY),
    "method.keep_pooling (classify)": Effect("false", "losses", given=CLASSIFY),
    "method.exact_labels (classify)": Effect("true", "labels", ["Red", "green", "red"], [*CLASSIFY, "data=spelt.csv"]),
    "method.exact_labels (classify-image)": Effect(
        "true", "labels", ["green", "red", "red pear", "red_pear"], [*PICTURES, "data=spelt"]
    ),
    "method.multi_label (classify)": Effect("true", "losses", given=CLASSIFY),
    "method.multi_label (classify-image)": Effect("true", "losses", given=PICTURES),
    "method.separator (classify)": Effect("+", "labels", ["big", "green", "red"], [*CLASSIFY, "data=joined.csv"]),
    "method.separator (classify-image)": Effect(
        "_", "labels", ["green", "pear", "red", "red pear"], [*PICTURES, "data=spelt"]
    ),
    "method.scale (embed)": Effect("5", "losses", given=["data=rows.jsonl", "method=embed", "model=sentences"]),
    "method.augment (classify-image)": Effect("[flip, crop]", "losses", given=PICTURES),
    "method.image_size (classify-image)": Effect("8", "tokens", given=PICTURES),
    "adapter.ranks": Effect("{q_proj: 2}", "ranks", {2, 16}),
    "adapter.rslora": Effect("true", "losses"),
    "adapter.lora_plus": Effect("4", "weights"),
    "adapter.init": Effect("pissa", "ranks", {32}),
    "adapter.full_modules": Effect("[norm]", "losses"),
    "train.head_learning_rate": Effect("0", "losses", given=CLASSIFY),
    "adapter.vision": Effect("tower", "modules", given=VISION),
    "adapter.type": Effect("dora", "weights"),
    "adapter.rank": Effect("2", "ranks", {2}),
    "adapter.alpha": Effect("4", "losses"),
    "adapter.dropout": Effect("0.5", "losses"),
    "adapter.targets": Effect("[q_proj]", "modules", {"q_proj"}),
    "adapter.experts": Effect("true", "ranks", {16, 32}, ["model=mixtral"]),  # 4 experts, each of rank 8
    "train.router_loss": Effect("1", "losses", given=["model=mixtral"]),
    "adapter.bits": Effect("8", "losses", given=["adapter=qlora"]),
    "adapter.from": Effect("earlier", "losses"),
    "data.train": Effect("[rows.jsonl, uneven.jsonl]", "examples", 9),
    "data.eval": Effect("0.34", "examples", 4),
    "data.columns": Effect("{prompt: completion, completion: prompt}", "losses"),
    "data.columns_guessed": Effect("true", "warnings", 1),
    "data.header": Effect("false", "examples", 2, ["data=list.csv"]),
    "data.encoding": Effect("cp1252", "tokens", given=["data=list.csv"]),
    "data.limit": Effect("3", "examples", 3),
    "data.system": Effect("a red cat", "tokens"),
    "data.chat": Effect("false", "tokens"),
    "data.max_length": Effect("40", "tokens", given=["data=uneven.jsonl"]),
    "data.overlong": Effect("drop", "examples", 2, SHORT),
    "data.bad_rows": Effect("skip", "refused", False, ["data=broken.jsonl"]),
    "train.epochs": Effect("2", "steps", 6),
    "train.max_steps": Effect("4", "steps", 4),
    "train.batch_size": Effect("3", "steps", 2),
    "train.micro_batch_tokens": Effect("8", "passes"),
    "train.learning_rate": Effect("0.25", "rates", [0.25, 0.25, 0.125]),
    "train.optimizer": Effect("sgd", "weights"),
    "train.optimizer.betas (adamw)": Effect("[0.5, 0.6]", "weights"),
    "train.optimizer.eps (adamw)": Effect("0.1", "weights"),
    "train.optimizer.amsgrad (adamw)": Effect("true", "weights", given=["train.optimizer.betas=[0.5, 0.6]"]),
    "train.optimizer.betas (adam)": Effect("[0.5, 0.6]", "weights", given=["train.optimizer=adam"]),
    "train.optimizer.eps (adam)": Effect("0.1", "weights", given=["train.optimizer=adam"]),
    "train.optimizer.amsgrad (adam)": Effect(
        "true", "weights", given=["train.optimizer=adam", "train.optimizer.betas=[0.5, 0.6]"]
    ),
    "train.optimizer.momentum (sgd)": Effect("0.9", "weights", given=SGD),
    "train.optimizer.dampening (sgd)": Effect("0.5", "weights", given=MOMENTUM),
    "train.optimizer.nesterov (sgd)": Effect("true", "weights", given=MOMENTUM),
    "train.schedule": Effect("constant", "rates", [0.01, 0.01, 0.01]),
    "train.schedule_periods": Effect("1", "rates", [0.01, 0.01, 0.01], ["train.schedule=step"]),
    "train.schedule_factor": Effect("0.1", "rates", [0.01, 0.01, 0.001], ["train.schedule=step"]),
    "train.warmup": Effect("2", "rates", [0.005, 0.01, 0.01]),
    "train.weight_decay": Effect("0.5", "weights"),
    "train.max_grad_norm": Effect("0.001", "weights", given=SGD),
    "train.precision": Effect("bf16", "losses"),
    "train.loss_scale": Effect("8", "scales", {8}, ["train.precision=fp16"]),
    "train.shard": Effect("true", "refused", True, ["adapter=qlora"]),  # test_processes.py has what it is for
    "train.save_every": Effect("1", "checkpoints", ["step-2", "step-3"]),
    "train.picture_cache_gb": Effect("0", "passes", given=VISION),
    "train.activation_checkpointing": Effect("true", "passes"),
    "train.fast": Effect("false", "passes"),
    "train.shuffle": Effect("false", "losses"),
    "train.seed": Effect("1", "losses"),
    "train.device": Effect("cuda:99", "refused", True),
    "train.eval_every": Effect("2", "evaluations", [0, 2, 3], HELD_OUT),
    "callbacks": Effect("{name: early-stopping, patience: 1, min_delta: 9}", "steps", 1, WATCHED),
    "callbacks.patience (early-stopping)": Effect(
        "[{name: early-stopping, min_delta: 9, patience: 2}]",
        "steps",
        2,
        [*WATCHED, "callbacks={name: early-stopping, min_delta: 9}"],
    ),
    "callbacks.min_delta (early-stopping)": Effect(
        "{name: early-stopping, patience: 1, min_delta: 9}",
        "steps",
        1,
        [*WATCHED, "callbacks={name: early-stopping, patience: 1}"],
    ),
    # Perplexity falls by more than 2 in a step, and the loss does not.
    "callbacks.metric (early-stopping)": Effect(
        "{name: early-stopping, patience: 1, min_delta: 2, metric: perplexity}",
        "steps",
        3,
        [*WATCHED, "callbacks={name: early-stopping, patience: 1, min_delta: 2}"],
    ),
    "output": Effect("elsewhere", "folder", "elsewhere"),
}

OPTIMIZER_OPTIONS = {
    "adadelta": {"rho": "0.5", "eps": "0.1"},
    "adafactor": {"beta2_decay": "-0.1", "eps": "[null, 0.5]", "d": "100"},
    "adagrad": {"lr_decay": "0.5", "initial_accumulator_value": "1", "eps": "0.1"},
    "adamax": {"betas": "[0.5, 0.6]", "eps": "0.1"},
    "adamw-8bit": {"betas": "[0.5, 0.6]", "eps": "0.1"},
    "asgd": {"lambd": "0.5", "alpha": "50"},
    "rmsprop": {"alpha": "0.5", "eps": "0.1", "momentum": "0.5", "centered": "true"},
    "rprop": {"etas": "[0.1, 2]", "step_sizes": "[0, 0.001]"},
}
for optimizer, options in OPTIMIZER_OPTIONS.items():
    for option, value in options.items():
        EFFECTS[f"train.optimizer.{option} ({optimizer})"] = Effect(
            value, "weights", given=[f"train.optimizer={optimizer}"]
        )

CUSTOM_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "tiny_custom"

class Model(LlamaForCausalLM):
    config_class = Config
"""


def accepted_keys():
    for name in Config.model_fields:
        section = schema_at(Config, (name,))
        yield from [f"{name}.{key}" for key in section.keys()] if section else [name]  # noqa: SIM118
    choices = [
        *(("method", name, find_method(name)) for name in METHODS),
        *(("train.optimizer", name, options) for name, options in OPTIMIZERS.items()),
        *(("callbacks", name, import_dotted(dotted, name)) for name, dotted in CALLBACKS.items()),
    ]
    for place, name, options in choices:
        if not issubclass(options, Tracker):  # test_trackers.py shows theirs
            yield from (f"{place}.{key} ({name})" for key in options.keys())  # noqa: SIM118


def write_inputs(model_of):
    rows = tiny.answer_rows(6)
    tiny.write_rows("rows.jsonl", rows)
    tiny.write_rows("pairs.jsonl", tiny.pair_rows(4))
    tiny.write_rows("feedback.jsonl", tiny.feedback_rows(6))
    tiny.write_rows("labels.jsonl", [row | {"label": len(row["label"])} for row in tiny.label_rows(6)])
    tiny_tasks.write_pictures("pictures", 4)
    Path("spelt.csv").write_text("text,label\na cat,red\na dog,Red\na bird,green\n")
    Path("joined.csv").write_text("text,label\na cat,red+big\na bird,green\n")
    tiny_tasks.write_pictures("spelt", 2)
    for label in ("red pear", "red_pear"):
        shutil.copytree("spelt/red", f"spelt/{label}")
    for name in ("sentences", "dinov2", "mixtral"):
        shutil.copytree(model_of(name), name)
    tiny.write_rows("uneven.jsonl", [{"prompt": "why", "completion": "a" + " cat" * count} for count in (1, 2, 60)])
    Path("broken.jsonl").write_text(Path("rows.jsonl").read_text() + "{not json\n")
    Path("list.csv").write_text("text\nune crème brûlée\n", encoding="utf-8")
    tiny.write_rows("vision.jsonl", vision.rows(Path()))
    vision.make("smolvlm", "smolvlm")
    Path("wordy.jinja").write_text("the {% if not terse %}big red {% endif %}house\n" + tiny.CHATML)
    tiny.make_tokenizer(chat_template=None).save_pretrained("untemplated")
    for folder, architecture in {"llama": "llama", "custom": "llama", "qwen3": "qwen3"}.items():
        shutil.copytree(model_of(architecture), folder)

    Path("custom/own.py").write_text(CUSTOM_CODE)
    config = json.loads(Path("custom/config.json").read_text())
    config |= {
        "model_type": "tiny_custom",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    Path("custom/config.json").write_text(json.dumps(config))

    repository = Path("hub/models--tiny--cached")
    (repository / "refs").mkdir(parents=True)
    for branch, commit, architecture in (("main", "a" * 40, "llama"), ("other", "b" * 40, "qwen3")):
        shutil.copytree(model_of(architecture), repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)


def observe(*overrides):
    """What can be seen of a run from outside, apart from the settings that it echoes."""
    passes = []

    def count_pass(module, _):
        if type(module).__name__.endswith("MLP"):
            passes.append(None)

    class Counting:
        def on_run_start(self, event):
            passes.clear()

    train = {"batch_size": 2, "learning_rate": 0.01, "precision": "fp32", "device": "cpu"}
    config = {"model": "llama", "data": "rows.jsonl", "train": train}
    with torch.nn.modules.module.register_module_forward_pre_hook(count_pass):
        try:
            run = tunecli.train(config, [Counting()], overrides=overrides, overwrite=True, quiet=True)
        except tunecli.UserError as error:
            return {"refused": True, "reason": str(error)}
    folder = Path(run["output"])
    lines, weights = tiny.read_rows(folder / "metrics.jsonl"), load_file(folder / "adapter_model.safetensors")
    return {
        **{name: run[name] for name in ("steps", "examples", "tokens")},
        "refused": False,
        "labels": run.get("labels"),
        "warnings": len(run["warnings"]),
        "folder": folder.name,
        "checkpoints": sorted(path.name for path in folder.glob("checkpoints/*")),
        "scales": {line.get("loss_scale") for line in lines},
        "passes": len(passes),
        "losses": [line["loss"] for line in lines if "loss" in line],
        "rates": [round(line["learning_rate"], 9) for line in lines if "loss" in line],
        "evaluations": [line["step"] for line in lines if "eval" in line],
        "weights": [weight.double().norm().item() for weight in weights.values()],
        "ranks": {len(weight) for name, weight in weights.items() if "lora_A" in name},
        "modules": {name.split(".")[-3] for name in weights if "lora_A" in name},
    }


@pytest.fixture(scope="module")
def observed(tmp_path_factory, model_of):
    folder = tmp_path_factory.mktemp("effects")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "modules"))
        write_inputs(model_of)
        observe("output=earlier")
        yield functools.cache(observe)


def test_every_key_has_an_entry():
    assert {*EFFECTS, "method.reward_timeout (grpo)"} == set(accepted_keys())  # test_rewards.py has that one


def test_nothing_changes_by_itself(observed):
    assert observed() == observe()


@pytest.mark.parametrize("name", EFFECTS)
def test_the_key_has_an_effect(observed, name):
    effect = EFFECTS[name]
    key = "callbacks" if name.startswith("callbacks") else name.split()[0]  # a list is overridden as a whole
    without, with_key = observed(*effect.given), observed(*effect.given, f"{key}={effect.value}")
    assert effect.seen in without, without
    assert effect.seen in with_key, with_key
    assert with_key[effect.seen] != without[effect.seen], with_key.get("reason")
    if effect.expected is not None:
        assert with_key[effect.seen] == effect.expected


def test_a_folder_has_no_revisions(observed):
    assert "model.revision has no effect" in observed("model.revision=main")["reason"]


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (CLASSIFY, "model.chat_template_kwargs has no effect with method classify"),
        (PICTURES, "model.chat_template_kwargs has no effect with method classify-image"),
        (["model.chat_template=wordy.jinja"], "never reads 'tersse'. Did you mean 'terse'?"),
        (["model.tokenizer=untemplated"], "no chat template"),
    ],
)
def test_template_variables_that_nothing_reads_are_refused(observed, given, reason):
    assert reason in observed(*given, "model.chat_template_kwargs.tersse=true")["reason"]
