"""Sampled outputs and tool calls over varied schemas, against the jsonschema package."""

import json
import os
import re
import subprocess
from pathlib import Path

import jsonschema
import pytest

SAMPLES = 25


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def short_list(items, most=3, **more):
    return {"type": "array", "items": items, "maxItems": most, **more}


WORD = {"type": "string", "minLength": 1, "maxLength": 12}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
BOUNDED = [
    {"type": "boolean"},
    {"enum": ["등대", "café", "☕", 'a"b', None, 1.5]},
    {"const": {"größe": [1, "二"]}},
    {"type": "integer", "exclusiveMinimum": -20, "maximum": 300, "multipleOf": 7},
    record(share={"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}),
    record(name=WORD, age={"type": "integer", "minimum": 18, "maximum": 99}),
    record(이름=WORD, città=record(nom=WORD, étage=DIGIT)),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(word={"type": "string", "pattern": "^[가-힣]{1,3}$"}),
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    short_list(short_list(DIGIT, minItems=1), minItems=2),
    {"type": "array", "prefixItems": [WORD, DIGIT, {"type": "null"}], "items": False, "minItems": 3},
    short_list({"anyOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=WORD)]}, 2),
    record(a={"allOf": [DIGIT, {"minimum": 4}]}, b={"type": ["string", "null"], "maxLength": 4}) | {"required": ["b"]},
    record(home={"$ref": "#/$defs/place"}, work={"$ref": "#/$defs/place"}) | {"$defs": {"place": record(x=DIGIT)}},
]
OPEN = [
    {"type": "object"},
    record(title={"type": "string"}, price={"type": "number"}),
    {"type": "object", "additionalProperties": DIGIT, "minProperties": 1},
    record(value=DIGIT, children=short_list({"$ref": "#"}, 2)),
    {"$defs": {"list": {"anyOf": [{"type": "null"}, record(next={"$ref": "#/$defs/list"})]}}, "$ref": "#/$defs/list"},
]


@pytest.mark.parametrize("model", ["gpt2", "smollm2-135m-instruct"])
def test_outputs_validate_unless_they_were_cut_and_bounded_ones_finish(model, real_model):
    real_model(model)
    rows = [
        {
            "prompt": "Here is an example in JSON:\n",
            "json_schema": schema,
            "max_tokens": 200 if schema in BOUNDED else 60,
        }
        for schema in BOUNDED + OPEN
    ]
    command = [os.environ["NEXTOK"], "batch", "-", "--model", model, "--samples", str(SAMPLES), "--temperature", "1"]
    done = subprocess.run(command, input="\n".join(map(json.dumps, rows)).encode(), capture_output=True, check=True)
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [len(result["choices"]) for result in results] == [SAMPLES] * 20

    for schema, result in zip(BOUNDED + OPEN, results, strict=True):
        for choice in result["choices"]:
            if choice["finish_reason"] == "length" and schema in OPEN:
                continue
            assert choice["finish_reason"] == "eos", (schema, choice["text"])
            jsonschema.validate(json.loads(choice["text"]), schema, format_checker=jsonschema.FormatChecker())
            assert not re.search(r"\s\s|[^\S ]", re.sub(r'"(\\.|[^"\\])*"', '""', choice["text"]))


def as_argument(schema):
    """Arguments are an object, so any other schema becomes that of one argument."""
    return schema if schema.get("type") == "object" or "$defs" in schema else record(value=schema)


TEXT = {"type": "string"}
CALL_SCHEMAS = [
    *map(as_argument, BOUNDED + OPEN),
    {"properties": {"a": TEXT, "b": {"type": "number"}, "c": {"type": ["boolean", "null"]}}, "required": ["b"]},
    record(any={}, either={"anyOf": [DIGIT, WORD, {"type": "null"}]}),
    record(texts={"type": "array", "items": TEXT}, names={"type": "object", "additionalProperties": WORD}),
    record(pet={"oneOf": [record(kind={"const": "cat"}), record(kind={"const": "dog"}, name=WORD)]}),
    {"type": "object", "properties": {f"p{number}": DIGIT for number in range(70)}, "required": ["p69"]},
]


@pytest.mark.parametrize("name", ["hermes", "xml", "llama", "gemma", "pythonic"])
def test_500_forced_calls_of_random_weights_validate_or_end_as_length(name, tool_model):
    model, rows = tool_model(name), []
    for schema in CALL_SCHEMAS:
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        rows.append({"prompt": "a", "nextok_tools": tools, "nextok_tool_choice": ["f", "required"][len(rows) % 2]})
    # Random weights would seldom end a string or a reply by themselves.
    saved = json.loads(Path(model, "tokenizer.json").read_text())
    ids = saved["model"]["vocab"] | {token["content"]: token["id"] for token in saved["added_tokens"]}
    endings = ['"', "'", ",", ")", "]", "}", ":", ">", "=", "Ċ", "</parameter>", '<|"|>', "<|endoftext|>"]
    biases = [flag for text in endings for flag in ("--logit-bias", f"{ids[text]}={5 if len(text) > 1 else 3.5}")]
    flags = ["--chat", "--think", "2", "--samples", "20", "--temperature", "3", "--top-p", "1", "-n", "500", *biases]
    command = [os.environ["NEXTOK"], "batch", "-", "--model", model, *flags]
    done = subprocess.run(command, input="\n".join(map(json.dumps, rows)).encode(), capture_output=True, check=False)
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [result.get("error") or len(result["choices"]) for result in results] == [20] * 25

    for schema, result in zip(CALL_SCHEMAS, results, strict=True):
        calls = [call["function"] for choice in result["choices"] for call in choice.get("tool_calls", [])]
        assert calls, schema
        for call in calls:
            assert call["name"] == "f"
            jsonschema.validate(json.loads(call["arguments"]), schema, format_checker=jsonschema.FormatChecker())
        for choice in result["choices"]:
            assert choice["text"] == ""
            assert (
                choice["finish_reason"] == "length" or choice["tool_calls"] and choice["finish_reason"] == "tool_calls"
            )
