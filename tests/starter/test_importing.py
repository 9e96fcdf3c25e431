import dataclasses
import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tunecli
from tests import tiny
from tunecli import UserError
from tunecli.config import load_config
from tunecli.methods import create_method

AXOLOTL = "base_model: org/base\ndatasets:\n  - path: org/rows\n    type: alpaca\n"
FACTORY = "model_name_or_path: org/base\ntemplate: qwen\ndataset: notes\n"
TRL = "model_name_or_path: org/base\ndataset_name: org/rows\n"
INFO = {
    "notes": {"file_name": "notes.json"},
    "faq": {"file_name": "faq.json", "columns": {"prompt": "asked", "response": "told"}, "num_samples": 30},
    "usual": {"file_name": "usual.json", "columns": {"prompt": "question", "response": "answer"}},
    "duels": {
        "hf_hub_url": "org/duels",
        "subset": "en",
        "ranking": True,
        "formatting": "sharegpt",
        "columns": {"messages": "talk", "chosen": "won", "rejected": "lost"},
    },
    "votes": {"file_name": "votes.json", "columns": {"messages": "talk", "kto_tag": "liked"}},
    "books": {"file_name": "books.jsonl", "columns": {"prompt": "page"}},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(INFO, indent=2))


def translate(text, source="other.yaml", output="tune.yaml", **options):
    """Returns the written config's settings by dotted key, the method's options included."""
    Path(source).parent.mkdir(parents=True, exist_ok=True)
    Path(source).write_text(text)
    tunecli.init(from_config=source, output=output, overwrite=True, **options)
    config = load_config(output)
    values = config.to_dict()
    values["method"] |= create_method(config).model_dump(mode="json")
    sections = {name: section for name, section in values.items() if isinstance(section, dict)}
    return values | {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def headings():
    """Returns the heading of each key that the written file lists."""
    comments = "\n".join(line[2:] for line in Path("tune.yaml").read_text().splitlines() if line.startswith("# "))
    found = {}
    for line in comments.replace("\n      ", " ").splitlines()[1:]:
        if not line.startswith(" "):
            heading = line.removesuffix(":")
        elif heading in ("Translated", "Not needed here", "Unsupported"):
            found |= dict.fromkeys(re.split(": | -> ", line.strip())[0].split(", "), heading)
    return found


def assert_has(found, expected):
    expected = yaml.safe_load(f"{{{expected}}}")
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "",
            "method.name: sft, adapter.type: full, data.train: [org/rows], data.eval: none, data.max_length: 512, "
            "data.overlong: drop, train.batch_size: 1, train.epochs: 1, train.weight_decay: 0, train.warmup: 0.03",
        ),
        (
            "adapter: qlora\nload_in_4bit: on\nlora_r: 32\nlora_alpha: 8\nlora_target_linear: true\npeft_use_dora: yes",
            "adapter.type: qdora, adapter.bits: 4, adapter.rank: 32, adapter.alpha: 8, adapter.targets: all-linear",
        ),
        (
            "adapter: lora\nload_in_8bit: true\nlora_target_modules: [k_proj]\nlora_modules_to_save: [lm_head]",
            "adapter.type: qlora, adapter.bits: 8, adapter.targets: [k_proj], adapter.full_modules: [lm_head]",
        ),
        ("adapter:\nlora_r: 64", "adapter.type: full"),
        ("adapter: lora\nlora_r: 64\nlora_model_dir: out/first", "adapter.from: out/first, adapter.rank: 16"),
        ("micro_batch_size: 3\ngradient_accumulation_steps: 4\nnum_epochs: 2", "train.batch_size: 12, train.epochs: 2"),
        ("micro_batch_size: 3\nbatch_size: 24\nwarmup_steps: 0", "train.batch_size: 24, train.warmup: 0"),
        ("seed: 1\nseed: 2\nlearning_rate: '2e-4'", "train.seed: 2, train.learning_rate: 0.0002"),
        (
            "optimizer: paged_adamw_8bit\nadam_beta2: 0.95\nbf16: auto\nfp16:\nrevision_of_model: 007",
            "train.optimizer: {name: adamw-8bit, betas: [0.9, 0.95]}, train.precision: auto, model.revision: '007'",
        ),
        (
            "val_set_size: 0.1\neval_steps: 20\nearly_stopping_patience: 2\nwandb_project: mine",
            "data.eval: 0.1, train.eval_every: 20, "
            "callbacks: [{name: wandb, project: mine}, {name: early-stopping, patience: 2}]",
        ),
        ("fsdp: [full_shard]\nactivation_checkpointing: {enabled: true}", "train.shard: true"),
        ("fsdp: [full_shard]\nadapter: qlora", "train.shard: false"),
        ("rl: ipo\nrl_beta: 0.3", "method.name: dpo, method.loss: ipo, method.beta: 0.3"),
        ("rl: dpo\nrpo_alpha: 0.5\ndpo_label_smoothing: 0.1", "method.sft_weight: 0.5, method.label_smoothing: 0.1"),
        ("rl: orpo\norpo_alpha: 0.2", "method.name: orpo, method.beta: 0.2, method.nll_on_prompt: true"),
        ("rl: simpo\nsimpo_gamma: 1", "method.name: simpo, method.beta: 0.1, method.gamma: 1"),
        ("rl: kto\nkto_desirable_weight: 0.4", "method.name: kto, method.desirable_weight: 0.4"),
        ("reward_model: true\nnum_labels: 1", "method.name: reward"),
        ("kd_trainer: true\nkd_temperature: 2", "method.name: distill, method.temperature: 2, method.on_policy: 0"),
        (
            "rl: grpo\nmicro_batch_size: 4\ngradient_accumulation_steps: 6\ntrl:\n  num_generations: 4\n  beta: 0.01\n"
            "  reward_funcs: [mine.right, org/judge]\n  reward_weights: [2, 1]\n  loss_type: dr_grpo",
            "train.batch_size: 6, method.generations: 4, method.beta: 0.01, method.normalizer: constant, "
            "method.rewards: [{name: 'mine:right', weight: 2}, {model: org/judge, weight: 1}], data.max_length: 1024",
        ),
    ],
)
def test_axolotl(text, expected):
    assert_has(translate(AXOLOTL + text), expected)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("{path: org/n, name: main, split: 'train[:50]'}", "data.train: ['org/n:main@train'], data.limit: 50"),
        ("{path: rows.jsonl, ds_type: json, split: train}", "data.train: [rows.jsonl]"),
        pytest.param(f"{{path: {'x' * 300}}}", f"data.train: [{'x' * 300}]", id="no-path-here"),
        ("{path: json, data_files: [a.json, b.json]}", "data.train: [a.json, b.json]"),
        ("{path: json, data_files: {train: a.json}}", "data.train: [a.json]"),
        ("{path: a.csv, type: completion, field: page}", "data.columns: {text: page}, data.overlong: split"),
        ("{path: a.csv, type: chat_template, field_messages: talk}", "data.columns: {messages: talk}"),
        (
            "{path: a.csv, type: {field_instruction: q, field_output: a, system_prompt: Be brief.}}",
            "data.columns: {prompt: q, completion: a}, data.system: Be brief.",
        ),
    ],
)
def test_axolotls_data_sets(entry, expected):
    assert_has(translate(f"base_model: org/base\ndatasets: [{entry}]"), expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "",
            "method.name: sft, adapter.type: lora, adapter.rank: 8, adapter.alpha: 16, adapter.targets: all-linear, "
            "data.train: [data/notes.json], data.eval: none, train.batch_size: 8, train.epochs: 3, train.warmup: 0, "
            "train.learning_rate: 0.00005, train.schedule: linear, train.weight_decay: 0",
        ),
        ("lora_rank: 32\nlora_target: q_proj, o_proj", "adapter.alpha: 64, adapter.targets: [q_proj, o_proj]"),
        ("quantization_bit: 8\npure_bf16: false\nbf16: true", "adapter.type: qlora, train.precision: bf16"),
        ("finetuning_type: full\ndeepspeed: ds_z3_config.json", "adapter.type: full, train.shard: true"),
        ("lr_scheduler_type: constant\nwarmup_ratio: 0.1", "train.schedule: constant, train.warmup: 0"),
        ("lr_scheduler_type: cosine_with_restarts", "train.schedule: cosine-restarts, train.schedule_periods: 1"),
        ("warmup_steps: 5\nwarmup_ratio: 0.1\nmax_steps: -1", "train.warmup: 5, train.max_steps: null"),
        ("dataset: faq\nmax_samples: 50", "data.columns: {prompt: asked, completion: told}, data.limit: 30"),
        ("dataset: notes, usual\nmax_samples: 50", "data.columns: {}, data.limit: 100"),
        ("eval_dataset: usual", "data.eval: [data/usual.json]"),
        ("dataset_dir: ONLINE\ndataset: org/rows", "data.train: [org/rows]"),
        ("stage: pt\ndataset: books", "method.name: sft, data.columns: {text: page}, data.overlong: split"),
        (
            "stage: dpo\ndataset: duels\npref_ftx: 0.2\npref_loss: hinge",
            "method.loss: hinge, method.sft_weight: 0.2, data.train: ['org/duels:en'], "
            "data.columns: {messages: talk, chosen: won, rejected: lost}",
        ),
        ("stage: dpo\npref_loss: orpo", "method.name: orpo, method.nll_on_prompt: false"),
        ("stage: dpo\npref_loss: simpo", "method.name: simpo, method.beta: 0.1"),
        (
            "stage: kto\ndataset: votes\nkto_rejected_weight: 2",
            "method.undesirable_weight: 2, data.columns: {messages: talk, label: liked}",
        ),
        ("stage: rm\nimage_max_pixels: 65536", "method.name: reward"),
        ("image_max_pixels: 65536\nfreeze_vision_tower: false", "model.max_image_size: 256, adapter.vision: tower"),
    ],
)
def test_llama_factory(text, expected):
    assert_has(translate(FACTORY + text), expected)


