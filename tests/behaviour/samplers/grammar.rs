//! Lark grammars, against a hand-written parser.

use std::collections::BTreeSet;

use nextok::{Message, Model, Request};
use serde_json::json;

use crate::support::fake::{Fake, chaotic};
use crate::support::folder::Folder;
use crate::support::{assert_mentions, fixture, settings};

const BRACKETS: &str = "start: pair+ \".\"\npair: \"(\" pair* \")\"";

fn is_balanced(text: &str) -> bool {
    let step = |depth: u32, letter| {
        if letter == '(' { Some(depth + 1) } else { depth.checked_sub(1).filter(|_| letter == ')') }
    };
    text.strip_suffix('.').is_some_and(|pairs| !pairs.is_empty() && pairs.chars().try_fold(0, step) == Some(0))
}

#[test]
fn the_finished_outputs_are_exactly_the_texts_that_parse() {
    let spellings = ["<end>", "(", ")", ".", "))", ")(", ").", "x"];
    let model = Fake::new(spellings.map(Vec::from).into(), |history| chaotic(history, 8));
    let options = json!({"grammar": BRACKETS, "temperature": 99, "top_p": 1, "samples": 1024, "max_tokens": 4});
    let finished = model.run(&[1], options).unwrap().choices.into_iter().filter(|choice| choice.text.ends_with('.'));

    let mut texts = BTreeSet::from([String::new()]);
    for _ in 0..4 {
        texts.extend(
            texts.clone().iter().flat_map(|text| spellings[1..].iter().map(move |next| format!("{text}{next}"))),
        );
    }
    texts.retain(|text| is_balanced(text));
    assert!(texts.contains("(())().") || texts.contains("(())."));
    assert_eq!(BTreeSet::from_iter(finished.map(|choice| choice.text)), texts);
}

#[test]
fn a_control_token_comes_only_where_the_grammar_names_it() {
    let model = Model::load(fixture("tiny-qwen2").to_str().unwrap()).unwrap();
    let [control] = model.tokenize("<|im_start|>").unwrap()[..] else { panic!() };
    let tokens = |grammar: &str| {
        let options = json!({"grammar": grammar, "logit_bias": {control.to_string(): 99}, "max_tokens": 30, "seed": 1});
        let request = Request::chat([Message::user("a")]).settings(settings(options));
        model.generate(request).unwrap().choices.remove(0).token_ids
    };
    assert_eq!(tokens("start: \"a\" <|im_start|> \"b\"")[1], control);
    assert!(!tokens("start: \"<|im_start|>\" /.+/").contains(&control));
    assert_eq!(tokens("start: \"a\" <|endoftext|>").len(), 1);
}

#[test]
fn the_flag_takes_text_or_a_file_as_editors_save_it_and_mistakes_are_explained() {
    let folder = Folder::empty();
    folder.write("g.lark", "\u{feff}// An answer\r\nstart: word \"!\"\r\n\r\nword: \"yes\"\r\n");
    assert_eq!(folder.run("generate a --grammar g.lark").ok(), "yes!\n");
    assert_eq!(folder.run("generate a --grammar start:\"no\"").ok(), "no\n");
    folder.run("generate a --grammar missing.lark").fails(2, &["missing.lark", "no such file"]);
    let model = Fake::chaotic(9);
    let cases = [
        ("start: \"a\"\nb: \"c", "line 2, column"),
        ("start: nothing", "unknown name"),
        ("start: <|none|>", "no such control token"),
        ("root ::= \"a\"", "GBNF"),
        ("g.lark", "only the flag takes a file"),
        ("start: start", "can end"),
    ];
    assert_mentions(
        model.run(&[1], json!({"grammar": "start: \"<1>\" x\nx: x \"<2>\""})).unwrap_err(),
        &["each rule can end"],
    );
    for (grammar, cause) in cases {
        assert_mentions(model.run(&[1], json!({"grammar": grammar})).unwrap_err(), &["`grammar`", cause]);
    }
}
