//! What Tab completes: a command, an option after /set, and a file's name after the commands that take one.

use rustyline::completion::{Completer, FilenameCompleter, Pair};
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::validate::Validator;
use rustyline::{Context, Helper};

use super::help::COMMANDS;
use super::{REFUSED_OPTIONS, decoding_flags};
use crate::cli::terminal::escape_controls;

#[derive(Default)]
pub struct Completion {
    files: FilenameCompleter,
}

impl Completer for Completion {
    type Candidate = Pair;

    fn complete(&self, line: &str, cursor: usize, _: &Context) -> rustyline::Result<(usize, Vec<Pair>)> {
        let typed = line[..cursor].to_lowercase();
        let starting_with = |start: &str, words: Vec<String>| {
            let fitting = words.into_iter().filter(|word| word.starts_with(start));
            fitting.map(|word| Pair { display: word.trim_end().into(), replacement: word }).collect()
        };
        let command = |name: &str| COMMANDS.iter().find(|command| command.name == name);
        Ok(match typed.split_once(' ') {
            None if typed.starts_with('/') => {
                let words = COMMANDS.iter().map(|command| match command.operands {
                    "" => command.name.to_owned(),
                    _ => format!("{} ", command.name),
                });
                (0, starting_with(&typed, words.collect()))
            }
            Some(("/set", start)) if !start.contains(' ') => ("/set ".len(), starting_with(start, option_names())),
            Some((name, _)) if command(name).is_some_and(|command| command.operands.starts_with("FILE")) => {
                let (start, mut files) = self.files.complete_path(line, cursor)?;
                // The editor prints a name as it is, and a control character in it would reach the terminal.
                files.retain(|file| escape_controls(&file.replacement) == file.replacement);
                (start, files)
            }
            _ => (cursor, Vec::new()),
        })
    }
}

/// The options that `/set` takes, each followed by a space since a value comes next.
fn option_names() -> Vec<String> {
    let flags = decoding_flags();
    let names = flags.get_arguments().map(|flag| flag.get_id().as_str()).filter(|name| !REFUSED_OPTIONS.contains(name));
    names.map(|name| format!("{name} ")).collect()
}

impl Hinter for Completion {
    type Hint = String;
}

impl Highlighter for Completion {}

impl Validator for Completion {}

impl Helper for Completion {}
