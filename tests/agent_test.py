"""Agent code against `nextok serve`: tools, thinking, aliases, the token routes and the log."""

import json
import re
import signal
from pathlib import Path
from typing import Literal

import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from serving import KEY, serving, strictly

import openai

QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
CITY = {"type": "object", "properties": {"city": {"type": "string", "enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "A city's weather", "parameters": CITY}}]


@tool
def weather(city: Literal["Oslo", "Rome"]) -> str:
    """A city's weather"""
    return f"Hail and 17 degrees in {city}"


@pytest.fixture(scope="module", params=["hermes", "xml", "llama", "gemma", "pythonic", "granite"])
def agent(request, tool_model, real_model):
    """A server, and what a request must add to get a call. Only a real model makes one of its own accord."""
    is_real = request.param == "granite"
    model = real_model("ibm-granite/granite-4.0-350m") if is_real else tool_model(request.param)
    with serving(model, "--alias", "helper", "--think", "off") as server:
        server.is_real = is_real
        yield server, ({} if is_real else {"tool_choice": "required", "parallel_tool_calls": False})


@pytest.fixture(scope="module")
def thinker(tool_model):
    with serving(tool_model("xml")) as server:
        yield server


def complete(server, streams, **request):
    request = {"model": server.model, "temperature": 0, "seed": 1, "max_tokens": 120} | request
    if not streams:
        return strictly(server.client.chat.completions.create(**request)).choices[0]
    with server.client.chat.completions.stream(**request) as stream:
        for event in stream:
            if event.type == "chunk":
                strictly(event.chunk)
        return stream.current_completion_snapshot.choices[0]


def test_openais_client_completes_a_round_streamed_or_not(agent):
    server, forcing = agent
    rounds = []
    for streams in (False, True):
        asked = complete(server, streams, messages=[QUESTION], tools=TOOLS, **forcing)
        (call,) = asked.message.tool_calls
        assert (asked.finish_reason, call.function.name, asked.message.content or None) == (
            "tool_calls",
            "weather",
            None,
        )
        result = weather.invoke(json.loads(call.function.arguments))
        messages = [QUESTION, asked.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        answer = complete(server, streams, messages=messages, tools=TOOLS, max_tokens=40 if server.is_real else 4)
        assert answer.message.content and not answer.message.tool_calls
        assert not server.is_real or "17 degrees" in answer.message.content
        rounds.append((call.id, call.function.arguments, answer.message.content))
    assert rounds[0] == rounds[1]


@pytest.mark.parametrize("streams", [False, True])
def test_langchain_completes_a_round(agent, streams):
    server, forcing = agent
    url = f"http://127.0.0.1:{server.port}/v1"
    model = ChatOpenAI(model="helper", base_url=url, api_key=KEY, temperature=0, max_retries=0, streaming=streams)
    messages = [HumanMessage(QUESTION["content"])]
    asked = model.bind_tools([weather], **forcing).invoke(messages)
    (call,) = asked.tool_calls
    messages += [asked, weather.invoke(call)]
    answer = model.bind_tools([weather]).invoke(messages, max_tokens=40 if server.is_real else 4)
    assert answer.content and not answer.tool_calls and not asked.invalid_tool_calls
    assert not server.is_real or "17 degrees" in answer.content


def test_streamed_calls_are_numbered_and_one_that_is_cut_off_is_never_sent(thinker):
    request = {"messages": [QUESTION], "tools": TOOLS, "tool_choice": "required", "extra_body": {"ignore_eos": True}}
    whole, streamed = (complete(thinker, streams, **request, max_tokens=300) for streams in (False, True))
    calls = [(call.id, call.function.arguments) for call in whole.message.tool_calls]
    assert len(calls) > 1 and calls == [(call.id, call.function.arguments) for call in streamed.message.tool_calls]
    for streams in (False, True):
        cut = complete(thinker, streams, **request, max_tokens=20)
        assert (cut.finish_reason, cut.message.tool_calls, cut.message.content) == ("length", None, "")


def test_thinking_comes_apart_and_equals_generate(thinker):
    flags = [QUESTION["content"], "--greedy", "-n", "30", "--regex", "yes|no"]
    expected = thinker.generate(*flags, "--think", "6")["choices"][0]
    for streams in (False, True):
        message = complete(thinker, streams, messages=[QUESTION], extra_body={"think": 6, "regex": "yes|no"}).message
        assert (message.reasoning_content, message.content) == (expected["reasoning"], expected["text"])

    def message(**fields):
        return complete(thinker, False, messages=[QUESTION], max_tokens=6, extra_body=fields).message.to_dict()

    assert message(reasoning_effort="low") == message(think=True) != message(think=False)
    unsplit = message(chat_template_kwargs={"enable_thinking": True})
    assert "reasoning_content" not in unsplit and unsplit["content"].strip().startswith(expected["reasoning"])
    with serving(thinker.model, "--think", "6") as budgeted:
        for fields, reasoning in [({}, expected["reasoning"]), ({"reasoning_effort": "none"}, None)]:
            answer = complete(budgeted, False, messages=[QUESTION], extra_body=fields).message
            assert answer.to_dict().get("reasoning_content") == reasoning
        assert budgeted.ask("/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 200
        assert budgeted.ask("/v1/completions", {"prompt": "a", "think": "on"})[0] == 400


def test_a_final_message_is_continued_as_a_prefill_is(thinker):
    expected = thinker.generate(QUESTION["content"], "--greedy", "-n", "9", "--prefill", "It is")["choices"][0]["text"]
    messages = [QUESTION, {"role": "assistant", "content": "It is"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert complete(thinker, False, messages=messages, max_tokens=9, extra_body=fields).message.content == expected


def test_tokenize_and_detokenize_take_the_fields_of_vllm_and_of_llama_cpp():
    with serving(str(Path(__file__).parent / "fixtures/tiny-llama")) as server:

        def post(route, **body):
            status, text, _ = server.ask(route, body)
            return json.loads(text) if status == 200 else status

        tokens = post("/tokenize", prompt="The lamp")["tokens"]
        assert len(tokens) == server.generate("The lamp", "-n", "1")["prompt_tokens"] and tokens[0] == 1
        bare = {"count": len(tokens) - 1, "max_model_len": 128, "tokens": tokens[1:]}
        assert (
            post("/tokenize", content="The lamp")
            == post("/tokenize", prompt="The lamp", add_special_tokens=False)
            == bare
        )
        spelled = post("/tokenize", content="The lamp", with_pieces=True, return_token_strs=True)
        assert [(token["id"], token["piece"]) for token in spelled["tokens"]] == list(
            zip(tokens[1:], spelled["token_strs"], strict=True)
        )
        text = post("/detokenize", tokens=tokens[1:])
        assert text["prompt"].strip() == text["content"].strip() == "The lamp"
        assert [post("/detokenize", tokens=[331]), post("/tokenize"), post("/tokenize", prompt="", a=1)] == [400] * 3
        assert post("/tokenize", prompt="a", model="other") == 404


def test_tokenize_counts_a_chat_with_its_tools(thinker):
    request = {"messages": [QUESTION], "tools": TOOLS, "think": "on"}
    usage = json.loads(thinker.ask("/v1/chat/completions", request | {"max_tokens": 1})[1])["usage"]
    assert json.loads(thinker.ask("/tokenize", request)[1])["count"] == usage["prompt_tokens"]


def test_an_alias_is_reported_and_each_request_has_a_line_without_its_prompt_or_key(tool_model):
    with serving(tool_model("hermes"), "--alias", "gpt-4o", "--alias", "mini", "--api-key", KEY) as server:
        assert [model.id for model in server.client.models.list()] == ["gpt-4o"]
        secret = [{"role": "user", "content": "SECRET"}]
        request = {"messages": secret, "max_tokens": 5, "extra_body": {"ignore_eos": True}}
        whole = server.client.chat.completions.create(model="mini", **request)
        list(server.client.chat.completions.create(model=server.model, stream=True, **request))
        assert whole.model == "gpt-4o"
        for wrong in ["SECRET", [{"role": "SECRET", "content": ""}]]:
            with pytest.raises(openai.BadRequestError, match="(?i)secret"):
                server.client.chat.completions.create(model="mini", messages=wrong)
        assert server.ask(f"/v1/models?key={KEY}", headers={"Authorization": f"Bearer {KEY}x"})[0] == 401
        server.process.send_signal(signal.SIGTERM)
        log = server.process.stderr.read().decode()

    assert "secret" not in log.lower() and KEY not in log
    tokens = rf"200 prompt_tokens={whole.usage.prompt_tokens} cached_tokens=\d+ completion_tokens=5 first_token_ms=\d+ "
    counts = {
        r"GET /v1/models 200 total_ms=\d+": 1,
        rf"POST /v1/chat/completions {tokens}total_ms=\d+": 2,
        r'POST /v1/chat/completions 400 total_ms=\d+ reason="`messages` is not valid"': 2,
        r'GET /v1/models 401 total_ms=\d+ reason="the API key is missing or wrong.*"': 1,
    }
    assert {line: len(re.findall(rf"^\S+ {line}$", log, re.MULTILINE)) for line in counts} == counts, log
    assert len(log.splitlines()) == sum(counts.values())


def test_a_log_that_nobody_reads_does_not_hold_the_server_up(tool_model):
    with serving(tool_model("hermes")) as server:
        assert {server.ask("/" + "a" * 90)[0] for _ in range(5000)} == {404}
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(timeout=60) == 0
