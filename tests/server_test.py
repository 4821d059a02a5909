"""`nextok serve`, through OpenAI's own client and through plain HTTP on loopback."""

import contextlib
import http.client
import json
import os
import random
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from serving import KEY, NEXTOK, serving, strictly

import openai

TINY = str(Path(__file__).resolve().parent / "fixtures/tiny-qwen2")
SMOL = "smollm2-135m-instruct"
QUESTION = [{"role": "user", "content": "Name a warm colour."}]
CONTEXT = 1 << 17
ENDLESS = {"prompt": "a", "max_tokens": CONTEXT, "ignore_eos": True, "draft": "off"}
TWO_GIB = f"-v {2 << 20}"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs the limits and the /proc of Linux")


@pytest.fixture(scope="module")
def long_context(tmp_path_factory):
    """The tiny model's rotary positions work for any length."""
    config = shutil.copytree(TINY, tmp_path_factory.mktemp("long") / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": CONTEXT}))
    return str(config.parent)


@pytest.fixture(scope="module")
def tiny(long_context):
    guards = ["--api-key", KEY, "--allow-origin", "http://app.test", "--allow-host", "box.test"]
    with serving(long_context, *guards) as server:
        yield server


@pytest.fixture(scope="module")
def gpt2(real_model):
    with serving(real_model("gpt2")) as server:
        yield server


@pytest.fixture(scope="module")
def smol(real_model):
    with serving(real_model(SMOL)) as server:
        yield server


def test_chat_equals_generate_streamed_or_not(tiny):
    expected = tiny.generate(
        "--chat", QUESTION[0]["content"], "-s", "5", "--samples", "2", "-n", "20", "--logprobs", "2"
    )
    request = {"model": tiny.model, "seed": 5, "n": 2, "max_completion_tokens": 20, "logprobs": True, "top_logprobs": 2}
    parts = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("Name a warm ", "colour.")]}]
    whole = strictly(tiny.client.chat.completions.create(messages=parts, **request))
    stream = tiny.client.chat.completions.create(
        messages=QUESTION, stream=True, stream_options={"include_usage": True}, **request
    )
    *chunks, last = map(strictly, stream)

    for index, want in enumerate(expected["choices"]):
        choice, deltas = whole.choices[index], [c for chunk in chunks for c in chunk.choices if c.index == index]
        assert choice.message.content == want["text"] == "".join(c.delta.content or "" for c in deltas)
        assert [token.logprob for token in choice.logprobs.content] == [token["logprob"] for token in want["logprobs"]]
        assert choice.logprobs.content == [token for c in deltas for token in c.logprobs.content]
        assert [c.finish_reason for c in deltas] == [None] * (len(deltas) - 1) + [choice.finish_reason]
        assert choice.finish_reason == {"eos": "stop", "length": "length"}[want["finish_reason"]]
        assert deltas[0].delta.role == "assistant"
    generated = sum(len(choice["token_ids"]) for choice in expected["choices"])
    for usage in whole.usage, last.usage:
        assert (usage.prompt_tokens, usage.completion_tokens) == (expected["prompt_tokens"], generated)
    assert last.choices == [] and last.usage.prompt_tokens_details.cached_tokens == 32


def test_completions_take_lists_token_ids_stops_and_our_options(gpt2):
    first = gpt2.generate("One, two,", "--greedy", "-n", "3")["choices"][0]
    request = {"model": "openai-community/gpt2", "temperature": 0, "max_tokens": 9}
    listed = strictly(gpt2.client.completions.create(prompt=["A", first["text"]], n=2, **request))
    by_ids = strictly(gpt2.client.completions.create(prompt=first["token_ids"], **request))
    assert [choice.index for choice in listed.choices] == [0, 1, 2, 3]
    assert listed.choices[3].text == by_ids.choices[0].text != listed.choices[0].text

    stopped = gpt2.client.completions.create(prompt="One, two,", stop=[","], **request).choices[0]
    assert (stopped.text, stopped.finish_reason) == (first["text"].split(",")[0], "stop")
    ours = gpt2.client.completions.create(prompt="One, two,", extra_body={"beams": 2, "regex": " [A-Z]{3}"}, **request)
    assert re.fullmatch(" [A-Z]{3}", ours.choices[0].text)
    assert (
        gpt2.client.completions.create(
            model="gpt2", prompt="A", extra_body={"ignore_eos": True}
        ).usage.completion_tokens
        == 128
    )
    assert [strictly(model).id for model in gpt2.client.models.list()] == [request["model"]]
    assert gpt2.client.models.retrieve(request["model"]).id == request["model"]


