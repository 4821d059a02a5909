//! Where the steps go: tables, JSON, the interactive screen, or a page.

use anstyle::{AnsiColor, Style};
use nextok::internal::decode::Plan;
use nextok::internal::error::cannot;
use nextok::internal::explain::table::{self, Tone};
use nextok::internal::explain::{Explorer, Page, Screen, Step};
use nextok::{Choice, FinishReason, Settings};
use serde::Serialize;

use super::flags::{as_flags, settings_to_repeat};
use super::{Arguments, interactive};
use crate::cli::exit::{Outcome, Stop};
use crate::cli::generate::print_choices;
use crate::cli::interrupt;
use crate::cli::terminal::{self, BOLD, DIM};

pub struct View<'a> {
    arguments: &'a Arguments,
    model: &'a str,
    prompt: String,
    text: Vec<u8>,
    /// Kept for the page.
    steps: Vec<Step>,
}

impl<'a> View<'a> {
    pub fn new(arguments: &'a Arguments, model: &'a str, prompt: String) -> Self {
        Self { arguments, model, text: prompt.clone().into_bytes(), prompt, steps: Vec::new() }
    }

    fn prints_tables(&self) -> bool {
        !self.arguments.json && self.arguments.html.is_none()
    }

    /// How much of a beam's output must come with each of its steps.
    pub fn bytes_before(&self) -> usize {
        match (self.arguments.json, self.prints_tables()) {
            (true, _) => usize::MAX,
            (_, true) => table::BYTES_BEFORE,
            _ => 0,
        }
    }

    pub fn show(&mut self, plan: &Plan, mut step: Step) -> Outcome {
        #[derive(Serialize)]
        struct Seeded<'a> {
            #[serde(flatten)]
            step: &'a Step,
            seed: u64,
        }
        if self.arguments.json {
            terminal::print_json(&Seeded { step: &step, seed: plan.seed })?;
        } else if self.prints_tables() {
            self.print_table(plan, &step)?;
        }
        if let Step::Beams { beams, .. } = &mut step {
            // The page does without these, and keeping them would take memory in the square of the length.
            beams.iter_mut().for_each(|extension| extension.before = String::new());
        }
        if self.arguments.html.is_some() {
            self.steps.push(step);
        }
        Ok(())
    }

    fn print_table(&mut self, plan: &Plan, step: &Step) -> Outcome {
        let lines = match step {
            Step::Beams { step, beams } => [vec![table::heading(*step, &self.text)], table::beams(beams)].concat(),
            Step::Token(trace) => {
                let heading = vec![table::heading(trace.step, &self.text)];
                // Without a model there is no prompt, and the tokens are labels that need a space between them.
                if plan.prompt.is_empty() && trace.step > 0 {
                    self.text.push(b' ');
                }
                self.text.extend(&trace.drawn.bytes);
                [heading, table::candidates(trace), table::summary(trace, plan.language.vocabulary.size())].concat()
            }
        };
        for (tone, line) in lines {
            let style = match tone {
                Tone::Heading => BOLD,
                Tone::Chosen => AnsiColor::Green.on_default().bold(),
                Tone::Plain => Style::new(),
                Tone::Faint => DIM,
            };
            terminal::print_styled(style, &(line + "\n"))?;
        }
        terminal::print("\n")
    }

    pub fn interact(&mut self, explorer: Explorer) -> Outcome {
        let mut screen = Screen::new(explorer, &self.prompt);
        interactive::run(&mut screen)?;
        let flags = as_flags(&screen.settings());
        let explorer = screen.explorer;
        terminal::print_styled(DIM, &self.prompt)?;
        terminal::print(&format!("{}\n{}\n", explorer.text(), flags.join(" ")))?;
        self.steps = explorer.history.iter().map(|trace| Step::Token(trace.clone().into())).collect();
        self.write_page(explorer.plan(), &flags, &[], explorer.finish_reason())?;
        if interrupt::pressed() { Err(Stop::Interrupted) } else { Ok(()) }
    }

    pub fn finish(&self, plan: &Plan, given: &Settings, choices: &[Choice], reason: Option<FinishReason>) -> Outcome {
        if self.prints_tables() {
            print_choices(&self.prompt, &Vec::from_iter(choices.iter().map(|choice| choice.text.clone())), choices)?;
        }
        let flags = as_flags(&settings_to_repeat(plan, given));
        if !self.arguments.json && !self.arguments.model.quiet() {
            terminal::note(&flags.join(" "));
        }
        self.write_page(plan, &flags, choices, reason)
    }

    fn write_page(
        &self,
        plan: &Plan,
        flags: &[String],
        choices: &[Choice],
        finish_reason: Option<FinishReason>,
    ) -> Outcome {
        let Some(path) = &self.arguments.html else { return Ok(()) };
        let page =
            Page { model: self.model, prompt: &self.prompt, flags, plan, steps: &self.steps, choices, finish_reason };
        Ok(std::fs::write(path, page.html()).map_err(cannot("write", path))?)
    }
}
