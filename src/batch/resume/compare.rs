//! Whether a stored line is the result of a given row.

use serde::Deserialize;
use serde_json::Value;

use super::Stored;
use super::corrections::{Correction, explains_failure};
use super::differences::differences;
use crate::batch::Batch;
use crate::batch::fields::RowRequest;
use crate::error::fault;
use crate::record::{Numerics, earlier, json_line};
use crate::rows::options::prefixed_option;
use crate::rows::{Cell, MESSAGES, Row, Rules, key};
use crate::{Event, Prepared, Prompt, Result, Timings};

pub enum Verdict {
    /// The line stays. If this release would write another line, the correction says why.
    Kept(Option<Correction>),
    /// The reason follows the words "its line N".
    Refused(String),
}

impl Batch<'_> {
    /// With `run_again`, a result's output is compared as well as what it was made from.
    pub(super) fn judge(&self, stored: &Stored, mut row: Row, rules: Rules, run_again: bool) -> Result<Verdict> {
        let (id, line) = (row.take_id(), row.line);
        let extra = stored.get("extra").and_then(Value::as_object);
        let passed_an_option =
            extra.is_some_and(|extra| extra.keys().any(|name| prefixed_option(&key(name)).is_some()));
        let request = self.read_row(&id, row, rules, !passed_an_option);
        match (stored.get("error"), request) {
            (Some(error), request) => {
                self.judge_failure(stored, error.as_str().unwrap_or_default(), &id, line, request)
            }
            (None, Ok(request)) => Ok(match self.judge_result(stored, &id, line, request, run_again)? {
                Verdict::Kept(None) if passed_an_option => Verdict::Kept(Some(Correction::Reading)),
                verdict => verdict,
            }),
            (None, Err(why)) => Ok(now_fails(line, &why.to_string())),
        }
    }

    fn judge_result(&self, stored: &Stored, id: &Cell, line: u64, row: RowRequest, run_again: bool) -> Result<Verdict> {
        // The settings do not depend on the prompt, so they can be compared even if it no longer fits or renders.
        let placeholder =
            if stored.contains_key(MESSAGES) { Prompt::ChatTokens(vec![0]) } else { Prompt::Tokens(vec![0]) };
        let prepared = match self.prepare(placeholder, &row) {
            Ok(prepared) => prepared,
            Err(why) => return Ok(now_fails(line, &why.to_string())),
        };
        let earlier_settings = earlier::first_release_settings(self.model, &[&row.settings, &self.defaults], &prepared)
            .and_then(|settings| json_line(&settings).parse::<Value>().ok())
            .filter(|earlier| self.labels.is_none() && stored.get("settings") == Some(earlier));
        let expected = self.result_line(&id.json(), &row, None, &prepared.without_choices(Timings::default()));
        let mut expected: Stored = serde_json::from_str(&expected).map_err(|_| {
            fault!(Input, "line {line} of the input is nested too deeply to be compared with its result")
        })?;
        if let Some(labels) = &self.labels {
            expected.insert("labels".into(), labels.names().iter().map(|name| (name.as_str(), 0)).collect());
        }
        if let Some(checkpoint) = stored.get("checkpoint").and_then(Value::as_str)
            && earlier::is_same_checkpoint(self.model, checkpoint)?
        {
            expected.insert("checkpoint".into(), checkpoint.into());
        }
        if let Some(device) = stored.get("device").and_then(Value::as_str)
            && earlier::is_same_device(self.model, device)
        {
            expected.insert("device".into(), device.into());
        }
        let has_earlier_defaults = earlier_settings.is_some();
        expected.extend(earlier_settings.map(|settings| ("settings".into(), settings)));
        let has_earlier_arithmetic = self.has_earlier_arithmetic(stored);
        if has_earlier_arithmetic {
            for field in ["kv", "arithmetic"] {
                expected.remove(field);
                expected.extend(stored.get(field).map(|value| (field.to_owned(), value.clone())));
            }
        }
        if let Some(differences) = differences(stored, &expected, line, self.roles.template.is_some()) {
            return Ok(Verdict::Refused(differences));
        }
        if has_earlier_defaults {
            return Ok(Verdict::Kept(Some(Correction::Defaults)));
        }

        // The row, the model and the settings are the same, so any other difference comes from a correction.
        let Ok(request) = self.runnable(&row) else { return Ok(Verdict::Kept(Some(Correction::NowFails))) };
        let count = |field: &str| stored.get(field).and_then(Value::as_u64).unwrap_or(0) as usize;
        if (count("prompt_tokens"), count("truncated_tokens")) != (request.prompt().len(), request.truncated_tokens()) {
            return Ok(Verdict::Kept(Some(Correction::Tokens)));
        }
        // A row that does not fit today's cache cannot be checked.
        let can_repeat = run_again && earlier::is_repeatable(self.model) && !has_earlier_arithmetic;
        let again = can_repeat.then(|| self.run_alone(&request).ok()).flatten();
        Ok(Verdict::Kept(again.filter(|choices| choices.as_ref() != stored.get("choices")).map(|_| Correction::Output)))
    }

    /// Whether this is a result that an earlier release computed with another form of `q8` or `q4`.
    pub(super) fn has_earlier_arithmetic(&self, stored: &Stored) -> bool {
        let now = self.provenance.numerics;
        stored.contains_key("choices")
            && Numerics::deserialize(stored).is_ok_and(|then| then != now && now.can_follow(then))
    }

    fn judge_failure(
        &self,
        stored: &Stored,
        error: &str,
        id: &Cell,
        line: u64,
        row: Result<RowRequest>,
    ) -> Result<Verdict> {
        let failure = Stored::from_iter([("id".into(), id.value()), ("line".into(), line.into())]);
        if let Some(differences) = differences(stored, &failure, line, false) {
            return Ok(Verdict::Refused(differences));
        }
        let Some(row) = row.ok().filter(|_| !self.retries_failures) else { return Ok(Verdict::Kept(None)) };
        let Ok(request) = self.runnable(&row) else { return Ok(Verdict::Kept(None)) };
        // Some rows fail only while decoding, and only running them again can tell.
        Ok(match self.run_alone(&request)? {
            None => Verdict::Kept(None),
            Some(_) if explains_failure(error, self.model, &row, &request) => Verdict::Kept(Some(Correction::NowWorks)),
            Some(_) => Verdict::Refused(format!(
                "is an error, but line {line} of the input now works (`retry_failed` runs it again)"
            )),
        })
    }

    /// The row's request, unless it would be refused.
    fn runnable(&self, row: &RowRequest) -> Result<Prepared> {
        let request = self.prepare(row.prompt.clone(), row)?;
        request.compile().map(|()| request)
    }

    /// The row's choices as they would read back from a result, or `None` if the row fails.
    fn run_alone(&self, request: &Prepared) -> Result<Option<Value>> {
        let mut session = self.model.session();
        session.submit_prepared(request)?;
        while let Some((_, event)) = session.next_event()? {
            if let Event::Finished(completion) = event {
                return Ok(json_line(&completion.choices).parse().ok());
            }
        }
        Ok(None)
    }
}

fn now_fails(line: u64, why: &str) -> Verdict {
    let flag = if why.starts_with("the row has no ") { "; check `prompt_field` and `template`" } else { "" };
    Verdict::Refused(format!("is a result, but line {line} of the input now fails ({why}{flag})"))
}