def test_a_repeated_prompt_gets_the_next_seed_and_what_is_cut_or_too_large_is_said(tiny):
    def texts(**request):
        answer = tiny.client.completions.create(model=tiny.model, max_tokens=6, **request)
        return [choice.text for choice in answer.choices]

    alone = [texts(prompt=prompt, seed=seed)[0] for prompt, seed in [("A", 1), ("B", 1), ("A", 2)]]
    assert texts(prompt=["A", "B", "A"], seed=1) == alone
    assert texts(prompt="A", top_p=0) == texts(prompt="A", temperature=0)
    cut = {"prompt": [5] * 12, "max_tokens": CONTEXT - 2, "truncate": True, "logit_bias": {"0": 100}}
    assert json.loads(tiny.ask("/v1/completions", cut)[1])["truncated_tokens"] == 10
    with pytest.raises(openai.BadRequestError, match="echo"):
        texts(prompt=[5] * 4000, n=16, echo=True, logprobs=20)


def test_an_echo_gives_the_prompts_logprobs_as_score_does(gpt2):
    pair = {"prompt": "The", "continuation": " café is open"}
    command = [NEXTOK, "score", "--pairs", "-", "-m", "gpt2"]
    score = json.loads(subprocess.run(command, input=json.dumps(pair).encode(), capture_output=True, check=True).stdout)
    request = {"model": "gpt2", "prompt": "The café is open", "echo": True, "logprobs": 1}
    choice = gpt2.client.completions.create(max_tokens=0, **request).choices[0]
    assert (choice.text, choice.finish_reason) == (request["prompt"], "length")
    assert (choice.logprobs.token_logprobs[0], choice.logprobs.top_logprobs[0]) == (None, None)
    assert sum(choice.logprobs.token_logprobs[1:]) == pytest.approx(score["logprob"], abs=1e-4)
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (["The", " café", " is", " open"], [0, 3, 8, 11])

    for bias in {}, {"50256": 100}:
        chunks = gpt2.client.completions.create(max_tokens=1, logit_bias=bias, stream=True, **request)
        logprobs = [value for chunk in chunks for value in chunk.choices[0].logprobs.token_logprobs]
        assert logprobs[:-1] == choice.logprobs.token_logprobs


def test_response_formats_parse(smol):
    class Colour(openai.BaseModel):
        name: str
        is_warm: bool

    parsed = smol.client.chat.completions.parse(model=SMOL, messages=QUESTION, temperature=0, response_format=Colour)
    assert isinstance(parsed.choices[0].message.parsed, Colour)
    request = {"model": SMOL, "messages": QUESTION, "temperature": 0, "max_tokens": 200}
    for any_object in {"type": "json_object"}, {"type": "json_schema", "json_schema": {"name": "any"}}:
        reply = smol.client.chat.completions.create(response_format=any_object, **request)
        assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_a_penalty_takes_effect(gpt2):
    request = {"model": "gpt2", "prompt": "One, two,", "temperature": 0, "max_tokens": 5, "logprobs": 0}
    tokens = gpt2.client.completions.create(presence_penalty=-50, **request).choices[0].logprobs.tokens
    assert tokens == tokens[:1] * 5


def test_the_server_exits_once_a_mapped_table_is_rewritten(tmp_path):
    folder = shutil.copytree(Path(TINY).with_name("tiny-gpt-neox"), tmp_path / "model")
    with serving(str(folder)) as server:
        assert server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 200
        os.utime(folder / "model.safetensors", (0, 0))
        with contextlib.suppress(ConnectionError):
            assert server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 500
        assert server.process.wait(600) == 1
        assert b"model.safetensors changed" in server.process.stderr.read()


