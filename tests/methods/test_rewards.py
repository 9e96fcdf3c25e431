"""GRPO as a user meets it: its rewards, their faults, what it shows, and resuming. Also a teacher's faults."""

import asyncio
import json
import math
import re
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import yaml
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoTokenizer

import tunecli
from tests import oracle, rewarding, tiny
from tests.rewarding import CALLS, OWN, SHORT
from tests.stopping import assert_same_run, checkpoints_of, record_of, resume, stop_at
from tunecli.errors import Interrupted

FAULT = {}


@pytest.fixture(autouse=True)
def _no_calls_yet():
    CALLS.clear()
    FAULT.clear()


def faulty(trainer_state, **given):
    rewards = rewarding.by_ids(**given)
    return FAULT["does"](rewards) if FAULT and trainer_state.global_step == 1 else rewards


async def waits(completions, log_metric, log_extra, **_):
    await asyncio.sleep(FAULT.get("seconds", 0))
    log_metric("seen", len(completions))
    log_metric("mean of nothing", math.nan)
    log_extra("reward", completions)
    log_extra("number", list(range(len(completions))))
    return torch.ones(len(completions))


class Counting:
    def __init__(self, step):
        self.step, self.total = step, 0

    def __call__(self, completions):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # as math-verify does, which fails outside the main thread
        self.total += self.step
        return [self.total] * len(completions)


def needs_solution(completions, solution, **_):
    return [0.0] * len(completions)


def test_functions_are_called_as_trl_calls_them(train, model):
    rows = [{"question": "why", "answer": 7, "tags": ["a"]}, {"question": "how", "answer": 8}]
    rewards = [OWN, {"name": f"{__name__}:waits", "weight": 0.5}, {"name": f"{__name__}:Counting", "step": 3}]
    rewards += [{"name": "trl.rewards:get_soft_overlong_punishment", "max_completion_len": 6, "soft_punish_cache": 2}]
    run = train(rows, "grpo", **SHORT, method__rewards=rewards, train__epochs=2, train__shuffle=False)
    first, second = CALLS
    assert (first["prompts"], first["answer"]) == (["why"] * 4 + ["how"] * 4, [7] * 4 + [8] * 4)
    assert first["question"] == first["prompts"]
    assert first["tags"] == [["a"]] * 4 + [None] * 4
    assert first["completions"] == AutoTokenizer.from_pretrained(model).batch_decode(
        first["completion_ids"], skip_special_tokens=True
    )
    assert (second["trainer_state"].global_step, second["trainer_state"].max_steps) == (1, 2)
    line = tiny.step_lines(run)[1]
    assert "mean of nothing" not in line
    assert (line["rewards/waits"], line["rewards/Counting"], line["seen"]) == (1, 6, 8)
    assert line["reward"] == pytest.approx(
        line["rewards/recorded"] + 0.5 + 6 + line["rewards/get_soft_overlong_punishment"]
    )
    sample = tiny.read_rows(Path(run["output"], "sampled-answers.jsonl"))[0]
    assert sample["answer"] == first["completions"][int(sample["number"])].strip()


def test_chat_rows_give_turns_without_their_own_answer(train):
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "why"}]
    train([{"messages": [*turns, {"role": "assistant", "content": "no"}]}], "grpo", **SHORT, method__rewards=OWN)
    assert CALLS[0]["prompts"] == [turns] * 4
    assert [list(turn) for (turn,) in CALLS[0]["completions"]] == [["role", "content"]] * 4


def scheduled(completions, trainer_state, **_):
    return [1 - trainer_state.global_step / trainer_state.max_steps] * len(completions)


def test_a_prompt_column_goes_first_and_may_open_the_answer(make_config):
    turns = [{"role": "user", "content": "why"}, {"role": "assistant", "content": "Let me see.\n<think>"}]
    other = [{"role": "user", "content": "how"}, {"role": "assistant", "content": "no"}]
    rows = [{"instruction": "how", "messages": other, "prompt": turns, "solution": "7"}]
    result = tunecli.check(make_config(rows, "grpo", method__rewards=[OWN, f"{__name__}:scheduled"]), quiet=True)
    assert result["examples"][0]["sequences"][0]["text"].endswith(
        "why<|im_end|>\n<|im_start|>assistant\nLet me see.\n<think>"
    )
    assert (CALLS[0]["prompts"], CALLS[0]["solution"], result["rewards"][1]["mean"]) == ([turns], ["7"], 1)


