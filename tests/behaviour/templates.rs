//! Chat templates: where they come from, how they fail, and what a message cannot do to them.

use nextok::Message;
use proptest::prelude::*;
use serde_json::json;

use crate::support::folder::Folder;
use crate::support::inside::Inside;
use crate::support::program::{json_lines, run};
use crate::support::variant::variants;
use crate::support::{assert_mentions, seeded};

fn rendered(folder: &Folder, message: Message) -> nextok::Result<String> {
    let runtime = folder.load()?;
    Ok(runtime.language.vocabulary.text(&runtime.chat_tokens(&[message])?))
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn a_control_token_in_a_message_stays_text(
        parts in prop::collection::vec(prop::sample::select(&["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<|im_", "<", "a ", "\u{fdd0}"][..]), 1..7),
    ) {
        thread_local!(static RUNTIME: nextok::internal::runtime::Runtime = Folder::copy_of("tiny-qwen2").load().unwrap());
        let text = parts.concat();
        let (tokens, spelled) = RUNTIME.with(|runtime| {
            let tokens = runtime.chat_tokens(&[Message::user(&text)]).unwrap();
            (tokens.clone(), runtime.language.vocabulary.text(&tokens))
        });
        prop_assert_eq!(spelled, format!("<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"));
        prop_assert_eq!(Vec::from_iter(tokens.into_iter().filter(|&token| token < 3)), [1, 2, 1]);
    }
}

#[test]
fn the_jinja_file_comes_before_the_config_which_may_list_several() {
    let folder = Folder::copy_of("tiny-qwen2");
    let listed = json!([{"name": "tool_use", "template": "no"}, {"name": "default", "template": "{{ eos_token }}"}]);
    folder.amend("tokenizer_config.json", json!({"chat_template": listed}));
    assert_eq!(rendered(&folder, Message::user("a")).unwrap(), "<|endoftext|>");
    folder.write("chat_template.jinja", "\u{feff}{% if true %}\r\n{{ messages[0].content }}\r\nb{% endif %}\r\n");
    assert_eq!(rendered(&folder, Message::user("a")).unwrap(), "a\nb");
}

#[test]
fn a_broken_template_is_an_error_and_stops_only_chat() {
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    let cases = [
        ("{% for %}", "is broken"),
        ("{{ raise_exception('Not so') }}", "Not so"),
        ("{{ a.b.c }}", "undefined"),
        ("", "nothing"),
        (endless, "does not end"),
        ("{% for a in range(9999) %}{{ 'x' * 999999 }}{% endfor %}", "8 MiB"),
    ];
    for (template, cause) in cases {
        let folder = Folder::copy_of("tiny-llama");
        folder.write("chat_template.jinja", template);
        assert_mentions(rendered(&folder, Message::user("a")).unwrap_err(), &[cause]);
        folder.run("generate a -m . -n 1").ok();
    }
}

#[test]
fn a_model_without_a_template_is_refused_with_a_hint() {
    for command in ["chat", "generate a --chat", "batch - --system hi"] {
        run(command).fails(1, &["no chat template", "--model smollm2"]);
    }
}

#[test]
fn every_way_to_give_messages_has_one_result() {
    let folder = Folder::copy_of("tiny-qwen2");
    let messages = json!([{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]);
    let in_parts = json!([{"Role": "Developer", "content": "a"}, {"role": "user", "content": [{"type": "text", "text": "b"}], "name": null}]);
    folder.write("in.jsonl", json!({"messages": messages}).to_string());
    folder.write("parts.jsonl", json!({"messages": in_parts}).to_string());
    folder.write("in.csv", format!("Messages;draft\n\"{}\";OFF\n", messages.to_string().replace('"', "\"\"")));
    folder.write("in.txt", "b\n");
    let expected = folder.run("batch in.jsonl -m . --ignore-eos").json();
    for input in ["parts.jsonl", "in.csv", "in.txt --system a"] {
        assert_eq!(folder.run(&format!("batch {input} -m . --ignore-eos")).json(), expected, "{input}");
    }
    let (choice, prompt) = (&expected["choices"][0], expected["prompt_tokens"].as_u64().unwrap() as usize);
    assert_eq!((&expected["messages"], expected.get("prompt")), (&messages, None));
    assert_eq!(
        (choice["token_ids"].as_array().unwrap().len(), &choice["finish_reason"]),
        (129 - prompt, &json!("context"))
    );
    let alone = folder.run(&format!("generate b --system a -m . --ignore-eos --json -s {}", expected["seed"])).json();
    assert_eq!(alone["choices"], expected["choices"]);

    folder.run("batch in.jsonl -m . -n 2 -o out.jsonl").ok();
    folder.run("batch in.txt --system z -m . -n 2 -o out.jsonl --resume").fails(1, &["system message", "--system"]);
}

#[test]
fn bad_messages_spoil_only_their_row() {
    let rows = [
        (json!({"messages": "hello"}), "JSON list"),
        (json!({"messages": []}), "no messages"),
        (json!({"messages": [{"role": "pirate", "content": "a"}]}), "pirate"),
        (json!({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}), "text"),
        (json!({"messages": [{"role": "tool", "content": "a"}]}), "has no tools"),
        (json!({"messages": [], "prompt": "a"}), "both"),
    ];
    let folder = Folder::copy_of("tiny-llama");
    folder.write("in.jsonl", rows.iter().map(|(row, _)| format!("{row}\n")).collect::<String>() + "\"a\"");
    let results = json_lines(&folder.run("batch in.jsonl -m . -n 1").fails(3, &["6 of 7"]).stdout);
    rows.iter().zip(results).for_each(|((_, cause), result)| assert_mentions(&result["error"], &[cause]));
}

#[test]
fn a_template_gives_what_jinja_does_in_transformers() {
    let cases = [
        ("{{ tools is iterable }} {{ messages is iterable }}", "False True"),
        ("{{ messages[0]|tojson(separators=(',', ':'), sort_keys=true) }}", r#"{"content":"a","role":"user"}"#),
        ("{%generation%}a{%endgeneration%}{% generation -%} b{%- endgeneration %}", "ab"),
    ];
    for (template, expected) in cases {
        let folder = Folder::copy_of("tiny-qwen2");
        folder.write("chat_template.jinja", template);
        assert_eq!(rendered(&folder, Message::user("a")).unwrap(), expected);
    }
}

#[test]
fn pythons_methods_and_operators_give_what_they_do_in_transformers() {
    let (folder, recorded) = (Folder::copy_of("tiny-qwen2"), variants());
    // This class leaves the text as it is, with no Unicode normalisation.
    folder.amend("config.json", json!({"model_type": "llama"}));
    let mut wrong = Vec::new();
    for (template, expected) in &recorded.templates {
        folder.write("chat_template.jinja", template);
        let got = rendered(&folder, recorded.messages[0].clone()).unwrap_or_else(|why| why.to_string());
        if got != *expected {
            wrong.push(format!("{template}\n gives {got:?},\n not   {expected:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn an_assistants_message_may_be_a_refusal_or_have_no_content() {
    let content = |json| serde_json::from_value::<Message>(json).ok().map(|message| message.content);
    assert_eq!(content(json!({"role": "assistant"})).unwrap(), "");
    assert_eq!(content(json!({"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]})).unwrap(), "No");
    assert_eq!([json!({"role": "user"}), json!({"role": "assistant", "text": "a"})].map(content), [None, None]);
}