def test_a_model_that_gives_no_number_is_the_servers_fault(tmp_path):
    for weights in shutil.copytree(TINY, tmp_path / "model").glob("*.safetensors"):
        contents = weights.read_bytes()
        weights.write_bytes(contents[: 8 + int.from_bytes(contents[:8], "little")].ljust(len(contents), b"\xff"))
    with serving(str(tmp_path / "model")) as server:
        status, body, _ = server.ask("/v1/completions", {"prompt": "a"})
    assert (status, json.loads(body)["error"]["code"]) == (500, "model_failed")


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "tools"),
        ({"messages": [{"role": "assistant", "content": None, "tool_calls": "f()"}]}, 400, "tool_calls"),
        ({"functions": [{"name": "f"}]}, 400, "functions"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"think": "a lot"}, 400, "think"),
        ({"chat_template_kwargs": {"messages": []}}, 400, "chat_template_kwargs"),
        ({"add_generation_prompt": False}, 400, "add_generation_prompt"),
        ({"stop_token_ids": [1] * 1025}, 400, "stop_token_ids"),
        ({"reasoning_effort": "huge"}, 400, "reasoning_effort"),
        ({"temprature": 0}, 400, "temprature"),
        ({"temperature": -1}, 400, "temperature"),
        ({"top_p": "high"}, 400, "top_p"),
        ({"n": 129}, 400, "n"),
        ({"n": 0}, 400, "n"),
        ({"max_tokens": 1, "max_new_tokens": 2}, 400, "max_new_tokens"),
        ({"beams": 17}, 400, "beams"),
        ({"stop": ["a"] * 17}, 400, "stop"),
        ({"logit_bias": {"99999999": 1}}, 400, "logit_bias"),
        ({"json_schema": "Cargo.toml"}, 400, "json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, 400, "json_schema"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "a " * CONTEXT}], "stream": True}, 400, None),
        ({"messages": [{"role": "user", "content": "a" * (3 << 20)}]}, 413, None),
        ({"model": "gpt2"}, 404, "model"),
    ],
)
def test_a_refusal_names_the_field(tiny, fields, status, param):
    with pytest.raises(openai.APIStatusError) as refusal:
        tiny.client.chat.completions.create(model=tiny.model, messages=QUESTION, extra_body=fields)
    openai.types.ErrorObject.model_validate(refusal.value.body, strict=True)
    assert (refusal.value.status_code, refusal.value.param) == (status, param)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": ""}, 401),
        ({"Authorization": f"Bearer {KEY}x"}, 401),
        ({"Host": "rebound.test:8080"}, 403),
        ({"Host": "localhost.rebound.test"}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "BOX.test", "Origin": "http://app.test"}, 200),
    ],
)
def test_the_key_the_host_and_the_origin_are_checked(tiny, headers, status):
    got, body, answer = tiny.ask("/v1/models", headers=headers)
    assert got == status and KEY not in body
    assert answer["Access-Control-Allow-Origin"] == (headers.get("Origin") if status == 200 else None)


def test_health_and_a_browsers_preflight_need_no_key(tiny):
    assert tiny.ask("/health", headers={"Authorization": ""})[0] == 200
    asking = {"Authorization": "", "Origin": "http://app.test", "Access-Control-Request-Headers": "authorization"}
    status, _, answer = tiny.ask("/v1/completions", headers=asking, method="OPTIONS")
    assert (status, answer["Access-Control-Allow-Headers"]) == (204, "authorization")
    assert [tiny.ask(path)[0] for path in ("/v1/completions", "/v1/files")] == [405, 404]


