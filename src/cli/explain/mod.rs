//! `nextok explain`.

mod flags;
mod interactive;
mod view;

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use nextok::internal::api::inside::plan_of;
use nextok::internal::explain::{self, Explorer, Odds, Scale, Step};
use nextok::{Request, Settings};
use view::View;

use super::decoding::Decoding;
use super::exit::{Outcome, Stop};
use super::options::{ModelOptions, hiding, in_range, output_path};
use super::prompt::{PromptOptions, prompt_to_show};
use super::{interrupt, terminal};

#[derive(Args)]
#[command(
    allow_negative_numbers = true,
    mut_args = hiding(&["logprobs"]),
    group(ArgGroup::new("odds").args(["probs", "logits"]).conflicts_with_all(["prompt_source", "chat", "system", "tools", "think", "template_arg", "prefill", "model", "draft_model"])),
    after_help = "With --probs or --logits there is no model, every option defaults to off, and there is one draw."
)]
pub struct Arguments {
    #[command(flatten)]
    pub prompt: PromptOptions,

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
    #[arg(long, value_name = "N", default_value = "10", value_parser = in_range(1, 1000))]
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

    arguments.prompt.chat.resolve(&arguments.decoding, &mut arguments.model.placement.source);
    let prompt = arguments.prompt.read()?;
    let model = arguments.model.load_for(&settings)?;
    if !arguments.model.quiet() {
        arguments.prompt.chat.hint_if_off(&model);
    }
    let request = model.prepare(Request::from(prompt.clone()).settings(settings.clone()).trace(arguments.show))?;
    let plan = plan_of(&request);
    let mut view = View::new(&arguments, model.name(), prompt_to_show(&model, &prompt, &request));
    if arguments.interactive {
        return view.interact(Explorer::of_model(&model, &prompt, settings, arguments.show)?);
    }
    interrupt::defer();
    let mut printed = Ok(());
    let completion = explain::run(&model, &request, view.bytes_before(), &mut |step| {
        printed = view.show(plan, step);
        printed.is_ok() && !interrupt::pressed()
    });
    printed?;
    let choices = completion?.choices;
    view.finish(plan, &settings, &choices, choices.first().map(|choice| choice.finish_reason))?;
    if choices.is_empty() { Err(Stop::Interrupted) } else { Ok(()) }
}

fn without_a_model(arguments: &Arguments, odds: &Odds, mut settings: Settings) -> Outcome {
    let mut view = View::new(arguments, "Given odds", String::new());
    if arguments.interactive {
        settings.max_tokens.get_or_insert(1000);
        return view.interact(Explorer::of_odds(odds, settings, arguments.show)?);
    }
    let mut explorer = Explorer::of_odds(odds, settings.clone(), arguments.show)?;
    if explorer.plan().settings.max_tokens == Some(1) && explorer.has_penalty() {
        return Err(Stop::usage("a penalty acts on earlier draws, and there are none; raise `max_tokens`"));
    }
    while let Ok(trace) = &explorer.next {
        view.show(explorer.plan(), Step::Token(trace.clone().into()))?;
        explorer.draw()?;
    }
    view.finish(explorer.plan(), &settings, &[], explorer.finish_reason())
}
