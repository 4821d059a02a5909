//! What is said when the arguments cannot be parsed, or ask only for help.

use std::io::Write;
use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue, ErrorKind};

use super::exit::{self, Stop};

pub fn report(mut why: clap::Error) -> ExitCode {
    if let Some(tip) = prompt_tip(&why) {
        why.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    let printed = why.print().and_then(|()| std::io::stdout().flush());
    match why.use_stderr() {
        true => exit::WRONG_USAGE.into(),
        false => exit::report(printed.map_err(|why| Stop::writing("standard output", why))),
    }
}

fn prompt_tip(why: &clap::Error) -> Option<&'static str> {
    let takes_a_prompt =
        std::env::args_os().nth(1).is_some_and(|command| command == "generate" || command == "explain");
    let stray = why.get(ContextKind::InvalidArg).filter(|_| takes_a_prompt && why.kind() == ErrorKind::UnknownArgument);
    match stray?.to_string() {
        word if !word.starts_with('-') => Some("put the whole prompt in quotes"),
        flag if flag.contains(' ') => Some("give a prompt that starts with a dash as --prompt TEXT"),
        _ => None,
    }
}
