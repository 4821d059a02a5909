//! `nextok chat`.

mod commands;
mod completion;
mod help;
mod input;

use clap::{Args, Command};
use input::{Entry, Input};
use nextok::internal::chat::Conversation;
use nextok::internal::option_names::is_option;
use nextok::{FinishReason, Message, Model, Settings};

use super::decoding::Decoding;
use super::exit::{Outcome, Stop};
use super::options::{ModelOptions, hiding};
use super::prompt::join_document_and_question;
use super::reply::ReplyPrinter;
use super::spelling::as_flag;
use super::statistics::statistics;
use super::{interrupt, terminal};

const REFUSED_OPTIONS: [&str; 3] = ["samples", "logprobs", "truncate"];

#[derive(Args)]
#[command(
    allow_negative_numbers = true,
    mut_args = hiding(&REFUSED_OPTIONS),
    after_help = "From a pipe, each line is a message or a command. /help lists the commands."
)]
pub struct Arguments {
    /// Instructions that stay before the conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    #[command(flatten)]
    model: ModelOptions,

    #[command(flatten)]
    decoding: Decoding,
}

struct Chat<'a> {
    model: &'a Model,
    conversation: Conversation<'a>,
    settings: Settings,
    quiet: bool,
    /// How often the last message was answered again. Each retry adds one to a given seed.
    retries: u64,
    /// How many old messages the last turn left out of the context. The user is told when this grows.
    dropped: usize,
    statistics: Option<String>,
    /// The texts of the files that are to go before the next message.
    documents: Vec<String>,
}

fn refuse_what_chat_cannot_do(settings: &Settings) -> Outcome {
    if settings.samples.is_some_and(|samples| samples > 1) || settings.logprobs.is_some() {
        return Err(Stop::usage(
            "chat shows one text; for `samples` or `logprobs`, use 'nextok generate --chat --json'",
        ));
    }
    if settings.truncate == Some(true) {
        return Err(Stop::usage("chat drops its oldest turns by itself, so leave `truncate` out"));
    }
    Ok(())
}

/// The flags of the decoding options, whose names `/set` takes.
fn decoding_flags() -> Command {
    Settings::augment_args(Command::new("set"))
}

/// A decoding option is spelled as `/set` takes it, and any other as its flag.
fn as_typed(option: &str) -> String {
    if is_option(option) { option.into() } else { as_flag(option) }
}

pub fn run(mut arguments: Arguments) -> Outcome {
    let settings = arguments.decoding.settings()?;
    let quiet = arguments.model.quiet();
    refuse_what_chat_cannot_do(&settings)?;
    arguments.model.placement.source.is_for_chat = true;
    let model = &arguments.model.load_for(&settings)?;
    let mut conversation = Conversation::new(model)?;
    conversation.set_system(arguments.system.as_deref().unwrap_or_default());
    let mut chat =
        Chat { model, conversation, settings, quiet, retries: 0, dropped: 0, statistics: None, documents: Vec::new() };

    let mut input = Input::open()?;
    let mut any_failed = false;
    if input.is_keyboard() {
        chat.tell(&format!("{} on {}. /help lists the commands.", model.name(), model.device_name()));
    }
    while let Some(entry) = input.next()? {
        let outcome = match entry {
            Entry::Command(line) => chat.command(&line),
            Entry::Message(text) => chat.ask(&text).map(|()| true),
        };
        match outcome {
            Ok(true) => {}
            Ok(false) => break,
            Err(Stop::Interrupted) if input.is_keyboard() => {}
            Err(Stop::Failed(why)) => {
                terminal::error(&why.spelled(as_typed));
                any_failed = true;
            }
            Err(stop) => return Err(stop),
        }
    }
    if any_failed && !input.is_keyboard() { Err(Stop::Reported) } else { Ok(()) }
}

impl Chat<'_> {
    fn tell(&self, text: &str) {
        if !self.quiet {
            terminal::note(text);
        }
    }

    /// Sends a message after the files from `/read`, which are kept for the next message if no answer comes.
    fn ask(&mut self, question: &str) -> Outcome {
        let message = Message::user(join_document_and_question(&self.documents.join("\n\n"), question));
        let kept = self.conversation.messages.len();
        self.retries = 0;
        let outcome = self.answer(kept, Some(message));
        if self.conversation.messages.len() > kept {
            self.documents.clear();
        }
        outcome
    }

    /// Answers the first `kept` messages and `question`. If no answer comes, the conversation stays as it was.
    fn answer(&mut self, kept: usize, question: Option<Message>) -> Outcome {
        let replaced: Vec<_> = self.conversation.messages.splice(kept.., question).collect();
        let asked = self.conversation.messages.len();
        interrupt::defer();
        let outcome = self.stream();
        interrupt::reset();
        if self.conversation.messages.len() == asked {
            self.conversation.messages.splice(kept.., replaced);
        }
        outcome
    }

    fn stream(&mut self) -> Outcome {
        let mut settings = self.settings.clone();
        settings.seed = settings.seed.map(|seed| seed.wrapping_add(self.retries));
        let turn = self.conversation.plan(&settings)?;
        if turn.dropped > std::mem::replace(&mut self.dropped, turn.dropped) {
            terminal::note(&format!(
                "the context is full, so the model no longer sees the oldest {} messages",
                turn.dropped
            ));
        }
        let mut printer = ReplyPrinter::new(self.quiet);
        let mut printed = Ok(());
        printer.print_parts("", settings.prefill.as_deref().unwrap_or_default(), &[], 1)?;
        let reply = self.conversation.reply(&turn, &mut |piece| {
            printed = printer.print(piece);
            printed.is_ok() && !interrupt::pressed()
        });
        printed.and(printer.finish())?;
        terminal::print(if terminal::is_interactive() { "\n\n" } else { "\n" })?;

        let reply = reply?;
        let speed = statistics(self.model, &reply);
        let used = reply.prompt_tokens + reply.timings.decode_tokens;
        self.statistics = Some(format!(
            "{speed}\ncontext {used} of {} tokens, {} of them cached from before",
            self.model.longest_sequence(),
            reply.timings.cached_tokens
        ));
        match reply.choices.first().ok_or(Stop::Interrupted)?.finish_reason {
            FinishReason::Length => self.tell("the answer was cut off by max_tokens (-n); /set max_tokens raises it"),
            FinishReason::Context => self.tell("the answer was cut where the context is full"),
            _ => {}
        }
        self.ask_for_result();
        Ok(())
    }

    fn ask_for_result(&self) {
        if let Some((_, name)) = self.conversation.open_calls().first() {
            self.tell(&format!("give the result of {name} with /tool TEXT"));
        }
    }

    /// The model goes on once each of its calls has a result.
    fn give_result(&mut self, result: &str) -> Outcome {
        let open = self.conversation.open_calls();
        let Some(&(id, _)) = open.first() else { return Err(Stop::usage("no tool call is waiting for a result")) };
        let (message, is_last) = (Message::tool(id, result), open.len() == 1);
        if is_last {
            self.retries = 0;
            return self.answer(self.conversation.messages.len(), Some(message));
        }
        self.conversation.messages.push(message);
        self.ask_for_result();
        Ok(())
    }
}
