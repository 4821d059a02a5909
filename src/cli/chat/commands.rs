//! What a line that starts with a slash does.

use std::error::Error;
use std::path::{Path, PathBuf};

use clap::FromArgMatches;
use nextok::internal::chat::{load, save};
use nextok::internal::encoding::{PROMPT_LIMIT_MIB, read_input_text};
use nextok::internal::rows::options::{takes_texts, typed};
use nextok::internal::rows::{Cell, key};
use nextok::{Prompt, Request, Settings};
use serde_json::{Value, json};

use super::help::help;
use super::{Chat, as_typed, decoding_flags, refuse_what_chat_cannot_do};
use crate::cli::exit::{Outcome, Stop};
use crate::cli::spelling::as_flag;
use crate::cli::terminal;

impl Chat<'_> {
    /// Runs a command, and returns false if it ends the chat.
    pub fn command(&mut self, line: &str) -> Outcome<bool> {
        let (name, rest) = first_word(line);
        let question = self.conversation.last_question().ok_or_else(|| Stop::usage("there is no message yet"));
        match (&*name.to_lowercase(), rest) {
            ("exit" | "quit" | "bye", "") => return Ok(false),
            ("help" | "?", _) => terminal::note(&help()),
            ("set", "") => self.show_settings()?,
            ("set", _) => self.set(rest)?,
            ("system", _) => {
                let before = self.conversation.messages.first().filter(|first| first.role == "system");
                let before = before.map_or("none".into(), |message| format!("{:?}", message.content));
                self.conversation.set_system(rest);
                let change = if rest.is_empty() { "removed" } else { "replaced" };
                self.tell(&format!("{change} the system message, which was {before}"));
            }
            ("retry", "") => {
                self.retries += 1;
                self.answer(question? + 1, None)?;
            }
            ("tool", _) => self.give_result(rest)?,
            ("read" | "file", "") => return Err(Stop::usage(&format!("name a file: /{name} notes.txt"))),
            ("read" | "file", _) => self.read(rest)?,
            ("undo", "") if !self.documents.is_empty() => {
                self.documents.pop();
                self.tell("took back the last file");
            }
            ("undo", "") => {
                self.conversation.messages.truncate(question?);
                self.tell("took back the last message");
            }
            ("clear", "") => {
                self.conversation.messages.truncate(self.conversation.system_len());
                self.documents.clear();
                self.tell("cleared");
            }
            ("stats", "") => terminal::note(self.statistics.as_deref().unwrap_or("there is no answer yet")),
            ("save" | "load", "") => return Err(Stop::usage(&format!("name a file: /{name} chat.json"))),
            ("save", _) => {
                save(&path(rest), &self.conversation.messages)?;
                self.tell(&format!("saved {} messages", self.conversation.messages.len()));
            }
            ("load", _) => {
                self.conversation.messages = load(&path(rest))?;
                self.tell(&format!("loaded {} messages", self.conversation.messages.len()));
            }
            ("exit" | "quit" | "bye" | "retry" | "undo" | "clear" | "stats", _) => {
                return Err(Stop::usage(&format!("/{name} takes nothing after it")));
            }
            _ => return Err(Stop::usage(&format!("there is no command /{line:.40}; /help lists them"))),
        }
        Ok(true)
    }

    fn read(&mut self, operands: &str) -> Outcome {
        let (file, question) = file_and_rest(operands);
        // The dash would mean standard input, which is the conversation itself.
        let file = if file == Path::new("-") { "./-".into() } else { file };
        let document = read_input_text(&file, PROMPT_LIMIT_MIB)?;
        let (tokens, room) = (self.model.tokenize(&document)?.len(), self.model.longest_sequence());
        let name = file.display();
        if document.trim().is_empty() {
            return Err(Stop::usage(&format!("{name} has no text")));
        }
        if tokens >= room {
            return Err(Stop::usage(&format!("{name} has {tokens} tokens, but there is room for {room}; shorten it")));
        }
        self.documents.push(document);
        if question.is_empty() {
            self.tell(&format!("{name} ({tokens} tokens) will go before your next message"));
            return Ok(());
        }
        self.ask(question).inspect_err(|_| drop(self.documents.pop()))
    }

    fn effective(&self, settings: &Settings) -> Outcome<Value> {
        // The settings do not depend on the prompt, so any one token will do.
        let request = self.model.prepare(Request::from(Prompt::ChatTokens(vec![0])).settings(settings.clone()))?;
        request.compile()?;
        let mut effective = request.settings().clone();
        (effective.seed, effective.draft) = (settings.seed, settings.draft);
        Ok(json!(effective))
    }

    fn show_settings(&self) -> Outcome {
        let effective = self.effective(&self.settings)?;
        for (name, value) in effective.as_object().into_iter().flatten() {
            terminal::note(&format!("{name} {value}"));
        }
        Ok(())
    }

    fn set(&mut self, line: &str) -> Outcome {
        let (name, value) =
            line.split_once('=').filter(|(name, _)| !name.trim().contains(' ')).unwrap_or(first_word(line));
        let (flag, value) = match (key(name.trim().trim_start_matches('-')), value) {
            (flag, "" | "true") if flag == "greedy" => ("temperature".into(), "0"),
            other => other,
        };
        let option = option_of_flag(&flag)
            .ok_or_else(|| Stop::usage(&format!("there is no option {name:.40}; 'nextok chat --help' lists them")))?;
        if value.is_empty() {
            return Err(Stop::usage(&format!("give a value too: /set {option} VALUE")));
        }
        let mut all = json!(self.settings);
        all[&option] = parse_value(&option, value.trim())?;
        let settings = serde_json::from_value(all).map_err(|why| Stop::usage(&why.to_string()))?;
        refuse_what_chat_cannot_do(&settings)?;
        let now = self.effective(&settings)?.get(&option).map_or("off".into(), Value::to_string);
        let known = self.model.check_settings(&self.settings)?;
        let new = self.model.check_settings(&settings)?.into_iter().filter(|notice| !known.contains(notice));
        new.for_each(|notice| terminal::warn(&notice.spelled(as_typed)));
        self.settings = settings;
        self.tell(&format!("{option} is {now}"));
        Ok(())
    }
}

