//! `nextok generate`, from outside.

use std::io::Read;
use std::process::Stdio;

use serde_json::json;

use crate::support::folder::Folder;
use crate::support::program::{command, finish, pipe, run};
use crate::support::{assert_mentions, tiny};

#[test]
fn a_pipe_gets_the_completion_and_one_newline() {
    let (plain, result) = (run("generate lamp -s 7 -n 20"), run("generate lamp -s 7 -n 20 --json").json());
    assert_eq!(plain.stdout, format!("{}\n", result["choices"][0]["text"].as_str().unwrap()));
    assert_eq!(plain.stderr.lines().count(), 1);
    assert_mentions(&plain.stderr, &["read 3 tokens (prefill, ", "wrote 20 (decode, ", "cut off by -n 20", "seed 7"]);
    assert_eq!(run("generate lamp -q -n 2").stderr, "");
}

#[test]
fn json_says_how_the_result_was_made() {
    let result = run("generate lamp -s 7 -n 1 --logprobs 0 --json").json();
    let names = |value: &serde_json::Value| value.as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" ");
    assert_eq!(names(&result), "id model checkpoint weights device prompt prompt_tokens seed settings choices timings");
    assert_eq!(result["settings"], json!({"max_tokens": 1, "temperature": 0.8, "top_p": 0.95, "logprobs": 0}));
    assert_eq!(names(&result["choices"][0]), "text token_ids finish_reason logprobs");
    assert_eq!(names(&result["choices"][0]["logprobs"][0]), "id text bytes logprob top");
}

#[test]
fn a_prompt_from_a_file_or_a_pipe_loses_its_mark_and_last_line_end() {
    let utf16: Vec<u8> = "\u{feff}é\r\nb\r\n\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in ["é\nb\n\n".as_bytes(), "\u{feff}é\r\nb\r\n\r\n".as_bytes(), &utf16] {
        let folder = Folder::empty();
        folder.write("prompt.txt", bytes);
        assert_eq!(folder.run("generate -f prompt.txt -n 1 --json").json()["prompt"], "é\nb\n");
        assert_eq!(pipe("generate -n 1 --json", bytes).json()["prompt"], "é\nb\n");
    }
    let folder = Folder::empty();
    let mut exact = command(&folder, "generate -n 1 --json --prompt");
    exact.arg("-a\r\n");
    assert_eq!(finish(exact, "").json()["prompt"], "-a\r\n");
    assert_eq!(pipe("generate -n 1 --json", "").json()["prompt_tokens"], 1);
}

#[test]
fn the_stop_flag_understands_escapes() {
    let result = run(r"generate a -n 1 --json --stop \n --stop a\tb --stop \\n").json();
    assert_eq!(result["settings"]["stop"], json!(["\n", "a\tb", "\\n"]));
}

#[test]
fn truncation_is_reported() {
    let ran = pipe("generate --truncate -n 28 --json", "x".repeat(130));
    assert_mentions(&ran.stderr, &["dropped the first 30 tokens"]);
    assert_eq!(ran.json()["prompt_tokens"], 100);
}

#[test]
fn mistakes_get_a_short_error_with_the_fix() {
    let cases: [(&str, i32, &[&str]); 14] = [
        ("two words", 2, &["in quotes"]),
        ("a -m https://huggingface.co/acme/tiny/tree/main", 1, &["try acme/tiny\n"]),
        ("a --top-q 1", 2, &["--top-q", "similar"]),
        ("a --top-p 2", 2, &["--top-p", "from 0 to 1"]),
        ("a --temperature nan", 2, &["--temperature"]),
        ("a --beams 4 --top-p 0.9", 2, &["--top-p", "--beams"]),
        ("a --samples 2", 2, &["--json"]),
        ("a --logit-bias the", 2, &["198=-5"]),
        ("a -t 0", 2, &["--threads"]),
        ("a --device tpu", 2, &["cpu"]),
        ("a -m gtp2", 1, &["did you mean gpt2"]),
        ("a -m ./no/such/folder", 1, &["no folder"]),
        ("-f nothing.txt", 1, &["nothing.txt"]),
        ("a --cache-size 1KiB", 1, &["--cache-size", "1.0 KiB"]),
    ];
    for (arguments, status, mentions) in cases {
        assert_eq!(run(&format!("generate {arguments}")).fails(status, mentions).stdout, "");
    }
    pipe("generate", "x".repeat(129)).fails(1, &["129", "128", "--truncate"]);
    pipe("generate", b"caf\xe9").fails(1, &["UTF-8"]);
    pipe("generate", b"c\0a\0f\0").fails(1, &["UTF-8"]);
    pipe("generate", "x".repeat(5 << 20)).fails(1, &["4 MiB"]);
    let folder = Folder::empty();
    let mut command = command(&folder, "generate a");
    command.env("NEXTOK_ISA", "mmx");
    finish(command, "").fails(1, &["NEXTOK_ISA", "portable"]);
}

