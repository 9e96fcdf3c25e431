"""Run against run, any run on any fitting file, and the judge."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import tunecli
from tests import tiny
from tests.taught import command  # noqa: F401
from tunecli.evaluation import judge
from tunecli.inference.trained import TrainedModel

ROWS = [{"prompt": row["prompt"], "completion": "the cat sees"} for row in tiny.answer_rows(60)]
GOOD = {"train__learning_rate": 0.01, "adapter__type": "full", "data__eval": 0.5}


@pytest.fixture
def loads(monkeypatch):
    seen, load = [], TrainedModel.load_scorer
    monkeypatch.setattr(
        TrainedModel, "load_scorer", lambda self, *a, **k: seen.append(k["tuned"]) or load(self, *a, **k)
    )
    return seen


def test_the_winner_is_better_than_every_other_run(train, tmp_path, command, loads):  # noqa: F811
    data = {"data__train": str(tiny.write_rows(tmp_path / "rows.jsonl", ROWS))}
    poor, good, twin = (train(**GOOD | data | {"train__learning_rate": rate})["output"] for rate in (1e-5, 0.01, 0.01))
    result = tunecli.evaluate([poor, good], quiet=True)
    assert loads == [False, True, True]
    assert (result["winner"], result["decided_by"]) == (good, "loss")
    (pair,), alone = result["comparisons"], tunecli.evaluate(good, quiet=True)
    assert (pair["metrics"]["loss"]["second"], pair["metrics"]["loss"]["verdict"]) == (
        alone["metrics"]["loss"]["tuned"],
        "better",
    )
    assert result["runs"][1] == {"run": good} | alone
    assert result["ranking"][1]["change_ci95"] == [-end for end in reversed(pair["metrics"]["loss"]["change_ci95"])]
    report = tunecli.write_report([poor, good, twin], output=tmp_path / "page.html", quiet=True)
    assert (report["winner"], [place["finding"] for place in report["ranking"]]) == (
        None,
        [None, "no difference", "worse"],
    )
    ranking = Path(report["output"]).read_text().partition('id="ranking"')[2].partition('id="overview"')[0]
    assert "No winner" in ranking
    assert [float(end) for end in re.findall(r'class="range" x1="[\d.]+%" x2="([\d.]+)%', ranking)] == [50, 96]
    assert f"Winner, by loss: {good}." in " ".join(command("eval", poor, good)[1].split())


def test_runs_of_any_method_are_scored_on_any_fitting_file(train, tmp_path, loads):
    sft, dpo = train(ROWS, **GOOD)["output"], train(None, "dpo", data__eval=0.5)["output"]
    answers = tiny.write_rows(
        tmp_path / "answers.jsonl", [{"q": row["prompt"], "x": row["completion"]} for row in ROWS]
    )
    columns = ["prompt=q", "completion=x"]
    assert "perplexity" in tunecli.evaluate(dpo, data=answers, columns=columns, quiet=True)["metrics"]
    assert tunecli.evaluate([dpo, sft], data=answers, columns=columns, quiet=True)["winner"] == sft
    pairs, scorer = (
        tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pair_rows(9, seed=3)),
        train(None, "reward")["output"],
    )
    assert tunecli.evaluate([sft, dpo, scorer], data=pairs, quiet=True)["decided_by"] == "preference_accuracy"

    report = tunecli.write_report([sft, dpo], data=pairs, output=tmp_path / "own.html", quiet=True)
    assert "reward_accuracy" in report["runs"][1]["evaluation"]["metrics"]

    loads.clear()
    labels = tiny.write_rows(tmp_path / "odd.jsonl", [{"left": "a", "right": "b"}])
    for function in (
        tunecli.evaluate,
        lambda runs, **options: tunecli.write_report(runs, output=tmp_path / "x.html", **options),
    ):
        for options, message in (
            ({"data": labels}, "it is unclear"),
            ({"data": pairs, "metrics": ["blue"]}, "Did you mean 'bleu'"),
            ({"data": pairs, "decide_by": "exact_match"}, "need --generate"),
            ({"data": pairs, "judge": "./nobody"}, "--judge: nobody does not exist"),
        ):
            with pytest.raises(tunecli.UserError, match=message):
                function([sft, dpo], quiet=True, **options)
    with pytest.raises(tunecli.UserError, match="hold out different rows"):
        tunecli.evaluate([sft, dpo], quiet=True)
    assert loads == []


@pytest.fixture
def endpoint():
    """A judge that takes no schema, wants a key, and replies by `server.reply`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, {"data": [{"id": "umpire"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.headers["Authorization"] != "Bearer secret" or "response_format" in body:
                return self.answer(400 if self.headers["Authorization"] else 401, {"error": "no"})
            answers = re.findall(r"<answer_.>\n(.*?)\n</answer_", body["messages"][0]["content"], re.DOTALL)
            return self.answer(200, {"choices": [{"message": {"content": server.reply(*answers)}}]})

        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_judge_is_asked_in_both_orders(train, model, endpoint, monkeypatch):
    run = train(ROWS, **GOOD, train__epochs=2)["output"]

    def judged(reply, judge=f"http://127.0.0.1:{endpoint.server_port}"):
        endpoint.reply = reply
        return tunecli.evaluate(run, judge=judge, limit=10, quiet=True)

    with pytest.raises(tunecli.UserError, match=r"status 401.*TUNECLI_JUDGE_API_KEY"):
        judged(None)
    monkeypatch.setenv("TUNECLI_JUDGE_API_KEY", "secret")
    fair = judged(lambda first, second: f"A close call, but {'A' if first == 'the cat sees' else 'B'} is better.")
    assert (fair["decided_by"], fair["verdict"], fair["metrics"]["win_rate"]["ci95"]) == ("win_rate", "better", [1, 1])
    biased = judged(lambda *_: '{"better": "A"}')
    assert (biased["metrics"]["win_rate"]["tuned"], biased["metrics"]["win_rate"]["ties"]) == (0.5, 10)
    assert "chose by position in 10 of 10" in biased["warnings"][0]
    with pytest.raises(tunecli.TunecliError, match="never replied with A, B or tie"):
        judged(lambda *_: "Both.")
    local = judged(None, model)["metrics"]["win_rate"]
    assert local["wins"] + local["ties"] + local["losses"] == 10


@pytest.mark.parametrize(
    ("reply", "choice"),
    [
        ('<think>A is better.</think>{"better": "B"}', "B"),
        ("**A**", "A"),
        ("Answer A is better than B.", "A"),
        ("A is wrong. B is correct.", "B"),
        ("The better answer is B.", "B"),
        ("It is a tie.", "TIE"),
        ("A good question.", ""),
        ("A is correct, and B is correct too.", ""),
    ],
)
def test_a_judges_reply_is_read_only_where_it_is_clear(reply, choice):
    assert judge._choice(reply) == choice
