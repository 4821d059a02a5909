//! Times prefill and decode through the real engine.

mod baseline;
mod limits;
mod machine;
mod plot;
mod profile;
mod statistics;
mod summary;
mod sweep;
mod timing;

use std::sync::Arc;

pub use baseline::{Baseline, Change};
pub use limits::{Achieved, Limits};
pub use machine::{Machine, peak_memory_mb, reset_peak_memory};
pub use plot::plot;
pub use profile::{Breakdown, PartFigures, Profile};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};
pub use statistics::Percentiles;
pub use summary::{Figures, Phase, Summary};
pub use sweep::{Curve, Point, Sweep};
pub use timing::{Measurement, Repeats};

use crate::api::Model;
use crate::api::inside::{runtime_of, session_on};
use crate::backend::cpu::STEPS_BEFORE_BUILDING;
use crate::decode::{Draft, Language, Plan, Settings};
use crate::engine::EngineOptions;
use crate::error::{Result, byte_size, fail};
use crate::kv::{BLOCK_TOKENS, Footprint};
use crate::record::Numerics;
use crate::runtime::processor::Processor;

/// The options under which a case stays greedy. Any other one is a sampling or penalty option.
const STAY_GREEDY: [&str; 8] =
    ["seed", "beams", "length_penalty", "logprobs", "logit_bias", "ban", "no_repeat_ngram", "repetition_window"];

/// One workload.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Case {
    /// Tokens that are in the cache before the prompt, and are not timed.
    #[serde(default)]
    pub depth: usize,
    pub prompt_tokens: usize,
    pub decode_steps: usize,
    pub batch: usize,
    pub beams: usize,
    pub kv_cache: bool,
}

/// One line of output.
#[derive(Debug, Clone, Serialize)]
pub struct Outcome {
    pub model: String,
    pub weights: &'static str,
    pub device: &'static str,
    #[serde(flatten)]
    pub numerics: Numerics,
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

impl Case {
    pub fn run(&self, model: &Model, settings: &Settings, repeats: Repeats, limits: Limits) -> Result<Outcome> {
        let runtime = runtime_of(model);
        let plans = self.plans(&runtime.language, settings)?;
        let session = |options| session_on(model, &runtime.language, runtime.engine_with(options), self.batch);
        // The head's shortcut is built once, after some steps, and that must not fall into a timed run.
        let step = Self { depth: 0, prompt_tokens: 1, decode_steps: 0, batch: 1, ..*self };
        let warm_up = Repeats { count: STEPS_BEFORE_BUILDING, ..repeats };
        step.measure(session, EngineOptions::default(), &step.plans(&runtime.language, settings)?, warm_up)?;

        let mut measurement = self.measure(session, EngineOptions::default(), &plans, repeats)?;
        if let Some(profiled) = measurement.profiled.as_mut().filter(|_| !matches!(runtime.processor, Processor::Cpu)) {
            // Our threads only choose the tokens there, so their counts say nothing of the model.
            profiled.parallel_calls = None;
            profiled.decode_balance = None;
        }
        let [prefill_achieved, decode_achieved] = measurement.costs.map(|(cost, time)| limits.compare(cost, time));
        Ok(Outcome {
            model: runtime.checkpoint.name.clone(),
            weights: runtime.weights.name,
            device: runtime.processor.name(),
            numerics: Numerics::of(runtime),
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
    pub fn check(&self, model: &Model, settings: &Settings) -> Result<()> {
        let runtime = runtime_of(model);
        self.plans(&runtime.language, settings)?;
        // A beam that forks takes one more block for a moment, for its copy.
        let shared_tokens = self.depth + self.prompt_tokens;
        let tokens = shared_tokens + self.decode_steps + BLOCK_TOKENS;
        let each = Footprint { sequences: self.beams, tokens, shared_tokens }.sharing(self.kv_cache);
        let cache = &runtime.network.shape().cache;
        let need = self.batch * each.blocks(&cache.groups) * cache.bytes_per_block();
        if need > runtime.cache_bytes {
            let [need, budget] = [need, runtime.cache_bytes].map(byte_size);
            fail!(Memory, "a case needs {need} of KV cache, but the budget is {budget}; raise `cache_size`");
        }
        Ok(())
    }

    /// Seeded random prompts. Decoding is greedy unless `settings` has a sampling or penalty option.
    pub fn plans(&self, language: &Arc<Language>, settings: &Settings) -> Result<Vec<Arc<Plan>>> {
        let &Self { depth, prompt_tokens, decode_steps, .. } = self;
        if depth + prompt_tokens + decode_steps > language.context {
            let (cached, flag) =
                if depth > 0 { (format!("a depth of {depth}, "), "`depth`, ") } else { Default::default() };
            fail!(
                Settings,
                "{cached}{prompt_tokens} prompt tokens and {decode_steps} steps do not fit the context of {}; \
                 lower {flag}`prompt_tokens` or `decode_steps`",
                language.context
            );
        }
        let has_sampler = settings.given_options().any(|option| !STAY_GREEDY.contains(&option));
        let mut settings = Settings { max_tokens: Some(decode_steps + 1), ignore_eos: Some(true), ..settings.clone() };
        if !has_sampler {
            (settings.temperature, settings.repetition_penalty) = (Some(0.0), Some(1.0));
        }
        settings.seed.get_or_insert(0);
        (settings.beams, settings.draft) = (Some(self.beams), Some(Draft::Off));
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let mut prompt =
            || (0..depth + prompt_tokens).map(|_| random.random_range(0..language.vocabulary.size() as u32)).collect();
        (0..self.batch).map(|_| Plan::new(language, prompt(), &[&settings])).collect()
    }
}
