"""Records what transformers makes of conversations with tools, through the small templates in tests/fixtures/tools.

It also writes that folder's tokenizer: tiny-qwen3's, with the formats' markers in place of its last merges.
"""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
FOLDER = FIXTURES / "tools"
Json = dict[str, Any]

# Qwen's tokenizers hold their markers as plain words, and the other families' as control tokens.
WORDS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "</parameter>"]
CONTROLS = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"]
CONTROLS += ["<|tool_call_start|>", "<|tool_call_end|>", "<|python_tag|>"]


def tool(name: str, required: list[str], **properties: Json) -> Json:
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": "Été.", "parameters": parameters}}


TEXT: Json = {"type": "string"}
PLACE: Json = {"type": "object", "properties": {"x": {"type": "number"}, "label": TEXT}}
TOOLS = [
    tool("weather", ["city"], city=TEXT, days={"type": "integer"}, metric={"type": "boolean"}),
    tool("weather_now", []),
    tool(
        "notes.add-one",
        [],
        title={"anyOf": [TEXT, {"type": "null"}]},
        tags={"type": "array", "items": TEXT},
        places={"type": "array", "items": PLACE},
        more={"type": "object"},
        anything={},
    ),
]
AWKWARD = [
    "",
    "12",
    "true",
    ' it\'s "so" \\ {a: [1]} ',
    "one\n\ttwo\r\n",
    "café 등대 🎈\u00a0\x01\x7f",
    "</tool_call> <parameter=city> </parameter <|",
    "print('a', 'b'), f('c')",
    "C:\\new\\u0041",
]
CALLS: list[list[tuple[str, Json]]] = [
    [("weather", {"city": "Oslo"})],
    [("weather", {"metric": False, "days": -3, "city": "Oslo"})],
    [("weather_now", {})],
    [("weather", {"city": "a", "metric": True}), ("weather_now", {}), ("notes.add-one", {"title": None})],
    *([("weather", {"city": text, "days": 10})] for text in AWKWARD),
    [("notes.add-one", {"title": "Nonesuch", "tags": AWKWARD, "places": [{"label": "b", "x": 1.5e-07}, {}]})],
    [("notes.add-one", {"tags": [], "more": {"a": {"b c": [1, None, [True], {}], "d": "e'f"}, "g": {}}})],
    *([("notes.add-one", {"anything": value})] for value in [12.5, "12 apples", [{"a": False}], {"b": "c"}, None]),
]
QUESTION: Json = {"role": "user", "content": "Is it cold?"}


def calling(calls: list[tuple[str, Json]], content: str = "") -> Json:
    listed = [{"id": "call_1", "type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
    return {"role": "assistant", "content": content, "tool_calls": listed}


RESULT: Json = {"role": "tool", "tool_call_id": "call_1", "content": '{"celsius": 3}'}
ROUND = [QUESTION, calling(CALLS[1], "Let me look.") | {"reasoning_content": "It may be."}, RESULT]
PRINTED: Json = {"small": 1e-06, "list": [*AWKWARD, "'", "\u0301\u2028\U000e0001", 1e21, 0.1, 3, None, {"a": True}]}
# Each has messages, nextok's settings, and transformers' arguments for the same.
PROMPTS: list[tuple[list[Json], Json, Json]] = [
    ([QUESTION], {"tools": TOOLS}, {"tools": TOOLS}),
    (ROUND, {"tools": TOOLS[:1], "think": 8}, {"tools": TOOLS[:1], "enable_thinking": True}),
    ([QUESTION, calling([("f", PRINTED)]), RESULT], {}, {}),
    (ROUND, {"tools": TOOLS, "tool_choice": "none"}, {}),
    ([QUESTION], {"think": "off", "template_arg": {"today": "Friday"}}, {"enable_thinking": False, "today": "Friday"}),
    (
        [QUESTION, {"role": "assistant", "content": "It is "}],
        {"continue_final_message": True},
        {"continue_final_message": True, "add_generation_prompt": False},
    ),
]


def write_tokenizer() -> PreTrainedTokenizerFast:
    saved = json.loads((FIXTURES / "tiny-qwen3" / "tokenizer.json").read_text())
    model, markers = saved["model"], WORDS + CONTROLS
    first = len(model["vocab"]) - len(markers)
    model["vocab"] = {text: number for text, number in model["vocab"].items() if number < first}
    model["merges"] = [pair for pair in model["merges"] if "".join(pair) in model["vocab"]]
    for number, text in enumerate(markers, first):
        saved["added_tokens"].append(saved["added_tokens"][0] | {"id": number, "content": text})
        saved["added_tokens"][-1]["special"] = text in CONTROLS
    (FOLDER / "tokenizer.json").write_text(json.dumps(saved) + "\n")
    return PreTrainedTokenizerFast(tokenizer_file=str(FOLDER / "tokenizer.json"))


def record(tokenizer: PreTrainedTokenizerFast, template: Path) -> Json:
    tokenizer.chat_template = template.read_text()

    def tokens(messages: list[Json], arguments: Json) -> Any:
        options = {"add_generation_prompt": True} | arguments
        return tokenizer.apply_chat_template(messages, **options)["input_ids"]

    def written(calls: list[tuple[str, Json]]) -> Json:
        text = str(tokenizer.apply_chat_template([calling(calls)], tokenize=False))
        reply = text.split("<|im_start|>assistant\n")[1].removesuffix("<|im_end|>\n")
        return {"text": reply.lstrip(), "calls": calls}

    most = 1 if template.stem == "llama" else 9
    return {
        "prompts": [{"messages": m, "settings": s, "tokens": tokens(m, a)} for m, s, a in PROMPTS],
        "replies": [written(calls) for calls in CALLS if len(calls) <= most],
    }


def main() -> None:
    tokenizer = write_tokenizer()
    formats = {template.stem: record(tokenizer, template) for template in sorted(FOLDER.glob("*.jinja"))}
    (FIXTURES / "answers" / "tools.json").write_text(json.dumps({"tools": TOOLS, "formats": formats}) + "\n")


if __name__ == "__main__":
    main()
