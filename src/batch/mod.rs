//! A file of prompts to a file of results, with the same bytes however the run is scheduled, split or resumed.

mod fields;
mod output;
mod resume;
mod shard;

pub use fields::FieldNames;
use fields::RowRequest;
pub use output::{Existing, OutputFile, refuse_stdout_onto};
pub use resume::Resumed;
use ring::digest::{SHA256, digest};
use serde::Serialize;
use serde_json::value::RawValue;
pub use shard::Shard;

use crate::record::{Provenance, Record, json_line};
use crate::rows::pipeline::{Work, bad_row};
use crate::rows::{Cell, Extra, Row, Rules};
use crate::{Completion, Event, Model, Prepared, Prompt, Request, RequestId, Result, Session, Settings};

pub struct Batch<'a> {
    model: &'a Model,
    provenance: Provenance,
    /// The flags, which rows override.
    defaults: Settings,
    prompt_field: String,
    shard: Shard,
    /// Sees each row before it is taken apart.
    pub on_row: Box<dyn FnMut(&Row) + 'a>,
    /// May turn a row's text into a conversation.
    pub apply_chat_flags: Box<dyn Fn(Prompt) -> Prompt + 'a>,
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    record: Record<'a>,
    #[serde(skip_serializing_if = "Extra::is_empty")]
    extra: &'a Extra,
}

/// The first 53 bits of the SHA-256 of "SEED:ID". Stored results depend on it.
pub fn row_seed(run_seed: u64, id: &str) -> u64 {
    let digest = digest(&SHA256, format!("{run_seed}:{id}").as_bytes());
    digest.as_ref().iter().take(size_of::<u64>()).fold(0, |bits, &byte| bits << 8 | u64::from(byte)) >> 11
}

impl<'a> Batch<'a> {
    pub fn new(model: &'a Model, defaults: Settings, prompt_field: &str, shard: Shard) -> Result<Self> {
        Ok(Self {
            model,
            provenance: Provenance::of(model)?,
            defaults,
            prompt_field: prompt_field.to_owned(),
            shard,
            on_row: Box::new(|_| ()),
            apply_chat_flags: Box::new(|prompt| prompt),
        })
    }

    /// What a row asks for, with its seed and with `chat` applied.
    fn read_row(&self, id: &Cell, row: Row, rules: Rules, reads_prefix: bool) -> Result<RowRequest> {
        let mut request = RowRequest::new(row, &self.prompt_field, rules, reads_prefix).map_err(bad_row)?;
        request.settings.seed.get_or_insert_with(|| row_seed(self.defaults.seed.unwrap_or(0), &id.text()));
        Ok(RowRequest { prompt: (self.apply_chat_flags)(request.prompt), ..request })
    }

    fn prepare(&self, prompt: Prompt, settings: &Settings) -> Result<Prepared> {
        let request = Request::from(prompt).settings(settings.clone()).defaults(self.defaults.clone());
        self.model.prepare(request.independent_of_cache_size())
    }

    fn result_line(&self, id: &RawValue, row: &RowRequest, completion: &Completion) -> String {
        let record = Record { id, provenance: &self.provenance, prompt: &row.prompt, completion };
        json_line(&Line { record, extra: &row.extra })
    }
}

impl Work for Batch<'_> {
    type Job = RowRequest;

    fn wants(&self, row: &Row) -> bool {
        self.shard.holds(row.number)
    }

    fn start(&mut self, session: &mut Session, id: &Cell, row: Row) -> Result<(RowRequest, RequestId)> {
        (self.on_row)(&row);
        let row = self.read_row(id, row, Rules::Current, true)?;
        let request = session.submit_prepared(&self.prepare(row.prompt.clone(), &row.settings)?)?;
        Ok((row, request))
    }

    fn line(&self, id: &RawValue, row: RowRequest, last: Event) -> String {
        let Event::Finished(completion) = last else { unreachable!("a request to generate ends with its completion") };
        self.result_line(id, &row, &completion)
    }
}
