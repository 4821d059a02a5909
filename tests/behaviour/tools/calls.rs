//! What the model may write when it has tools, and what is reported of it.

use nextok::{FinishReason, Message, Prompt, Request};
use serde_json::{Value, json};

use super::{FORMATS, RECORDED, Script, calls_of, folder, load, model, one_call, only_choice};
use super::{question, refused_at, scripted, with_weather};
use crate::support::{assert_mentions, settings};

fn oslo(count: usize) -> Vec<(String, Value)> {
    vec![("weather".into(), json!({"city": "Oslo"})); count]
}

#[test]
fn the_model_may_write_each_call_as_its_template_does() {
    for format in FORMATS {
        let spelling = folder(format, false);
        for (model, choice) in [(model(format), "auto"), (&load(&spelling), "required")] {
            for reply in &RECORDED.formats[format].replies {
                let options = json!({"tools": RECORDED.tools, "tool_choice": choice, "temperature": 0});
                // The prompt leaves the tools out, since reading them would take most of the test's time.
                let prompt = Prompt::ChatTokens(model.tokenize_chat(&[Message::user("a")]).unwrap());
                let request = Request::from(prompt).settings(settings(options)).chooser(Script(reply.text.clone()));
                let choice = only_choice(model, request).unwrap();
                assert_eq!(calls_of(&choice), reply.calls, "{}", reply.text);
                assert_eq!((&*choice.text, choice.finish_reason), ("", FinishReason::ToolCalls));
            }
        }
    }
}

