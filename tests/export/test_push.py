"""Pushes go to a stand-in for the Hub on this machine, from a process that knows no other endpoint."""

import base64
import hashlib
import json
import multiprocessing
import re
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import ModelCard, constants
from peft import AutoPeftModelForCausalLM
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM

import tunecli
from tests import rewarding, tiny, tiny_tasks, vision
from tunecli.commands.push import push

REPO, TOKEN = "me/tuned", "hf_standin"
SYSTEM = "/think about /srv/tickets first"  # which looks like a path
ROWS = [{"prompt": f"PRIVATE question {n}", "completion": f"PRIVATE answer {n % 2}"} for n in range(12)]


class Hub(ThreadingHTTPServer):
    def __init__(self, token_file):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.token_file = f"http://127.0.0.1:{self.server_port}", token_file

    def reset(self):
        self.private, self.files, self.large, self.received, self.faults = {}, {}, {}, [], {}
        self.token_file.write_text(TOKEN)

    def create(self, repo, private, files=()):
        self.private[repo], self.files[repo] = private, {".gitattributes": b"", **dict(files)}

    def answer(self, path, body):
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization'] or 'me'}/{asked['name']}"
            if not repo.startswith("me/"):
                return 403, {"error": "You don't have the rights to create a model under this namespace"}
            if is_new := repo not in self.files:
                self.create(repo, asked.get("visibility") == "private" or bool(asked.get("private")))
            return 200 if is_new else 409, {"url": f"{self.url}/{repo}"}
        if path == "/api/validate-yaml":
            is_bad = "license: mine" in json.loads(body)["content"]
            return (400, {"errors": [{"message": "unknown license"}]}) if is_bad else (200, {})
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            for each in objects:
                each["actions"] = {"upload": {"href": f"{self.url}/large/{each['oid']}"}}
            return 200, {"objects": objects}
        if path.startswith("/large/"):
            self.large[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        found = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(\w+)/main)?", path)
        if not found or (repo := found[1]) not in self.files:
            return 404, {"error": "Repository not found"}
        if found[2] == "preupload":
            modes = {each["path"]: "lfs" if each["size"] > 10_000 else "regular" for each in json.loads(body)["files"]}
            return 200, {"files": [{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in modes]}
        if found[2] == "commit":
            self.commit(self.files[repo], map(json.loads, body.splitlines()))
            return 200, {"commitUrl": f"{self.url}/{repo}/commit/{'c' * 40}", "commitOid": "c" * 40}
        siblings = [{"rfilename": name} for name in self.files[repo]]
        return 200, {"id": repo, "private": self.private[repo], "siblings": siblings}

    def commit(self, files, lines):
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                content = base64.b64decode(value["content"]) if kind == "file" else self.large[value["oid"]]
                files[value["path"]] = content
                self.received.append(content)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.received.append(self.path.encode() + body)
        fault = next((status for part, status in hub.faults.items() if part in self.path), None)
        if fault == "hang up":
            return
        if not self.path.startswith("/large/") and self.headers["Authorization"] != f"Bearer {TOKEN}":
            fault = 401
        status, answer = (fault, {"error": "Not now"}) if fault else hub.answer(self.path, body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with Hub(home / "token") as hub, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": home, "HF_TOKEN_PATH": hub.token_file, "HF_TOKEN": ""}
        variables |= {"HF_HUB_OFFLINE": 0, "HF_HUB_DISABLE_XET": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "no_proxy": "*"}
        with pytest.MonkeyPatch.context() as patch:  # huggingface_hub reads these once, when it is imported
            for name, value in variables.items():
                patch.setenv(name, str(value))
            assert client.submit(eval, "__import__('huggingface_hub').HfApi().endpoint").result() == hub.url
        hub.push = lambda run, repo=REPO, **options: client.submit(push, run, repo, quiet=True, **options).result(120)
        yield hub
        hub.shutdown()


@pytest.fixture
def hub(server, tmp_path_factory):
    """After each test, every byte that it received is searched for this machine's paths and the rows' text."""
    server.reset()
    yield server
    for secret in (tmp_path_factory.getbasetemp(), Path(__file__).parents[2], "PRIVATE"):
        assert [each[:200] for each in server.received if str(secret).encode() in each] == []


@pytest.fixture
def on_hub(tmp_path, monkeypatch):
    """Gives a model an id, by putting it in a cache of downloads."""

    def add(folder):
        repository = tmp_path / "downloads/models--owner--base"
        shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("a" * 40)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
        return "owner/base"

    return add


@pytest.fixture
def run(train):
    return Path(train(ROWS)["output"])


def download(hub, tmp_path):
    for path in tmp_path.glob("rows-*"):  # whoever downloads it has no rows
        path.unlink()
    for name, content in hub.files[REPO].items():
        (path := tmp_path / "download" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return tmp_path / "download"


def answers(run):
    return tunecli.predict(run, ["the cat", "why"], max_new_tokens=8, quiet=True)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_an_adapter_goes_alone_and_answers_as_trained(hub, train, model, on_hub, tmp_path):
    base, rows = on_hub(model), tiny.write_rows(tmp_path / "rows-held-out.jsonl", ROWS)
    (template := tmp_path / "own.jinja").write_text("the bird " + tiny.CHATML)
    record = train(
        ROWS,
        model=base,
        model__chat_template=str(template),
        model__tokenizer=str(model),
        adapter__from=train(model=base)["output"],
        data__eval=str(rows),
        data__system=SYSTEM,
        train__save_every=1,
        train__learning_rate=0.02,
        callbacks=[{"name": "tensorboard"}],
    )
    run = Path(record["output"])
    assert record["labels"] and str(rows) in str(record["warnings"])
    edit_json(run / "run.json", error="PRIVATE", stop_reason="PRIVATE")
    for name in ("notes.txt", "sampled-answers.jsonl", "report.html", "mine.safetensors", "my_config.json"):
        (run / name).write_text("PRIVATE")
    before, expected = contents(run), answers(run)

    result = hub.push(run)
    assert contents(run) == before
    assert (result["url"], result["private"], result["warnings"]) == (f"{hub.url}/{REPO}", True, [])
    assert hub.private == {REPO: True}
    assert set(result["files"]) == hub.files[REPO].keys() - {".gitattributes"}
    assert set(result["files"]) == {
        *("adapter_config.json", "adapter_model.safetensors", "generation_config.json", "chat_template.jinja"),
        *("tokenizer.json", "tokenizer_config.json", "README.md", "config.yaml", "run.json"),
    }
    assert before[run / "adapter_model.safetensors"] in hub.large.values()

    folder = download(hub, tmp_path)
    assert answers(folder) == expected != answers(model)
    ids = torch.arange(8)[None]
    ours, theirs = (AutoPeftModelForCausalLM.from_pretrained(each)(ids).logits for each in (run, folder))
    assert torch.equal(ours, theirs)
    card = ModelCard.load(folder / "README.md")
    assert card.data.base_model == base and SYSTEM in card.text
    assert set(re.findall(r"`(\w+\.(?:jsonl?|yaml))`", card.text)) == {"config.yaml"}
    assert tunecli.merge_adapter(folder, tmp_path / "merged", quiet=True)["tuning"]["kept"] > 0.9


@pytest.mark.parametrize(("method", "name"), [("classify", "sentences"), ("embed", "bert"), ("classify-image", "vit")])
def test_other_tasks_keep_their_files_and_labels(hub, train, model_of, on_hub, tmp_path, method, name):
    keys, given = {}, "a cat"
    if method == "classify-image":
        keys = {"data__train": str(tiny_tasks.write_pictures(tmp_path / "pictures", 8))}
        given = str(tmp_path / "pictures/red/00.png")
    run = Path(train(None, method, model=on_hub(model_of(name)), **keys)["output"])
    for pooling in run.glob("*_Pooling"):
        (pooling / "notes.txt").write_text("PRIVATE")
    hub.push(run)
    folder = download(hub, tmp_path)
    assert tunecli.predict(folder, given, quiet=True) == tunecli.predict(run, given, quiet=True)
    assert ("`red`" in (folder / "README.md").read_text()) == (method != "embed")


def test_a_vision_model_keeps_its_processor(hub, train, tmp_path):
    run = train(vision.rows(tmp_path), model=vision.make("llava", tmp_path / "llava")[0])["output"]
    hub.push(run)
    assert hub.files[REPO]["processor_config.json"] == Path(run, "processor_config.json").read_bytes()


@pytest.mark.parametrize("kind", ["merged", "full", "full on the Hub"])
def test_a_whole_model_needs_no_local_base(hub, train, model, on_hub, tmp_path, kind):
    base = shutil.copytree(model, tmp_path / "base")
    edit_json(base / "config.json", _name_or_path="PRIVATE/relative", trained_from=str(tmp_path / "earlier"))
    edit_json(base / "tokenizer_config.json", name_or_path=str(base), tokenizer_file=str(base / "tokenizer.json"))
    keys = {"model": on_hub(base) if "Hub" in kind else base, "adapter__type": "lora" if kind == "merged" else "full"}
    run = train(ROWS, data__system=SYSTEM, **keys)["output"]
    if kind == "merged":
        run = tunecli.merge_adapter(run, tmp_path / "merged", quiet=True)["output"]
    Path(run, "notes.txt").write_text("PRIVATE")
    expected = answers(run)
    assert hub.push(run)["warnings"] == []
    shutil.rmtree(base)
    folder = download(hub, tmp_path)
    assert answers(folder) == expected
    ours, theirs = (AutoModelForCausalLM.from_pretrained(each)(torch.arange(8)[None]).logits for each in (run, folder))
    assert torch.equal(ours, theirs)
    card = ModelCard.load(folder / "README.md")
    assert card.data.pipeline_tag == "text-generation" and SYSTEM in card.text


def test_a_merged_classifier_gets_a_card_that_says_how_to_load_it(hub, train, model_of, tmp_path):
    run = train(None, "classify", model=model_of("sentences"))["output"]
    hub.push(merged := tunecli.merge_adapter(run, tmp_path / "merged", quiet=True)["output"])
    folder = download(hub, tmp_path)
    card = ModelCard.load(folder / "README.md")
    assert card.data.pipeline_tag == "text-classification" and "SentenceTransformer(FOLDER)" in card.text
    assert (SentenceTransformer(str(folder)).encode("a cat") == SentenceTransformer(merged).encode("a cat")).all()


def test_a_local_base_is_warned_of_and_can_be_given_its_id(hub, run, model):
    (warning,) = hub.push(run)["warnings"]
    assert f"local folder {model}, which others can't get" in warning
    assert json.loads(hub.files[REPO]["adapter_config.json"])["base_model_name_or_path"] == f"./{model.name}"
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace(str(model), "owner/base"))
    assert hub.push(run)["warnings"] == []
    assert json.loads(hub.files[REPO]["adapter_config.json"])["base_model_name_or_path"] == "owner/base"


@pytest.mark.parametrize("method", ["grpo", "distill"])
def test_teachers_and_rewards_lose_their_paths(hub, train, model, on_hub, tmp_path, method):
    (schema := tmp_path / "schema.json").write_text("{}")
    own = {"name": "rewarding:by_ids", "folder": str(Path(rewarding.__file__).parent), "key": "PRIVATE"}
    rewards = [own, {"name": "valid_json", "schema": str(schema)}, {"name": "regex", "pattern": r"\d/\d"}]
    keys = {"method__rewards": rewards, **rewarding.SHORT} if method == "grpo" else {"method__teacher": str(model)}
    run = train(ROWS, method, model=on_hub(model), train__max_steps=1, **keys)["output"]
    hub.push(run)
    assert answers(download(hub, tmp_path)) == answers(run)
    pushed = yaml.safe_load(hub.files[REPO]["config.yaml"])["method"]
    assert pushed["rewards"][2]["pattern"] == r"\d/\d" if method == "grpo" else pushed["teacher"] == f"./{model.name}"


def test_a_run_of_the_first_release_gets_its_prompt_format_from_its_rows(hub, run):
    prompts = json.loads((run / "run.json").read_text())["prompts"]
    edit_json(run / "run.json", prompts=None)
    hub.push(run)
    assert json.loads(hub.files[REPO]["run.json"])["prompts"] == prompts


def test_the_users_edits_of_the_card_are_kept_but_not_a_path(hub, run):
    card = (run / "README.md").read_text()
    (run / "README.md").write_text(card.replace("---", "---\nlicense: mit", 1))
    hub.push(run)
    assert ModelCard(hub.files[REPO]["README.md"].decode()).data.license == "mit"
    for text, message in {
        f"{card}\nSee {run}/log.": "local path",
        "---\nlicense: mine\n---": "unknown license",
    }.items():
        (run / "README.md").write_text(text)
        with pytest.raises(tunecli.UserError, match=message):
            hub.push(run)
    (run / "README.md").unlink()
    hub.push(run)
    assert ModelCard(hub.files[REPO]["README.md"].decode()).data.tags == ["tunecli"]


def test_nothing_becomes_public_unasked(hub, run):
    hub.create(REPO, private=False)
    with pytest.raises(tunecli.UserError, match=r"is public\. Pass --public"):
        hub.push(run, "tuned")
    assert (list(hub.files[REPO]), hub.large) == ([".gitattributes"], {})
    assert hub.push(run, "tuned", public=True)["repo"] == REPO
    assert not hub.push(run, "me/new", public=True)["private"]
    hub.create("me/old", private=True)
    assert "was private and stays so" in hub.push(run, "me/old", public=True)["warnings"][-1]
    assert hub.private == {REPO: False, "me/new": False, "me/old": True}


def test_a_second_push_removes_the_earlier_model_and_nothing_else(hub, run, tmp_path):
    merged = tunecli.merge_adapter(run, tmp_path / "merged", quiet=True)["output"]
    kept = {".gitattributes", "LICENSE", "figures/loss.png", "old.gguf"}
    old = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "task.json"]
    hub.create(REPO, True, dict.fromkeys([*kept, *old, "1_Pooling/config.json", "special_tokens_map.json"], b""))
    for folder in (run, merged, run):
        earlier, result = set(hub.files[REPO]), hub.push(folder)
        assert hub.files[REPO].keys() == {*result["files"], *kept}
        assert set(result["removed"]) == earlier - hub.files[REPO].keys()
        assert "old.gguf" in result["warnings"][-1]


def test_mistakes_are_refused_before_any_request(hub, train, model):
    run = Path(train(train__save_every=1)["output"])

    def refused(message, folder=run, repo=REPO):
        with pytest.raises(tunecli.UserError, match=message):
            hub.push(folder, repo)
        assert hub.received == []

    for name in ("a/b/c", "me/my model", "", f"{hub.url}/{REPO}"):
        refused("OWNER/NAME", repo=name)
    refused("neither a run nor", model)
    refused("does not exist", run / "nothing")
    refused("is a checkpoint", next(run.glob("checkpoints/step-*")))
    hub.token_file.unlink()
    refused("hf auth login")
    (run / "adapter_model.safetensors").unlink()
    refused("adapter_model.safetensors is missing")
    edit_json(run / "run.json", status="stopped")
    refused("'stopped'. Finish it")


def test_the_hubs_refusals_are_explained(hub, run):
    def fails(message, status, repo=REPO):
        with pytest.raises(tunecli.TunecliError, match=message) as caught:
            hub.push(run, repo)
        assert caught.value.exit_status == status

    fails("may not write to other/tuned", 2, "other/tuned")
    for part, fault, message, status in [
        ("/", "hang up", "can't be reached", 2),
        ("/preupload/", 403, "write access", 2),
        ("/large/", 413, "413, Not now", 1),
        ("/commit/", "hang up", "can't be reached", 1),
    ]:
        hub.faults = {part: fault}
        fails(message, status)
    hub.faults = {}
    hub.token_file.write_text("hf_expired")
    fails("doesn't accept your token", 2)
    assert list(hub.files[REPO]) == [".gitattributes"]