@pytest.mark.parametrize(
    ("method", "text", "expected"),
    [
        ("sft", "", "adapter.type: full, data.eval: none, train.precision: bf16"),
        ("sft", "use_peft: true\nfp16: true", "adapter.targets: [q_proj, v_proj], train.precision: fp16"),
        ("sft", "bf16: false\nmax_length: null", "train.precision: fp32, data.max_length: 1000000"),
        ("sft", "eval_strategy: no\neval_steps: 5", "data.eval: none, train.eval_every: null"),
        (
            "sft",
            "dataset_config: en\neval_strategy: steps\neval_steps: 5\ndataset_text_field: page\nmax_seq_length: 99",
            "data.eval: ['org/rows:en@test'], train.eval_every: 5, data.columns: {text: page}, data.max_length: 99",
        ),
        (
            "sft",
            "datasets: [{path: org/a}, {path: org/b, split: x}]\ntest_split_size: 0.2\nnum_processes: 2",
            "data.train: [org/a, org/b@x], data.eval: 0.2, train.batch_size: 16",
        ),
        (
            "dpo",
            "dataset_name:\ndataset_mixer: {org/a: 1.0}\ndataset_splits: [train_x, test_x]",
            "data.train: [org/a@train_x], data.eval: [org/a@test_x]",
        ),
        ("dpo", "loss_type: [ipo, sft]\nloss_weights: [1, 0.3]", "method.loss: ipo, method.sft_weight: 0.3"),
        (None, "loss_type: simpo\nbeta: 2.5\ncpo_alpha: 0", "method.name: simpo, method.beta: 2.5"),
        (None, "undesirable_weight: 2", "method.name: kto, method.undesirable_weight: 2, train.shuffle: false"),
        (
            None,
            "reward_funcs: [accuracy_reward, odd]\nreward_weights: [3, 1]\nnum_iterations: 2\nepsilon_high: 0.28\n"
            "max_steps: 100\nscale_rewards: none\nmax_prompt_length: 100\ngradient_accumulation_steps: 4",
            "method.rewards: [{name: final_number_match, weight: 3}], method.updates: 2, method.clip_high: 0.28, "
            "train.max_steps: 50, method.scale_rewards: false, data.max_length: 612, train.batch_size: 4",
        ),
        ("grpo", "epsilon_high: 0.28", "method.clip_high: null"),
        (
            None,
            "teacher_model_name_or_path: org/big",
            "method.teacher: org/big, method.divergence: reverse, method.on_policy: 1, method.max_new_tokens: 512",
        ),
        (
            None,
            "teacher_model_name_or_path: org/big\nlmbda: 0.25",
            "method.divergence: jsd, method.on_policy: 0.25, method.temperature: 0.9, method.max_new_tokens: 128",
        ),
    ],
)
def test_trl(method, text, expected):
    assert_has(translate(TRL + text, method=method), expected)


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("sft", "SFT"),
        ("dpo", "DPO"),
        ("kto", "KTO"),
        ("reward", "Reward"),
        ("grpo", "GRPO"),
        ("distill", "Distillation"),
    ],
)
def test_the_defaults_are_those_of_the_installed_trl(method, name):
    import trl

    classes = trl.ModelConfig, getattr(trl, f"{name}Config")
    theirs = {field.name: field.default for each in classes for field in dataclasses.fields(each)}
    found = translate(TRL + "use_peft: true", method=method)
    pairs = {
        "learning_rate": "train.learning_rate",
        "num_train_epochs": "train.epochs",
        "lr_scheduler_type": "train.schedule",
        "warmup_steps": "train.warmup",
        "weight_decay": "train.weight_decay",
        "max_grad_norm": "train.max_grad_norm",
        "seed": "train.seed",
        "lora_r": "adapter.rank",
        "lora_alpha": "adapter.alpha",
        "max_length": "data.max_length",
        "max_completion_length": "method.max_new_tokens",
        "num_generations": "method.generations",
        "temperature": "method.temperature",
    }
    assert {key: found[pairs[key]] for key in pairs if key in theirs} == {k: theirs[k] for k in pairs if k in theirs}
    assert found["train.batch_size"] * theirs.get("num_generations", 1) == theirs["per_device_train_batch_size"]


