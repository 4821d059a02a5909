//! Times prefill and decode through the real engine.

mod baseline;
mod limits;
mod machine;
mod plot;
mod statistics;
mod summary;

use std::sync::Arc;

pub use baseline::{Baseline, Change};
pub use limits::{Achieved, Limits};
pub use machine::{Machine, peak_memory_mb, reset_peak_memory};
pub use plot::plot;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};
pub use statistics::Percentiles;
use statistics::{median, spread};
pub use summary::{Figures, Phase, Summary};

use crate::api::runtime::Runtime;
use crate::backend::Effort;
use crate::backend::cpu::STEPS_BEFORE_BUILDING;
use crate::decode::{Draft, Language, Plan, Plugins, Settings};
use crate::encoding::byte_size;
use crate::engine::{Engine, EngineOptions, Event};
use crate::error::{Result, fail};
use crate::kv::{BLOCK_TOKENS, blocks_for};

/// One workload.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub prompt_tokens: usize,
    pub decode_steps: usize,
    pub batch: usize,
    pub beams: usize,
    pub kv_cache: bool,
}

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

/// One line of output.
#[derive(Debug, Clone, Serialize)]
pub struct Outcome {
    pub model: String,
    pub weights: &'static str,
    pub device: &'static str,
    pub threads: usize,
    #[serde(flatten)]
    pub case: Case,
    pub settings: Settings,
    #[serde(flatten)]
    pub measurement: Measurement,
    pub prefill_achieved: Achieved,
    pub decode_achieved: Achieved,
    pub limits: Limits,
    pub load_ms: f64,
    pub peak_memory_mb: Option<f64>,
    pub machine: Machine,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Change>,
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
    pub fn run(&self, runtime: &Runtime, settings: &Settings, repeats: Repeats, limits: Limits) -> Result<Outcome> {
        let plans = self.plans(&runtime.language, settings)?;
        let engine = |options| Engine::new(&runtime.network, &runtime.cpu, options);
        // The head's shortcut is built once, after some steps, and that must not fall into a timed run.
        let step = Self { prompt_tokens: 1, decode_steps: 0, batch: 1, ..*self };
        let warm_up = Repeats { count: STEPS_BEFORE_BUILDING, ..repeats };
        step.measure(engine, runtime.engine_options(), &step.plans(&runtime.language, settings)?, warm_up)?;

        let measurement = self.measure(engine, runtime.engine_options(), &plans, repeats)?;
        let [prefill_achieved, decode_achieved] =
            measurement.efforts.map(|(effort, time)| limits.compare(effort, time));
        Ok(Outcome {
            model: runtime.checkpoint.name.clone(),
            weights: runtime.width.name(),
            device: runtime.device_name(),
            threads: runtime.cpu.pool.threads(),
            case: *self,
            settings: plans[0].settings.clone(),
            measurement,
            prefill_achieved,
            decode_achieved,
            limits,
            load_ms: runtime.load_time.as_secs_f64() * 1e3,
            peak_memory_mb: peak_memory_mb(),
            machine: Machine::detect(runtime),
            baseline: None,
        })
    }

    /// Refuses a case that cannot run, or whose sequences would have to wait for room in the cache.
    pub fn check(&self, runtime: &Runtime, settings: &Settings) -> Result<()> {
        self.plans(&runtime.language, settings)?;
        let shared = if self.kv_cache { self.prompt_tokens / BLOCK_TOKENS } else { 0 };
        let own = blocks_for(self.prompt_tokens + self.decode_steps) - shared + 1;
        let blocks = self.batch * (shared + self.beams * own);
        let need = blocks * BLOCK_TOKENS * runtime.network.shape().attention.cache_bytes_per_token();
        if need > runtime.cache_bytes {
            let [need, budget] = [need, runtime.cache_bytes].map(|bytes| byte_size(bytes as u64));
            fail!(Memory, "a case needs {need} of KV cache, but the budget is {budget}; raise `cache_size`");
        }
        Ok(())
    }

    /// Seeded random prompts. Decoding is greedy unless `settings` has a sampling or penalty option.
    pub fn plans(&self, language: &Arc<Language>, settings: &Settings) -> Result<Vec<Arc<Plan>>> {
        let &Self { prompt_tokens, decode_steps, .. } = self;
        if prompt_tokens + decode_steps > language.context {
            fail!(
                Settings,
                "{prompt_tokens} prompt tokens and {decode_steps} steps do not fit the context of {}; \
                 lower `prompt_tokens` or `decode_steps`",
                language.context
            );
        }
        let Settings { temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, .. } =
            *settings;
        let shaping = [temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty];
        let mut settings = Settings { max_tokens: Some(decode_steps + 1), ignore_eos: Some(true), ..settings.clone() };
        if shaping.iter().all(Option::is_none) && settings.top_k.is_none() {
            (settings.temperature, settings.repetition_penalty) = (Some(0.0), Some(1.0));
        }
        settings.seed.get_or_insert(0);
        (settings.beams, settings.draft) = (Some(self.beams), Some(Draft::Off));
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let mut prompt =
            || (0..prompt_tokens).map(|_| random.random_range(0..language.vocabulary.size() as u32)).collect();
        (0..self.batch).map(|_| Plan::new(language, prompt(), &[&settings])).collect()
    }

    /// One run to warm up, and then `repeats` that count.
    pub fn measure(
        &self,
        engine: impl FnOnce(EngineOptions) -> Engine,
        options: EngineOptions,
        plans: &[Arc<Plan>],
        Repeats { count: repeats, give_up }: Repeats,
    ) -> Result<Measurement> {
        let (clock, sequences) = (Arc::clone(&options.clock), self.batch * self.beams);
        let mut engine = engine(EngineOptions {
            prefix_cache: false,
            keep_cache: self.kv_cache,
            prefill_first: true,
            step_tokens: if self.kv_cache { options.step_tokens.max(sequences) } else { usize::MAX },
            step_logits: options.step_logits.max(sequences),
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
