//! Runs a case through the engine, against its clock.

use std::sync::Arc;

use serde::Serialize;

use super::Case;
use super::statistics::{Percentiles, median, spread};
use crate::backend::Effort;
use crate::decode::{Plan, Plugins};
use crate::engine::{Engine, EngineOptions, Event};
use crate::error::{Result, fail};

/// The figures of one case over its repeats. Those of decoding are 0 if there was no step.
#[derive(Debug, Clone, Serialize)]
pub struct Measurement {
    pub repeats: usize,
    pub prefill_tokens_per_s: f64,
    pub decode_tokens_per_s: f64,
    /// Half the range of the repeats, over their median.
    pub prefill_spread: f64,
    pub decode_spread: f64,
    pub ttft_ms: Percentiles,
    pub inter_token_ms: Percentiles,
    /// For one step, all sequences together.
    pub sampling_ms: f64,
    /// Of a decoding step's time.
    pub sampling_share: f64,
    /// Of prefill and of decoding in one run, and their median times in seconds.
    #[serde(skip)]
    pub efforts: [(Effort, f64); 2],
}

/// How many runs of a case are timed.
#[derive(Clone, Copy)]
pub struct Repeats {
    pub count: usize,
    /// Asked before each step. If it says so, the case ends with an error.
    pub give_up: fn() -> bool,
}

/// The times of one run, in milliseconds.
#[derive(Default)]
struct Run {
    prefill: f64,
    first_tokens: Vec<f64>,
    steps: Vec<f64>,
    sampling: f64,
    efforts: [Effort; 2],
}

impl Case {
    /// One run to warm up, and then `repeats` that count.
    pub fn measure(
        &self,
        engine: impl FnOnce(EngineOptions) -> Engine,
        options: EngineOptions,
        plans: &[Arc<Plan>],
        Repeats { count: repeats, give_up }: Repeats,
    ) -> Result<Measurement> {
        let (clock, options) = (Arc::clone(&options.clock), options.with_room_for(self.batch * self.beams));
        let mut engine = engine(EngineOptions {
            prefix_cache: false,
            keep_cache: self.kv_cache,
            prefill_first: true,
            step_tokens: if self.kv_cache { options.step_tokens } else { usize::MAX },
            ..options
        });
        let now = || clock().as_nanos() as f64 / 1e6;
        let runs = (0..=repeats).map(|_| self.time(&mut engine, plans, &now, give_up)).collect::<Result<Vec<_>>>()?;
        let runs = &runs[1..];

        let each = |figure: &dyn Fn(&Run) -> f64| runs.iter().map(figure).collect::<Vec<_>>();
        let ratio = |a: f64, b: f64| if b > 0.0 { a / b } else { 0.0 };
        let prefill = each(&|run| ratio((self.batch * self.prompt_tokens) as f64 * 1e3, run.prefill));
        let decode = each(&|run| ratio((self.batch * self.decode_steps) as f64 * 1e3, run.steps.iter().sum()));
        Ok(Measurement {
            repeats,
            prefill_tokens_per_s: median(&prefill),
            decode_tokens_per_s: median(&decode),
            prefill_spread: spread(&prefill),
            decode_spread: spread(&decode),
            ttft_ms: Percentiles::of(runs.iter().flat_map(|run| &run.first_tokens)),
            inter_token_ms: Percentiles::of(runs.iter().flat_map(|run| &run.steps)),
            sampling_ms: median(&each(&|run| ratio(run.sampling, self.decode_steps as f64))),
            sampling_share: median(&each(&|run| ratio(run.sampling, run.steps.iter().sum()))),
            efforts: [
                (runs[0].efforts[0], median(&each(&|run| run.prefill)) / 1e3),
                (runs[0].efforts[1], median(&each(&|run| run.steps.iter().sum())) / 1e3),
            ],
        })
    }

    fn time(
        &self,
        engine: &mut Engine,
        plans: &[Arc<Plan>],
        now: &dyn Fn() -> f64,
        give_up: fn() -> bool,
    ) -> Result<Run> {
        let (mut run, effort_at_start, started) = (Run::default(), engine.effort(), now());
        for plan in plans {
            engine.submit(plan.strategy(Plugins::default())?)?;
        }
        let mut step = |engine: &mut Engine| -> Result<()> {
            if give_up() {
                fail!(Io, "the benchmark was interrupted");
            }
            for event in engine.step()? {
                if let Event::Finished(_, outcome) = event {
                    run.first_tokens.push(outcome?.1.prefill_ms);
                }
            }
            Ok(())
        };
        while engine.is_prefilling() {
            step(engine)?;
        }
        let (mut last, sampling_before, effort_before) = (now(), engine.sampling_time(), engine.effort());
        run.prefill = last - started;
        while engine.requests() > 0 {
            step(engine)?;
            let previous = std::mem::replace(&mut last, now());
            run.steps.push(last - previous);
        }
        run.sampling = (engine.sampling_time() - sampling_before).as_secs_f64() * 1e3;
        run.efforts = [effort_before.since(effort_at_start), engine.effort().since(effort_before)];
        Ok(run)
    }
}
