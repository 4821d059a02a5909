//! Arguments and the terminal. The work itself is the library's.

mod batch;
mod bench;
mod bus_error;
mod chat;
mod decoding;
mod download;
mod exit;
mod explain;
mod generate;
mod interrupt;
mod manuals;
mod models;
mod options;
mod prompt;
mod reply;
mod report;
mod rows;
mod score;
mod serve;
mod spelling;
mod statistics;
mod table;
mod terminal;
mod tips;
mod tokenize;
mod typewriter;
mod unread_input;
mod usage;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use nextok::internal::error::hush_contained_panics;

/// Fast, repeatable text generation with small transformers, on your own machine.
#[derive(Parser)]
#[command(version, args_override_self = true, after_help = "Try:  nextok generate \"The lighthouse keeper found\"")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Complete a prompt, or with --chat answer it, streaming the text
    Generate(generate::Arguments),
    /// Talk to an instruction-tuned model
    Chat(chat::Arguments),
    /// Run a file of prompts, or classify or extract from each row of a spreadsheet (CSV)
    Batch(batch::Arguments),
    /// Measure the perplexity of a text, or the log-probabilities of continuations
    Score(score::Arguments),
    /// Show each step's odds, and what the decoding options did to them
    Explain(explain::Arguments),
    /// Benchmark the speed of prefill and decode
    Bench(bench::Arguments),
    /// Serve an OpenAI-compatible API over HTTP
    Serve(serve::Arguments),
    /// Count a text's tokens, and show them with their ids
    Tokenize(tokenize::Arguments),
    /// List, describe, download and remove models
    #[command(subcommand)]
    Models(models::Command),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, to read with: nextok man | man -l -
    Man,
}

pub fn main() -> ExitCode {
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(why) => return usage::report(why),
    };
    interrupt::install();
    bus_error::report_as_error();
    hush_contained_panics();
    let prompt = match &command {
        Command::Generate(arguments) => Some(&arguments.prompt),
        Command::Explain(arguments) => Some(&arguments.prompt),
        Command::Tokenize(arguments) => Some(&arguments.prompt),
        _ => None,
    };
    let ignores_stdin = prompt.is_some_and(prompt::PromptOptions::ignores_stdin);
    report::report(unread_input::watching(ignores_stdin, || run(command)))
}

fn run(command: Command) -> exit::Outcome {
    match command {
        Command::Generate(arguments) => generate::run(arguments),
        Command::Chat(arguments) => chat::run(arguments),
        Command::Batch(arguments) => batch::run(arguments),
        Command::Score(arguments) => score::run(arguments),
        Command::Explain(arguments) => explain::run(arguments),
        Command::Bench(arguments) => bench::run(arguments),
        Command::Serve(arguments) => serve::run(arguments),
        Command::Tokenize(arguments) => tokenize::run(arguments),
        Command::Models(command) => models::run(command),
        Command::Completions { shell } => manuals::completions(shell),
        Command::Man => manuals::man_page(),
    }
}
