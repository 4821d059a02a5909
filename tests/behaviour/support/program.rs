//! Runs the built program, offline and with the tiny model, in a folder of its own.

use std::process::Command;

use serde_json::Value;

use super::folder::Folder;
use super::{assert_mentions, fixture};

#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

/// `arguments` are split at spaces.
pub fn command(folder: &Folder, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_nextok"));
    let concerns_the_hub = |name: &str| {
        ["HF_", "HUGGING", "TRANSFORMERS_"].iter().any(|prefix| name.starts_with(prefix))
            || name.to_lowercase().ends_with("_proxy")
    };
    for (name, _) in std::env::vars().filter(|(name, _)| concerns_the_hub(name)) {
        command.env_remove(name);
    }
    command.current_dir(folder.path()).args(arguments.split_whitespace()).env("NEXTOK_MODEL", fixture("tiny-gpt2"));
    command.env("HF_HOME", folder.path().join("hf")).env("HF_HUB_OFFLINE", "1");
    command.env("NEXTOK_CACHE", folder.path().join("cache")).env("NEXTOK_CACHE_LIMIT", "0");
    command
}

/// Gives the program a terminal, through util-linux's `script`.
#[cfg(target_os = "linux")]
pub fn command_on_a_terminal(folder: &Folder, arguments: &str) -> Command {
    let (program, mut script) = (command(folder, ""), Command::new("script"));
    script.args(["-qec", &format!("'{}' {arguments}", program.get_program().display()), "/dev/null"]);
    script.envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
    script.env("TERM", "xterm").env_remove("CLICOLOR");
    script
}

pub fn finish(command: Command, stdin: impl AsRef<[u8]>) -> Ran {
    let mut command = assert_cmd::Command::from_std(command);
    let output = command.write_stdin(stdin.as_ref()).timeout(std::time::Duration::from_secs(300)).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(!stderr.contains("panicked"), "{stderr}");
    Ran { status: output.status.code().unwrap(), stdout, stderr }
}

impl Folder {
    /// `last` is one more argument, which may have spaces.
    pub fn run_with(&self, arguments: &str, last: &str) -> Ran {
        let mut command = command(self, arguments);
        command.arg(last);
        finish(command, "")
    }

    pub fn run(&self, arguments: &str) -> Ran {
        finish(command(self, arguments), "")
    }
}

pub fn run(arguments: &str) -> Ran {
    pipe(arguments, "")
}

pub fn pipe(arguments: &str, stdin: impl AsRef<[u8]>) -> Ran {
    let folder = Folder::empty();
    finish(command(&folder, arguments), stdin)
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

impl Ran {
    /// Standard output, after success.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, 0, "{}", self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    #[track_caller]
    pub fn fails(self, status: i32, mentions: &[&str]) -> Self {
        assert_eq!(self.status, status, "{}", self.stderr);
        assert_mentions(&self.stderr, mentions);
        self
    }
}
