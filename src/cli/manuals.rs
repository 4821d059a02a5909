//! What is generated from the arguments' definitions: completions and the manual page.

use std::io;

use clap::{Command, CommandFactory};
use clap_mangen::Man;

use super::exit::{Outcome, Stop};
use super::{Cli, terminal};

pub fn completions(shell: clap_complete::Shell) -> Outcome {
    // The generator panics if a write fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "nextok", &mut script);
    terminal::print(&String::from_utf8_lossy(&script))
}

/// One page, with a part for each command.
pub fn man_page() -> Outcome {
    let page = render_page().map_err(Stop::writing_stdout)?;
    terminal::print(&(String::from_utf8_lossy(&page) + include_str!("manual.roff")))
}

fn render_page() -> io::Result<Vec<u8>> {
    let mut cli = Cli::command().disable_help_subcommand(true);
    cli.build();
    let man = Man::new(cli.clone());
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    describe(&cli, &mut page)?;
    Ok(page)
}

fn describe(command: &Command, page: &mut Vec<u8>) -> io::Result<()> {
    if command.has_subcommands() {
        return command.get_subcommands().try_for_each(|inner| describe(inner, page));
    }
    let (man, mut part) = (Man::new(command.clone()), Vec::new());
    man.render_synopsis_section(&mut part)?;
    man.render_description_section(&mut part)?;
    man.render_options_section(&mut part)?;
    let (name, part) = (command.get_bin_name().unwrap_or_default().to_uppercase(), String::from_utf8_lossy(&part));
    page.extend(format!(".SH \"{name}\"\n{}", part.replace("\n.SH ", "\n.SS ")).bytes());
    Ok(())
}
