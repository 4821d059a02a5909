//! Runs a case through a session, against its engine's clock.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::statistics::{Percentiles, median, spread};
use super::{Breakdown, Case, Profile};
use crate::api::Session;
use crate::api::inside::{engine_of, prepared_of};
use crate::backend::Cost;
use crate::decode::{Event, Plan, Plugins};
use crate::engine::{Engine, EngineOptions};
use crate::error::{Result, fail};
use crate::kernels::pool::Tally;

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
    /// The time that one step spends choosing the tokens of all its sequences.
    pub sampling_ms: f64,
    /// The same, as a share of a decoding step's time.
    pub sampling_share: f64,
    /// For prefill and then for decoding, the cost of one run and the median time in seconds.
    #[serde(skip)]
    pub costs: [(Cost, f64); 2],
    #[serde(flatten)]
    pub profiled: Option<Profiled>,
}

/// What a profile adds. The counts are of the middle decoding step, and `None` if there was no step.
#[derive(Debug, Clone, Serialize)]
pub struct Profiled {
    pub profile: Profile,
    pub parallel_calls: Option<usize>,
    /// The step's bytes, divided by the threads times the sum of each call's busiest thread's bytes. 1 is perfectly even.
    pub decode_balance: Option<f64>,
}

/// How many runs of a case are timed.
#[derive(Clone, Copy)]
pub struct Repeats {
    pub count: usize,
    pub is_profiled: bool,
    /// Called before each step. If it returns true, the case ends with an error.
    pub give_up: fn() -> bool,
}

/// The times of one run, in milliseconds.
struct Run {
    prefill: PhaseRun,
    decode: PhaseRun,
    first_tokens: Vec<f64>,
    steps: Vec<f64>,
    tally: Option<Tally>,
}

/// What one phase of one run took.
struct PhaseRun {
    ms: f64,
    sampling_ms: f64,
    cost: Cost,
    breakdown: Breakdown,
}

impl Case {
    /// One run to warm up, and then `repeats` that count.
    pub fn measure(
        &self,
        session: impl FnOnce(EngineOptions) -> Session,
        options: EngineOptions,
        plans: &[Arc<Plan>],
        Repeats { count: repeats, is_profiled, give_up }: Repeats,
    ) -> Result<Measurement> {
        let clock = Arc::clone(&options.clock);
        let options = options.with_room_for(self.batch * self.beams);
        let mut session = session(EngineOptions {
            prefix_cache: false,
            keep_cache: self.kv_cache,
            prefill_first: true,
            step_tokens: if self.kv_cache { options.step_tokens } else { usize::MAX },
            ..options
        });
        let now = || clock().as_nanos() as f64 / 1e6;
        engine_of(&mut session).meter().set_profiling(is_profiled);
        // Counting a step slows it down, so it is done in the run that warms up.
        let run = |index| self.time(&mut session, plans, &now, give_up, is_profiled && index == 0);
        let runs = (0..=repeats).map(run).collect::<Result<Vec<_>>>();
        let engine = engine_of(&mut session);
        engine.meter().set_profiling(false);
        let runs = runs?;
        let tally = runs[0].tally;
        let runs = &runs[1..];

        let each = |figure: &dyn Fn(&Run) -> f64| runs.iter().map(figure).collect::<Vec<_>>();
        let ratio = |a: f64, b: f64| if b > 0.0 { a / b } else { 0.0 };
        let prefill = each(&|run| ratio((self.batch * self.prompt_tokens) as f64 * 1e3, run.prefill.ms));
        let decode = each(&|run| ratio((self.batch * self.decode_steps) as f64 * 1e3, run.decode.ms));
        Ok(Measurement {
            repeats,
            prefill_tokens_per_s: median(&prefill),
            decode_tokens_per_s: median(&decode),
            prefill_spread: spread(&prefill),
            decode_spread: spread(&decode),
            ttft_ms: Percentiles::of(runs.iter().flat_map(|run| &run.first_tokens)),
            inter_token_ms: Percentiles::of(runs.iter().flat_map(|run| &run.steps)),
            sampling_ms: median(&each(&|run| ratio(run.decode.sampling_ms, self.decode_steps as f64))),
            sampling_share: median(&each(&|run| ratio(run.decode.sampling_ms, run.decode.ms))),
            costs: [
                (runs[0].prefill.cost, median(&each(&|run| run.prefill.ms)) / 1e3),
                (runs[0].decode.cost, median(&each(&|run| run.decode.ms)) / 1e3),
            ],
            profiled: is_profiled.then(|| {
                let prefill = Breakdown::median(runs.iter().map(|run| &run.prefill.breakdown));
                let decode = Breakdown::median(runs.iter().map(|run| &run.decode.breakdown));
                let threads = engine.cpu().pool.threads();
                Profiled {
                    profile: Profile { prefill, decode },
                    parallel_calls: tally.map(|tally| tally.parallel_calls),
                    decode_balance: tally
                        .map(|tally| ratio(tally.bytes as f64, (threads * tally.busiest_bytes) as f64)),
                }
            }),
        })
    }

