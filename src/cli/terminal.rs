//! Writing to standard output and standard error. On a terminal, control characters are shown and never obeyed.

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};

use anstyle::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressStyle};
use nextok::internal::record::json_line;
use serde::Serialize;

use super::exit::{Outcome, Stop};

pub const DIM: Style = Style::new().dimmed();
pub const BOLD: Style = Style::new().bold();

pub fn is_interactive() -> bool {
    io::stdout().is_terminal()
}

/// Replaces every control character but the line feed and the tab with a picture of it.
pub fn escape_controls(text: &str) -> Cow<'_, str> {
    let is_harmful = |c: char| c.is_control() && c != '\n' && c != '\t';
    let picture = |c: char| match c {
        ..' ' if is_harmful(c) => char::from_u32(0x2400 + c as u32).unwrap_or_default(),
        '\x7f' => '\u{2421}',
        _ if is_harmful(c) => char::REPLACEMENT_CHARACTER,
        _ => c,
    };
    if text.contains(is_harmful) { text.chars().map(picture).collect() } else { text.into() }
}

pub fn print(text: &str) -> Outcome {
    print_styled(Style::new(), text)
}

pub fn print_styled(style: Style, text: &str) -> Outcome {
    write(style, text).map_err(Stop::writing_stdout)
}

/// Writes to standard output. A pipe gets the exact text, without the style.
pub fn write(style: Style, text: &str) -> io::Result<()> {
    match is_interactive() {
        true => write!(anstream::stdout(), "{style}{}{style:#}", escape_controls(text))?,
        false => io::stdout().write_all(text.as_bytes())?,
    }
    io::stdout().flush()
}

pub fn print_json(value: &impl Serialize) -> Outcome {
    print(&json_line(value))
}

/// Prints a dim line on standard error. A failure is ignored, since there is nowhere to report it.
pub fn note(text: &str) {
    writeln!(anstream::stderr(), "{DIM}{}{DIM:#}", escape_controls(text)).ok();
}

pub fn note_without_newline(text: &str) {
    write!(anstream::stderr(), "{DIM}{}{DIM:#}", escape_controls(text)).ok();
}

pub fn warn(text: &str) {
    labelled("warning", AnsiColor::Yellow, text);
}

pub fn error(text: &str) {
    labelled("error", AnsiColor::Red, text);
}

fn labelled(label: &str, colour: AnsiColor, text: &str) {
    let style = colour.on_default().bold();
    writeln!(anstream::stderr(), "{style}{label}:{style:#} {}", escape_controls(text)).ok();
}

/// Leaves the cursor below whatever was being drawn.
pub fn end_line() {
    if io::stderr().is_terminal() {
        writeln!(io::stderr()).ok();
    }
}

/// A bar on standard error, drawn only on a terminal and erased when dropped.
pub fn progress_bar(template: &str, quiet: bool) -> ProgressBar {
    let bar = if quiet { ProgressBar::hidden() } else { ProgressBar::no_length() };
    bar.with_style(ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> "))
}
