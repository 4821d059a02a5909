//! `nextok generate`.

use std::mem::ManuallyDrop;

use clap::Args;
use nextok::internal::api::Prompt;
use nextok::internal::api::record::{Provenance, Record};
use nextok::internal::api::runtime::Runtime;
use nextok::internal::decode::Plugins;
use nextok::{Choice, Completion, Settings, Stream, Timings};
use serde::Serialize;

use super::exit::{Outcome, Stop};
use super::interrupt;
use super::options::{Decoding, ModelOptions};
use super::prompt::{PromptOptions, shown};
use super::statistics::{ending, statistics};
use super::terminal::{self, BOLD, DIM};
use super::typewriter::Typewriter;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Arguments {
    #[command(flatten)]
    prompt: PromptOptions,

    /// Print the result as one line of JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    model: ModelOptions,

    #[command(flatten)]
    decoding: Decoding,
}

pub fn run(mut arguments: Arguments) -> Outcome {
    let (settings, json, quiet) = (arguments.decoding.settings()?, arguments.json, arguments.model.quiet());
    if !json && settings.samples > Some(1) && !terminal::is_interactive() {
        return Err(Stop::usage("several samples cannot be told apart in a pipe; add --json"));
    }
    if !json && settings.logprobs.is_some() {
        return Err(Stop::usage("--logprobs are reported only as JSON; add --json"));
    }
    arguments.model.placement.source.is_for_chat = arguments.prompt.chat.is_on();
    let prompt = arguments.prompt.read()?;
    // Freeing a large vocabulary one token at a time takes longer than a first token does.
    let runtime = ManuallyDrop::new(arguments.model.load_for(&settings)?);
    let outcome = generate(&runtime, &prompt, &settings, json, quiet);
    runtime.copy_writers().for_each(|writer| writer.wait());
    outcome
}

fn generate(runtime: &Runtime, prompt: &Prompt, settings: &Settings, json: bool, quiet: bool) -> Outcome {
    let samples = settings.samples.unwrap_or(1);
    let provenance = json.then(|| runtime.provenance()).transpose()?;
    let plan = runtime.plan(prompt, &[settings])?;
    let mut stream = Stream::of_plan(runtime.engine(), plan.clone(), Plugins::default())?;
    let shown_prompt = shown(prompt, &plan);

    // A single output streams. Several are gathered, and listed when they end.
    let listed = !json && terminal::is_interactive() && (samples > 1 || plan.settings.beams.is_some());
    let (streams, mut texts) = (!json && !listed, vec![String::new(); samples]);
    if terminal::is_interactive() && streams {
        terminal::print_styled(DIM, &shown_prompt)?;
    }
    let mut typewriter = Typewriter::new();
    interrupt::defer();
    while !interrupt::pressed()
        && let Some(pieces) = stream.poll()
    {
        for piece in pieces {
            if streams {
                typewriter.write(&piece.text, piece.token_ids.len())?;
            }
            texts[piece.choice] += &piece.text;
        }
    }
    typewriter.finish()?;
    if streams {
        terminal::print("\n")?;
    }

    let (choices, timings, outcome) = if interrupt::pressed() {
        (Vec::new(), stream.cancel(), Err(Stop::Interrupted))
    } else {
        let completion = stream.finish()?;
        if let Some(provenance) = &provenance {
            return print_record(runtime, provenance, prompt, &completion);
        }
        (completion.choices, completion.timings, Ok(()))
    };
    if listed {
        list(&shown_prompt, &texts, &choices)?;
    }
    if !quiet {
        terminal::note(&statistics(runtime, &timings, &choices, plan.seed));
    }
    outcome
}

fn print_record(runtime: &Runtime, provenance: &Provenance, prompt: &Prompt, completion: &Completion) -> Outcome {
    #[derive(Serialize)]
    struct Timed<'a> {
        #[serde(flatten)]
        record: Record<'a>,
        timings: WithLoad,
    }
    #[derive(Serialize)]
    struct WithLoad {
        load_ms: f64,
        #[serde(flatten)]
        request: Timings,
    }
    let id = serde_json::value::to_raw_value(&1).expect("a number is JSON");
    let record = Record { id: &id, provenance, prompt, completion };
    let timings = WithLoad { load_ms: runtime.load_time.as_secs_f64() * 1e3, request: completion.timings };
    terminal::print_json(&Timed { record, timings })
}

/// After Ctrl-C there are texts but no choices.
pub fn list(prompt: &str, texts: &[String], choices: &[Choice]) -> Outcome {
    for (index, text) in texts.iter().enumerate() {
        let (number, choice) = (index + 1, choices.get(index));
        let heading = match choice.map(|choice| (choice.score, ending(choice))) {
            Some((Some(score), ending)) => format!("beam {number}, score {score:.4} ({ending})\n"),
            Some((None, ending)) => format!("sample {number} ({ending})\n"),
            None if text.is_empty() => continue,
            None => format!("sample {number}\n"),
        };
        terminal::print_styled(BOLD, &heading)?;
        terminal::print_styled(DIM, prompt)?;
        terminal::print(&format!("{text}\n\n"))?;
    }
    Ok(())
}
