//! A run that is cut off anywhere resumes to the unbroken run's bytes, and nothing is overwritten by accident.

mod arithmetic;
mod corrections;
mod in_use;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::time::Duration;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::batch::mixed_rows;
use crate::support::fixture;
use crate::support::folder::Folder;
use crate::support::program::{command, finish, json_lines};

const RESUME: &str = "batch in.jsonl -o out.jsonl --resume";

/// A folder with `in.jsonl`, and the output of an unbroken run.
fn prepared(rows: usize) -> (Folder, Vec<u8>) {
    let folder = Folder::empty();
    folder.write("in.jsonl", mixed_rows(rows));
    let whole = folder.run("batch in.jsonl").stdout;
    (folder, whole.into_bytes())
}

pub fn wait_for_bytes(folder: &Folder, child: &mut Child, bytes: usize) {
    let size = || folder.path().join("out.jsonl").metadata().map_or(0, |file| file.len() as usize);
    while size() < bytes && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_file_cut_anywhere_resumes_to_the_same_bytes() {
    let (folder, whole) = prepared(50);
    let ends: Vec<_> = (1..=whole.len()).filter(|&end| whole[end - 1] == b'\n').collect();
    let torn = (ends[19] + ends[20]) / 2;
    let cuts = [0, 3, ends[6] + 9, ends[7], ends[19] - 1, torn, whole.len()].map(|cut| whole[..cut].to_vec());
    for cut in cuts.into_iter().chain([[&whole[..torn], b"\n"].concat(), [&whole[..ends[3]], &[0; 99]].concat()]) {
        folder.write("out.jsonl", &cut);
        assert!(!folder.run(RESUME).fails(3, &["1 of 50"]).stderr.contains("warning"));
        assert!(folder.read("out.jsonl") == whole, "from {} bytes", cut.len());
    }
}

#[test]
fn a_run_that_is_killed_again_and_again_ends_with_the_same_bytes() {
    let ((folder, whole), mut random) = (prepared(120), ChaCha8Rng::seed_from_u64(1));
    let mut moments: Vec<_> = (0..6).map(|_| random.random_range(0..whole.len())).collect();
    moments.sort_unstable();
    for bytes in moments {
        let mut child = command(&folder, &format!("{RESUME} -b 3")).stderr(Stdio::null()).spawn().unwrap();
        wait_for_bytes(&folder, &mut child, bytes);
        child.kill().unwrap();
        child.wait().unwrap();
    }
    folder.run(RESUME).fails(3, &["earlier run"]);
    assert!(folder.read("out.jsonl") == whole);
}

#[test]
#[cfg(unix)]
fn a_second_writer_is_refused_and_ctrl_c_leaves_a_file_that_resumes() {
    let (folder, whole) = prepared(6);
    let mut child =
        command(&folder, "batch - -o out.jsonl").stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.as_mut().unwrap().write_all(mixed_rows(3).as_bytes()).unwrap();
    wait_for_bytes(&folder, &mut child, 1);
    folder.run("batch in.jsonl -o out.jsonl --overwrite").fails(1, &["another run"]);

    std::process::Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap();
    let last_words = BufReader::new(child.stderr.take().unwrap()).lines().last().unwrap().unwrap();
    assert_eq!((child.wait().unwrap().code(), last_words.contains("--resume")), (Some(130), true));
    folder.run(RESUME).ok();
    assert!(folder.read("out.jsonl") == whole);
}

#[test]
#[cfg(unix)]
fn a_full_disk_leaves_a_file_that_resumes() {
    let (folder, whole) = prepared(7);
    let program = command(&folder, RESUME);
    let mut limited = std::process::Command::new("sh");
    limited
        .args(["-c", "trap '' XFSZ; ulimit -f 2; exec \"$0\" \"$@\""])
        .arg(program.get_program())
        .args(program.get_args());
    limited.current_dir(folder.path()).envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
    finish(limited, "").fails(1, &["cannot write to out.jsonl", "--resume"]);
    assert!(folder.read("out.jsonl").len() < whole.len());
    folder.run(RESUME).ok();
    assert!(folder.read("out.jsonl") == whole);
}

#[test]
fn another_model_settings_or_input_is_refused_and_nothing_changes() {
    let (folder, whole) = prepared(12);
    let torn = &whole[..whole.len() - 20];
    folder.write("out.jsonl", torn);
    let rows = mixed_rows(12);
    folder.write("edited.jsonl", rows.replace("letter. 4", "letter! 4"));
    folder.write("noted.jsonl", rows.replace("[2]", "[3]"));
    folder.write("mended.jsonl", rows.replace("\"cut", "\"cut\"}"));
    folder.write("short.jsonl", mixed_rows(5));
    let cases = [
        ("in.jsonl --top-p 0.5", "top_p"),
        ("in.jsonl --seed 1", "seed"),
        ("in.jsonl --weights f16", "weights"),
        ("in.jsonl --shard 2/2", "id"),
        ("edited.jsonl", "line 5 has prompt"),
        ("noted.jsonl", "note"),
        ("mended.jsonl", "now works"),
        ("short.jsonl", "last row"),
    ];
    for (arguments, cause) in cases {
        folder.run(&format!("batch {arguments} -o out.jsonl --resume")).fails(1, &["cannot resume", cause]);
    }
    let mut other_model = command(&folder, RESUME);
    other_model.env("NEXTOK_MODEL", fixture("odd-gpt2"));
    finish(other_model, "").fails(1, &["odd-gpt2"]);
    assert!(folder.read("out.jsonl") == torn);
}

#[test]
fn a_refusal_names_the_flags_that_differ_and_no_others() {
    let (folder, long) = (Folder::copy_of("tiny-qwen2"), "keeper".repeat(11));
    folder.write("in.jsonl", format!("{{\"prompt\": \"{long}\", \"other\": \"a\", \"max_tokens\": 1}}"));
    for (first, second, flags) in [
        ("--chat", "", "--chat"),
        ("", "--chat", "--chat"),
        ("--system be", "", "--system"),
        ("--system be", "--chat", "--system"),
        (&format!("--system {long}"), "--system be", "--system"),
        ("--chat --top-k 3 --seed 1 --weights f16", "", "--chat, --top-k, --weights, --seed"),
        ("--greedy", "", "--temperature"),
        ("", "--beams 2", "--beams"),
        (&format!("--stop {long}"), "--logit-bias 5=1", "--stop, --logit-bias"),
        ("--prompt-field other", "", "--prompt-field"),
    ] {
        folder.run(&format!("batch in.jsonl -m . -o out.jsonl --overwrite {first}")).ok();
        let ran = folder.run(&format!("{RESUME} -m . {second}")).fails(1, &[&format!("that differ: {flags};")]);
        assert!(!ran.stderr.contains("keeper") && !ran.stderr.contains("unset"), "{}", ran.stderr);
    }
}

#[test]
fn existing_files_are_kept_unless_overwrite_is_given() {
    let (folder, whole) = prepared(3);
    for notes in ["my notes", "my\nnotes\n", "{\"id\": 1, \"mine\": true}\n", "{\"id\":1,\"mine\":true}"] {
        folder.write("out.jsonl", notes);
        folder.run("batch in.jsonl -o out.jsonl").fails(1, &["--resume", "--overwrite"]);
        folder.run(RESUME).fails(1, &["not a result"]);
        folder.run("batch missing.jsonl -o out.jsonl --overwrite").fails(1, &["missing.jsonl"]);
        assert_eq!(folder.read("out.jsonl"), notes.as_bytes());
    }
    folder.run("batch in.jsonl -o out.jsonl --overwrite").ok();
    assert!(folder.read("out.jsonl") == whole);

    std::fs::hard_link(folder.path().join("in.jsonl"), folder.path().join("link.jsonl")).unwrap();
    for output in ["./in.jsonl --overwrite", "in.jsonl --resume", "link.jsonl --overwrite"] {
        folder.run(&format!("batch in.jsonl -o {output}")).fails(1, &["also the input"]);
    }
    assert_eq!(folder.read("in.jsonl"), mixed_rows(3).as_bytes());
}

/// The files in this folder were written by a release. They must resume in every later one, so never regenerate them.
#[test]
fn stored_output_always_resumes() {
    let folder = Folder::copy_of("stored-batch");
    let stored = folder.read("out.jsonl");
    let finished = stored.iter().rposition(|&byte| byte == b'\n').unwrap() + 1;
    folder.run(&format!("{RESUME} -n 4")).fails(3, &["7 from the earlier run"]);
    let resumed = folder.read("out.jsonl");
    assert!(resumed.starts_with(&stored[..finished]));
    assert_eq!(json_lines(str::from_utf8(&resumed).unwrap()).len(), 9);
}