def test_every_key_is_listed_under_its_heading_and_no_secret_is(capsys):
    keys = {
        "Translated": "adapter: lora\nlora_r: 4\ngradient_checkpointing: true\nval_set_size: 0.1\n",
        "Not needed here": "flash_attention: true\nwandb_name:\ntrain_on_inputs: no\nsample_packing: true\n",
        "Unsupported": "neftune_noise_alpha: 5\nnew_idea: {a: 1}\nshuffle_merged_datasets: false\noptimizer: muon\n"
        "hub_token: hf_secret\ntrust_remote_code: true\nevals_per_epoch: 4\nlora_target_modules: 'layers.(q|v)'\n",
    }
    assert translate(AXOLOTL + "".join(keys.values()))["model.trust_remote_code"] is False
    expected = {key: heading for heading, text in keys.items() for key in yaml.safe_load(text)}
    expected |= {"base_model": "Translated", "datasets.0.path": "Translated", "datasets.0.type": "Not needed here"}
    assert headings() == expected
    printed, written = capsys.readouterr().out, Path("tune.yaml").read_text()
    assert written.endswith("".join(f"# {line}\n" for line in printed.splitlines()))
    assert "model.trust_remote_code" in printed
    assert "hf_secret" not in written


@pytest.mark.parametrize(
    ("text", "method", "key"),
    [
        (FACTORY + "dataset: faq, usual", None, "dataset_info.faq.columns.prompt"),
        (FACTORY + "finetuning_type: freeze", None, "finetuning_type"),
        (FACTORY + "val_size: 200", None, "val_size"),
        (FACTORY + "train_on_prompt: true", None, "train_on_prompt"),
        (FACTORY + "stage: ppo", "grpo", "stage"),
        (TRL + "loss_type: apo_zero", "dpo", "loss_type"),
        (TRL + "assistant_only_loss: false", None, "assistant_only_loss"),
        (TRL + "top_p: 0.9", "grpo", "top_p"),
        (TRL + "reward_funcs: [odd]", None, "reward_funcs"),
        (TRL + "model_init_kwargs: {trust_remote_code: true}", "sft", "model_init_kwargs.trust_remote_code"),
        (
            AXOLOTL + "  - {path: b, type: {system_prompt: One}}\n  - {path: c, type: {system_prompt: Two}}",
            None,
            "datasets.1.type.system_prompt",
        ),
        (AXOLOTL + "  - {path: org/b, type: mine.transform}", None, "datasets.1.type"),
    ],
)
def test_what_would_train_differently_is_unsupported(text, method, key):
    assert translate(text, method=method)["model.trust_remote_code"] is False
    assert headings()[key] == "Unsupported"


