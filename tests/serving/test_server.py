"""The official client against real server processes, on the loopback address."""

import base64
import json
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import torch
from transformers import AutoTokenizer

import tunecli
from tests import oracle, taught, tiny, tiny_tasks, vision
from tests.cli import test_reasoning as reasoning
from tests.cli.test_controls import SCHEMA
from tests.data.tokenize.test_templates_properties import call, named
from tests.processes import Python
from tunecli.events import Events
from tunecli.inference.trained import SharedWeights, TrainedModel
from tunecli.runs.targets import find_target
from tunecli.serving import protocol

command, sounds, learn = taught.command, taught.sounds, reasoning.learn
KEY = "open sesame"
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "sky", "parameters": {}}}]
ENDLESS = {"model": "endless", "prompt": "cat", "max_tokens": 30_000, "temperature": 0}


@contextmanager
def serving(*runs, program=("-m", "tunecli")):
    with Python(*program, "serve", *runs, "--port", 0, TUNECLI_API_KEY=KEY, COLUMNS="999") as process:
        lines = []
        while not (found := re.search(r"http://127\.0\.0\.1:\d+/v1", "".join(lines))):
            lines.append(process.stderr.readline())
            assert lines[-1], lines
        with openai.OpenAI(base_url=found[0], api_key=KEY, max_retries=0, timeout=120) as client:
            client.process, client.url = process, found[0]
            yield client


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    endless = tiny.make_model(folder / "endless", max_position_embeddings=40_000, tie_word_embeddings=False)
    model = oracle.load_base(endless)
    model.lm_head.weight.data[[model.config.eos_token_id, *AutoTokenizer.from_pretrained(endless).all_special_ids]] = 0
    model.save_pretrained(endless)
    with serving(taught._train_sounds(tmp_path_factory.getbasetemp() / "sounds"), endless) as client:
        yield client


def ask(client, text="the 15 cat", model="run", **options):
    messages = text if isinstance(text, list) else [{"role": "user", "content": text}]
    return client.chat.completions.create(model=model, messages=messages, **{"temperature": 0} | options)


def post(client, route, body, key=KEY):
    content = body if isinstance(body, bytes) else json.dumps(body)
    return httpx.post(f"{client.url}/{route}", content=content, headers={"Authorization": f"Bearer {key}"}, timeout=60)


def streamed(chunks, name="content"):
    return "".join(getattr(choice.delta, name, None) or "" for chunk in chunks for choice in chunk.choices)


def wait_for_queue(client, size):
    deadline = time.monotonic() + 60
    while httpx.get(client.url.replace("/v1", "/health")).json()["queued"] != size:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_chat_is_answered_as_it_was_trained(client):
    assert [model.id for model in client.models.list()] == ["run", "endless"]
    answer = ask(client)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("red tree", "stop")
    *chunks, last = ask(client, stream=True, stream_options={"include_usage": True})
    assert (streamed(chunks), chunks[-1].choices[0].finish_reason, last.usage) == ("red tree", "stop", answer.usage)
    cut = ask(client, max_completion_tokens=1)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 1)
    assert streamed(ask(client, stop="d tr", stream=True)) == "re"
    held = ask(client, response_format={"type": "json_schema", "json_schema": {"name": "ticket", "schema": SCHEMA}})
    assert list(json.loads(held.choices[0].message.content)) == ["team", "urgent"]


def test_it_serves_as_a_judge(client, sounds, monkeypatch):
    monkeypatch.setenv("TUNECLI_JUDGE_API_KEY", KEY)
    options = {"limit": 3, "max_new_tokens": 4, "quiet": True}
    with pytest.raises(tunecli.UserError, match="Name one with --judge-model"):
        tunecli.evaluate(sounds, judge=str(client.base_url), **options)
    served = tunecli.evaluate(sounds, judge=str(client.base_url), judge_model="run", **options)["metrics"]["win_rate"]
    assert served["wins"] + served["ties"] + served["losses"] == 3


