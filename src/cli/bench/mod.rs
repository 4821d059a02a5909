//! `nextok bench`.

mod report;

use std::path::PathBuf;

use clap::{Arg, ArgAction, Args, ValueEnum};
use nextok::internal::api::inside::runtime_of;
use nextok::internal::bench::{Baseline, Case, Limits, Outcome as Measured, Repeats, Summary, plot, reset_peak_memory};
use nextok::internal::checkpoint::HubAccess;
use nextok::internal::error::cannot;
use nextok::internal::kernels::Cpu;
use nextok::internal::kernels::pool::available_threads;
use nextok::internal::kernels::simd::Isa;
use nextok::internal::runtime::load::open_checkpoint;
use nextok::{LoadOptions, Settings, Weights};

use super::decoding::Decoding;
use super::exit::{Outcome, Stop};
use super::options::{Placement, hiding, in_range, output_path};
use super::{interrupt, terminal};

/// The decoding options that a case fixes for itself.
const FIXED: [&str; 11] = [
    "max_tokens",
    "min_tokens",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "samples",
    "truncate",
    "draft",
    "json_schema",
    "regex",
    "grammar",
];

fn with_a_list_of_models(arg: Arg) -> Arg {
    if arg.get_id() != "model" {
        return arg;
    }
    let help = "Folders, presets from 'nextok models list', or hub ids (default: NEXTOK_MODEL, or gpt2)";
    arg.action(ArgAction::Append).value_name("MODEL,...").help(help)
}

#[derive(Args)]
#[command(
    allow_negative_numbers = true,
    mut_args = |arg| with_a_list_of_models(hiding(&FIXED)(arg)),
    after_help = "Every combination of the comma lists runs. Decoding is greedy unless a sampling or penalty option is given."
)]
pub struct Arguments {
    /// Tokens to prefill for each sequence
    #[arg(short, long, value_name = "N,...", value_delimiter = ',', default_value = "512", value_parser = in_range(1, 1 << 24))]
    prompt_tokens: Vec<usize>,

    /// Decoding steps after that
    #[arg(short = 'n', long, value_name = "N,...", value_delimiter = ',', default_value = "128", value_parser = in_range(0, 1 << 24))]
    decode_steps: Vec<usize>,

    /// Tokens already in the cache when a case starts, which are not timed
    #[arg(short, long, value_name = "N,...", value_delimiter = ',', default_value = "0", value_parser = in_range(0, 1 << 24))]
    depth: Vec<usize>,

    /// Sequences at once
    #[arg(short, long, value_name = "N,...", value_delimiter = ',', default_value = "1", value_parser = in_range(1, 4096))]
    batch: Vec<usize>,

    /// CPU threads to compute on (default: the cores this process may use)
    #[arg(short, long, value_name = "N,...", value_delimiter = ',')]
    threads: Vec<usize>,

    /// Precision or quantization of the weights
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',', default_value = "auto")]
    weights: Vec<Weights>,

    /// Timed runs of each case, after one to warm up
    #[arg(short, long, value_name = "N", default_value = "5", value_parser = in_range(1, 10_000))]
    repeats: usize,

    /// Show where the time goes: each part's share, and its rate against the machine's limit
    #[arg(long)]
    profile: bool,

    /// Compute each sequence from its start at every step, to show what the cache buys
    #[arg(long)]
    no_kv_cache: bool,

    /// How to print the results
    #[arg(long, value_enum, ignore_case = true, default_value = "table", default_value_if("json", "true", "json"))]
    format: Format,

    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,

    /// Also draw the results in this SVG file
    #[arg(long, value_name = "FILE.svg", value_parser = output_path(&["svg"]))]
    plot: Option<PathBuf>,

    /// Show the change from an earlier run, saved with --format json
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,

    #[command(flatten)]
    placement: Placement,

    #[command(flatten)]
    decoding: Decoding,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Table,
    Json,
    Csv,
    #[value(alias = "md")]
    Markdown,
}

impl Arguments {
    fn settings(&self) -> Outcome<Settings> {
        if self.no_kv_cache && self.depth.iter().any(|&depth| depth > 0) {
            return Err(Stop::usage("`depth` counts tokens in the cache, so it cannot be used with `no_kv_cache`"));
        }
        let settings = self.decoding.settings()?;
        let given = serde_json::to_value(&settings).unwrap_or_default();
        match FIXED.iter().find(|&option| given.get(option).is_some()) {
            Some(option) => {
                Err(Stop::usage(&format!("bench always runs `decode_steps` steps, so `{option}` does not apply")))
            }
            None => Ok(settings),
        }
    }

    fn cases(&self, beams: usize) -> Vec<Case> {
        let mut cases = Vec::new();
        for &batch in &self.batch {
            for &depth in &self.depth {
                for &prompt_tokens in &self.prompt_tokens {
                    for &decode_steps in &self.decode_steps {
                        cases.push(Case {
                            depth,
                            prompt_tokens,
                            decode_steps,
                            batch,
                            beams,
                            kv_cache: !self.no_kv_cache,
                        });
                    }
                }
            }
        }
        cases
    }
}