#[test]
fn an_empty_variable_is_unset() {
    let folder = Folder::empty();
    let mut command = command(&folder, "generate a");
    command.env("NEXTOK_MODEL", "");
    finish(command, "").fails(1, &["openai-community/gpt2 is not in the cache"]);
}

#[test]
fn a_closed_pipe_is_a_silent_success() {
    for arguments in ["generate a --ignore-eos", "batch in.txt -q", "completions bash", "models list"] {
        let (folder, (reader, writer)) = (Folder::empty(), std::io::pipe().unwrap());
        folder.write("in.txt", "a\nb\n");
        drop(reader);
        let output = command(&folder, arguments).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stderr)), (Some(0), ""));
    }
}

#[test]
fn completions_name_the_flags() {
    assert_mentions(run("completions zsh").ok(), &["--top-k", "generate"]);
}

/// What a terminal receives.
#[cfg(target_os = "linux")]
fn on_a_terminal(arguments: &str, no_color: &str) -> String {
    let folder = Folder::empty();
    let mut script = crate::support::program::command_on_a_terminal(&folder, arguments);
    script.env("NO_COLOR", no_color);
    finish(script, "").ok()
}

#[test]
#[cfg(target_os = "linux")]
fn a_terminal_is_shown_escape_sequences_and_does_not_obey_them() {
    let escape = tiny().encode("\x1b").unwrap()[0];
    let arguments = format!("generate lamp -n 2 --logit-bias {escape}=100");
    assert_eq!(run(&arguments).ok(), "\x1b\x1b\n");
    let shown = on_a_terminal(&arguments, "1");
    assert!(shown.starts_with("lamp␛␛\r\n") && !shown.contains('\x1b'), "{shown:?}");
    assert!(on_a_terminal(&arguments, "").starts_with("\x1b[2mlamp\x1b[0m␛"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_wrong_argument_is_shown_harmlessly() {
    const TITLE: &str = "\x1b]0;title\x07";
    for before in
        ["", "generate a ", "generate a --", "generate a -n ", "generate a --json-schema ", "batch a --input-format "]
    {
        let folder = Folder::empty();
        let script = crate::support::program::command_on_a_terminal(&folder, &format!("{before}'{TITLE}'"));
        let ran = finish(script, "");
        assert_eq!(ran.status, 2);
        assert!(ran.stdout.contains("␛]0;title␇") && !ran.stdout.contains(['\x1b', '\x07']), "{:?}", ran.stdout);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_terminal_is_shown_the_ranked_beams() {
    let shown = on_a_terminal("generate lamp -n 4 --beams 3 --samples 2", "1");
    let choices = &run("generate lamp -n 4 --beams 3 --samples 2 --json").json()["choices"];
    for rank in [1, 2] {
        assert_mentions(&shown, &[&format!("beam {rank}, score {:.4}", choices[rank - 1]["score"].as_f64().unwrap())]);
    }
}

#[test]
fn a_pipe_that_closes_in_mid_stream_ends_an_endless_run() {
    let folder = Folder::copy_of("tiny-qwen2");
    folder.amend("config.json", json!({"max_position_embeddings": 1 << 20}));
    let mut command = command(&folder, "generate a -m . -n 1000000 --logit-bias 70=99");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 5]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stderr)), (Some(0), ""));
}