def test_samples_follow_the_whole_distribution_whatever_the_model_suggests(train, tmp_path):
    base = rewarding.with_many_stop_tokens(tiny.make_model(tmp_path / "base"))  # which has a top-k and a top-p
    start, rows = oracle.make_adapter(base, tmp_path / "start"), rewarding.rows(["flat"])
    keys = {"method__generations": 3000, "method__max_new_tokens": 1, "method__temperature": 0.5}
    run = train(rows, "grpo", model=base, method__rewards=OWN, adapter__from=str(start), adapter__dropout=0.9, **keys)
    prompt = AutoTokenizer.from_pretrained(base).apply_chat_template(
        rows[0]["prompt"], add_generation_prompt=True, return_tensors="pt"
    )
    expected = (oracle.load_tuned(base, start)(**prompt).logits[0, -1].detach() / 0.5).softmax(-1)
    drawn = Counter(ids[0] for ids in CALLS[0]["completion_ids"])
    likeliest = expected.topk(10).indices.tolist()
    for token in likeliest:
        assert abs(drawn[token] - 3000 * expected[token]) < 4 * math.sqrt(3000 * expected[token])
    (line,) = tiny.step_lines(run)
    assert line["entropy"] == pytest.approx(torch.special.entr(expected).sum().item(), rel=1e-4)
    assert line["cut_off"] == pytest.approx(1 - sum(drawn[token] for token in (2, *range(100, 140))) / 3000)


def test_a_prompt_is_computed_once_and_a_group_without_spread_not_at_all(train, model):
    rows = [
        {"prompt": f"{word} " + "the cat sees " * 20, "kind": kind}
        for word, kind in (("why", "plain"), ("no", "flat"), ("how", "plain"))
    ]
    run = train(rows, "grpo", **SHORT, method__rewards=OWN, train__micro_batch_tokens=160, data__chat=False)
    prompt = len(AutoTokenizer.from_pretrained(model)(rows[0]["prompt"]).input_ids)
    assert 2 * (prompt - 3) < run["computed_tokens"] <= 2 * (prompt + 4 * 6)
    assert tiny.step_lines(run)[0]["no_spread"] == pytest.approx(1 / 3)
    flat = train(rows[1:2], "grpo", **SHORT, method__rewards=OWN, train__epochs=3)
    assert (flat["computed_tokens"], tiny.losses_and_norms(flat)) == (0, [0.0] * 6)
    assert [warning[:26] for warning in flat["warnings"]] == [
        "The rewards have no spread",
        "Most answers are cut off b",
    ]


def swallow_everything(rewards):
    for _ in range(2):
        try:
            time.sleep(30)
        except BaseException:
            continue
    return rewards