    fn time(
        &self,
        session: &mut Session,
        plans: &[Arc<Plan>],
        now: &dyn Fn() -> f64,
        give_up: fn() -> bool,
        is_counted: bool,
    ) -> Result<Run> {
        let mut first_tokens = Vec::new();
        let mut step = |session: &mut Session| -> Result<()> {
            if give_up() {
                fail!(Io, "the benchmark was interrupted");
            }
            for (_, event) in session.step()? {
                match event {
                    Event::Finished(completion) => first_tokens.push(completion.timings.prefill_ms),
                    Event::Failed(why) => return Err(why),
                    _ => {}
                }
            }
            Ok(())
        };
        let submitted = now();
        for plan in plans {
            session.submit_prepared(&prepared_of(Arc::clone(plan), Plugins::default())?)?;
        }
        let filling = now();
        engine_of(session).pause_at(self.depth);
        while !engine_of(session).is_paused() {
            step(session)?;
        }
        engine_of(session).pause_at(usize::MAX);
        let untimed = now() - filling;

        let phase = PhaseStart::of(engine_of(session));
        while engine_of(session).is_prefilling() {
            step(session)?;
        }
        let mut last = now();
        let prefill = phase.finish(engine_of(session), last - submitted - untimed, 1);

        let phase = PhaseStart::of(engine_of(session));
        let mut steps = Vec::new();
        let mut tally = None;
        while session.active_requests() > 0 {
            if is_counted && steps.len() == self.decode_steps / 2 {
                let (outcome, counted) = Arc::clone(engine_of(session).cpu()).pool.count(|| step(session));
                outcome?;
                tally = Some(counted);
            } else {
                step(session)?;
            }
            let previous = std::mem::replace(&mut last, now());
            steps.push(last - previous);
        }
        let decode = phase.finish(engine_of(session), steps.iter().sum(), steps.len());
        first_tokens.iter_mut().for_each(|time| *time -= untimed);
        Ok(Run { prefill, decode, first_tokens, steps, tally })
    }
}

/// The engine's counters when a phase began.
struct PhaseStart {
    cost: Cost,
    sampling: Duration,
}

impl PhaseStart {
    fn of(engine: &Engine) -> Self {
        engine.meter().take_usages();
        Self { cost: engine.meter().total(), sampling: engine.sampling_time() }
    }

    fn finish(self, engine: &Engine, ms: f64, passes: usize) -> PhaseRun {
        let sampling_ms = (engine.sampling_time() - self.sampling).as_secs_f64() * 1e3;
        let cost = engine.meter().total() - self.cost;
        let breakdown = Breakdown::new(engine.meter().take_usages(), sampling_ms, ms, passes);
        PhaseRun { ms, sampling_ms, cost, breakdown }
    }
}
