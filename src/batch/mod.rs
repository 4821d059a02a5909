//! A file of prompts to a file of results, with the same bytes however the run is scheduled, split or resumed.

mod fields;
mod output;
mod resume;
mod shard;

use std::sync::Arc;

pub use fields::FieldNames;
use fields::Sorted;
pub use output::{Existing, OutputFile, refuse_stdout_onto};
pub use resume::Resumed;
use ring::digest::{SHA256, digest};
use serde::Serialize;
use serde_json::value::RawValue;
pub use shard::Shard;

use crate::api::pipeline::{Work, json_line};
use crate::api::record::{Provenance, Record};
use crate::api::runtime::Runtime;
use crate::api::{Completion, Prompt};
use crate::decode::{Constraint, Plan, Plugins, Settings, Strategy};
use crate::engine::Done;
use crate::error::Result;
use crate::kv::Budget;
use crate::rows::{Cell, Extra, Row, Rules};

pub struct Batch<'a> {
    runtime: &'a Runtime,
    provenance: Provenance,
    /// The flags, which rows override.
    defaults: Settings,
    prompt_field: String,
    shard: Shard,
    /// Sees each row before it is taken apart.
    pub on_row: Box<dyn FnMut(&Row) + 'a>,
    /// May turn a row's text into a conversation.
    pub dress: Box<dyn Fn(Prompt) -> Prompt + 'a>,
}

pub struct Job {
    prompt: Prompt,
    plan: Arc<Plan>,
    extra: Extra,
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    record: Record<'a>,
    #[serde(skip_serializing_if = "Extra::is_empty")]
    extra: Extra,
}

/// The first 53 bits of the SHA-256 of "SEED:ID". Stored results depend on it.
pub fn row_seed(run_seed: u64, id: &str) -> u64 {
    let digest = digest(&SHA256, format!("{run_seed}:{id}").as_bytes());
    digest.as_ref().iter().take(size_of::<u64>()).fold(0, |bits, &byte| bits << 8 | u64::from(byte)) >> 11
}

impl<'a> Batch<'a> {
    pub fn new(runtime: &'a Runtime, defaults: Settings, prompt_field: &str, shard: Shard) -> Result<Self> {
        runtime.language.check_token_ids(&defaults)?;
        Constraint::new(&runtime.language, &defaults, &Arc::default())?;
        let (provenance, prompt_field) = (runtime.provenance()?, prompt_field.to_owned());
        Ok(Self {
            runtime,
            provenance,
            defaults,
            prompt_field,
            shard,
            on_row: Box::new(|_| ()),
            dress: Box::new(|prompt| prompt),
        })
    }

    /// What a row asks for, with its seed and with `chat` applied.
    fn request(&self, id: &Cell, row: Row, rules: Rules) -> Result<Sorted, String> {
        let Sorted { prompt, mut settings, extra } = Sorted::new(row, &self.prompt_field, rules)?;
        settings.seed.get_or_insert_with(|| row_seed(self.defaults.seed.unwrap_or(0), &id.text()));
        Ok(Sorted { prompt: (self.dress)(prompt), settings, extra })
    }

    fn plan(&self, request: &Sorted) -> Result<(Arc<Plan>, Box<dyn Strategy>)> {
        // A reply is not limited to what the cache holds, or the result would depend on the cache's budget.
        let plan =
            self.runtime.plan_within(&request.prompt, &[&request.settings, &self.defaults], Budget::UNLIMITED)?;
        let strategy = plan.strategy(Plugins::default())?;
        Ok((plan, strategy))
    }
}

impl Work for Batch<'_> {
    type Job = Job;

    fn wants(&self, row: &Row) -> bool {
        self.shard.holds(row.number)
    }

    fn start(&mut self, id: &Cell, row: Row) -> Result<(Job, Box<dyn Strategy>), String> {
        (self.on_row)(&row);
        let request = self.request(id, row, Rules::Current)?;
        let (plan, strategy) = self.plan(&request).map_err(|why| why.to_string())?;
        Ok((Job { prompt: request.prompt, plan, extra: request.extra }, strategy))
    }

    fn finish(&self, id: &RawValue, Done { job, outcome, .. }: Done<Job>) -> Result<String> {
        let (choices, timings) = outcome?;
        let completion = &Completion::new(&job.plan, choices, timings);
        let record = Record { id, provenance: &self.provenance, prompt: &job.prompt, completion };
        Ok(json_line(&Line { record, extra: job.extra }))
    }
}
