"""1,000 sampled outputs of real models over 20 schemas, against the jsonschema package."""

import json
import os
import re
import subprocess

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
