//! What the user types, or a pipe brings: one message or command at a time.

use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::path::Path;

use nextok::ErrorKind;
use nextok::internal::encoding::{MIB, PROMPT_LIMIT_MIB, SAVE_AS_UTF8, decoded, utf8_text};
use nextok::internal::error::{cannot, error};
use rustyline::config::Behavior;
use rustyline::error::ReadlineError;
use rustyline::history::DefaultHistory;
use rustyline::{Cmd, CompletionType, Config, Editor, KeyCode, KeyEvent, Modifiers};

use super::completion::Completion;
use crate::cli::exit::{Outcome, Stop};
use crate::cli::terminal;

const FENCE: &str = r#"""""#;

pub enum Input {
    Keyboard(Box<Editor<Completion, DefaultHistory>>),
    Pipe(Box<dyn BufRead>),
}

pub enum Entry {
    Message(String),
    /// A command, without its slash.
    Command(String),
}

enum Line {
    Text(String),
    Cancelled,
    End,
}

fn keyboard_failed(why: ReadlineError) -> Stop {
    error(ErrorKind::Io, format!("cannot read from the terminal: {why}")).into()
}

impl Input {
    pub fn open() -> Outcome<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self::Pipe(Box::new(BufReader::new(decoded(io::stdin())))));
        }
        let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true);
        let config = config.completion_type(CompletionType::List).build();
        let mut editor = Editor::with_config(config).map_err(keyboard_failed)?;
        editor.set_helper(Some(Completion::default()));
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        Ok(Self::Keyboard(Box::new(editor)))
    }

    pub fn is_keyboard(&self) -> bool {
        matches!(self, Self::Keyboard(_))
    }

    /// `None` at the end. A line that ends in a backslash goes on, and so do those between two `"""`.
    pub fn next(&mut self) -> Outcome<Option<Entry>> {
        let mut text = String::new();
        loop {
            let is_last = match self.line(if text.is_empty() { "> " } else { ". " })? {
                Line::Text(line) => {
                    text += &line;
                    false
                }
                Line::Cancelled => {
                    text.clear();
                    terminal::note("Ctrl-D or /exit leaves");
                    continue;
                }
                Line::End => true,
            };
            if text.len() > PROMPT_LIMIT_MIB * MIB {
                return Err(error(ErrorKind::Input, format!("a message may have {PROMPT_LIMIT_MIB} MiB")).into());
            }
            if let Some(open) = text.strip_prefix(FENCE) {
                if let Some(whole) = open.trim_end().strip_suffix(FENCE).or(is_last.then_some(open)) {
                    return Ok(Some(Entry::Message(whole.trim_matches('\n').to_owned())));
                }
                text.push('\n');
            } else if text.ends_with('\\') && !is_last {
                text.replace_range(text.len() - 1.., "\n");
            } else if !text.trim().is_empty() {
                return Ok(Some(Entry::of(text)));
            } else if is_last {
                return Ok(None);
            } else {
                text.clear();
            }
        }
    }

    fn line(&mut self, prompt: &str) -> Outcome<Line> {
        let pipe = match self {
            Self::Pipe(pipe) => pipe,
            Self::Keyboard(editor) => {
                return match editor.readline(prompt) {
                    Ok(line) => Ok(Line::Text(line)),
                    Err(ReadlineError::Interrupted) => Ok(Line::Cancelled),
                    Err(ReadlineError::Eof) => Ok(Line::End),
                    Err(why) => Err(keyboard_failed(why)),
                };
            }
        };
        let mut bounded = pipe.take((PROMPT_LIMIT_MIB * MIB + 3) as u64);
        let mut bytes = Vec::new();
        if bounded.read_until(b'\n', &mut bytes).map_err(cannot("read", Path::new("standard input")))? == 0 {
            return Ok(Line::End);
        }
        let line = utf8_text(bytes).ok_or_else(|| error(ErrorKind::Input, format!("standard input {SAVE_AS_UTF8}")))?;
        Ok(Line::Text(line.lines().next().unwrap_or_default().to_owned()))
    }
}

impl Entry {
    /// A command is a slash and a word of letters, so that a path or a pasted code comment stays a message.
    fn of(text: String) -> Self {
        let is_word = |rest: &&str| {
            let name = rest.split(char::is_whitespace).next().unwrap_or_default();
            *rest == "?" || (!name.is_empty() && name.chars().all(char::is_alphabetic))
        };
        match text.strip_prefix('/').filter(is_word) {
            Some(command) => Self::Command(command.to_owned()),
            None => Self::Message(text),
        }
    }
}
