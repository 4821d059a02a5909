//! What people type out of habit, from other programs and from the shell, works or gets the right tip.

use std::io::{Read, Write};

use serde_json::json;

use crate::support::assert_mentions;
use crate::support::folder::Folder;
use crate::support::program::{command, finish, pipe, run};

#[test]
fn a_file_goes_before_the_prompt() {
    let folder = Folder::empty();
    folder.write("doc.txt", "\u{feff}a\r\nb\r\n");
    assert_eq!(folder.run("generate why -f doc.txt -n 1 --json").json()["prompt"], "a\nb\n\nwhy");
    let piped = pipe("generate -p why -f - -n 1 --json", "a\n");
    assert_eq!(piped.stderr, "");
    assert_eq!(piped.json()["prompt"], "a\n\nwhy");
    assert_eq!(pipe("generate why -f - -n 1 --json", "").json()["prompt"], "why");
}

#[test]
#[cfg(unix)]
fn text_that_waits_in_a_pipe_is_mentioned_and_left_there() {
    let folder = Folder::empty();
    folder.write("doc.txt", "a");
    for (arguments, waiting) in [("generate a -n 1", "text"), ("tokenize -f doc.txt", "text"), ("generate a -n 1", "")]
    {
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(waiting.as_bytes()).unwrap();
        let output = command(&folder, arguments).stdin(reader.try_clone().unwrap()).output().unwrap();
        assert_eq!(
            String::from_utf8_lossy(&output.stderr).matches("add -f -").count(),
            usize::from(!waiting.is_empty())
        );
        drop(writer);
        assert_eq!(reader.read_to_end(&mut Vec::new()).unwrap(), waiting.len());
    }
}

#[test]
fn the_last_of_a_repeated_flag_wins_and_lists_still_grow() {
    let alias = "generate --json -m ./none -n 9 -s 1 --temp 2 --stop a --weights q8 -q -p x";
    let model = crate::support::fixture("tiny-gpt2");
    let result =
        run(&format!("{alias} -m {} -n 2 -s 5 --greedy --stop b --weights f32 -q --json -p y", model.display())).json();
    assert_eq!([&result["prompt"], &result["weights"], &result["seed"]], [&json!("y"), &json!("f32"), &json!(5)]);
    assert_eq!(result["settings"], json!({"max_tokens": 2, "temperature": 0.0, "stop": ["a", "b"]}));
    assert_eq!(run("generate a -n 1 --json --greedy --temp 2").json()["settings"]["temperature"], 2.0);
    assert_eq!(pipe("batch - -n 1 --template a --template {{prompt}}!", "\"b\"").json()["prompt"], "b!");
}

#[test]
fn minus_one_means_what_it_does_in_llama_cpp() {
    let choice =
        |flags: &str| run(&format!("generate a --ignore-eos --json -n -1 {flags}")).json()["choices"][0].clone();
    for (flags, tokens) in [("", 128), ("--cache-size 48KiB", 64)] {
        let choice = choice(flags);
        assert_eq!(
            (choice["token_ids"].as_array().unwrap().len(), &choice["finish_reason"]),
            (tokens, &json!("context"))
        );
    }
    let seed = |flags: &str| run(&format!("generate a -n 1 --json {flags}")).json()["seed"].clone();
    assert_ne!(seed("--seed 3 --seed -1"), seed("--seed 3 --seed -1"));
    assert_eq!(seed("--seed -1 --seed 0"), 0);
    run("generate a -n -3").fails(2, &["-1 to go on"]);
    run("generate a --seed -2").fails(2, &["-1 for a random"]);

    pipe("batch - --seed -1 -o out.jsonl --resume", "").fails(2, &["--seed"]);
    let drawn = pipe("batch - -n 4 -q --seed -1", "\"a\"");
    let (_, flag) = drawn.stderr.split_once("give ").unwrap();
    assert_eq!(pipe(&format!("batch - -n 4 {flag}"), "\"a\"").ok(), drawn.stdout);
}

#[test]
fn another_programs_words_get_ours() {
    for (arguments, tip) in [
        ("run smollm2", "nextok chat -m smollm2"),
        ("pull gpt2", "nextok models pull gpt2"),
        ("list", "nextok models list"),
        ("chat gpt2", "nextok chat -m gpt2"),
        ("chat -p hello", "nextok generate --chat"),
        ("generate a -ngl 99", "--device"),
        ("chat --n-gpu-layers=99", "--device"),
        ("bench -ngl 99", "--device"),
        ("generate a -hf owner/name", "-m owner/name"),
        ("-m gpt2 -p hello", "nextok generate -m"),
        ("generate a --top_k 3", "'--top-k'"),
        ("generate a --thread 3", "'--threads'"),
        ("generate a --top 3", "'--top-k', '--top-p'"),
        ("generate a --format json", "--json"),
        ("batch in.csv --format csv", "--input-format"),
        ("batch in.csv --prompt a", "--template"),
        ("batch in.csv --retry", "'--retry-failed'"),
        ("-ngl 99", "--device"),
        ("genrate a", "'generate'"),
        ("models lst", "'list'"),
    ] {
        run(arguments).fails(2, &["tip: ", tip]);
    }
}