#[test]
fn an_open_call_is_held_to_a_name_and_its_schema() {
    for format in FORMATS {
        let wrong =
            |from: &str, to: &str| refused_at(format, with_weather(json!({})), &one_call(format).replace(from, to));
        assert!(wrong("weather", "weathXr").starts_with("Xr"), "{format}");
        assert!(wrong("city", "ciXy").starts_with("Xy"), "{format}");
        assert!(wrong("city", "days").contains("Oslo"), "{format}");
        let unfinished = one_call(format).split_inclusive("Os").next().unwrap();
        assert_eq!(refused_at(format, with_weather(json!({})), unfinished), "");
        let without_city = RECORDED.formats[format].replies[2].text.replace("_now", "");
        assert!(!refused_at(format, with_weather(json!({})), &without_city).contains("weather"), "{format}");
    }
    let twice = one_call("hermes").replace("\"Oslo\"", r#""Oslo", "city": "Rome""#);
    assert!(refused_at("hermes", with_weather(json!({})), &twice).starts_with("city"));
}

#[test]
fn a_quote_ends_a_pythonic_argument_only_where_the_call_can_go_on() {
    let tools = json!([{"function": {"name": "f", "parameters": {"properties": {"x": {"enum": ["count('*')", "f('a', 'b')"]}}}}}]);
    for text in ["count('*')", "f('a', 'b')"] {
        let call = format!("<|tool_call_start|>[f(x='{text}')]<|tool_call_end|>");
        assert_eq!(calls_of(&scripted("pythonic", json!({"tools": tools}), &call).unwrap())[0].1, json!({"x": text}));
    }
    for (from, to, refused) in [("')", "', bogus=1)", "bogus"), ("o')", "o's', days=many)", "many")] {
        let call = one_call("pythonic").replace(from, to);
        assert!(refused_at("pythonic", with_weather(json!({})), &call).starts_with(refused));
    }
    let tools = json!([{"function": {"name": "f", "parameters": {"properties": {"x": {"const": "a')"}}}}}]);
    let why = scripted("pythonic", json!({"tools": tools}), "<|tool_call_start|>[f(x='a')").unwrap_err();
    assert_mentions(why, &["cannot spell", r#"{"x":"a'"#]);
}

#[test]
fn the_objects_of_a_bounded_list_are_closed_and_in_any_order() {
    let item = json!({"type": "object", "properties": {"a": {}, "b": {}}});
    for (fewest, most) in [(0, 1), (1, 1), (0, 2), (2, 3)] {
        let list = json!({"type": "array", "items": item, "minItems": fewest, "maxItems": most});
        let options = json!({"tools": [{"function": {"name": "f", "parameters": {"properties": {"x": list}}}}]});
        let is_allowed = |items: &[&str]| {
            scripted("gemma", options.clone(), &format!("<|tool_call>call:f{{x:[{}]}}<tool_call|>", items.join(",")))
                .is_ok()
        };
        for count in 0..=most + 1 {
            assert_eq!(is_allowed(&vec!["{b:1, a:2}"; count]), (fewest..=most).contains(&count), "{count} of {list}");
        }
        assert!(!is_allowed(&vec!["{c:1}"; most]));
    }
}

#[test]
fn with_auto_the_text_around_calls_is_the_content_and_has_no_marker() {
    let (options, call) = (with_weather(json!({})), one_call("hermes"));
    let plain = scripted("hermes", options.clone(), "It is <tool_ cold\n<").unwrap();
    assert_eq!((&*plain.text, plain.finish_reason), ("It is <tool_ cold\n<", FinishReason::Eos));
    let mixed = scripted("hermes", options.clone(), &format!("One.\n{call}</tool_call>{call}Two.\n")).unwrap();
    assert_eq!((&*mixed.text, calls_of(&mixed)), ("One.\nTwo.", oslo(2)));
    assert_ne!(mixed.tool_calls[0].id, mixed.tool_calls[1].id);

    let late = format!("So: {}", one_call("llama"));
    assert_eq!(scripted("llama", options.clone(), &late).unwrap().text, late);
    let tagged = format!("<|python_tag|>{}", one_call("llama").replacen('{', r#"{"type": "function", "#, 1));
    assert_eq!(calls_of(&scripted("llama", options.clone(), &tagged).unwrap()), oslo(1));
    let handed_over =
        scripted("gemma", options.clone(), &format!("{}<|tool_response>never", one_call("gemma"))).unwrap();
    assert_eq!((&*handed_over.text, calls_of(&handed_over)), ("", oslo(1)));
    let quoted = one_call("pythonic").replace("'Oslo'", r#""O\"s\nlo""#);
    assert_eq!(calls_of(&scripted("pythonic", options, &quoted).unwrap())[0].1, json!({"city": "O\"s\nlo"}));
}

#[test]
fn a_pythonic_template_says_which_quotes_have_no_escapes() {
    let folder = folder("pythonic", true);
    let template = String::from_utf8(folder.read("chat_template.jinja")).unwrap();
    folder.write("chat_template.jinja", template.replace(r#""'" + value + "'""#, r#"'"' + value + '"'"#));
    let script = Script(one_call("pythonic").replace("'Oslo'", r#""O"s\nlo""#));
    let choice = only_choice(&load(&folder), question(with_weather(json!({}))).chooser(script)).unwrap();
    assert_eq!(calls_of(&choice)[0].1, json!({"city": r#"O"s\nlo"#}));
}

#[test]
fn required_and_a_name_force_a_call_and_parallel_calls_can_be_turned_off() {
    for format in FORMATS {
        let forced = |choice: &str| json!({"tools": RECORDED.tools, "tool_choice": choice});
        assert_eq!(refused_at(format, forced("required"), "No."), "No.");
        assert_eq!(refused_at(format, forced("required"), ""), "");
        assert!(!refused_at(format, forced("weather_now"), one_call(format)).contains("weather"));
        let twice = one_call(format).repeat(2);
        let count = |options| scripted(format, options, &twice).unwrap().tool_calls.len();
        assert_eq!(count(forced("required")), if format == "llama" { 1 } else { 2 });
        assert_eq!(count(forced("weather")), 1);
        assert_eq!(count(with_weather(json!({"parallel_tool_calls": false}))), 1);
    }
    let required = with_weather(json!({"tool_choice": "required"}));
    assert_eq!(refused_at("hermes", required, &format!("{}\nDone.", one_call("hermes"))), "Done.");
    let two_in_one = one_call("pythonic").replace(")]", "), weather(city='Rome')]");
    assert!(
        refused_at("pythonic", with_weather(json!({"parallel_tool_calls": false})), &two_in_one).starts_with(", w")
    );
}

#[test]
fn a_call_that_a_limit_cuts_off_is_no_call_and_no_text() {
    for format in FORMATS {
        let spelling = folder(format, false);
        let model = load(&spelling);
        let run = |most: usize| {
            let options = with_weather(json!({"max_tokens": most, "parallel_tool_calls": false}));
            only_choice(&model, question(options).chooser(Script(one_call(format).into()))).unwrap()
        };
        let length = run(1000).token_ids.len();
        for most in (1..length).step_by(5).chain([length - 1]) {
            let cut = run(most);
            assert_eq!((cut.finish_reason, &*cut.text, cut.tool_calls.len()), (FinishReason::Length, "", 0));
        }
        assert_eq!(run(length).finish_reason, FinishReason::ToolCalls);
    }
}

#[test]
fn a_stop_text_and_a_schema_apply_only_to_the_answer() {
    let call = one_call("hermes");
    let stopped = scripted("hermes", with_weather(json!({"stop": ["Oslo", "\n"]})), &format!("{call}In Oslo")).unwrap();
    assert_eq!((&*stopped.text, calls_of(&stopped), stopped.stop), ("In ", oslo(1), Some("Oslo".into())));
    let at_the_end = scripted("hermes", with_weather(json!({"stop": "\n"})), "One\n").unwrap();
    assert_eq!((&*at_the_end.text, at_the_end.finish_reason), ("One", FinishReason::Stop));

    for format in FORMATS {
        let options = with_weather(json!({"json_schema": {"type": "object"}}));
        assert_eq!(calls_of(&scripted(format, options.clone(), one_call(format)).unwrap()), oslo(1));
        let answer = r#"{"nam": "<tool_call>"}"#;
        assert_eq!(scripted(format, options.clone(), answer).unwrap().text, answer);
        assert_eq!(refused_at(format, options, "No."), "No.");
    }
}

#[test]
fn a_prefill_is_the_start_of_the_reply() {
    for format in FORMATS {
        for at in [3, one_call(format).find("lo").unwrap()] {
            let (start, rest) = one_call(format).split_at(at);
            let choice = scripted(format, with_weather(json!({"prefill": start})), rest).unwrap();
            assert_eq!((&*choice.text, calls_of(&choice)), ("", oslo(1)), "{format}");
        }
    }
    assert_eq!(scripted("hermes", with_weather(json!({"prefill": "It is <"})), " 3").unwrap().text, " 3");
    let forced = with_weather(json!({"prefill": "Let me look.", "tool_choice": "required"}));
    assert_eq!(refused_at("hermes", forced, "\nNo."), "No.");
    let why = scripted("hermes", with_weather(json!({"prefill": "<tool_call>x"})), "").unwrap_err();
    assert_mentions(why, &["`prefill`", "none of the tools"]);
}

#[test]
fn ids_follow_from_the_seed_and_differ_between_turns() {
    let id = |seed: u64, messages: &[Message]| {
        let options = settings(with_weather(json!({"seed": seed, "temperature": 0})));
        let request = Request::chat(messages.to_vec()).settings(options).chooser(Script(one_call("hermes").into()));
        let choice = only_choice(model("hermes"), request).unwrap();
        (choice.tool_calls[0].id.clone(), choice.message())
    };
    let question = [Message::user("Is it cold?")];
    let (first, reply) = id(1, &question);
    assert_eq!(first, id(1, &question).0);
    assert_ne!(first, id(2, &question).0);
    assert_eq!(
        json!(reply)["tool_calls"][0]["function"],
        json!({"name": "weather", "arguments": r#"{"city":"Oslo"}"#})
    );
    assert_ne!(first, id(1, &[question[0].clone(), reply, Message::tool(&first, "3")]).0);
}

/// A traced request without drafts computes every logit of every step, so it is the oracle for the fast paths.
#[test]
fn drafts_shortlists_and_beams_keep_to_the_same_calls() {
    let parameters = json!({"properties": {"a": {"enum": ["x y", "z"]}, "b": {"type": "boolean"}}, "required": ["a"]});
    let tools = json!([{"function": {"name": "f", "parameters": parameters}}]);
    for format in FORMATS {
        for (seed, choice) in (0..4).zip(["auto", "required"].into_iter().cycle()) {
            let options = |draft: &str| {
                json!({
                    "tools": tools, "tool_choice": choice, "think": 3, "seed": seed, "temperature": 1, "top_k": 2,
                    "max_tokens": 120, "draft": draft,
                })
            };
            let plain = only_choice(model(format), question(options("off")).trace(1)).unwrap();
            assert!(choice == "auto" || !plain.tool_calls.is_empty());
            for draft in ["off", "ngram", "self"] {
                assert_eq!(only_choice(model(format), question(options(draft))).unwrap(), plain, "{format} {draft}");
            }
        }
        let beams = question(json!({"tools": tools, "tool_choice": "f", "beams": 3, "samples": 3, "think": "off"}));
        for choice in model(format).generate(beams).unwrap().choices {
            assert!(["x y", "z"].contains(&calls_of(&choice)[0].1["a"].as_str().unwrap()));
        }
    }
}
