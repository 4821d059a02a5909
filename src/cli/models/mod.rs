//! `nextok models`.

mod info;
mod list;
mod remove;

use clap::{Args, Subcommand};
use nextok::internal::checkpoint::HubAccess;
use nextok::internal::checkpoint::packed::{CopyFolder, Listed};
use nextok::internal::runtime::load::open_checkpoint;

use super::exit::Outcome;
use super::options::{Source, print_warnings};
use super::terminal;

#[derive(Subcommand)]
pub enum Command {
    /// The presets, the other models in the cache that can be run, and the room that they take
    List {
        /// Print a line of JSON for each
        #[arg(long)]
        json: bool,
    },
    /// Download models, or check and update the cached ones and their packed copies, and print where each is
    Pull {
        /// The same as --model
        #[arg(value_name = "MODEL")]
        names: Vec<String>,
        #[command(flatten)]
        source: Source,
    },
    /// Describe a model, downloading it if need be
    Info {
        /// Print one line of JSON
        #[arg(long)]
        json: bool,
        /// The same as --model
        #[arg(value_name = "MODEL")]
        name: Option<String>,
        #[command(flatten)]
        source: Source,
    },
    /// Remove models' downloads and their packed copies; a folder or a file of your own is never removed
    Rm(Removal),
}

#[derive(Args)]
pub struct Removal {
    /// A preset, a hub id, or a folder or file whose packed copies are to go
    #[arg(value_name = "MODEL", required_unless_present = "packed")]
    names: Vec<String>,

    /// Remove only packed copies: those of these models, or else all
    #[arg(long)]
    packed: bool,
}

pub fn run(command: Command) -> Outcome {
    match command {
        Command::List { json } => list::run(json),
        Command::Pull { names, source } if names.is_empty() => pull(&source.model(), &source),
        Command::Pull { names, source } => names.iter().try_for_each(|name| pull(name, &source)),
        Command::Info { json, name, source } => info::run(&name.unwrap_or_else(|| source.model()), &source, json),
        Command::Rm(removal) => remove::run(&removal),
    }
}

fn megabytes(bytes: u64) -> u64 {
    bytes.div_ceil(1_000_000)
}

fn total(copies: &[Listed]) -> u64 {
    copies.iter().map(|copy| copy.bytes).sum()
}

fn pull(name: &str, source: &Source) -> Outcome {
    let copies = CopyFolder::from_environment()?;
    let checkpoint = open_checkpoint(name, &source.load_options(), HubAccess::Always)?;
    print_warnings(&checkpoint.warnings);
    // Listing the tensors finds a file that is cut short.
    checkpoint.source.tensors()?;
    let paths: Vec<_> = checkpoint.places().iter().map(|place| place.path().to_owned()).collect();
    for copy in copies.damaged_copies(&paths) {
        terminal::warn(&match copy.remove() {
            Ok(()) => format!("removed the damaged packed copy {}; the next run makes a new one", copy.path.display()),
            Err(why) => format!("a packed copy is damaged, and {why}; set NEXTOK_CACHE to another folder"),
        });
    }
    terminal::print(&format!("{}\n", checkpoint.place().path().display()))
}