#[test]
fn no_tip_points_at_an_unrelated_flag() {
    let foreign = "--ctx-size --mirostat --min-keep --mlock --stream --verbose --flash-attn --no-mmap --keep --color \
                   --temperature-last --chat-template --model-url --threads-batch --json-mode --max-time";
    for flag in foreign.split_whitespace() {
        let said =
            run(&format!("generate a {flag} 1")).fails(2, &[flag]).stderr.replace(flag, "").replace("--help", "");
        assert!(!said.contains("--"), "{flag}: {said}");
    }
    assert!(!run("batch in.csv --json").stderr.contains("--json-schema"));
    run("generate -p -c -n x").fails(2, &["--max-tokens"]);
    assert!(!run("stop gpt2").stderr.contains("tip"));
}

#[test]
fn help_has_the_words_that_people_search_for() {
    assert_mentions(run("generate --help").ok(), &["quantization", "GPU", "LoRA", "GGUF", "Speculative", "length"]);
    assert_mentions(run("--help").ok(), &["classify", "spreadsheet", "Benchmark", "OpenAI-compatible"]);
}

#[test]
fn the_statistics_say_why_the_text_ended() {
    run("generate a --regex b").fails(0, &["wrote 1", "ended by the model"]);
    run("generate a --regex b+c --stop b").fails(0, &["ended by --stop"]);
    pipe("generate --ignore-eos", "x".repeat(127)).fails(0, &["wrote 2 ", "cut off by a full context"]);
}

#[test]
fn a_chat_model_without_chat_gets_a_hint() {
    let folder = Folder::copy_of("tiny-qwen2");
    folder.write("texts.txt", "a\nb\n");
    folder.write("chats.jsonl", r#"{"messages": [{"role": "user", "content": "a"}]}"#);
    let hints = |arguments: &str| folder.run(&format!("{arguments} -n 1")).stderr.matches("add --chat").count();
    assert_eq!(["generate a -m .", "explain a -m .", "batch texts.txt -m ."].map(hints), [1; 3]);
    assert_eq!(
        ["generate a", "generate a -m . --chat", "generate a -m . -q", "batch chats.jsonl -m ."].map(hints),
        [0; 4]
    );
}

#[test]
fn chat_reads_a_file_into_a_message() {
    let folder = Folder::copy_of("tiny-qwen2");
    folder.write("my notes.txt", "\u{feff}/undo\r\nb\r\n");
    folder.write("long.txt", "x".repeat(200));
    let first_message = |typed: &str| {
        let ran = finish(command(&folder, "chat -m . -n 1"), format!("{typed}\n/save c.json\n"));
        let messages: serde_json::Value = serde_json::from_slice(&folder.read("c.json")).unwrap();
        (messages[0]["content"].as_str().unwrap().to_owned(), ran)
    };
    for typed in ["/read my notes.txt\nwhy", "/read 'my notes.txt' why", r"/file my\ notes.txt why"] {
        assert_eq!(first_message(typed).0, "/undo\nb\n\nwhy");
    }
    assert_eq!(first_message("/read my notes.txt\n/undo\nwhy").0, "why");
    let (message, ran) = first_message("/read long.txt\n/read none.txt why\n/read\nwhy");
    assert_eq!(message, "why");
    ran.fails(1, &["200 tokens", "none.txt", "name a file"]);
}

#[test]
#[cfg(target_os = "linux")]
fn tab_completes_a_command_an_option_and_a_file() {
    use std::process::Stdio;

    let folder = Folder::copy_of("tiny-qwen2");
    folder.write("my notes.txt", "xx");
    let mut script = crate::support::program::command_on_a_terminal(&folder, "chat -m . -n 1");
    let mut child = script.current_dir(folder.path()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut keys, mut screen) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
    let mut shown = Vec::new();
    for typed in ["/se\ttempe\t2\r", "/rea\tmy\t\r", "/ex\t\r"] {
        // The editor turns bracketed paste on when it is ready for a line.
        let start = shown.len();
        while !shown[start..].ends_with(b"\x1b[?2004h") {
            assert_eq!((&mut screen).take(1).read_to_end(&mut shown).unwrap(), 1);
        }
        keys.write_all(typed.as_bytes()).unwrap();
    }
    drop(keys);
    screen.read_to_end(&mut shown).unwrap();
    let shown = String::from_utf8_lossy(&shown);
    assert_mentions(&shown, &["temperature is 2", "my notes.txt (2 tokens)"]);
    assert!(child.wait().unwrap().success() && !shown.contains("error"), "{shown}");
}
