//! The options that say what the model is given.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};
use nextok::internal::encoding::{PROMPT_LIMIT_MIB, read_input_text};
use nextok::{Message, Model, Prepared, Prompt};

use super::decoding::Decoding;
use super::exit::{Outcome, Stop};
use super::options::Source;
use super::terminal;

#[derive(Args)]
#[command(about = None, group(ArgGroup::new("prompt_source").args(["text", "prompt"])))]
pub struct PromptOptions {
    /// The text to continue; without one, standard input is read
    #[arg(value_name = "PROMPT")]
    text: Option<String>,

    /// The same, for a prompt that starts with a dash
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// Read the prompt from a file, or from standard input for -. With a prompt too, the file's text comes first
    #[arg(short, long)]
    file: Option<PathBuf>,

    #[command(flatten)]
    pub chat: ChatOptions,
}

impl PromptOptions {
    fn argument(&self) -> Option<&str> {
        self.text.as_deref().or(self.prompt.as_deref())
    }

    pub fn ignores_stdin(&self) -> bool {
        match &self.file {
            Some(file) => !["-", "/dev/stdin", "/dev/fd/0"].map(Path::new).contains(&file.as_path()),
            None => self.argument().is_some(),
        }
    }

    fn text(&self) -> Outcome<String> {
        let read = |file: &Path| read_input_text(file, PROMPT_LIMIT_MIB);
        Ok(match (&self.file, self.argument()) {
            (Some(file), Some(question)) => join_document_and_question(&read(file)?, question),
            (Some(file), None) => read(file)?,
            (None, Some(exact)) => exact.to_owned(),
            (None, None) if std::io::stdin().is_terminal() => {
                return Err(Stop::usage("there is no prompt; give one in quotes, with -f FILE, or on standard input"));
            }
            (None, None) => read(Path::new("-"))?,
        })
    }

    pub fn read(&self) -> Outcome<Prompt> {
        Ok(self.chat.apply(Prompt::Text(self.text()?)))
    }
}

/// The question comes last, where the model will answer it and where `truncate` keeps it.
pub fn join_document_and_question(document: &str, question: &str) -> String {
    let parts: Vec<_> = [document, question].into_iter().filter(|part| !part.is_empty()).collect();
    parts.join("\n\n")
}

/// The prompt as it is printed before the output. This also tells the user of any tokens that `truncate` dropped.
pub fn prompt_to_show(model: &Model, prompt: &Prompt, request: &Prepared) -> String {
    let dropped = request.truncated_tokens();
    if dropped > 0 {
        terminal::note(&format!("dropped the first {dropped} tokens of the prompt to fit the context"));
    }
    match prompt {
        Prompt::Text(text) if dropped == 0 => text.clone(),
        Prompt::Messages(messages) if dropped == 0 => {
            let lines = messages.iter().map(|message| format!("{}\n", message.content));
            lines.chain(request.settings().prefill.clone()).collect()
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

    /// The flags for tools and thinking imply --chat, as --system does. With it, the default model is a chat model.
    pub fn resolve(&mut self, decoding: &Decoding, source: &mut Source) {
        self.chat |= decoding.needs_chat();
        source.is_for_chat = self.is_on();
    }

    /// Suggests --chat if a chat model gets plain text, since it would continue a question and not answer it.
    pub fn hint_if_off(&self, model: &Model) {
        if !self.is_on() && model.chat_template().is_ok() {
            let name = model.name();
            terminal::note(&format!(
                "hint: {name} is a chat model, and only continues the text; to get an answer, add --chat"
            ));
        }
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
