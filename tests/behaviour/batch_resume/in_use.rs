//! A run notices when its input or its output changes under it.
#![cfg(unix)]

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::Stdio;

use nextok::internal::rows::Input;

use super::{RESUME, prepared, wait_for_bytes};
use crate::batch::mixed_rows;
use crate::support::assert_mentions;
use crate::support::folder::Folder;
use crate::support::program::{Ran, command};

type Change = fn(&Path);

fn replace(path: &Path, contents: impl AsRef<[u8]>) {
    fs::write(path.with_extension("new"), contents).unwrap();
    fs::rename(path.with_extension("new"), path).unwrap();
}

fn edited(path: &Path) -> String {
    fs::read_to_string(path).unwrap().replace("keeper", "sailor")
}

fn append(path: &Path) {
    File::options().append(true).open(path).unwrap().write_all(b"{\"prompt\": \"more\"}\n").unwrap();
}

fn cut_in_half(path: &Path) {
    File::options().write(true).open(path).unwrap().set_len(path.metadata().unwrap().len() / 2).unwrap();
}

const INPUT_CHANGES: [Change; 4] =
    [|path| fs::write(path, edited(path)).unwrap(), |path| replace(path, edited(path)), append, cut_in_half];

/// Far more than the reader, the engine and a pipe hold together.
fn long_rows() -> String {
    format!("{{\"prompt\": \"The keeper\", \"continuation\": \"a\", \"note\": \"{}\"}}\n", "x".repeat(10_000))
        .repeat(120)
}

/// The run cannot finish before `change` is made, since its output is not read until then.
fn with_input_changed(folder: &Folder, arguments: &str, change: Change) -> Ran {
    let path = folder.write("in.jsonl", long_rows());
    let mut program = command(folder, &format!("{arguments} -b 1 -q"));
    let program = program.stdin(File::open(&path).unwrap()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = program.spawn().unwrap();
    let (mut results, mut stdout) = (BufReader::new(child.stdout.take().unwrap()), String::new());
    results.read_line(&mut stdout).unwrap();
    change(&path);
    results.read_to_string(&mut stdout).unwrap();
    let end = child.wait_with_output().unwrap();
    Ran { status: end.status.code().unwrap(), stdout, stderr: String::from_utf8(end.stderr).unwrap() }
}

#[test]
fn an_input_that_changes_is_an_error_and_what_was_written_resumes() {
    let folder = Folder::empty();
    let whole = with_input_changed(&folder, "batch in.jsonl -n 1", |_| ()).ok();
    for change in INPUT_CHANGES {
        let ran = with_input_changed(&folder, "batch in.jsonl -n 1", change).fails(1, &["in.jsonl", "changed during"]);
        assert!(whole.starts_with(&ran.stdout));
        folder.write("out.jsonl", ran.stdout);
        folder.write("in.jsonl", long_rows());
        folder.run(&format!("{RESUME} -n 1")).ok();
        assert!(folder.read("out.jsonl") == whole.as_bytes());
    }
    with_input_changed(&folder, "batch - -n 1", cut_in_half).fails(1, &["standard input", "changed during"]);
    with_input_changed(&folder, "score --pairs in.jsonl", cut_in_half).fails(1, &["changed during"]);
    let saved_again: Change = |path| replace(path, long_rows());
    assert!(with_input_changed(&folder, "batch in.jsonl -n 1", saved_again).ok() == whole);
}

#[test]
fn an_input_that_changes_after_the_preview_gives_no_row() {
    for change in INPUT_CHANGES {
        let folder = Folder::empty();
        let input = Input::new(&folder.write("in.jsonl", mixed_rows(9)), None, "prompt", Default::default());
        assert_eq!(input.preview().unwrap().unwrap().count(), 9);
        change(&input.path);
        assert_mentions(input.rows().and_then(|mut rows| rows.next().unwrap()).unwrap_err(), &["changed during"]);
    }
}

#[test]
fn an_output_that_changes_is_an_error() {
    let (folder, whole) = prepared(4);
    let rows = mixed_rows(4);
    let (first, last) = rows.split_at(mixed_rows(3).len());
    let written: usize = whole.split_inclusive(|&byte| byte == b'\n').take(3).map(<[u8]>::len).sum();
    let changes: [(Change, &str, bool); 5] = [
        (cut_in_half, "cut short", true),
        (|path| fs::remove_file(path).unwrap(), "deleted", true),
        (|path| replace(path, fs::read(path).unwrap()), "replaced", true),
        (append, "another program", false),
        (|path| fs::write(path, edited(path)).unwrap(), "another program", false),
    ];
    for ((change, cause, resumes), rest) in changes.into_iter().flat_map(|change| [(change, last), (change, "")]) {
        folder.write("out.jsonl", "");
        let mut program = command(&folder, "batch - -o out.jsonl");
        let mut child = program.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.as_mut().unwrap().write_all(first.as_bytes()).unwrap();
        wait_for_bytes(&folder, &mut child, written);
        change(&folder.path().join("out.jsonl"));
        child.stdin.take().unwrap().write_all(rest.as_bytes()).unwrap();
        let end = child.wait_with_output().unwrap();
        assert_eq!(end.status.code(), Some(1));
        assert_mentions(String::from_utf8_lossy(&end.stderr), &["out.jsonl", cause]);
        if resumes {
            folder.run(RESUME).ok();
            assert!(folder.read("out.jsonl") == whole);
        }
    }
}
