//! `nextok explain`.

mod flags;
mod interactive;

use std::path::PathBuf;

use anstyle::{AnsiColor, Style};
use clap::{ArgGroup, Args};
use flags::as_flags;
use nextok::internal::decode::Plan;
use nextok::internal::error::cannot;
use nextok::internal::explain::table::{self, Tone};
use nextok::internal::explain::{self, Explorer, Odds, Page, Scale, Screen, Step};
use nextok::{Choice, Settings};
use serde::Serialize;

use super::exit::{Outcome, Stop};
use super::generate::list;
use super::interrupt;
use super::options::{Decoding, ModelOptions, from, output_path};
use super::prompt::{PromptOptions, shown};
use super::terminal::{self, BOLD, DIM};

#[derive(Args)]
#[command(
    allow_negative_numbers = true,
    group(ArgGroup::new("odds").args(["probs", "logits"]).conflicts_with_all(["prompt_source", "chat", "system", "model"])),
    after_help = "With --probs or --logits there is no model, every option defaults to off, and there is one draw."
)]
pub struct Arguments {
    #[command(flatten)]
    prompt: PromptOptions,

    /// In place of a model, probabilities: 0.6,0.3,0.1 or cat=60%,dog=40%
    #[arg(long, value_name = "P,...", allow_hyphen_values = true)]
    probs: Option<String>,

    /// In place of a model, logits: 2,1,0 or cat=2,dog=1
    #[arg(long, value_name = "X,...", allow_hyphen_values = true)]
    logits: Option<String>,

    /// Names for those numbers
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', requires = "odds")]
    labels: Vec<String>,

    /// Candidates to show for each step
    #[arg(long, value_name = "N", default_value = "10", value_parser = from(1, 1000))]
    show: usize,

    /// Step through the text, and change the settings while the bars move
    #[arg(short, long, conflicts_with = "json")]
    interactive: bool,

    /// Write a page to share, in place of the tables
    #[arg(long, value_name = "FILE.html", value_parser = output_path(&["html", "htm"]))]
    html: Option<PathBuf>,

    /// Print a line of JSON for each step
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    model: ModelOptions,

    #[command(flatten)]
    decoding: Decoding,
}

pub fn run(mut arguments: Arguments) -> Outcome {
    let settings = arguments.decoding.settings()?;
    if settings.logprobs.is_some() || settings.samples.is_some_and(|samples| samples > 1 && settings.beams <= Some(1)) {
        return Err(Stop::usage(
            "explain follows one sample and shows its odds, so `samples` and `logprobs` do not apply",
        ));
    }
    if arguments.interactive && !terminal::is_interactive() {
        return Err(Stop::usage("`interactive` needs a terminal; leave it out to get tables"));
    }
    let (probs, logits) = (arguments.probs.as_ref(), arguments.logits.as_ref());
    if let Some((scale, list)) = probs.map(|list| (Scale::Probs, list)).or(logits.map(|list| (Scale::Logits, list))) {
        return without_a_model(&arguments, &Odds::parse(scale, list, &arguments.labels)?, settings);
    }

    arguments.model.placement.source.is_for_chat = arguments.prompt.chat.is_on();
    let (prompt, runtime) = (arguments.prompt.read()?, arguments.model.load()?);
    let plan = runtime.plan_within(&prompt, &[&settings], runtime.cache_tokens())?;
    let mut view = View::new(&arguments, &runtime.checkpoint.name, shown(&prompt, &plan));
    if arguments.interactive {
        return view.interact(Explorer::of_model(&runtime, &prompt, settings, arguments.show)?);
    }
    interrupt::defer();
    let mut printed = Ok(());
    let outcome = explain::run(&runtime, &plan, arguments.show, &mut |step| {
        printed = view.show(&plan, step);
        printed.is_ok() && !interrupt::pressed()
    });
    printed?;
    let choices = outcome?.map(|(choices, _)| choices);
    if let Some(choices) = choices.as_ref().filter(|_| view.prints_tables()) {
        list(&view.prompt, &Vec::from_iter(choices.iter().map(|choice| choice.text.clone())), choices)?;
    }
    view.finish(&plan, &settings, choices.as_deref().unwrap_or_default())?;
    choices.map(drop).ok_or(Stop::Interrupted)
}

