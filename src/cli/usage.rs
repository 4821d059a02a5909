//! What is said when the arguments cannot be parsed, or ask only for help.

use std::io::Write;
use std::process::ExitCode;

use clap::CommandFactory;
use clap::builder::Styles;

use super::exit::{self, Stop};
use super::tips::with_tip;
use super::{Cli, terminal};

pub fn report(why: clap::Error) -> ExitCode {
    // clap repeats arguments as they are, among the escape sequences of its own colours. Parsed again without colours,
    // every control character in the message is the user's, and can be shown harmlessly.
    let is_harmful = |argument: &str| terminal::escape_controls(argument) != argument;
    if why.use_stderr() && std::env::args_os().any(|argument| is_harmful(&argument.to_string_lossy())) {
        let cli = Cli::command().styles(Styles::plain());
        let plain = cli.clone().try_get_matches().err().unwrap_or(why);
        write!(std::io::stderr(), "{}", terminal::escape_controls(&with_tip(cli, plain).render().ansi().to_string()))
            .ok();
        return exit::WRONG_USAGE.into();
    }
    let why = with_tip(Cli::command(), why);
    let printed = why.print().and_then(|()| std::io::stdout().flush());
    match why.use_stderr() {
        true => exit::WRONG_USAGE.into(),
        false => super::report::report(printed.map_err(Stop::writing_stdout)),
    }
}
