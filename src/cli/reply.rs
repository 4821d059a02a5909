//! Shows a reply as it comes: its thinking dimmed, then its answer, and each tool call as a line of JSON.

use nextok::internal::record::call_as_json;
use nextok::{Piece, ToolCall};

use super::exit::Outcome;
use super::terminal::{self, DIM};
use super::typewriter::Typewriter;

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Thinking,
    Answer,
    Call,
}

pub struct ReplyPrinter {
    typewriter: Typewriter,
    quiet: bool,
    last: Option<Part>,
}

impl ReplyPrinter {
    /// A pipe gets only the answer and the calls. The thinking then goes to standard error, unless `quiet`.
    pub fn new(quiet: bool) -> Self {
        Self { typewriter: Typewriter::new(), quiet, last: None }
    }

    pub fn print(&mut self, piece: &Piece) -> Outcome {
        self.print_parts(&piece.reasoning, &piece.text, &piece.tool_calls, piece.token_ids.len())
    }

    pub fn print_parts(&mut self, reasoning: &str, text: &str, calls: &[ToolCall], tokens: usize) -> Outcome {
        if !reasoning.is_empty() {
            self.last = Some(Part::Thinking);
            self.print_thinking(reasoning)?;
        }
        if !text.is_empty() {
            self.begin(Part::Answer)?;
        }
        self.typewriter.write(text, tokens)?;
        for ToolCall { name, arguments, .. } in calls {
            self.begin(Part::Call)?;
            self.typewriter.write(&call_as_json(name, arguments), 1)?;
        }
        Ok(())
    }

    /// Shows at once what is left. The caller ends the last line of standard output.
    pub fn finish(&mut self) -> Outcome {
        if self.last.take() == Some(Part::Thinking) && !terminal::is_interactive() {
            self.print_thinking("\n")?;
        }
        self.typewriter.finish()
    }

    fn begin(&mut self, part: Part) -> Outcome {
        match self.last.replace(part) {
            Some(Part::Thinking) => self.print_thinking("\n\n"),
            Some(last) if last == Part::Call || part == Part::Call => self.typewriter.write("\n", 1),
            _ => Ok(()),
        }
    }

    fn print_thinking(&self, text: &str) -> Outcome {
        if terminal::is_interactive() {
            return terminal::print_styled(DIM, text);
        }
        if !self.quiet {
            terminal::note_without_newline(text);
        }
        Ok(())
    }
}
