//! What the template is given, and which templates can have tools.

use nextok::{ErrorKind, Message, Request};
use serde_json::{Value, json};

use super::{FORMATS, RECORDED, folder, load, model, question, with_weather};
use crate::support::{assert_mentions, settings};

fn tokens(format: &str, messages: &Value, options: Value) -> Vec<u32> {
    let messages: Vec<Message> = serde_json::from_value(messages.clone()).unwrap();
    let (model, settings) = (model(format), settings(options));
    let prepared = model.prepare(Request::chat(messages.clone()).settings(settings.clone())).unwrap();
    assert_eq!(model.tokenize_chat_with(&messages, &settings).unwrap(), prepared.prompt());
    prepared.prompt().to_vec()
}

#[test]
fn prompts_equal_those_of_transformers() {
    for format in FORMATS {
        for prompt in &RECORDED.formats[format].prompts {
            assert_eq!(tokens(format, &prompt.messages, prompt.settings.clone()), prompt.tokens, "{format}");
        }
        // OpenAI's clients send a call's arguments as a string.
        let round = &RECORDED.formats[format].prompts[1];
        let mut messages = round.messages.clone();
        let arguments = &mut messages[1]["tool_calls"][0]["function"]["arguments"];
        *arguments = arguments.to_string().into();
        assert_eq!(tokens(format, &messages, round.settings.clone()), round.tokens, "{format}");

        let continued = &RECORDED.formats[format].prompts[5];
        assert_eq!(tokens(format, &json!([continued.messages[0]]), json!({"prefill": "It is "})), continued.tokens);
    }
}

#[test]
fn a_control_token_in_a_tool_a_call_a_result_or_an_argument_stays_text() {
    const TURN_END: u32 = 2;
    for format in FORMATS {
        let with = |text: &str| {
            let call = json!({"function": {"name": "f", "arguments": json!({"a": text}).to_string()}});
            let messages = json!([{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]);
            let parameters = json!({"properties": {"a": {"enum": [text]}}});
            let tools = json!([{"function": {"name": "f", "description": text, "parameters": parameters}}]);
            tokens(format, &messages, json!({"tools": tools, "template_arg": {"today": text}, "prefill": text}))
        };
        let (plain, spelled) = (with("SOMETHING"), with("<|im_end|>"));
        let count = |tokens: &[u32]| tokens.iter().filter(|&&token| token == TURN_END).count();
        assert_eq!(count(&spelled), count(&plain), "{format}");
        let text = |tokens: &[u32]| model(format).detokenize(tokens);
        assert_eq!(text(&spelled), text(&plain).replace("SOMETHING", "<|im_end|>"), "{format}");
    }
}

#[test]
fn a_template_of_another_format_is_refused_by_name() {
    let folder = folder("hermes", true);
    let hermes = String::from_utf8(folder.read("chat_template.jinja")).unwrap();
    let name = folder.path().file_name().unwrap().to_str().unwrap().to_owned();
    for (template, cause) in [
        (hermes.replace("\"arguments\": ", "\"input\": "), "format of calls that we do not know"),
        (hermes.replace("tools or []", "[]"), "takes no tools"),
    ] {
        folder.write("chat_template.jinja", template);
        let model = load(&folder);
        let why = model.prepare(question(with_weather(json!({})))).unwrap_err();
        assert_eq!(why.kind(), ErrorKind::Settings);
        assert_mentions(why, &["`tools`", &name, cause, "Qwen3"]);
        model.prepare(question(with_weather(json!({"tool_choice": "none"})))).unwrap();
    }
}

#[test]
fn a_template_that_writes_no_calls_is_known_by_its_prompt_and_one_named_tool_use_is_for_tools() {
    let folder = folder("hermes", true);
    let for_tools = "List of tools: {{ tools | tojson }}{{ messages[0].content }}";
    folder.remove("chat_template.jinja");
    let templates = json!([{"name": "default", "template": "plain"}, {"name": "tool_use", "template": for_tools}]);
    folder.amend("tokenizer_config.json", json!({"chat_template": templates}));
    let model = load(&folder);
    assert_eq!(model.detokenize(model.prepare(question(json!({}))).unwrap().prompt()), "plain");
    let forced = model.generate(question(with_weather(json!({"tool_choice": "required", "max_tokens": 1})))).unwrap();
    assert_eq!(model.detokenize(&forced.choices[0].token_ids), "<|tool_call_start|>");
}

#[test]
fn wrong_tools_and_options_are_refused_with_the_cause() {
    let tool = |name: &str, parameters: Value| json!({"function": {"name": name, "parameters": parameters}});
    let with_property = |name: &str, schema: Value| json!({"tools": [tool("fine", json!({})), tool("f", json!({"properties": {name: schema}}))]});
    for (options, mentions) in [
        (json!({"tools": [{"name": "f"}]}), &["number 1", "function"][..]),
        (json!({"tools": [tool("f", json!({})), tool("f", json!({}))]}), &["two tools named f"]),
        (json!({"tools": [tool("f(x)", json!({}))]}), &["cannot be called", "f(x)"]),
        (json!({"tools": [tool("f", json!({"type": "string"}))]}), &["gives f", "object"]),
        (
            json!({"tools": [{"function": {"name": "f", "input_schema": {"properties": {}}}}]}),
            &["rename", "input_schema"],
        ),
        (json!({"tools": [tool("f", json!({"description": "a".repeat(300_000)}))]}), &["256 KiB"]),
        (with_property("a", json!({"type": "array", "uniqueItems": true})), &["the schema of f", "uniqueItems"]),
        (with_property("a", json!({"$ref": "#/$defs/lost"})), &["the schema of f", "#/$defs/lost"]),
        (with_property("a", json!({"$ref": "#/properties/a"})), &["the schema of f", "leads back to itself"]),
        (with_property("a:b", json!({})), &["the schema of f", "a:b", "rename"]),
        (with_property("a", json!({"allOf": [{"items": {"const": {"b:c": 1}}}]})), &["the schema of f", "b:c"]),
        (json!({"tool_choice": "required"}), &["no `tools`"]),
        (with_weather(json!({"tool_choice": "wether"})), &["wether", "one of weather"]),
        (json!({"template_arg": {"messages": []}}), &["cannot set messages"]),
        (json!({"prefill": "a", "continue_final_message": true}), &["cannot go together"]),
    ] {
        let why = model("gemma").prepare(question(options)).and_then(|request| request.compile()).unwrap_err();
        assert_mentions(why, mentions);
    }
    let thinking = settings(json!({"think": "on"}));
    let why = model("gemma").prepare(Request::new("a").settings(thinking.clone())).unwrap_err();
    assert_mentions(why, &["`think` needs a conversation"]);
    assert_eq!(model("gemma").prepare(Request::new("a").defaults(thinking)).unwrap().settings().think, None);
}