def test_a_key_cannot_break_out_of_its_comment():
    found = translate(AXOLOTL + '"a\\nmodel: {name: b, trust_remote_code: true}\\u2028x\\e": 1')
    assert (found["model.name"], found["model.trust_remote_code"]) == ("org/base", False)


def test_dataset_info_is_found_above_the_config_and_may_be_missing(tmp_path, monkeypatch):
    Path("data/notes.json").write_text("[]")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    found = translate(FACTORY, source="../examples/lora/other.yaml", output="sub/tune.yaml")
    assert found["data.train"] == [str(tmp_path / "data/notes.json")]
    assert translate(FACTORY + "dataset_dir: gone")["data.train"] == ["gone/notes.json"]
    assert headings()["dataset"] == "Unsupported"


def test_the_command_line_replaces_the_model_and_the_data(capsys):
    found = translate(TRL, method="sft", model="org/small", data="mine.csv", quiet=True)
    assert (found["model.name"], found["data.train"]) == ("org/small", ["mine.csv"])
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("text", "method", "message"),
    [
        (TRL + "beta: 0.1", None, "other.yaml is a config of TRL, where the command names the method. Pass --method"),
        (TRL, "classify", "classify can't be imported"),
        (FACTORY + "stage: ppo", None, "other.yaml, line 4: tunecli has no ppo training"),
        (AXOLOTL + "rl: dpo", "kto", "other.yaml, line 5: this config is for dpo"),
        (AXOLOTL + "micro_batch_size: two", None, "line 5: micro_batch_size can't be 'two'; write a whole number"),
        (AXOLOTL + "micro_batch_size: 0", None, "line 5: micro_batch_size must be 1 or more"),
        (AXOLOTL + "num_epochs: -1", None, "line 5 (num_epochs): train.epochs can't be -1"),
        (AXOLOTL + "  - type: alpaca", None, "line 5: datasets.1.path is missing"),
        (FACTORY + "dataset: noets", None, "has no data set 'noets'. Did you mean 'notes'?"),
        (TRL + "reward_funcs: [a.b]\nreward_weights: [1, 2]", None, "line 4: reward_weights must list one number"),
        ("dataset_name: a", "sft", "names no model. Give it: tunecli init --model NAME --from other.yaml"),
        ("model: a\ndata: b", None, "is not a config of Axolotl, LLaMA-Factory or TRL"),
    ],
)
def test_a_mistake_is_refused_with_its_line_and_nothing_is_written(text, method, message):
    with pytest.raises(UserError, match=re.escape(message)):
        translate(text, method=method)
    assert not Path("tune.yaml").exists()