FAULTS = {
    "raises": (lambda rewards: 1 / 0, "raised ZeroDivisionError .*test_rewards.py.*line 3, line 4"),
    "exits": (lambda rewards: exit(3), "raised SystemExit"),
    "hangs": (lambda rewards: time.sleep(60), r"took over method.reward_timeout \(0.3 s\).*line 3"),
    "hides that it hangs": (swallow_everything, "took over"),
    "nan": (lambda rewards: [*rewards[:-1], math.nan], r"returned nan, .*jsonl, line 4\."),
    "text": (lambda rewards: ["1"] * 8, r"returned '1', .*jsonl, line 3\."),
    "too few": (lambda rewards: rewards[1:], "returned 7 rewards for 8 answers"),
    "no list": (lambda rewards: 1.0, "returned a float, not a list"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_function_ends_the_run_after_a_checkpoint(make_config, fault):
    keys = {"method__rewards": f"{__name__}:faulty", "method__reward_timeout": 0.3, "train__shuffle": False}
    config, whole = (
        make_config(rewarding.rows(["plain"] * 4), "grpo", **SHORT, **keys, train__batch_size=2) for _ in range(2)
    )
    FAULT["does"], message = FAULTS[fault]
    with pytest.raises(tunecli.TunecliError, match=f"{__name__}:faulty {message}") as failure:
        tunecli.train(config, quiet=True)
    assert (failure.value.exit_status, record_of(config["output"])["status"]) == (1, "failed")
    assert checkpoints_of(config["output"]) == [1]
    if fault == "raises":
        FAULT.clear()
        assert_same_run(resume(config)["output"], tunecli.train(whole, quiet=True)["output"])


def test_the_time_limit_holds_for_async_functions_and_outside_the_main_thread(train):
    FAULT.update(seconds=30, does=lambda rewards: time.sleep(3))
    keys = SHORT | {"method__reward_timeout": 0.2, "train__epochs": 2}
    with pytest.raises(tunecli.TunecliError, match="waits took over"):
        train(rewarding.rows(), "grpo", method__rewards=f"{__name__}:waits", **keys)
    with ThreadPoolExecutor(1) as thread, pytest.raises(tunecli.TunecliError, match="faulty took over"):
        thread.submit(train, rewarding.rows(), "grpo", method__rewards=f"{__name__}:faulty", **keys).result()


@pytest.mark.parametrize("adapter", ["dora", "full"])
def test_a_resumed_run_has_the_same_bits(make_config, adapter):
    keys = {
        "method__beta": 0.1,
        "method__updates": 2,
        "train__epochs": 3,
        "train__learning_rate": 0.01,
        "data__eval": 0.25,
    }
    config, whole = (
        make_config(rewarding.rows(), "grpo", **SHORT, **keys, method__rewards=OWN, adapter__type=adapter)
        for _ in range(2)
    )
    stop_at(config, 1)
    updates = []

    def interrupt(*_):
        updates.append(None)
        if len(updates) == 1:
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(interrupt), pytest.raises(Interrupted, match="step 2"):
        resume(config)
    assert_same_run(resume(config)["output"], tunecli.train(whole, quiet=True)["output"])
    assert len({Path(each["output"], "sampled-answers.jsonl").read_text() for each in (config, whole)}) == 1
    assert [line["kl"] > 0 for line in tiny.step_lines(whole)] == [True] * 3


def tried(make_config, rows, reward):
    result = tunecli.check(make_config(rows, "grpo", method__rewards=reward, method__max_new_tokens=10), quiet=True)
    return result["rewards"][0]["mean"], result["rewards"][0]["rows"]


@pytest.mark.parametrize(
    ("reward", "answer", "other", "mean"),
    [
        ("exact_match", " yes ", None, 1),
        ({"name": "exact_match", "column": "other"}, "yes", "Yes", 0),
        ({"name": "exact_match", "column": "other"}, "<think>\nno\n</think>\n\n12", 12, 1),
        ({"name": "token_f1", "column": "other"}, "red cat", "the red dog", 0.5),
        ({"name": "final_number_match", "column": "other"}, "3 and 4 give $1,200.", "#### 1200", 1),
        ({"name": "final_number_match", "column": "other"}, "1200, not 3", 1200, 0),
        ({"name": "final_number_match", "column": "other"}, "3", "none", None),
        (
            {"name": "tool_call_match", "column": "other"},
            '{"name":"f","arguments":{"a":1}}',
            {"arguments": {"a": 1}, "name": "f"},
            1,
        ),
        (
            {"name": "tool_call_match", "column": "other"},
            '{"name":"f","arguments":{"a":2}}',
            {"arguments": {"a": 1}, "name": "f"},
            0,
        ),
        ({"name": "regex", "pattern": "^<think>.+</think>"}, "<think>\nno\n</think>\n\n12", None, 1),
        ({"name": "regex", "pattern": r"\d"}, "twelve", None, 0),
        ("valid_json", '{"a": 1} and more', None, 0),
        ({"name": "valid_json", "schema": {"required": ["a"]}}, '{"a": 1}', None, 1),
        ({"name": "valid_json", "schema": {"required": ["b"]}}, '{"a": 1}', None, 0),
        ({"name": "length", "free_tokens": 2}, "a cat sees", None, -2 / 8),
    ],
)
def test_check_tries_the_built_in_rewards_on_the_rows_own_answers(make_config, reward, answer, other, mean):
    assert tried(make_config, [{"prompt": "why", "completion": answer, "other": other}], reward) == (
        mean,
        mean is not None,
    )


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("exact_mach", "Did you mean 'exact_match'"),
        ("exact_match", "has none. Name its column, as in {name: exact_match, column: kind}"),
        ({"name": "exact_match", "column": "kinds"}, "no column 'kinds'. Did you mean 'kind'"),
        ({"name": "length", "wieght": 2}, "Did you mean 'weight'"),
        ({"name": "regex", "pattern": "("}, "no regular expression"),
        ({"name": "valid_json", "schema": {"type": 3}}, "needs a JSON Schema"),
        ("nowhere:reward", "can't be imported"),
        ("math:pi", "is no reward"),
        (f"{__name__}:needs_solution", "needs 'solution'"),
        ({"model": "./nothing"}, "does not exist"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_before_anything_is_written(make_config, reward, message):
    config = make_config(rewarding.rows(), "grpo", method__rewards=[reward])
    with pytest.raises(tunecli.UserError, match=re.escape(message)):
        tunecli.train(config, quiet=True)
    assert not Path(config["output"]).exists()


def test_a_reward_model_scores_the_whole_chat(train, model, tmp_path):
    judge = train(tiny.pair_rows(4), "reward", train__learning_rate=0.01)["output"]
    run = train(rewarding.rows(), "grpo", **SHORT, method__rewards=[OWN, {"model": judge}])
    chats = [
        {"messages": prompt + answer}
        for prompt, answer in zip(CALLS[0]["prompts"], CALLS[0]["completions"], strict=True)
    ]
    scores = [
        row["output"]
        for row in tunecli.predict(judge, data=tiny.write_rows(tmp_path / "chats.jsonl", chats), quiet=True)
    ]
    assert tiny.step_lines(run)[0][f"rewards/{Path(judge).name}"] == pytest.approx(sum(scores) / 16, abs=1e-5)
    against = tunecli.evaluate([model, run["output"]], data=tmp_path / "chats.jsonl", quiet=True)
    assert against["decided_by"] == "reward"
    for name in (model, run["output"]):
        with pytest.raises(tunecli.UserError, match="is no reward model"):
            train(rewarding.rows(), "grpo", method__rewards={"model": str(name)})


def test_it_learns_and_says_so_from_any_folder(make_config, tmp_path, monkeypatch, capsys):
    (project := tmp_path / "project").mkdir()
    (project / "own_checks.py").write_text(
        "def cats(completions, **_):\n    return [text.count('a') for text in completions]\n"
    )
    keys = {"train__max_steps": 12, "train__learning_rate": 0.02, "data__eval": 0.5, "callbacks": ["early-stopping"]}
    config = make_config(
        tiny.answer_rows(16), "grpo", method__rewards="own_checks:cats", method__max_new_tokens=6, **keys
    )
    (project / "tune.yaml").write_text(yaml.safe_dump(config))
    run = tunecli.train(project / "tune.yaml")
    screen = capsys.readouterr().err
    assert re.search(r"Step 1/12  reward [\d.]+", screen)
    assert all(word in screen for word in ("rewards/cats", "no_spread", "entropy", "Held-out reward: "))
    assert run["best_step"]
    monkeypatch.chdir(tmp_path)
    result = tunecli.evaluate(run["output"], output="rows.json", quiet=True)
    assert (result["decided_by"], result["verdict"], result["max_new_tokens"]) == ("reward", "better", 6)
    assert result["metrics"]["reward"]["tuned"] == run["eval_after"]["reward"]
    assert "exact_match" in result["metrics"]
    assert all(row["tuned_reward"] == row["tuned"].count("a") for row in json.loads(Path("rows.json").read_text()))
    page = Path(tunecli.write_report(run["output"], quiet=True)["output"]).read_text()
    assert re.findall(r'main" data-figure="(\w+)', page)[0] == "reward"
    assert "Answers sampled in training" in page


def test_a_student_writes_its_share_of_the_answers_from_its_teachers_vocabulary(train, model, tmp_path):
    student = tiny.make_model(tmp_path / "padded", vocab_size=2000)
    keys = {"model": student, "method__teacher": str(model), "method__max_new_tokens": 3, "train__batch_size": 40}
    rows = [{"prompt": row["prompt"], "completion": "the cat " * 20} for row in tiny.answer_rows(40)]
    little, half = (train(rows, "distill", method__on_policy=share, **keys)["tokens"] for share in (1e-9, 0.5))
    run = train([{"prompt": row["prompt"]} for row in rows], "distill", method__on_policy=1, data__eval=0.1, **keys)
    assert 0.3 < (little - half) / (little - run["tokens"] / 0.9) < 0.7
    assert tunecli.evaluate(run["output"], quiet=True)["metrics"]["loss"]["tuned"] == pytest.approx(
        run["eval_after"]["loss"]
    )


def test_a_teacher_with_another_tokenizer_is_refused_before_any_weights_load(train, tmp_path):
    (tokenizer := tiny.make_tokenizer()).add_tokens(["zebra"])
    teacher = tiny.make_model(tmp_path / "teacher", tokenizer=tokenizer)
    (teacher / "model.safetensors").write_bytes(b"not weights")
    with pytest.raises(tunecli.UserError, match=r"another tokenizer .* 'zebra'"):
        train(tiny.answer_rows(4), "distill", method__teacher=str(teacher))
