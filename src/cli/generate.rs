//! `nextok generate`.

use std::mem::ManuallyDrop;

use clap::Args;
use nextok::internal::record::{Provenance, Record};
use nextok::{Choice, Completion, Event, Model, Prompt, Request, Settings, Timings};
use serde::Serialize;

use super::decoding::Decoding;
use super::exit::{Outcome, Stop};
use super::interrupt;
use super::options::ModelOptions;
use super::prompt::{PromptOptions, prompt_to_show};
use super::reply::ReplyPrinter;
use super::statistics::{ending, statistics};
use super::terminal::{self, BOLD, DIM};

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Arguments {
    #[command(flatten)]
    pub prompt: PromptOptions,

    /// Print the result as one line of JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    model: ModelOptions,

    #[command(flatten)]
    decoding: Decoding,
}

pub fn run(mut arguments: Arguments) -> Outcome {
    let settings = arguments.decoding.settings()?;
    let json = arguments.json;
    let quiet = arguments.model.quiet();
    if !json && settings.samples > Some(1) && !terminal::is_interactive() {
        return Err(Stop::usage("several samples cannot be told apart in a pipe; add --json"));
    }
    if !json && settings.logprobs.is_some() {
        return Err(Stop::usage("--logprobs are reported only as JSON; add --json"));
    }
    arguments.prompt.chat.resolve(&arguments.decoding, &mut arguments.model.placement.source);
    let prompt = arguments.prompt.read()?;
    // Freeing a large vocabulary one token at a time takes longer than a first token does.
    let model = ManuallyDrop::new(arguments.model.load_for(&settings)?);
    let outcome = generate(&model, &prompt, settings, json, quiet);
    if !quiet && matches!(outcome, Ok(()) | Err(Stop::Interrupted)) {
        arguments.prompt.chat.hint_if_off(&model);
    }
    model.wait_for_packed_copy();
    outcome
}

fn generate(model: &Model, prompt: &Prompt, settings: Settings, json: bool, quiet: bool) -> Outcome {
    let samples = settings.samples.unwrap_or(1);
    let provenance = json.then(|| Provenance::of(model)).transpose()?;
    let request = model.prepare(Request::from(prompt.clone()).settings(settings))?;
    let shown_prompt = prompt_to_show(model, prompt, &request);

    // A single output streams. Several are gathered, and listed when they end.
    let listed = !json && terminal::is_interactive() && (samples > 1 || request.settings().beams.is_some());
    let streams = !json && !listed;
    if streams && terminal::is_interactive() {
        terminal::print_styled(DIM, &shown_prompt)?;
    }
    let mut texts = vec![String::new(); samples];
    let mut printer = ReplyPrinter::new(quiet);
    let mut show = |events: Vec<Event>| -> Outcome {
        for event in events {
            let Event::Piece(piece) = event else { continue };
            if streams {
                printer.print(&piece)?;
            }
            texts[piece.choice] += &piece.text;
        }
        Ok(())
    };
    let mut printed = Ok(());
    interrupt::defer();
    let completion = model.session().run(&request, |events| {
        printed = show(events);
        printed.is_ok() && !interrupt::pressed()
    });
    printed.and(printer.finish())?;
    // A request that failed before its first word leaves a pipe empty.
    if streams && (completion.is_ok() || !texts[0].is_empty() || terminal::is_interactive()) {
        terminal::print("\n")?;
    }

    let completion = completion?;
    let is_interrupted = completion.choices.is_empty();
    if let Some(provenance) = provenance.filter(|_| !is_interrupted) {
        return print_record(model, &provenance, prompt, &completion);
    }
    if listed {
        print_choices(&shown_prompt, &texts, &completion.choices)?;
    }
    if !quiet {
        terminal::note(&statistics(model, &completion));
    }
    if is_interrupted { Err(Stop::Interrupted) } else { Ok(()) }
}

fn print_record(model: &Model, provenance: &Provenance, prompt: &Prompt, completion: &Completion) -> Outcome {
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
    let timings = WithLoad { load_ms: model.load_time().as_secs_f64() * 1e3, request: completion.timings };
    terminal::print_json(&Timed { record, timings })
}

/// Prints each sample or beam under a heading. After Ctrl-C, `choices` is empty and only `texts` are known.
pub fn print_choices(prompt: &str, texts: &[String], choices: &[Choice]) -> Outcome {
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
        let mut printer = ReplyPrinter::new(false);
        let reasoning = choice.and_then(|choice| choice.reasoning.as_deref()).unwrap_or_default();
        printer.print_parts(reasoning, text, choice.map_or(&[], |choice| &choice.tool_calls), 1)?;
        printer.finish()?;
        terminal::print("\n\n")?;
    }
    Ok(())
}
