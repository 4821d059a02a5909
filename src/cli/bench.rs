//! `nextok bench`.

use clap::{Args, ValueEnum};
use nextok::internal::bench::{Case, Outcome as Measured, reset_peak_memory};
use nextok::{Settings, Weights};

use super::exit::{Outcome, Stop};
use super::options::{Decoding, Placement, from};
use super::table::Table;
use super::terminal;

/// The decoding options that a case fixes for itself.
const FIXED: [&str; 7] = ["max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "samples", "truncate"];

#[derive(Args)]
#[command(
    allow_negative_numbers = true,
    mut_args = |arg: clap::Arg| if FIXED.contains(&arg.get_id().as_str()) { arg.short(None).hide(true) } else { arg },
    after_help = "Every combination of the comma lists runs. Decoding is greedy unless a sampling or penalty option is given."
)]
pub struct Arguments {
    /// Tokens to prefill for each sequence
    #[arg(short, long, value_name = "N,...", value_delimiter = ',', default_value = "512", value_parser = from(1, 1 << 24))]
    prompt_tokens: Vec<usize>,

    /// Decoding steps after that
    #[arg(short = 'n', long, value_name = "N,...", value_delimiter = ',', default_value = "128", value_parser = from(0, 1 << 24))]
    decode_steps: Vec<usize>,

    /// Sequences at once
    #[arg(short, long, value_name = "N,...", value_delimiter = ',', default_value = "1", value_parser = from(1, 4096))]
    batch: Vec<usize>,

    /// Threads to compute on (default: the cores this process may use)
    #[arg(short, long, value_name = "N,...", value_delimiter = ',')]
    threads: Vec<usize>,

    /// How weights are held in memory
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',', default_value = "auto")]
    weights: Vec<Weights>,

    /// Timed runs of each case, after one to warm up
    #[arg(short, long, value_name = "N", default_value = "5", value_parser = from(1, 10_000))]
    repeats: usize,

    /// Compute each sequence from its start at every step, to show what the cache buys
    #[arg(long)]
    no_kv_cache: bool,

    /// How to print the results
    #[arg(long, value_enum, ignore_case = true, default_value = "table")]
    format: Format,

    #[command(flatten)]
    placement: Placement,

    #[command(flatten)]
    decoding: Decoding,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Table,
    Json,
}

impl Arguments {
    fn settings(&self) -> Outcome<Settings> {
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
            for &prompt_tokens in &self.prompt_tokens {
                for &decode_steps in &self.decode_steps {
                    cases.push(Case { prompt_tokens, decode_steps, batch, beams, kv_cache: !self.no_kv_cache });
                }
            }
        }
        cases
    }
}

pub fn run(arguments: Arguments) -> Outcome {
    let settings = arguments.settings()?;
    let cases = arguments.cases(settings.beams.unwrap_or(1));
    let mut threads: Vec<_> = arguments.threads.iter().copied().map(Some).collect();
    threads.resize(threads.len().max(1), None);

    let bar = terminal::progress_bar("measuring case {pos} of {len}", arguments.placement.source.quiet);
    bar.set_length((cases.len() * threads.len() * arguments.weights.len()) as u64);
    let mut results = Vec::new();
    for &weights in &arguments.weights {
        for &threads in &threads {
            reset_peak_memory();
            let runtime = arguments.placement.load(weights, threads)?;
            cases.iter().try_for_each(|case| case.plans(&runtime.language, &settings).map(drop))?;
            for case in &cases {
                bar.inc(1);
                let result = case.run(&runtime, &settings, arguments.repeats)?;
                reset_peak_memory();
                if arguments.format == Format::Json {
                    bar.suspend(|| terminal::print_json(&result))?;
                }
                results.push(result);
            }
        }
    }
    bar.finish_and_clear();
    match arguments.format {
        Format::Table => terminal::print(&table(&results)),
        Format::Json => Ok(()),
    }
}

fn table(results: &[Measured]) -> String {
    let mut table = Table::new([
        "weights",
        "threads",
        "batch",
        "prompt",
        "steps",
        "prefill/s",
        "decode/s",
        "first ms",
        "step ms",
        "peak MiB",
    ]);
    for Measured { weights, threads, case, measurement, peak_memory_mb, .. } in results {
        let counts = [*threads, case.batch, case.prompt_tokens, case.decode_steps].map(|count| count.to_string());
        let figures = [
            measurement.prefill_tokens_per_s,
            measurement.decode_tokens_per_s,
            measurement.ttft_ms.p50,
            measurement.inter_token_ms.p50,
            peak_memory_mb.unwrap_or_default(),
        ];
        table.push([weights.to_string()].into_iter().chain(counts).chain(figures.map(|figure| format!("{figure:.1}"))));
    }
    let Measured { model, machine, .. } = &results[0];
    format!("{model} on {} ({})\n\n{}", machine.cpu, machine.isa, table.plain())
}
