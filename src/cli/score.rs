//! `nextok score`.

use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};
use nextok::internal::batch::refuse_stdout_onto;
use nextok::internal::encoding::read_input_text;
use nextok::internal::error::error;
use nextok::internal::record::Provenance;
use nextok::internal::rows::pipeline::Tally;
use nextok::internal::score::{Damage, Pairs, Perplexity, TEXT_LIMIT_MIB, WindowOptions, Windows};
use nextok::{Device, Model, Weights};
use serde::Serialize;

use super::exit::{Outcome, Stop};
use super::options::{ModelOptions, hiding, in_range};
use super::prompt::ChatOptions;
use super::rows::{Destination, RowOptions, Run, count_rows};
use super::terminal;

#[derive(Args)]
#[command(
    mut_args = hiding(&["draft_model"]),
    group(ArgGroup::new("scored").args(["file", "pairs"]).required(true)),
    group(ArgGroup::new("for_text").args(["window", "stride", "limit", "against"]).multiple(true).conflicts_with("pairs")),
    group(ArgGroup::new("for_pairs").args(["input_format", "prompt_field", "encoding", "batch_size", "chat", "system"]).multiple(true).conflicts_with("file")),
)]
pub struct Arguments {
    /// A text file, to get its perplexity; - is standard input
    file: Option<PathBuf>,

    /// The most tokens that the model reads at once; fewer take less memory (default: the context)
    #[arg(long, value_name = "TOKENS", value_parser = in_range(2, u32::MAX.into()))]
    window: Option<usize>,

    /// How far the window moves; less is slower and gives tokens more context (default: the window, at most 1024)
    #[arg(long, value_name = "N")]
    stride: Option<usize>,

    /// Use only the text's first tokens
    #[arg(long, value_name = "TOKENS", value_parser = in_range(2, u32::MAX.into()))]
    limit: Option<usize>,

    /// Also report how far --weights and --kv move the model's answers from those at this width with an f32 cache
    #[arg(long, value_enum, ignore_case = true, value_name = "WEIGHTS")]
    against: Option<Weights>,

    /// Where those weights run (default: as --device)
    #[arg(long, value_name = "DEVICE", requires = "against")]
    against_device: Option<Device>,

    /// Print the result as one line of JSON
    #[arg(long)]
    json: bool,

    /// Instead of a text, rows of prompt (or messages) and continuation, to get the log-probability of each continuation
    #[arg(long, value_name = "FILE")]
    pairs: Option<PathBuf>,

    #[command(flatten)]
    rows: RowOptions,

    #[command(flatten)]
    chat: ChatOptions,

    #[command(flatten)]
    model: ModelOptions,
}

pub fn run(mut arguments: Arguments) -> Outcome {
    arguments.model.placement.source.is_for_chat = arguments.chat.is_on();
    if arguments.model.draft_model.is_some() {
        return Err(Stop::usage("score generates nothing, so leave `draft_model` out"));
    }
    match (&arguments.pairs, &arguments.file) {
        (Some(pairs), _) => score_pairs(&arguments, pairs),
        (_, Some(file)) => score_text(&arguments, file),
        (None, None) => unreachable!("clap requires one of the two"),
    }
}

fn score_pairs(Arguments { rows: options, model, chat, .. }: &Arguments, path: &Path) -> Outcome {
    let input = options.input(path);
    refuse_stdout_onto(&input)?;
    let total = count_rows(&input, |_| true)?;
    let (quiet, model) = (model.quiet(), &model.load()?);
    if chat.is_on() {
        model.chat_template()?;
    }
    let run = Run { model, options, quiet, total, earlier: Tally::default(), destination: Destination::Stdout };
    let apply_chat_flags = &|prompt| chat.apply(prompt);
    run.execute(&input.feed()?, &mut Pairs { prompt_field: &options.prompt_field, apply_chat_flags })
}

/// A name that is no file may be the text itself, since `generate` takes its prompt that way.
fn read_text(path: &Path) -> nextok::Result<String> {
    read_input_text(path, TEXT_LIMIT_MIB).map_err(|why| {
        if path == Path::new("-") || path.exists() {
            return why;
        }
        error(why.kind(), format!("{why}; to score a text, put it in a file, or pipe it to 'nextok score -'"))
    })
}

fn score_text(arguments: &Arguments, path: &Path) -> Outcome {
    let options = &arguments.model;
    let text = read_text(path)?;
    let model = options.load()?;
    let provenance = arguments.json.then(|| Provenance::of(&model)).transpose()?;
    let &Arguments { window, stride, limit, .. } = arguments;
    let windows = Windows::new(&model, &text, WindowOptions { window, stride, limit })?;
    let device = arguments.against_device.unwrap_or(options.placement.device);
    let reference = arguments
        .against
        .map(|weights| options.placement.load_reference(device, weights, options.threads))
        .transpose()?;

    let bar = terminal::progress_bar("[{wide_bar}] {pos}/{len} tokens, {eta} left", options.quiet());
    bar.set_length(windows.scored_tokens() as u64);
    let result = windows.score(&model, reference.as_ref(), &mut |tokens| bar.inc(tokens as u64))?;
    bar.finish_and_clear();

    let against = reference.as_ref().map(Model::weights_name);
    if let Some(provenance) = provenance {
        #[derive(Serialize)]
        struct Line<'a> {
            #[serde(flatten)]
            provenance: Provenance,
            #[serde(skip_serializing_if = "Option::is_none")]
            against: Option<&'a str>,
            #[serde(flatten)]
            result: Perplexity,
        }
        return terminal::print_json(&Line { provenance, against, result });
    }
    terminal::print(&format!("perplexity {:.4} over {} tokens\n", result.perplexity, result.tokens))?;
    let Some((Damage { kl, top1_agreement }, against)) = result.damage.zip(against) else { return Ok(()) };
    let (weights, percent) = (model.weights_name(), top1_agreement * 100.0);
    terminal::print(&format!("{weights} against {against}: KL {kl:.6}, same top token {percent:.2}%\n"))
}
