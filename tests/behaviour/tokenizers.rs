//! However a checkpoint saves its tokenizer, ours is the one that transformers builds.

use nextok::Message;
use nextok::Prompt;
use nextok::internal::api::inside::model_of;
use nextok::internal::text::TextStream;
use serde_json::json;

use crate::support::folder::Folder;
use crate::support::inside::Inside;
use crate::support::program::{command, finish, json_lines};
use crate::support::variant::variants;
use crate::support::{assert_mentions, fixture, settings};

#[test]
fn every_layout_of_files_gives_the_tokens_of_transformers() {
    let recorded = variants();
    let mut wrong = Vec::new();
    for variant in &recorded.tokenizers {
        let (folder, expected) = (variant.folder(), &variant.answers);
        folder.write("chat_template.jinja", &recorded.names_template);
        let runtime = folder.load().unwrap_or_else(|why| panic!("{}: {why}", variant.name));
        let tokens: Vec<_> = recorded.texts.iter().map(|text| runtime.encode(text).unwrap()).collect();
        let chat = runtime.chat_tokens(&[Message::user("a")]).unwrap();

        // The added tokens lie past the end of these models' vocabularies.
        let vocabulary = runtime.tokenizer.vocabulary(400);
        let mut decoded = TextStream::new(&[]).dropping_first_space(vocabulary.drops_first_space);
        expected.tokens[2].iter().for_each(|&token| _ = decoded.push(vocabulary.bytes(token)));
        let (got, expected) =
            ((&tokens, &chat, decoded.text()), (&expected.tokens, &expected.chat, &*expected.decoded));
        if got != expected {
            wrong.push(format!("{}\n gives {got:?},\n not   {expected:?}", variant.name));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_continuation_gains_no_space_in_any_layout() {
    for variant in variants().tokenizers.iter().filter(|variant| !variant.name.starts_with("random")) {
        let tokenizer = variant.folder().load().unwrap().tokenizer;
        for text in ["mp", " light", "7", "\n"] {
            let spelled = tokenizer.vocabulary(400).text(&tokenizer.encode_continuation(text).unwrap());
            // Qwen's class with add_prefix_space puts a space before every word, wherever it is.
            let is_right = spelled == text || (variant.name.ends_with("for Qwen") && spelled == format!(" {text}"));
            assert!(is_right, "{}: {spelled:?}", variant.name);
        }
    }
}

#[test]
fn dropout_is_off_whatever_the_class() {
    let (folder, text) = (Folder::copy_of("odd-llama"), "The lighthouse keeper found a letter under the lamp");
    let expected = folder.load().unwrap().encode(text).unwrap();
    let saved = String::from_utf8(folder.read("tokenizer.json")).unwrap();
    assert!(saved.contains(r#""dropout":null"#));
    folder.write("tokenizer.json", saved.replace(r#""dropout":null"#, r#""dropout":0.9"#));
    assert_eq!(folder.load().unwrap().encode(text).unwrap(), expected);
}

#[test]
fn without_a_decoder_the_other_steps_say_how_tokens_are_spelled() {
    for name in ["odd-llama", "tiny-llama"] {
        let (folder, facts) = (Folder::copy_of(name), |folder: &Folder| {
            let vocabulary = &folder.load().unwrap().language.vocabulary;
            (vocabulary.text(&Vec::from_iter(0..331)), vocabulary.drops_first_space)
        });
        let expected = facts(&folder);
        folder.amend("tokenizer.json", json!({"decoder": null}));
        assert_eq!(facts(&folder), expected);
    }
}

#[test]
fn merges_that_are_empty_or_cut_short_are_refused_or_warned_of() {
    let folder = Folder::copy_of("odd-gpt2");
    let whole = String::from_utf8(folder.read("merges.txt")).unwrap();
    let keep = |lines| folder.write("merges.txt", whole.split_inclusive('\n').take(lines).collect::<String>());
    assert_eq!(folder.load().unwrap().checkpoint.warnings, [""; 0]);
    for lines in [0, 1, 40] {
        keep(lines);
        assert_mentions(folder.load_error(), &["merges.txt", "cut short"]);
    }
    // These are the files of a vocabulary to which one word was added by hand, too.
    keep(whole.lines().count() - 1);
    assert_mentions(folder.load().unwrap().checkpoint.warnings.concat(), &["merges.txt", "cut short"]);
}

#[test]
fn an_ordinary_token_that_is_named_as_padding_stays_text() {
    let folder = Folder::copy_of("tiny-gpt2");
    for (padding, is_control) in [("!", false), ("he", false), ("<|endoftext|>", true)] {
        folder.write("tokenizer_config.json", json!({"pad_token": padding}).to_string());
        let runtime = folder.load().unwrap();
        let [token] = runtime.encode(padding).unwrap()[..] else { panic!("{padding} is not one token") };
        assert_eq!(runtime.language.vocabulary.is_control(token), is_control, "{padding}");
        assert_eq!(folder.run("generate a -m . --regex Hi!").ok(), "Hi!\n");
    }
}

#[test]
fn a_vocabulary_in_parts_needs_a_class_that_says_how_words_are_split() {
    let (folder, gpt2) = (Folder::copy_of("odd-llama"), Folder::copy_of("odd-gpt2"));
    folder.remove("tokenizer.json");
    for name in ["vocab.json", "merges.txt"] {
        folder.write(name, gpt2.read(name));
    }
    assert_mentions(folder.load_error(), &["needs tokenizer.json", "tokenizer_class"]);
}

#[test]
fn a_class_that_would_lose_text_and_a_token_that_moves_are_warned_of() {
    let (folder, text) = (Folder::copy_of("tiny-gpt2"), "the lamp ☕");
    folder.write("tokenizer.json", std::fs::read(fixture("tiny-llama/tokenizer.json")).unwrap());
    let runtime = folder.load().unwrap();
    assert_eq!(runtime.encode(text).unwrap(), Folder::copy_of("tiny-llama").load().unwrap().encode(text).unwrap());
    assert_mentions(runtime.checkpoint.warnings.concat(), &["does not suit"]);

    folder.write("tokenizer_config.json", json!({"tokenizer_class": "CohereTokenizer"}).to_string());
    assert_mentions(folder.load().unwrap().checkpoint.warnings.concat(), &["CohereTokenizer", "other tokens"]);

    folder.write("added_tokens.json", json!({"<sep>": 400}).to_string());
    assert_mentions(folder.load().unwrap().checkpoint.warnings.concat(), &["<sep>", "400", "331"]);
}

#[test]
fn a_sentencepiece_reply_starts_without_a_space_in_every_command() {
    let folder = Folder::copy_of("tiny-llama");
    let the = folder.load().unwrap().encode("the").unwrap()[1];
    let options = format!("-m . -n 2 --logit-bias {the}=99");
    assert_eq!(folder.run(&format!("generate a --chat {options}")).ok(), "the the\n");
    assert_eq!(finish(command(&folder, &format!("chat {options}")), "a\n").ok().trim_end(), "the the");
    folder.write("in.txt", "a\n");
    for more in ["", "--beams 2"] {
        let rows = json_lines(&folder.run(&format!("batch in.txt --chat {options} {more}")).ok());
        assert_eq!(rows[0]["choices"][0]["text"], "the the");
    }
    assert_eq!(folder.run(&format!("generate a {options}")).ok(), " the the\n");
    assert_eq!(folder.run(&format!("generate a --chat {options} --regex \\x20the")).ok(), " the\n");
}

#[test]
fn truncate_keeps_the_start_token_and_the_end_of_the_prompt() {
    let text = "The lighthouse keeper found a letter. ".repeat(30);
    let options = settings(json!({"truncate": true, "max_tokens": 100}));
    let check = |folder: &Folder, prompt: Prompt, start: &[u32]| {
        let model = model_of(folder.load().unwrap());
        let whole = match &prompt {
            Prompt::Messages(messages) => model.tokenize_chat(messages).unwrap(),
            Prompt::Text(text) => model.tokenize(text).unwrap(),
            _ => unreachable!(),
        };
        let request = model.prepare(nextok::Request::from(prompt).settings(options.clone())).unwrap();
        assert_eq!(request.prompt(), [start, &whole[whole.len() - 28 + start.len()..]].concat());
        assert_eq!(request.truncated_tokens(), whole.len() - 28);
    };
    let folder = Folder::copy_of("tiny-llama");
    check(&folder, Prompt::Text(text.clone()), &[1]);
    // Now only the template writes it.
    folder.amend("tokenizer.json", json!({"post_processor": null}));
    check(&folder, Prompt::Messages(vec![Message::user(&text)]), &[1]);
    check(&folder, Prompt::Text(text.clone()), &[]);
    check(&Folder::copy_of("tiny-gpt2"), Prompt::Text(format!("<|endoftext|>{text}")), &[]);
}
