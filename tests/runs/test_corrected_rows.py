"""A run of the first release whose rows are read differently now still opens, and says so."""

import json
from pathlib import Path

import pytest

import tunecli
from tests import tiny
from tests.stopping import resume, stop_at
from tunecli import UserError
from tunecli.runs.checkpoint_files import Checkpoints


def write_rows(path, number, method):
    """That release read 3.10 as 3.1."""
    answers = f'"completion": {number}' if method == "sft" else f'"chosen": {number}, "rejected": "no"'
    Path(path).write_text("".join(f'{{"prompt": "version {index}", {answers}}}\n' for index in range(8)))


def as_released(run):
    record = json.loads(Path(run, "run.json").read_text())
    Path(run, "run.json").write_text(json.dumps(record | {"tokenization": 1, "prompts": None}))
    checkpoints = Checkpoints(Path(run, "checkpoints"))
    for checkpoint in map(checkpoints.at, checkpoints.steps()):
        state = checkpoint.read_state()
        state.record.tokenization, state.record.prompts = 1, None
        with checkpoints.writing(state) as draft:
            for path in checkpoint.tensor_files():
                path.rename(draft.path / path.name)


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_it_resumes_and_evaluates_with_a_notice(make_config, tmp_path, method):
    config = make_config(method=method, data__eval=0.25, train__epochs=2)
    write_rows(config["data"]["train"], '"3.1"', method)
    stop_at(config, 1)
    write_rows(config["data"]["train"], "3.10", method)
    with pytest.raises(UserError, match="its tokens have changed"):  # as for any run of today's
        resume(config)

    as_released(run := config["output"])
    notices = tiny.Notices()
    assert resume(config, listeners=[notices])["status"] == "finished"
    assert notices.mention("In 8 rows") and notices.mention("a number keeps the digits")
    result = tunecli.evaluate(run, quiet=True)
    assert result["examples"] == 2 and "a number keeps the digits" in " ".join(result["warnings"])
    assert tunecli.predict(run, "version 1", max_new_tokens=2, quiet=True)[0]["output"] is not None
    assert tunecli.merge_adapter(run, tmp_path / "merged", quiet=True)["tuning"]["measured_on"] == "training rows"

    write_rows(config["data"]["train"], '"4.2"', method)
    with pytest.raises(UserError, match="has changed since it was trained"):
        tunecli.evaluate(run, quiet=True)
