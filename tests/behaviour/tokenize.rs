//! `nextok tokenize`, and a tokenizer that comes from another place than the model.

use serde_json::{Value, json};

use crate::support::answers::{Answers, recorded};
use crate::support::folder::{Folder, WEIGHTS};
use crate::support::program::{command, finish, pipe, run};
use crate::support::{assert_mentions, fixture};

fn tokenize(model: &str, more: &str, text: &str) -> Value {
    pipe(&format!("tokenize --json -m {} {more}", fixture(model).display()), format!("{text}\n")).json()
}

#[test]
fn the_tokens_are_those_of_transformers_with_or_without_the_start_token() {
    let answers = recorded::<Answers>("tiny-llama");
    for case in answers.cases.iter().filter(|case| !case.prompt.is_empty()) {
        let result = tokenize("tiny-llama", "", &case.prompt);
        assert_eq!(result["token_ids"], json!(case.tokens));
        let bytes: Vec<Vec<u8>> = serde_json::from_value(result["bytes"].clone()).unwrap();
        assert_eq!(String::from_utf8(bytes.concat()).unwrap(), format!("<s> {}", case.prompt));
        assert_eq!(tokenize("tiny-llama", "--no-start-token", &case.prompt)["token_ids"], json!(case.tokens[1..]));
    }
    let (chat, message) = (&answers.chats[0].tokens, &answers.chats[0].messages[0].content);
    assert_eq!(tokenize("tiny-llama", "--chat", message)["token_ids"], json!(chat));
    assert_eq!(tokenize("tiny-llama", "--chat --no-start-token", message)["token_ids"], json!(chat[1..]));
    assert_eq!(tokenize("tiny-gpt2", "", "")["token_ids"], json!([]));
    run("tokenize a --chat").fails(1, &["no chat template"]);
}

#[test]
fn the_table_shows_what_would_be_invisible() {
    let shown = pipe("tokenize", "1 the\n\x1bé");
    assert_eq!(shown.stderr, "6 tokens\n");
    let tokens: Vec<_> = shown.stdout.lines().map(|line| line.split_whitespace().nth(1).unwrap()).collect();
    assert_eq!(tokens, ["token", "1", "␣the", "\\n", "\\u{1b}", "\\xC3", "\\xA9"]);
}

#[test]
fn it_needs_no_weights_and_no_supported_architecture() {
    let folder = Folder::copy_of("tiny-gpt2");
    folder.remove(WEIGHTS);
    folder.amend("config.json", json!({"model_type": "mamba"}));
    assert_eq!(folder.run("tokenize lamp -m .").ok(), run("tokenize lamp").ok());
    folder.remove("config.json");
    assert_eq!(folder.run("tokenize lamp --tokenizer .").ok(), run("tokenize lamp").ok());
    folder.run("tokenize lamp -m nothing --tokenizer .").fails(1, &["nothing"]);
}

/// Qwen2's class joins a letter with its accent, and GPT-2's does not.
#[test]
fn a_borrowed_tokenizer_gets_its_class_from_its_own_config_or_else_from_the_model() {
    let folder = Folder::copy_of("tiny-gpt2");
    let counts = || {
        let arguments = format!("e\u{301} --json -m {} --tokenizer .", fixture("tiny-qwen2").display());
        let tokens = folder.run(&format!("tokenize {arguments}")).json()["token_ids"].as_array().unwrap().len();
        json!([tokens, folder.run(&format!("generate -n 1 {arguments}")).json()["prompt_tokens"]])
    };
    assert_eq!(counts(), json!([3, 3]));
    folder.remove("config.json");
    assert_eq!(counts(), json!([2, 2]));
}

#[test]
fn a_checkpoint_without_a_tokenizer_takes_another_with_its_template() {
    let (folder, whole) = (Folder::copy_of("tiny-llama"), fixture("tiny-llama"));
    ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"].into_iter().for_each(|name| folder.remove(name));
    let generate =
        |more: &str| finish(command(&folder, &format!("generate lamp --chat --greedy -n 9 --json {more}")), "");
    generate("-m .").fails(1, &["no tokenizer", "--tokenizer"]);
    generate("-m . --tokenizer .").fails(1, &["no tokenizer", "check --tokenizer"]);

    let expected = generate(&format!("-m {}", whole.display())).json();
    let results = [whole, fixture("gguf/tiny-llama.gguf")]
        .map(|place| generate(&format!("-m . --tokenizer {}", place.display())).json());
    assert_eq!([&results[0]["choices"], &results[1]["choices"]], [&expected["choices"]; 2]);
    assert_ne!(results[0]["checkpoint"], results[1]["checkpoint"]);
}

#[test]
fn a_tokenizer_of_another_size_is_refused_or_gets_a_warning() {
    let tokenizer = Folder::copy_of("tiny-gpt2");
    let generate =
        |model: &Folder| model.run(&format!("generate a -n 1 -m . --tokenizer {}", tokenizer.path().display()));
    let with_vocabulary = |size: usize| {
        let model = Folder::copy_of("tiny-gpt2");
        model.amend("config.json", json!({"vocab_size": size}));
        model.edit_tensors(|tensors| {
            _ = tensors.insert("transformer.wte.weight".into(), (vec![size, 48], vec![0.1; size * 48]))
        });
        model
    };
    generate(&with_vocabulary(300)).fails(1, &["331 tokens", "300", "--tokenizer"]);
    assert_mentions(generate(&with_vocabulary(400)).stderr, &["warning", "331 tokens", "400"]);
}