def test_a_bare_text_is_continued_as_transformers_would(client, sounds):
    model, tokenizer = oracle.load_tuned(sounds.parent / "model", sounds), AutoTokenizer.from_pretrained(sounds)
    ids = tokenizer("big green", return_tensors="pt")["input_ids"]
    expected = model.generate(input_ids=ids, max_new_tokens=2, do_sample=False)[0, ids.shape[1] :]
    for prompt in ("big green", ids[0].tolist(), ["cat", "big green"]):
        answer = client.completions.create(model="run", prompt=prompt, max_tokens=2, temperature=0)
        assert answer.choices[-1].text == tokenizer.decode(expected, skip_special_tokens=True)


def test_equal_prompts_in_one_request_draw_apart(client):
    answer = client.completions.create(model="endless", prompt=["cat"] * 3, max_tokens=5, seed=1)
    assert len({choice.text for choice in answer.choices}) == 3


def test_64_clients_at_once_get_what_each_would_alone(client):
    def sample(number):
        options = {"temperature": 1.5, "seed": number, "max_tokens": 8, "top_p": 0.95 if number % 3 else None}
        text = f"big {number} {list(taught.SOUNDS)[number % 3]}"
        return (
            streamed(ask(client, text, stream=True, **options))
            if number % 2
            else ask(client, text, **options).choices[0].message.content
        )

    with ThreadPoolExecutor(64) as clients:
        together = list(clients.map(sample, range(64)))
    assert together == list(map(sample, range(64))) and len(set(together)) > 8


@pytest.mark.slow
def test_memory_is_flat_over_1000_requests(client):
    def resident_after(numbers):
        with ThreadPoolExecutor(16) as clients:
            list(clients.map(lambda number: ask(client, f"{number} big " * 20, max_tokens=2, stream=False), numbers))
        ask(client, max_tokens=1)  # the heap is trimmed just after the last answer, and before a further one
        return psutil.Process(client.process._process.pid).memory_info().rss

    warm = resident_after(range(200))
    assert resident_after(range(200, 1200)) - warm < 10 * 2**20


def picture(url):
    return [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "how"}]}
    ]


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"model": "other"}, 404, "This server has: run, endless"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "assistant", "content": "x"}]}, 400, "last message"),
        ({"messages": [{"role": "user", "content": "big " * 5000}]}, 400, "with its answer it may have"),
        ({"messages": [{"role": "user", "content": "x" * 600_000}]}, 400, "characters of text"),
        ({"messages": [{"role": "user", "content": "x" * 2**24}]}, 413, "16 MiB"),
        ({"messages": picture("data:image/png;base64,AAAA")}, 400, "takes only text"),
        ({"temperature": -1}, 400, "temperature"),
        ({"n": 17}, 400, "n: "),
        ({"logprobs": True}, 400, "'logprobs' is not supported"),
        ({"tools": TOOLS, "response_format": {"type": "json_object"}}, 400, "one of the two"),
        ({"frequency_penalty": 0.5}, 400, "not supported"),
        ({"tools": [{"type": "function"}]}, 400, "each with a 'name'"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}}, 400, "schema can't"),
    ],
)
def test_a_bad_request_gets_openais_error(client, changes, status, words):
    body = {"model": "run", "messages": [{"role": "user", "content": "cat"}], "stream": True} | changes
    response = post(client, "chat/completions", body)
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"})
    assert words in error["message"]


def test_keys_routes_and_broken_bodies(client):
    assert post(client, "completions", ENDLESS, key="wrong").json()["error"]["code"] == "invalid_api_key"
    assert httpx.get(f"{client.url}/models").status_code == 401
    assert post(client, "nowhere", {}).json()["error"]["message"] == "Not Found."
    assert post(client, "completions", b"{").status_code == 400
    assert post(client, "completions", ENDLESS | {"prompt": [10**9]}).status_code == 400
    assert "/v1/chat/completions" in post(client, "embeddings", {"model": "run", "input": "x"}).text