pub fn run(arguments: Arguments) -> Outcome {
    let baseline = arguments.baseline.as_deref().map(Baseline::read).transpose()?;
    let mut outcomes = Vec::new();
    let measured = measure(&arguments, baseline.as_ref(), &mut outcomes);
    // However the sweep ended, the cases that it finished are shown.
    let shown = if outcomes.is_empty() { Ok(()) } else { show(&arguments, &outcomes) };
    if interrupt::pressed() { Err(Stop::Interrupted) } else { measured.and(shown) }
}

fn show(arguments: &Arguments, outcomes: &[Measured]) -> Outcome {
    let summary = Summary::new(outcomes);
    let printed = match arguments.format {
        Format::Table => terminal::print(&report::plain(&summary)),
        Format::Markdown => terminal::print(&report::markdown(&summary)),
        Format::Csv => terminal::print(&report::csv(outcomes)),
        Format::Json => Ok(()),
    };
    let unmatched = outcomes.iter().filter(|outcome| outcome.baseline.is_none()).count();
    if arguments.baseline.is_some() && unmatched > 0 {
        terminal::note(&format!(
            "{unmatched} of {} cases are not in the baseline; one must have the same model, weights, kv, threads, sizes and settings",
            outcomes.len()
        ));
    }
    if let Some(warning) = summary.spread_warning().filter(|_| !arguments.placement.source.quiet) {
        terminal::warn(&warning);
    }
    if let Some(path) = &arguments.plot {
        std::fs::write(path, plot(&summary)?).map_err(cannot("write", path))?;
    }
    printed
}

/// The names that several of the models share, as `run1/final` and `run2/final` do. Those models are shown as they were
/// typed. Opening them all first also finds a mistake in a later name before any is timed.
fn duplicate_names(models: &[String], options: &LoadOptions) -> nextok::Result<Vec<String>> {
    if models.len() == 1 {
        return Ok(Vec::new());
    }
    let name = |model: &String| Ok(open_checkpoint(model, options, HubAccess::IfNotCached)?.name);
    let names = models.iter().map(name).collect::<nextok::Result<Vec<_>>>()?;
    Ok(names.iter().filter(|&name| names.iter().filter(|&other| other == name).count() > 1).cloned().collect())
}

/// Runs every case, and adds its result to `outcomes`. JSON is printed as each case ends.
fn measure(arguments: &Arguments, baseline: Option<&Baseline>, outcomes: &mut Vec<Measured>) -> Outcome {
    let settings = arguments.settings()?;
    let cases = arguments.cases(settings.beams.unwrap_or(1));
    let threads = if arguments.threads.is_empty() { &[available_threads()] } else { &arguments.threads[..] };
    let source = &arguments.placement.source;
    let models = source.models();
    if models.iter().any(String::is_empty) {
        return Err(Stop::usage("`model` has an empty name; give a list such as gpt2,distilgpt2"));
    }
    let duplicate_names = duplicate_names(&models, &source.load_options())?;
    // The limits are measured before any model is loaded, so that their memory is not counted as the model's.
    let limits = |&threads: &usize| Limits::measure(&Cpu::new(Isa::from_environment()?, threads)?);
    let limits = threads.iter().map(limits).collect::<nextok::Result<Vec<_>>>()?;

    let bar = terminal::progress_bar("measuring case {pos} of {len}", source.quiet);
    bar.set_length((cases.len() * threads.len() * arguments.weights.len() * models.len()) as u64);
    let repeats = Repeats { count: arguments.repeats, is_profiled: arguments.profile, give_up: interrupt::pressed };
    for (model, &weights) in
        models.iter().flat_map(|model| arguments.weights.iter().map(move |weights| (model, weights)))
    {
        for (&threads, &limits) in threads.iter().zip(&limits) {
            reset_peak_memory();
            let loaded = arguments.placement.load(model, weights, Some(threads))?;
            let limits = limits.for_device(runtime_of(&loaded))?;
            cases.iter().try_for_each(|case| case.check(&loaded, &settings))?;
            // Writing a packed copy must not take a core from the cases.
            if let Some(writer) = &runtime_of(&loaded).copy_writer {
                writer.begin();
                writer.wait();
            }
            for case in &cases {
                bar.inc(1);
                let mut outcome = case.run(&loaded, &settings, repeats, limits)?;
                reset_peak_memory();
                if duplicate_names.contains(&outcome.model) {
                    outcome.model.clone_from(model);
                }
                outcome.baseline = baseline.and_then(|baseline| baseline.compare(&outcome));
                if arguments.format == Format::Json {
                    bar.suspend(|| terminal::print_json(&outcome))?;
                }
                outcomes.push(outcome);
                interrupt::defer();
            }
        }
    }
    bar.finish_and_clear();
    Ok(())
}
