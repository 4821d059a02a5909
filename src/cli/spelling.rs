//! How the terminal spells the options that a message names.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use clap::{Command, CommandFactory};
use nextok::internal::wording::{Wording, in_backquotes};

use super::Cli;

/// The option `top_k` is --top-k. A name that is no flag stays as the library writes it.
pub fn as_flag(option: &str) -> String {
    static FLAGS: LazyLock<BTreeSet<String>> = LazyLock::new(|| {
        let cli = Cli::command();
        let arguments = cli.get_subcommands().flat_map(Command::get_arguments);
        arguments.filter_map(|argument| argument.get_long()).map(String::from).collect()
    });
    FLAGS.get(&option.replace('_', "-")).map_or_else(|| in_backquotes(option), |flag| format!("--{flag}"))
}

/// Spells the options in a warning that comes as plain text, where they stand in backquotes.
pub fn with_flags(marked: &str) -> String {
    Wording::new(marked).spelled(as_flag)
}