def test_a_full_queue_is_refused_and_a_client_that_leaves_frees_its_blocks(long_context):
    with serving(long_context, "--batch-size", "1", "--max-queue", "1") as server:
        running = server.send("/v1/completions", ENDLESS)
        server.wait_for("running_prompts", 1)
        waiting = server.send("/v1/completions", ENDLESS | {"stream": True})
        server.wait_for("queue_depth", 1)
        status, _, headers = server.ask("/v1/completions", {"prompt": "a"})
        assert (status, headers["Retry-After"]) == (429, "1")
        running.close()
        waiting.getresponse().read(9)
        waiting.close()
        server.wait_for("running_prompts", 0)
        assert (
            server.metric("kv_cache_used_bytes") == 0
            and server.metric("generated_tokens_total") < ENDLESS["max_tokens"]
        )


def test_a_client_that_never_reads_delays_nobody():
    with serving(TINY, "--batch-size", "1") as server:
        flood = {"prompt": "a", "n": 64, "max_tokens": 100, "logprobs": 20, "ignore_eos": True, "stream": True}
        deaf = server.send("/v1/completions", flood)
        deaf.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        server.wait_for("generated_tokens_total", 6400)
        assert server.ask("/v1/completions", {"prompt": "a"})[0] == 200


def test_two_conversations_that_take_turns_both_stay_cached(long_context):
    with serving(long_context) as server:
        answers = [server.ask("/v1/completions", {"prompt": [token] * 400, "max_tokens": 1}) for token in (5, 6, 5, 6)]
    cached = [json.loads(answer[1])["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers]
    assert cached == [0, 0, 384, 384]


@on_linux
def test_a_large_answer_takes_less_memory_than_its_text(long_context):
    def peak_bytes():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])

    request = {"messages": QUESTION, "n": 128, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    with serving(long_context, ulimit=TWO_GIB) as server:
        server.ask("/v1/chat/completions", request | {"max_tokens": 1})
        before = peak_bytes()
        status, text, headers = server.ask("/v1/chat/completions", request | {"max_tokens": 200})
        assert (status, int(headers["Content-Length"])) == (200, len(text.encode()))
        assert peak_bytes() - before < len(text)
    assert [len(choice["logprobs"]["content"]) for choice in json.loads(text)["choices"]] == [200] * 128


@on_linux
def test_the_largest_requests_and_stalled_readers_leave_the_server_responsive_within_two_gib(long_context):
    wide = {"max_tokens": 4000, "ignore_eos": True, "logprobs": 20}
    schema = {"enum": [f"{number:x}" * 9 for number in range(5000)]}
    requests = [
        *[wide | {"prompt": "a", "n": 128, "stream": True}] * 4,
        wide | {"prompt": "a", "n": 128},
        wide | {"prompt": [[token] * 2000 for token in range(128)]},
        wide | {"prompt": "a", "beams": 16, "n": 16},
        {"prompt": [5] * 370, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0},
        {"prompt": ["a"] * 128, "json_schema": schema, "stop": ["x" * 4096] * 16},
        *[{"prompt": "a", "max_tokens": 1, "metadata": [0] * 690_000}] * 8,
    ]
    with serving(long_context, ulimit=TWO_GIB) as server, contextlib.ExitStack() as clients:
        assert server.metric("kv_cache_budget_bytes") == 512 << 20
        for request in requests:
            clients.callback(server.send("/v1/completions", request).close)
        for name, value in ("running_prompts", 32), ("paused_streams", 4):
            server.wait_for(name, value)
            assert server.ask("/health")[0] == 200
            assert server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 200
            assert server.metric("queue_depth") > 32, "it was served before the prompts that came first"
        clients.close()
        for name in "running_prompts", "queue_depth", "kv_cache_used_bytes", "request_memory_bytes":
            server.wait_for(name, 0)
        assert 'status="5' not in server.ask("/metrics")[1]


@on_linux
@pytest.mark.parametrize("is_lowered_later", [False, True])
def test_idle_connections_make_way_when_file_descriptors_run_out(long_context, is_lowered_later):
    with serving(long_context, ulimit=None if is_lowered_later else "-n 64") as server, contextlib.ExitStack() as idle:
        stream = server.send("/v1/completions", ENDLESS)
        server.wait_for("running_prompts", 1)
        if is_lowered_later:
            psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE, (64, 64))
        for _ in range(150):
            idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert server.ask("/health")[0] == server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 200
        assert server.metric("running_prompts") == 1
        stream.close()


