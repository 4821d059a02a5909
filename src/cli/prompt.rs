//! The options that say what the model is given.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};
use nextok::internal::encoding::{PROMPT_LIMIT_MIB, read_input_text};
use nextok::{Message, Model, Prepared, Prompt};

use super::exit::{Outcome, Stop};
use super::terminal;

#[derive(Args)]
#[command(about = None, group(ArgGroup::new("prompt_source").args(["text", "prompt", "file"])))]
pub struct PromptOptions {
    /// The text to continue; without one, standard input is read
    #[arg(value_name = "PROMPT")]
    text: Option<String>,

    /// The same, for a prompt that starts with a dash
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// Read the prompt from a file
    #[arg(short, long)]
    file: Option<PathBuf>,

    #[command(flatten)]
    pub chat: ChatOptions,
}

impl PromptOptions {
    fn text(&self) -> Outcome<String> {
        if let Some(exact) = self.text.as_ref().or(self.prompt.as_ref()) {
            // Only to a person: a script's standard input is often a pipe that is meant for something else.
            if !std::io::stdin().is_terminal() && std::io::stderr().is_terminal() {
                terminal::warn("standard input is not read, since a prompt was given; to read it, leave that out");
            }
            return Ok(exact.clone());
        }
        if self.file.is_none() && std::io::stdin().is_terminal() {
            return Err(Stop::usage("there is no prompt; give one in quotes, with -f FILE, or on standard input"));
        }
        Ok(read_input_text(self.file.as_deref().unwrap_or(Path::new("-")), PROMPT_LIMIT_MIB)?)
    }

    pub fn read(&self) -> Outcome<Prompt> {
        Ok(self.chat.apply(Prompt::Text(self.text()?)))
    }
}

/// What to show before the output. It also tells the user of any tokens that `truncate` dropped.
pub fn shown(model: &Model, prompt: &Prompt, request: &Prepared) -> String {
    let dropped = request.truncated_tokens();
    if dropped > 0 {
        terminal::note(&format!("dropped the first {dropped} tokens of the prompt to fit the context"));
    }
    match prompt {
        Prompt::Text(text) if dropped == 0 => text.clone(),
        Prompt::Messages(messages) if dropped == 0 => {
            messages.iter().map(|message| format!("{}\n", message.content)).collect()
        }
        _ => model.detokenize(request.prompt()),
    }
}

#[derive(Args)]
#[command(about = None)]
pub struct ChatOptions {
    /// Send the prompt as a user's message, through the model's chat template
    #[arg(long)]
    chat: bool,

    /// A system message to go before it; implies --chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
}

impl ChatOptions {
    pub fn is_on(&self) -> bool {
        self.chat || self.system.is_some()
    }

    /// Makes a text the user's message, and adds the system message unless the conversation has its own.
    pub fn apply(&self, prompt: Prompt) -> Prompt {
        let messages = match prompt {
            Prompt::Text(text) if self.is_on() => vec![Message::user(text)],
            Prompt::Messages(messages) if messages.first().is_some_and(|first| first.role != "system") => messages,
            other => return other,
        };
        Prompt::Messages(self.system.iter().map(Message::system).chain(messages).collect())
    }
}
