//! What a line that starts with a slash does.

use std::path::PathBuf;

use clap::{Args, Command};
use nextok::internal::chat::{load, save};
use nextok::internal::rows::options::{takes_texts, typed};
use nextok::internal::rows::{Cell, key};
use nextok::{Prompt, Request, Settings};
use serde_json::{Value, json};

use super::{Chat, as_typed, refuse_what_chat_cannot_do};
use crate::cli::exit::{Outcome, Stop};
use crate::cli::terminal;

const HELP: &str = r#"/set NAME VALUE  change a decoding option; VALUE may be "default"
/set             show the options
/system TEXT     replace the system message; without a text, remove it
/retry           answer the last message again, with another seed
/undo            take back the last message and its answer
/clear           start again, keeping the system message
/stats           the last answer's speed and seed, and the context in use
/save FILE       write the messages as JSON
/load FILE       go on from saved messages
/exit            leave, as Ctrl-D does
Ctrl-C stops an answer. For several lines: paste them, press Alt-Enter,
end a line with \, or put them between two """."#;

impl Chat<'_> {
    /// False to leave.
    pub fn command(&mut self, line: &str) -> Outcome<bool> {
        let (name, rest) = first_word(line);
        let question = self.conversation.last_question().ok_or_else(|| Stop::usage("there is no message yet"));
        match (&*name.to_lowercase(), rest) {
            ("exit" | "quit" | "bye", "") => return Ok(false),
            ("help" | "?", _) => terminal::note(HELP),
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
            ("undo", "") => {
                self.conversation.messages.truncate(question?);
                self.tell("took back the last message");
            }
            ("clear", "") => {
                self.conversation.messages.truncate(self.conversation.system_len());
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
        effective
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, value)| terminal::note(&format!("{name} {value}")));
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
        let value = value.trim();
        let mut all = json!(self.settings);
        all[&option] = match value {
            "default" => Value::Null,
            _ if takes_texts(&option) && serde_json::from_str::<String>(value).is_ok() => {
                serde_json::from_str(value).unwrap_or_default()
            }
            _ => typed(&option, &Cell::Text(value.into())).map_err(|why| Stop::usage(&why))?,
        };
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
    let flags = Settings::augment_args(Command::new("set"));
    let is_named = |flag: &&clap::Arg| {
        flag.get_id() == name || flag.get_all_aliases().unwrap_or_default().into_iter().any(|alias| key(alias) == name)
    };
    flags.get_arguments().find(is_named).map(|flag| flag.get_id().to_string())
}

fn first_word(line: &str) -> (&str, &str) {
    line.split_once(char::is_whitespace).map_or((line, ""), |(word, rest)| (word, rest.trim()))
}

/// As a shell would read it: a file dragged into the terminal comes in quotes.
fn path(typed: &str) -> PathBuf {
    let bare = typed.trim_matches(['"', '\'']);
    bare.strip_prefix("~/").zip(std::env::home_dir()).map_or_else(|| bare.into(), |(rest, home)| home.join(rest))
}
