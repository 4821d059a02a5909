//! A run that is killed, limited, retried or sharded ends in the results and the table of an unbroken one.

use std::process::Stdio;

use crate::batch_resume::wait_for_bytes;
use crate::support::folder::Folder;
use crate::support::program::{Ran, command, finish};

const ROWS: usize = 40;
/// Labelling, generating and extracting.
const JOBS: [&str; 3] = [
    "--labels yes,no,not_at_all",
    "-n 6",
    r#"-n 12 --json-schema {"type":"object","properties":{"a":{"type":"boolean"}},"required":["a"]}"#,
];

/// Row 30 never works. If it `is_damaged`, neither do rows 3, 12 and 25, and mending them changes an id and some lines.
fn reviews(is_damaged: bool) -> String {
    let row = |number: usize| match number {
        3 if is_damaged => "r3;one;cell;too many\n".to_owned(),
        3 => "r3;\"two\nlines\";\n".into(),
        12 if is_damaged => format!("r12;{};\n", "x".repeat(200)),
        25 if is_damaged => "r25;a;many\n".into(),
        30 => "r30;a;-7\n".into(),
        _ => format!("r{number};={};\n", "the lamp ".repeat(number % 6)),
    };
    "id;review;nextok_top_k\n".to_owned() + &(1..=ROWS).map(row).collect::<String>()
}

struct Job {
    folder: Folder,
    arguments: String,
    unbroken: [Vec<u8>; 2],
}

impl Job {
    fn new(flags: &str) -> Self {
        let folder = Folder::empty();
        folder.write("in.csv", reviews(false));
        let arguments = format!("batch in.csv --template Say:{{{{review}}}} {flags} -o out.jsonl --table t.csv");
        let mut job = Self { folder, arguments, unbroken: Default::default() };
        job.run("").fails(3, &["1 of 40"]);
        job.unbroken = job.take_files();
        job
    }

    fn run(&self, flags: &str) -> Ran {
        self.folder.run(&format!("{} {flags}", self.arguments))
    }

    fn take_files(&self) -> [Vec<u8>; 2] {
        ["out.jsonl", "t.csv"].map(|name| (self.folder.read(name), self.folder.remove(name)).0)
    }

    #[track_caller]
    fn assert_as_unbroken(&self) {
        assert!(self.take_files() == self.unbroken, "{}", self.arguments);
        assert_eq!(std::fs::read_dir(self.folder.path()).unwrap().count(), 1, "only the input is left");
    }
}

#[test]
fn killed() {
    for job in JOBS.map(Job::new) {
        for third in 1..3 {
            let mut run = command(&job.folder, &format!("{} --resume -b 2", job.arguments));
            let mut child = run.stderr(Stdio::null()).spawn().unwrap();
            wait_for_bytes(&job.folder, &mut child, job.unbroken[0].len() * third / 4);
            child.kill().unwrap();
            child.wait().unwrap();
        }
        job.run("--resume").fails(3, &["earlier run"]);
        job.assert_as_unbroken();
    }
}

#[test]
fn limited() {
    for job in JOBS.map(Job::new) {
        job.run("--limit 5").fails(0, &["rows 5,"]);
        let first_five = job.folder.read("t.csv");
        assert!(job.unbroken[1].starts_with(&first_five));
        job.run("--resume --limit 20").fails(0, &["rows 20 (5 from"]);
        // A lower limit drops no result.
        job.run("--resume --limit 5").ok();
        assert!(job.folder.read("t.csv") == first_five);
        job.run("--resume").fails(3, &["rows 40 (20 from"]);
        job.assert_as_unbroken();
    }
}

#[test]
fn retried() {
    for (job, first_flags) in JOBS.map(Job::new).into_iter().zip(["", "--limit 20", "--limit 12"]) {
        job.folder.write("in.csv", reviews(true));
        job.run(first_flags).fails(3, &["line 4"]);
        job.folder.write("in.csv", reviews(false));
        let before = job.folder.read("out.jsonl");
        job.run("--resume").fails(1, &["cannot resume"]);
        job.run("--resume --retry-failed --seed 1").fails(1, &["--seed"]);
        assert!(job.folder.read("out.jsonl") == before);
        job.run("--resume --retry-failed").fails(3, &["1 of 40", "top_k"]);
        job.assert_as_unbroken();
    }
}

#[test]
fn retried_from_a_pipe_and_only_up_to_a_limit() {
    let job = Job::new(JOBS[0]);
    job.folder.write("in.csv", reviews(true));
    job.run("").fails(3, &["4 of 40"]);
    let piped = job.arguments.replace("in.csv", "- --input-format csv --resume --retry-failed");
    finish(command(&job.folder, &format!("{piped} --limit 12")), reviews(false)).fails(0, &["rows 12 "]);
    assert_eq!(String::from_utf8(job.folder.read("out.jsonl")).unwrap().matches("\"error\"").count(), 2);
    finish(command(&job.folder, &piped), reviews(false)).fails(3, &["1 of 40"]);
    job.assert_as_unbroken();
}

#[test]
fn sharded() {
    for job in JOBS.map(Job::new) {
        let parts = [1, 2, 3].map(|shard| {
            job.run(&format!("--shard {shard}/3"));
            job.take_files().map(|bytes| String::from_utf8(bytes).unwrap())
        });
        assert!(parts[1][1].contains("\r\nr2;") && !parts[1][1].contains("\r\nr1;"));
        let merged = (0..ROWS).map(|row| parts[row % 3][0].split_inclusive('\n').nth(row / 3).unwrap());
        job.folder.write("out.jsonl", merged.collect::<String>());
        job.run("--resume").fails(3, &["40 from the earlier run"]);
        job.assert_as_unbroken();
    }
}

#[test]
fn other_labels_or_another_template_do_not_resume() {
    let job = Job::new(JOBS[0]);
    job.run("--limit 2").ok();
    for (old, new, flag) in [("yes,no", "no,yes", "--labels"), (JOBS[0], "", "--labels"), ("Say", "Tell", "--template")]
    {
        job.folder
            .run(&format!("{} --resume", job.arguments.replace(old, new)))
            .fails(1, &[&format!("differ: {flag};")]);
    }
}

#[test]
fn a_limit_does_not_wait_for_a_pipe_to_close() {
    let folder = Folder::empty();
    let mut run = command(&folder, "batch - -q -n 1 --limit 2 --table t.csv");
    let mut child = run.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let mut open_pipe = child.stdin.take().unwrap();
    std::io::Write::write_all(&mut open_pipe, b"\"a\"\n\"b\"\n").unwrap();
    assert!(child.wait().unwrap().success());
    assert_eq!(super::records(&folder, "t.csv", b',').len(), 3);
}