fn without_a_model(arguments: &Arguments, odds: &Odds, mut settings: Settings) -> Outcome {
    let mut view = View::new(arguments, "Given odds", String::new());
    if arguments.interactive {
        settings.max_tokens.get_or_insert(1000);
        return view.interact(Explorer::of_odds(odds, settings, arguments.show)?);
    }
    let mut explorer = Explorer::of_odds(odds, settings.clone(), arguments.show)?;
    let Settings { repetition_penalty, presence_penalty, frequency_penalty, no_repeat_ngram, max_tokens, .. } =
        explorer.plan().settings;
    if max_tokens == Some(1)
        && (repetition_penalty.or(presence_penalty).or(frequency_penalty).is_some() || no_repeat_ngram.is_some())
    {
        return Err(Stop::usage("a penalty acts on earlier draws, and there are none; raise `max_tokens`"));
    }
    while let Ok(trace) = &explorer.next {
        view.show(explorer.plan(), Step::Token(trace.clone()))?;
        explorer.draw()?;
    }
    view.finish(explorer.plan(), &settings, &[])
}

/// Where the steps go.
struct View<'a> {
    arguments: &'a Arguments,
    model: &'a str,
    prompt: String,
    text: Vec<u8>,
    /// Kept for the page.
    steps: Vec<Step>,
}

impl<'a> View<'a> {
    fn new(arguments: &'a Arguments, model: &'a str, prompt: String) -> Self {
        Self { arguments, model, text: prompt.clone().into_bytes(), prompt, steps: Vec::new() }
    }

    fn prints_tables(&self) -> bool {
        !self.arguments.json && self.arguments.html.is_none()
    }

    fn show(&mut self, plan: &Plan, step: Step) -> Outcome {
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
        self.steps.extend(self.arguments.html.is_some().then_some(step));
        Ok(())
    }

    fn print_table(&mut self, plan: &Plan, step: &Step) -> Outcome {
        let lines = match step {
            Step::Beams { step, beams } => [vec![table::heading(*step, &self.text)], table::beams(beams)].concat(),
            Step::Token(trace) => {
                let heading = vec![table::heading(trace.step, &self.text)];
                self.text.extend(
                    plan.prompt.is_empty().then_some(b' ').filter(|_| trace.step > 0).iter().chain(&trace.drawn.bytes),
                );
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

    fn interact(&mut self, explorer: Explorer) -> Outcome {
        let mut screen = Screen::new(explorer, &self.prompt);
        interactive::run(&mut screen)?;
        let (settings, explorer) = (screen.settings(), screen.explorer);
        terminal::print_styled(DIM, &self.prompt)?;
        terminal::print(&format!("{}\n{}\n", explorer.text(), as_flags(&settings)))?;
        self.steps = explorer.history.iter().cloned().map(Step::Token).collect();
        self.write_page(explorer.plan(), &as_flags(&settings), &[])
    }

    fn finish(&self, plan: &Plan, given: &Settings, choices: &[Choice]) -> Outcome {
        let mut settings = plan.settings.clone();
        settings.seed = Some(plan.seed);
        // These may be on by default, so a flag that turned one off must stay.
        (settings.top_k, settings.top_p) = (settings.top_k.or(given.top_k), settings.top_p.or(given.top_p));
        settings.min_p = settings.min_p.or(given.min_p);
        settings.repetition_penalty = settings.repetition_penalty.or(given.repetition_penalty);
        settings.repetition_window = settings.repetition_window.or(given.repetition_window);
        if !self.arguments.json && !self.arguments.model.quiet() {
            terminal::note(&as_flags(&settings));
        }
        self.write_page(plan, &as_flags(&settings), choices)
    }

    fn write_page(&self, plan: &Plan, flags: &str, choices: &[Choice]) -> Outcome {
        let Some(path) = &self.arguments.html else { return Ok(()) };
        let page = Page { model: self.model, prompt: &self.prompt, flags, plan, steps: &self.steps, choices };
        Ok(std::fs::write(path, page.html()).map_err(cannot("write", path))?)
    }
}