@pytest.mark.parametrize(("tokens", "seconds", "is_finished"), [(500, 100, True), (ENDLESS["max_tokens"], 0, False)])
def test_sigterm_finishes_what_is_in_flight_up_to_the_deadline(tokens, seconds, is_finished, long_context):
    with serving(long_context, "--api-key", KEY, "--shutdown-timeout", str(seconds)) as server:
        response = server.send("/v1/completions", ENDLESS | {"max_tokens": tokens, "stream": True}).getresponse()
        server.process.send_signal(signal.SIGTERM)
        with contextlib.nullcontext() if is_finished else pytest.raises(http.client.IncompleteRead):
            assert response.read().endswith(b"data: [DONE]\n\n")
        log = server.process.stderr.read().decode()
        assert (server.process.wait(), "cut off" in log, KEY in log) == (0, not is_finished, False)


def test_mixed_load_gives_no_5xx_no_leak_and_the_seeded_text():
    def client(number):
        source = random.Random(number)
        seeded = {"prompt": "lamp " * 9, "seed": 3, "max_tokens": 40}
        other = {"prompt": "lamp " * source.randrange(20), "max_tokens": source.randrange(1, 60)}
        other |= source.choice([{}, {"n": 3}, {"beams": 3}, {"regex": "[a-f]{9}"}, {"echo": True, "logprobs": 2}])
        kind = source.choice(["seeded", "streamed", "other", "chat", "malformed", "leaves"])
        if kind == "leaves":
            leaving = server.send("/v1/completions", other | {"stream": source.random() < 0.5})
            time.sleep(source.random() / 200)
            return leaving.close() or "left"
        if kind == "malformed":
            body = bytearray(json.dumps(other).encode())
            body[source.randrange(len(body))] = source.randrange(256)
            return server.ask("/v1/completions", bytes(body))[0]
        if kind == "chat":
            return server.ask("/v1/chat/completions", {"messages": QUESTION, "stream": source.random() < 0.5})[0]
        status, text, _ = server.ask(
            "/v1/completions", other if kind == "other" else seeded | {"stream": kind == "streamed"}
        )
        if kind != "other":
            parts = [text] if kind == "seeded" else [event[6:] for event in text.split("\n\n")[:-2]]
            assert "".join(json.loads(part)["choices"][0]["text"] for part in parts) == expected
        return status

    with serving(TINY) as server, ThreadPoolExecutor(32) as clients:
        expected = server.generate("lamp " * 9, "--seed", "3", "-n", "40")["choices"][0]["text"]
        for start in 0, 2000:
            assert set(clients.map(client, range(start, start + 2000))) == {200, 400, "left"}
            server.wait_for("running_prompts", 0)
            assert server.metric("kv_cache_used_bytes") == server.metric("queue_depth") == 0
        assert 'status="5' not in server.ask("/metrics")[1]


def test_a_batch_file_gets_the_servers_answers(tiny):
    common = {"model": "model", "max_tokens": 5, "seed": 3, "n": 2}
    requests = [
        ("/v1/chat/completions", {"messages": QUESTION, "logprobs": True, "top_logprobs": 2}, ChatCompletion),
        ("/v1/completions", {"prompt": "The sea", "logprobs": 1, "stop": "e"}, Completion),
    ]
    for url, body, answer_type in requests:
        row = {"custom_id": "a", "method": "POST", "url": url, "body": common | body}
        command = [NEXTOK, "batch", "-", "-m", tiny.model]
        result = json.loads(
            subprocess.run(command, input=json.dumps(row).encode(), capture_output=True, check=True).stdout
        )
        answer, served = result["response"]["body"], json.loads(tiny.ask(url, row["body"])[1])
        answer_type.model_validate(answer)
        for response in [answer, served]:
            del response["id"], response["created"], response["usage"]["prompt_tokens_details"]
        assert answer == served
