"""Each tracker against its real library, by reading back what it wrote."""

import json
import os
import struct
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import pytest

import tunecli
from tests import tiny
from tests.stopping import record_of, resume, stop_at
from tunecli import TunecliError, UserError
from tunecli.callbacks.trackers import Tracker


def needs(library):
    return pytest.mark.needs(library, find_spec(library) is not None)


@pytest.fixture(autouse=True)
def requests(tmp_path, monkeypatch):
    """The environment asks each library to use a server. It turns everyone away, and lists what it was asked."""
    asked = []

    class Refuser(BaseHTTPRequestHandler):
        def refuse(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            asked.append(self.path)
            self.send_error(401)

        do_GET = do_POST = refuse

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        variables = {"MLFLOW_TRACKING_URI": address, "WANDB_BASE_URL": address, "WANDB_MODE": "online"}
        variables |= {"WANDB_API_KEY": "0" * 40, "NETRC": str(tmp_path / "netrc"), "NO_PROXY": "127.0.0.1"}
        variables |= {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(tmp_path)
        yield asked
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()  # it keeps the working directory and the environment that it first saw
        server.shutdown()


@pytest.fixture
def stopped_and_resumed(make_config):
    """Trains four steps with a stop after the second, and returns the run folder."""

    def run(callback):
        config = make_config(tiny.answer_rows(10), data__eval=0.2, train__epochs=2, callbacks=[callback])
        stop_at(config, 2)
        return Path(resume(config)["output"])

    return run


def assert_mirrors(curves, folder):
    """`curves` has each figure's steps and values."""
    expected = defaultdict(list)
    for line in tiny.read_rows(folder / "metrics.jsonl"):
        step, group = line.pop("step"), "eval" if "eval" in line else "train"
        for name, value in line.get("eval", line).items():
            expected[f"{group}/{name}"].append((step, pytest.approx(value)))
    assert [step for step, _ in curves["train/loss"]] == [1, 2, 3, 4]
    assert [step for step, _ in curves["eval/loss"]] == [0, 2, 4]
    assert curves == expected


@needs("tensorboard")
def test_tensorboard(stopped_and_resumed):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = stopped_and_resumed("tensorboard")
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    tags = events.Tags()["scalars"]
    assert_mirrors({tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in tags}, folder)
    (config,), (status,) = events.Tensors("config"), events.Tensors("status")
    assert b"batch_size: 4" in config.tensor_proto.string_val[0]
    assert status.tensor_proto.string_val[0].strip() == b"finished"


@needs("mlflow")
def test_mlflow(stopped_and_resumed, requests):
    folder = stopped_and_resumed({"name": "mlflow", "experiment": "tickets"})
    from mlflow import MlflowClient

    assert Path("mlflow.db").is_file()
    client = MlflowClient("sqlite:///mlflow.db")
    experiment = client.get_experiment_by_name("tickets").experiment_id
    first, second = client.search_runs([experiment], order_by=["start_time"])
    assert (first.info.status, second.info.status, second.info.run_name) == ("KILLED", "FINISHED", folder.name)
    assert second.data.params["train.batch_size"] == "4"
    histories = {name: client.get_metric_history(second.info.run_id, name) for name in second.data.metrics}
    assert_mirrors({name: sorted((each.step, each.value) for each in got) for name, got in histories.items()}, folder)
    assert requests == []


@needs("mlflow")
def test_mlflow_uses_the_server_that_the_config_names(make_config, requests):
    config = make_config(callbacks=[{"name": "mlflow", "uri": os.environ["MLFLOW_TRACKING_URI"]}])
    with pytest.raises(TunecliError, match=r"The mlflow callback can't start.*401"):
        tunecli.train(config, quiet=True)
    assert "experiment_name=tunecli" in requests[-1]
    assert record_of(config["output"])["status"] == "failed"
    assert resume(config | {"callbacks": []})["status"] == "finished"


@needs("mlflow")
def test_a_password_is_kept_out_of_the_config(train):
    with pytest.raises(UserError, match="MLFLOW_TRACKING_PASSWORD"):
        train(callbacks=[{"name": "mlflow", "uri": "http://me:secret@127.0.0.1:1"}])


def wandb_records(path):
    """The file is a LevelDB log: blocks of 32 KiB, in which each part of a record has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, parts = path.read_bytes(), 7, b""
    while at < len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        parts, at = parts + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(parts)
            parts = b""
        at += left if (left := -at % 2**15) < 7 else 0


@needs("wandb")
def test_wandb(stopped_and_resumed, requests):
    folder = stopped_and_resumed({"name": "wandb", "project": "tickets", "entity": "support"})
    runs = {}
    for path in Path("wandb").glob("offline-run-*/*.wandb"):
        records = list(wandb_records(path))
        runs[next(each.exit.exit_code for each in records if each.HasField("exit"))] = records
    assert runs.keys() == {0, 1}
    run = next(each.run for each in runs[0] if each.HasField("run"))
    assert (run.project, run.entity, run.display_name) == ("tickets", "support", folder.name)
    assert {item.key: json.loads(item.value_json) for item in run.config.update}["train"]["batch_size"] == 4
    curves = defaultdict(list)
    for history in (each.history for each in runs[0] if each.HasField("history")):
        for item in history.item:
            if not (name := item.key or item.nested_key[0]).startswith("_"):
                curves[name].append((history.step.num, json.loads(item.value_json)))
    assert_mirrors(curves, folder)
    assert requests == []


@needs("wandb")
def test_wandb_goes_online_when_the_config_asks(train, requests):
    with pytest.raises(TunecliError, match="The wandb callback can't start"):
        train(callbacks=[{"name": "wandb", "online": True}])
    assert "/graphql" in requests


class Flaky(Tracker):
    library = "flaky"

    seen: list = []

    def open(self, event):
        self.seen.append("open")

    def log(self, step, figures):
        self.seen.append(step)
        if step == 2:
            raise ConnectionError("the server has gone")

    def log_samples(self, step, samples):
        self.seen.append(samples)

    def close(self, summary):
        self.seen.append(summary["status"])


def test_a_tracker_that_fails_costs_one_warning_and_no_training(train, capsys):
    tracker = Flaky()
    run = train(listeners=[tracker], train__epochs=2)
    assert (run["status"], run["steps"]) == ("finished", 4)
    assert tracker.seen == ["open", 1, 2, "finished"]
    assert capsys.readouterr().err.count("flaky failed (the server has gone)") == 1


def test_a_missing_library_is_named_with_its_extra():
    with pytest.raises(UserError, match=r'pip install "\.\[flaky\]"'):
        Flaky().check_installed("callbacks")