/// The decoding option that has this name, or this other name for its flag.
fn option_of_flag(name: &str) -> Option<String> {
    let flags = decoding_flags();
    let is_named = |flag: &&clap::Arg| {
        flag.get_id() == name || flag.get_all_aliases().unwrap_or_default().into_iter().any(|alias| key(alias) == name)
    };
    flags.get_arguments().find(is_named).map(|flag| flag.get_id().to_string())
}

/// Reads the value after `/set OPTION`. It is written as in a cell of a batch row, with the exceptions below.
fn parse_value(option: &str, text: &str) -> Outcome<Value> {
    match (option, serde_json::from_str::<String>(text)) {
        _ if text == "default" => Ok(Value::Null),
        ("max_tokens" | "seed", _) if text == "-1" => Ok(Value::Null),
        // A cell takes only JSON for these two. Their flags also take a file's name and NAME=JSON.
        ("tools", _) if !text.starts_with('[') => parse_as_flag(option, &path(text).to_string_lossy()),
        ("template_arg", _) if !text.starts_with('{') => parse_as_flag(option, text),
        // The line was trimmed, so a text needs quotes to start or end with a space.
        (_, Ok(unquoted)) if takes_texts(option) || option == "prefill" => Ok(unquoted.into()),
        _ => typed(option, &Cell::Text(text.into())).map_err(|why| Stop::usage(&why)),
    }
}

/// The value that the option's flag would give it.
fn parse_as_flag(option: &str, value: &str) -> Outcome<Value> {
    let flag = format!("{}={value}", as_flag(option));
    let matches = decoding_flags().try_get_matches_from(["set", &flag]);
    let settings = matches.and_then(|matches| Settings::from_arg_matches(&matches));
    let cause = |why: clap::Error| why.source().map_or_else(|| why.kind().to_string(), ToString::to_string);
    Ok(json!(settings.map_err(|why| Stop::usage(&cause(why)))?)[option].take())
}

fn first_word(line: &str) -> (&str, &str) {
    line.split_once(char::is_whitespace).map_or((line, ""), |(word, rest)| (word, rest.trim()))
}

/// Reads a path as a shell would: a file dragged into the terminal is quoted, and Tab escapes a space.
fn path(typed: &str) -> PathBuf {
    let expand = |name: &str| match name.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => PathBuf::from(name),
    };
    let bare = expand(typed.trim_matches(['"', '\'']));
    let unescaped = shlex::split(typed).filter(|words| words.len() == 1).map(|words| expand(&words[0]));
    unescaped.filter(|unescaped| unescaped.exists() && !bare.exists()).unwrap_or(bare)
}

/// A file's name may have spaces, so it is the longest start of the text that names a file, or else its first word.
fn file_and_rest(typed: &str) -> (PathBuf, &str) {
    const MOST_WORDS_IN_A_NAME: usize = 32;
    let ends =
        typed.match_indices(char::is_whitespace).map(|(at, _)| at).chain([typed.len()]).take(MOST_WORDS_IN_A_NAME);
    let end = ends.filter(|&end| path(&typed[..end]).is_file()).last().unwrap_or(first_word(typed).0.len());
    (path(&typed[..end]), typed[end..].trim())
}
