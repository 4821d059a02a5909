//! Past each stated limit there is a clear refusal, within a cap on memory and on processor time.
#![cfg(target_os = "linux")]

use std::process::Command;

use nextok::internal::kernels::formats::Format;
use nextok::internal::runtime::fit::{refuse_unless_it_fits, weight_bytes};
use nextok::internal::runtime::format::WeightFormat;
use serde_json::json;

use crate::support::assert_mentions;
use crate::support::folder::{Folder, WEIGHTS};
use crate::support::program::{Ran, command, finish};

fn capped(folder: &Folder, arguments: &str) -> Ran {
    let (program, mut shell) = (command(folder, &format!("{arguments} -m . -t 1")), Command::new("sh"));
    shell
        .args(["-c", "ulimit -d 1000000; ulimit -t 60; exec \"$0\" \"$@\""])
        .arg(program.get_program())
        .args(program.get_args());
    shell.current_dir(folder.path()).envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
    finish(shell, "")
}

#[test]
fn a_file_of_ten_gigabytes_is_refused() {
    let cases = [
        ("prompt.txt", "generate -f prompt.txt", "4 MiB"),
        ("text.txt", "score text.txt", "16 MiB"),
        ("config.json", "generate a", "16 MiB"),
        ("tokenizer_config.json", "generate a", "16 MiB"),
        ("tokenizer.json", "generate a", "128 MiB"),
        ("chat_template.jinja", "generate a --chat", "1 MiB"),
        ("schema.json", "generate a --json-schema schema.json", "1 MiB"),
        ("old.json", "bench --baseline old.json", "16 MiB"),
    ];
    for (name, arguments, limit) in cases {
        let folder = Folder::copy_of("tiny-gpt2");
        std::fs::File::create(folder.path().join(name)).unwrap().set_len(10 << 30).unwrap();
        assert_mentions(capped(&folder, arguments).stderr, &[name, limit]);
    }
}

#[test]
fn deep_nesting_is_refused() {
    let deep = |open: &str, close: &str| format!("{}1{}", open.repeat(20_000), close.repeat(20_000));
    let cases = [
        ("config.json", deep("{\"a\":", "}"), "generate a", "recursion"),
        ("schema.json", deep("{\"items\":", "}"), "generate a --json-schema schema.json", "recursion"),
        ("rows.jsonl", json!({"prompt": "a", "regex": deep("(", ")")}).to_string(), "batch rows.jsonl", "regex"),
        ("rows.jsonl", format!("{{\"messages\":{}}}", deep("[", "]")), "batch rows.jsonl", "recursion"),
        ("chat_template.jinja", format!("{{{{ {} }}}}", deep("(", ")")), "generate a --chat", "recursion"),
        (
            "chat_template.jinja",
            "{% macro a() %}{{ a() }}{% endmacro %}{{ a() }}".into(),
            "generate a --chat",
            "recursion",
        ),
    ];
    for (name, contents, arguments, cause) in cases {
        let folder = Folder::copy_of("tiny-gpt2");
        folder.write(name, contents);
        let ran = capped(&folder, arguments);
        assert!((1..=3).contains(&ran.status), "{ran:?}");
        assert_mentions(ran.stderr, &[cause]);
    }
}

#[test]
fn a_header_that_claims_too_much_is_refused() {
    let folder = Folder::copy_of("tiny-gpt2");
    folder.write(WEIGHTS, [&(1u64 << 40).to_le_bytes()[..], b"{}"].concat());
    capped(&folder, "generate a").fails(1, &[WEIGHTS, "header too large"]);
}

#[test]
fn a_model_too_large_for_the_machine_is_refused_with_the_width_that_would_fit() {
    let (need, width) = (|format| weight_bytes(8 << 30, format), WeightFormat { format: Format::F32, name: "f32" });
    let refusal = |gib: usize| refuse_unless_it_fits("big", need, &width, gib << 30).err().map(|why| why.to_string());
    assert_eq!(refusal(32), None);
    for (gib, fix) in
        [(31, "f16 would fit, in 16.0 GiB"), (16, "q8 would fit"), (8, "q4 would fit"), (4, "smaller model")]
    {
        assert_mentions(refusal(gib).unwrap(), &["needs 32.0 GiB at f32", fix]);
    }
    let folder = Folder::copy_of("tiny-gpt2");
    folder.amend("config.json", json!({"n_embd": 1 << 20, "n_layer": 1 << 10}));
    capped(&folder, "generate a").fails(1, &["smaller model"]);
    folder.amend("config.json", json!({"n_layer": 1 << 20}));
    capped(&folder, "generate a").fails(1, &["n_layer", "1024"]);
}
