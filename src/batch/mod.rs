//! A file of prompts to a file of results, with the same bytes however the run is scheduled, split or resumed.

mod fields;
mod findings;
mod output;
mod result_line;
mod resume;
mod shard;
mod survey;
mod table;
mod template;

pub use fields::FieldRoles;
use fields::RowRequest;
use findings::Findings;
pub use output::{Existing, OutputFile, refuse_stdout_onto};
use result_line::ResultLine;
pub use resume::Resumed;
use ring::digest::{SHA256, digest};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};
pub use shard::Shard;
pub use survey::Survey;
pub use table::{Table, TableOptions, is_formula};
pub use template::RowTemplate;

use crate::openai::request::without_thinking;
use crate::openai::{Endpoint, batch_file};
use crate::record::{Provenance, Record, json_line};
use crate::rows::pipeline::{Work, bad_row};
use crate::rows::{Cell, Extra, Row, Rules};
use crate::{Completion, Event, Labels, Model, Prepared, Prompt, Request, RequestId, Result, Session, Settings};

pub struct Batch<'a> {
    model: &'a Model,
    provenance: Provenance,
    /// The settings from the flags. A row's own settings override them.
    defaults: Settings,
    roles: &'a FieldRoles,
    shard: Shard,
    /// If set, each row chooses among these.
    pub labels: Option<Labels>,
    /// Whether stored failures are run again. Their rows may then have been edited since.
    pub retries_failures: bool,
    /// Called with each row before its prompt and options are read.
    pub on_row: Box<dyn FnMut(&Row) + 'a>,
    /// May turn a row's text into a conversation.
    pub apply_chat_flags: Box<dyn Fn(Prompt) -> Prompt + 'a>,
    pub findings: Findings,
    pub table: Option<Table>,
}

/// A row that has been submitted.
pub struct Job {
    row: RowRequest,
    /// Kept only for a row in OpenAI's form, whose response is made from it. It may hold a large compiled grammar.
    request: Option<Prepared>,
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    record: Record<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    custom_id: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    response: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Extra::is_empty")]
    extra: &'a Extra,
}

/// Refuses labels that no model could run with these settings. Gives the options that labels leave without an effect.
pub fn check_labels(names: &[String], settings: &Settings) -> Result<Vec<&'static str>> {
    Labels::check(names, settings)?;
    Ok(settings
        .without_chat_options()
        .given_options()
        .filter(|option| !["truncate", "seed"].contains(option))
        .collect())
}

/// The first 53 bits of the SHA-256 of "SEED:ID". Stored results depend on it.
pub fn row_seed(run_seed: u64, id: &str) -> u64 {
    let digest = digest(&SHA256, format!("{run_seed}:{id}").as_bytes());
    digest.as_ref().iter().take(size_of::<u64>()).fold(0, |bits, &byte| bits << 8 | u64::from(byte)) >> 11
}

impl<'a> Batch<'a> {
    pub fn new(model: &'a Model, defaults: Settings, roles: &'a FieldRoles, shard: Shard) -> Result<Self> {
        Ok(Self {
            model,
            provenance: Provenance::of(model)?,
            defaults,
            roles,
            shard,
            labels: None,
            retries_failures: false,
            on_row: Box::new(|_| ()),
            apply_chat_flags: Box::new(|prompt| prompt),
            findings: Findings::default(),
            table: None,
        })
    }

    /// Reads a row and gives it its seed. The chat flags apply to any row but one for OpenAI's `/v1/completions`.
    fn read_row(&self, id: &Cell, row: Row, rules: Rules, reads_prefix: bool) -> Result<RowRequest> {
        let mut request = self.roles.read(id, row, rules, reads_prefix).map_err(bad_row)?;
        request.settings.seed.get_or_insert_with(|| row_seed(self.defaults.seed.unwrap_or(0), &id.text()));
        if request.openai.as_ref().is_none_or(|openai| openai.endpoint == Endpoint::Chat) {
            request.prompt = (self.apply_chat_flags)(request.prompt);
        }
        Ok(request)
    }

    /// The row's request, with this prompt.
    fn prepare(&self, prompt: Prompt, row: &RowRequest) -> Result<Prepared> {
        let mut request = Request::from(prompt).settings(row.settings.clone()).defaults(self.defaults.clone());
        if let Some(labels) = &self.labels {
            request = request.labels(labels);
        }
        if row.openai.as_ref().is_some_and(|openai| openai.is_thinking_off) {
            request = without_thinking(request);
        }
        self.model.prepare(request.independent_of_cache_size())
    }

    fn result_line(
        &self,
        id: &RawValue,
        row: &RowRequest,
        request: Option<&Prepared>,
        completion: &Completion,
    ) -> String {
        let record = Record { id, provenance: &self.provenance, prompt: &row.prompt, completion };
        let response = row.openai.as_ref().zip(request).map(|(openai, request)| {
            let (fingerprint, custom_id) = (self.provenance.fingerprint(), openai.custom_id.text());
            batch_file::response(self.model, &fingerprint, &custom_id, openai.endpoint, request, completion)
        });
        let custom_id = row.openai.as_ref().map(|openai| openai.custom_id.json());
        json_line(&Line { record, custom_id, response, extra: &row.extra })
    }
}

impl Work for Batch<'_> {
    type Job = Job;

    fn wants(&self, row: &Row) -> bool {
        self.shard.holds(row.number)
    }

    fn start(&mut self, session: &mut Session, id: &Cell, row: Row) -> Result<(Job, RequestId)> {
        (self.on_row)(&row);
        let row = self.read_row(id, row, Rules::Current, true)?;
        let request = self.prepare(row.prompt.clone(), &row)?;
        let submitted = session.submit_prepared(&request)?;
        Ok((Job { request: row.openai.is_some().then_some(request), row }, submitted))
    }

    fn line(&self, id: &RawValue, job: Job, last: Event) -> String {
        let Event::Finished(completion) = last else { unreachable!("a request to generate ends with its completion") };
        self.result_line(id, &job.row, job.request.as_ref(), &completion)
    }

    fn failure_fields(&self, row: &Row, why: &str) -> Map<String, Value> {
        let Some(custom_id) = row.get("custom_id").filter(|_| self.roles.is_openai(row)) else { return Map::new() };
        Map::from_iter([("custom_id".into(), custom_id.value()), ("response".into(), batch_file::failure(why))])
    }

    fn written(&mut self, row: &Row, line: &str) -> Result<()> {
        let result = ResultLine::of(line);
        self.findings.add(&result);
        self.table.as_mut().map_or(Ok(()), |table| table.push(row, line, &result))
    }

    fn summary(&self) -> String {
        if self.labels.is_some() { String::new() } else { format!(", cut off {}", self.findings.cut_off()) }
    }
}