def test_the_other_config_is_never_replaced():
    with pytest.raises(UserError, match="is the config to translate"):
        translate(AXOLOTL, output="other.yaml")
    assert Path("other.yaml").read_text() == AXOLOTL


SOURCE = "".join(path.read_text() for path in sorted(Path(tunecli.__file__).parent.glob("starter/importing/*.py")))
KEYS = st.sampled_from(sorted(set(re.findall(r"[a-z]\w+", " ".join(re.findall(r'"([\w .]+)"', SOURCE))))))
SCALARS = st.sampled_from([None, True, False, 0, 1, -1, 0.5, 1e300, "", "a b", ",", "org/n", "lora", "\0", "[", "."])
VALUES = SCALARS | st.lists(SCALARS | st.dictionaries(KEYS, SCALARS, max_size=2), max_size=2)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    st.sampled_from([AXOLOTL, FACTORY, TRL]),
    st.sampled_from(["sft", "dpo", "grpo", "distill"]),
    st.dictionaries(KEYS, VALUES | st.dictionaries(KEYS, VALUES, max_size=2), min_size=3, max_size=8),
)
def test_any_values_give_a_config_that_loads_or_a_refusal(head, method, values):
    Path("other.yaml").write_text(head + yaml.safe_dump(values))
    try:
        tunecli.init(from_config="other.yaml", method=method, overwrite=True, quiet=True)
    except UserError:
        return
    assert create_method(load_config("tune.yaml"))


@pytest.mark.parametrize(
    ("stage", "columns"),
    [
        ("sft", {"prompt": "asked", "response": "told"}),
        ("dpo", {"messages": "opening", "chosen": "won", "rejected": "lost"}),
        ("rm", {"messages": "opening", "chosen": "won", "rejected": "lost"}),
        ("kto", {"messages": "talk", "kto_tag": "liked"}),
    ],
)
def test_a_translated_config_trains(model, stage, columns):
    rows = []
    for index, pair in enumerate(tiny.pair_rows(12)):
        asked = {"from": "human", "value": pair["prompt"]}
        won, lost = ({"from": "gpt", "value": pair[side]} for side in ("chosen", "rejected"))
        cells = {"asked": pair["prompt"], "told": pair["chosen"], "opening": [asked], "won": won, "lost": lost}
        cells |= {"talk": [asked, won], "liked": index % 2 == 0}
        rows.append({column: cells[column] for column in columns.values()})
    Path("data/notes.json").write_text(json.dumps(rows))
    Path("data/dataset_info.json").write_text(json.dumps({"notes": {"file_name": "notes.json", "columns": columns}}))
    options = "per_device_train_batch_size: 2\ngradient_accumulation_steps: 3\nnum_train_epochs: 1.0\noutput_dir: out"
    translate(f"{FACTORY}stage: {stage}\nmodel_name_or_path: {model}\n{options}")
    run = tunecli.train("tune.yaml", quiet=True)
    assert (run["status"], run["steps"]) == ("finished", 2)