def test_a_full_queue_refuses_and_clients_that_hang_up_free_their_places(client):
    connections = []
    for number in range(protocol.MOST_QUEUED // 16):
        body = json.dumps(ENDLESS | {"n": 16, "stream": number % 2 == 0})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
        connections.append(socket.create_connection(("127.0.0.1", httpx.URL(client.url).port)))
        connections[-1].sendall(f"{head}\r\n\r\n{body}".encode())
    wait_for_queue(client, protocol.MOST_QUEUED)
    with pytest.raises(openai.RateLimitError):
        ask(client)
    for connection in connections:
        connection.close()
    wait_for_queue(client, 0)
    # It would wait behind them, if they were still in the engine.
    assert client.completions.create(**ENDLESS | {"max_tokens": 3}).usage.completion_tokens == 3


def test_sigterm_lets_a_running_answer_finish(client, tmp_path_factory):
    with serving(next(tmp_path_factory.getbasetemp().glob("served*/endless"))) as own:
        chunks = iter(
            own.completions.create(**ENDLESS | {"max_tokens": 400}, stream=True, stream_options={"include_usage": True})
        )
        next(chunks)
        own.process.send_signal(signal.SIGTERM)
        assert list(chunks)[-1].usage.completion_tokens == 400
        assert own.process.wait(60) == 143 and "Traceback" not in own.process.stderr.read()


def test_a_failed_step_ends_its_answers_and_not_the_server(sounds):
    program = """if True:
        from tunecli.cli import main
        from tunecli.inference import engine
        def sample(logits, requests, own=engine.sample):
            if requests[0].decoding.max_new_tokens == 13:
                raise MemoryError
            return own(logits, requests)
        engine.sample = sample
        main()"""
    with serving(sounds, program=("-c", program)) as own:
        with pytest.raises(openai.InternalServerError):
            ask(own, max_tokens=13)
        with pytest.raises(openai.APIError, match="The answer failed"):
            list(ask(own, max_tokens=13, stream=True))
        assert ask(own).choices[0].message.content == "red tree"


@named("qwen3_5_think")
def test_reasoning_comes_apart_and_a_schema_holds_only_after_it(path, learn):
    run = learn(path, [reasoning.row(animal, place, why) for animal, (why, place) in reasoning.PLACES.items()])
    with serving(run) as client:
        options = {"text": "cat", "model": Path(run).name}
        message, chunks = ask(client, **options).choices[0].message, list(ask(client, stream=True, **options))
        assert (message.reasoning_content, message.content) == ("small", "house")
        assert (streamed(chunks, "reasoning_content"), streamed(chunks)) == ("small", "house")
        schema = {"type": "json_schema", "json_schema": {"name": "seven", "schema": {"const": 7}}}
        held = ask(client, response_format=schema, **options).choices[0].message
        assert (held.reasoning_content, held.content) == ("small", "7")


@named("gptoss")
def test_a_tool_is_called_and_its_result_is_read(path, learn):
    calling = reasoning.row("cat", "", tool_calls=[call("forecast", {"city": "Oslo"})])["messages"]
    answered = [*calling, {"role": "tool", "content": "big"}, {"role": "assistant", "content": "tree"}]
    run = learn(path, [{"messages": each, "tools": TOOLS} for each in (calling, answered)], steps=70)
    with serving(run) as client:
        options = {"model": Path(run).name, "tools": TOOLS}
        (choice,) = ask(client, "cat", **options).choices
        (asked,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, asked.function.name) == ("tool_calls", None, "forecast")
        assert json.loads(asked.function.arguments) == {"city": "Oslo"}
        chunks = list(ask(client, "cat", stream=True, **options))
        assert (
            not streamed(chunks)
            and chunks[-1].choices[0].delta.tool_calls[0].function.arguments == asked.function.arguments
        )
        turns = [calling[0], choice.message, {"role": "tool", "tool_call_id": asked.id, "content": "big"}]
        assert ask(client, turns, **options).choices[0].message.content == "tree"


def test_pictures_vectors_and_labels(train, model_of, tmp_path):
    folder, _ = vision.make("qwen3_vl", tmp_path / "vision")
    vision.draw(path := tmp_path / "a.png", 1)
    url, texts = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode(), ["big cat", "a dog"]
    embedder, classifier = (train(None, method, model=model_of("bert"))["output"] for method in ("embed", "classify"))
    tiny_tasks.write_pictures(tmp_path / "pictures", 8)
    sorter = train(None, "classify-image", model=model_of("vit"), data__train=str(tmp_path / "pictures"))["output"]
    scorer = train(None, "reward")["output"]
    with serving(folder, embedder, classifier, sorter, scorer) as client:
        (scored,) = post(client, "classify", {"model": Path(scorer).name, "input": "why"}).json()["data"]
        assert scored["output"] == pytest.approx(tunecli.predict(scorer, "why", quiet=True)[0]["output"])
        (expected,) = tunecli.predict(folder, "how", images=path, max_new_tokens=6, quiet=True)
        for _ in range(2):  # the second time from the cache
            assert ask(client, picture(url), "vision", max_tokens=6).choices[0].message.content == expected["output"]
        for named_place in (str(path), path.as_uri(), f"{client.url}/models"):
            with pytest.raises(openai.BadRequestError, match="opens no path"):
                ask(client, picture(named_place), "vision")
        with pytest.raises(openai.BadRequestError, match="picture"):
            ask(client, picture("data:image/png;base64,AAAA"), "vision")

        vectors = client.embeddings.create(model=Path(embedder).name, input=texts)
        assert vectors.usage.prompt_tokens > 4
        for ours, row in zip(vectors.data, tunecli.predict(embedder, texts, quiet=True), strict=True):
            assert ours.embedding == pytest.approx(row["output"], abs=1e-6)
        for run, given, asked in ((classifier, texts, texts), (sorter, [url], [str(path)])):
            labels = post(client, "classify", {"model": Path(run).name, "input": given}).json()["data"]
            for ours, row in zip(labels, tunecli.predict(run, asked, quiet=True), strict=True):
                assert ours["output"] == row["output"] and ours["probabilities"] == pytest.approx(row["probabilities"])
        assert "opens no path" in post(client, "classify", {"model": Path(sorter).name, "input": str(path)}).text


@pytest.mark.parametrize("adapter", ["lora", "qlora"])
def test_runs_on_one_base_share_its_weights(train, adapter):
    runs, shared = [train(adapter__type=adapter, train__seed=seed)["output"] for seed in (1, 2)], SharedWeights()
    first, second = (TrainedModel(find_target(run), shared).load_scorer(50, Events(), tuned=True) for run in runs)
    for (name, one), other in zip(first.named_parameters(), second.parameters(), strict=True):
        assert (one.data_ptr() == other.data_ptr()) == ("lora_" not in name)
    sequence = first.filler
    assert not torch.equal(first([sequence])[0].logprobs, second([sequence])[0].logprobs)


def test_mistakes_are_refused_before_a_model_loads(command, sounds):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another" in " ".join(command("serve", sounds, "--port", taken.getsockname()[1])[2].split())
    assert "have the name 'run'" in command("serve", sounds, sounds)[2]
    assert command("serve", sounds, "--api-key", "")[0] == 2


def test_an_open_server_without_a_key_warns(command, sounds, monkeypatch):
    def stop(*arguments):
        raise tunecli.UserError("far enough")

    monkeypatch.delenv("TUNECLI_API_KEY", raising=False)
    monkeypatch.setattr("tunecli.serving.models.Models", stop)  # so it never listens
    assert "no key" in " ".join(command("serve", sounds, "--host", "0.0.0.0", "--port", 0)[2].split())
    assert "no key" not in " ".join(command("serve", sounds, "--port", 0)[2].split())
