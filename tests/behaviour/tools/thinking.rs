//! Thinking: where it begins and ends, its budget, and what applies after it.

use nextok::FinishReason;
use serde_json::json;

use super::{calls_of, folder, load, model, one_call, only_choice, question, refused_at, scripted, with_weather};

const THOUGHT: &str = "<think>\nFirst.\n\nSecond.\n</think>\n\n";

#[test]
fn thinking_is_split_only_when_that_is_asked_for() {
    let reply = format!("{THOUGHT}Yes. ");
    let parts = |options| {
        let choice = scripted("hermes", options, &reply).unwrap();
        (choice.reasoning, choice.text)
    };
    for options in [json!({"think": "on"}), json!({"think": 100}), with_weather(json!({}))] {
        assert_eq!(parts(options), (Some("First.\n\nSecond.".into()), "Yes. ".into()));
    }
    for options in [json!({}), with_weather(json!({"tool_choice": "none"})), json!({"template_arg": {"a": 1}})] {
        assert_eq!(parts(options), (None, reply.clone()));
    }
}

#[test]
fn the_template_or_the_prefill_may_open_it_and_a_stray_marker_is_dropped() {
    for (format, options, reply) in [
        ("xml", json!({"think": "on"}), "Hm.\n</think>\n\nYes."),
        ("xml", json!({"think": "on"}), "<think>Hm.</think>Y</think>es."),
        ("gemma", json!({"think": "on"}), "<|channel>thought\nHm.\n<channel|>Yes."),
        ("gemma", with_weather(json!({"think": 4})), "<|channel>thought\nHm.\n<channel|>Y<|channel>e<|\"|>s."),
        ("hermes", json!({"think": "on", "prefill": "<think>\nWell: "}), "Hm.</think>Yes."),
        ("llama", json!({"think": "on", "stop": "Hm"}), "<think>Hm.</think>Yes."),
    ] {
        let choice = scripted(format, options, reply).unwrap();
        assert_eq!((choice.reasoning.as_deref(), &*choice.text), (Some("Hm."), "Yes."), "{reply}");
    }
    assert_eq!(scripted("xml", json!({"think": "off"}), "Yes.").unwrap().text, "Yes.");
    let cut = scripted("xml", json!({"think": "on", "max_tokens": 2}), "Hm.").unwrap();
    assert_eq!((cut.reasoning.as_deref(), &*cut.text, cut.finish_reason), (Some("Hm"), "", FinishReason::Length));
}

#[test]
fn at_its_budget_thinking_is_closed_and_the_answer_begins() {
    for has_markers in [true, false] {
        let folder = folder("xml", has_markers);
        let model = load(&folder);
        let run = |think| {
            let options = json!({"think": think, "regex": "yes|no", "max_tokens": 60, "logit_bias": {"320": -100}});
            only_choice(&model, question(options)).unwrap()
        };
        let endless = run(json!("on"));
        assert_eq!((endless.finish_reason, &*endless.text), (FinishReason::Length, ""));
        for budget in [1, 7, 30] {
            let choice = run(json!(budget));
            assert_eq!(choice.token_ids[..budget], endless.token_ids[..budget]);
            let rest = model.detokenize(&choice.token_ids[budget..]);
            assert_eq!(rest.replace('\n', ""), format!("</think>{}", choice.text));
            assert!(["yes", "no"].contains(&&*choice.text));
        }
    }
}

#[test]
fn off_closes_the_thinking_of_a_template_that_has_no_switch() {
    let folder = folder("xml", true);
    folder.write("chat_template.jinja", "{# </think> #}{{ messages[0].content }}<think>\n");
    let model = load(&folder);
    let choice = only_choice(&model, question(json!({"think": "off", "max_tokens": 9, "ignore_eos": true}))).unwrap();
    assert_eq!((model.detokenize(&choice.token_ids[..2]), choice.reasoning), ("\n</think>".into(), None));
}

#[test]
fn a_schema_or_a_forced_call_applies_after_it() {
    let schema = json!({"think": "on", "json_schema": {"type": "array"}});
    for before in ["", THOUGHT] {
        assert_eq!(scripted("hermes", schema.clone(), &format!("{before}[1]")).unwrap().text, "[1]");
        assert_eq!(refused_at("hermes", schema.clone(), &format!("{before}No.")), "No.");
        let forced = with_weather(json!({"tool_choice": "weather"}));
        let choice = scripted("hermes", forced.clone(), &format!("{before}{}", one_call("hermes"))).unwrap();
        assert_eq!((calls_of(&choice).len(), choice.reasoning.is_some()), (1, !before.is_empty()));
        assert_eq!(refused_at("hermes", forced, &format!("{before}No.")), "No.");
    }
    assert_eq!(refused_at("hermes", schema.clone(), "<think>Hm."), "");
    assert_eq!(refused_at("hermes", schema, &format!("{THOUGHT}\n[1]")), "\n[1]");
    let spaced = scripted("hermes", json!({"think": "on", "regex": " a \n"}), &format!("{THOUGHT} a \n")).unwrap();
    assert_eq!(spaced.text, " a \n");
    // Without `think`, a schema holds from the first token.
    assert_eq!(refused_at("hermes", json!({"json_schema": {"type": "array"}}), THOUGHT), THOUGHT);
}

#[test]
fn a_template_that_says_nothing_of_thinking_gets_a_warning() {
    let warnings =
        |format, think| model(format).check_settings(&crate::support::settings(json!({"think": think}))).unwrap().len();
    assert_eq!([warnings("llama", "on"), warnings("llama", "off"), warnings("gemma", "on")], [1, 0, 0]);
}
