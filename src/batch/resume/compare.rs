//! Whether a stored line is the result of a given row.

use serde::Deserialize;
use serde_json::Value;

use super::Stored;
use super::corrections::{Correction, explains_failure};
use super::differences::differences;
use crate::api::pipeline::{Work, json_line};
use crate::api::record::Numerics;
use crate::batch::fields::Sorted;
use crate::batch::{Batch, Job};
use crate::decode::{Plan, Settings, Strategy};
use crate::engine::{Done, InOrder};
use crate::error::{Result, fault};
use crate::kv::Budget;
use crate::rows::{Cell, MESSAGES, Row, Rules};

pub enum Verdict {
    /// The line stays. It may be one that this release would write otherwise.
    Kept(Option<Correction>),
    /// The reason follows the words "its line N".
    Refused(String),
}

impl Batch<'_> {
    /// With `run_again`, a result's output is compared as well as what it was made from.
    pub(super) fn judge(&self, stored: &Stored, mut row: Row, rules: Rules, run_again: bool) -> Result<Verdict> {
        let (id, line) = (row.take_id(), row.line);
        let request = self.request(&id, row, rules);
        match (stored.get("error"), request) {
            (Some(error), request) => {
                self.judge_failure(stored, error.as_str().unwrap_or_default(), &id, line, request)
            }
            (None, Ok(request)) => self.judge_result(stored, &id, line, request, run_again),
            (None, Err(why)) => Ok(now_fails(line, &why)),
        }
    }

    fn judge_result(&self, stored: &Stored, id: &Cell, line: u64, request: Sorted, run_again: bool) -> Result<Verdict> {
        let planned = self.plan(&request);
        // The settings do not depend on the prompt, so they can be compared even if it no longer fits or renders.
        let (language, given) = (&self.runtime.language, [&request.settings, &self.defaults]);
        let without_prompt = match stored.contains_key(MESSAGES) {
            true => Plan::reply(language, vec![0], &given, Budget::UNLIMITED),
            false => Plan::new(language, vec![0], &given),
        };
        let plan = match without_prompt {
            Ok(plan) => plan,
            Err(why) => return Ok(now_fails(line, &why.to_string())),
        };
        let earlier_settings =
            self.first_release_settings(&given, &plan).filter(|earlier| stored.get("settings") == Some(earlier));
        let job = Job { prompt: request.prompt, plan, extra: request.extra };
        let expected = self.finish(&id.json(), Done { job, scores: Vec::new(), outcome: Ok(Default::default()) })?;
        let mut expected: Stored = serde_json::from_str(&expected).map_err(|_| {
            fault!(Input, "line {line} of the input is nested too deeply to be compared with its result")
        })?;
        if let Some(checkpoint) = stored.get("checkpoint").and_then(Value::as_str)
            && self.runtime.checkpoint.is_known_as(checkpoint)?
        {
            expected.insert("checkpoint".into(), checkpoint.into());
        }
        if let Some(device) = stored.get("device").and_then(Value::as_str)
            && self.runtime.processor.has_the_bits_of(device)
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
        if let Some(differences) = differences(stored, &expected, line) {
            return Ok(Verdict::Refused(differences));
        }
        if has_earlier_defaults {
            return Ok(Verdict::Kept(Some(Correction::Defaults)));
        }

        // The row, the model and the settings are the same, so any other difference comes from a correction.
        let Ok((plan, strategy)) = planned else { return Ok(Verdict::Kept(Some(Correction::NowFails))) };
        let count = |field: &str| stored.get(field).and_then(Value::as_u64).unwrap_or(0) as usize;
        if (count("prompt_tokens"), count("truncated_tokens")) != (plan.prompt.len(), plan.truncated_tokens) {
            return Ok(Verdict::Kept(Some(Correction::Tokens)));
        }
        // Only our own kernels give the same bits every time. A row that does not fit today's cache cannot be checked.
        let can_repeat = run_again && self.runtime.processor.has_cpu_bits() && !has_earlier_arithmetic;
        let again = can_repeat.then(|| self.run_alone(strategy).ok()).flatten();
        Ok(Verdict::Kept(again.filter(|choices| choices.as_ref() != stored.get("choices")).map(|_| Correction::Output)))
    }

    /// Whether this is a result that an earlier release computed with another form of `q8` or `q4`.
    pub(super) fn has_earlier_arithmetic(&self, stored: &Stored) -> bool {
        let now = self.provenance.numerics;
        stored.contains_key("choices")
            && Numerics::deserialize(stored).is_ok_and(|then| then != now && now.can_follow(then))
    }

    /// The plan's settings as the first release stored them, if it took other defaults: it read none from `config.json`.
    fn first_release_settings(&self, given: &[&Settings], plan: &Plan) -> Option<Value> {
        if self.runtime.checkpoint.place().files.generation_config.is_some() {
            return None;
        }
        let defaults = Settings { max_tokens: plan.settings.max_tokens, ..Settings::default() };
        let settings = Settings { seed: None, draft: None, ..Settings::resolve(given, &defaults).ok()? };
        json_line(&settings).parse().ok().filter(|_| settings != plan.settings)
    }

    fn judge_failure(
        &self,
        stored: &Stored,
        error: &str,
        id: &Cell,
        line: u64,
        request: Result<Sorted, String>,
    ) -> Result<Verdict> {
        let place = [("id", serde_json::from_str(id.json().get()).unwrap_or_default()), ("line", line.into())];
        let failure = Stored::from_iter(place.map(|(field, value)| (field.to_owned(), value)));
        if let Some(differences) = differences(stored, &failure, line) {
            return Ok(Verdict::Refused(differences));
        }
        let Ok(request) = request else { return Ok(Verdict::Kept(None)) };
        let Ok((plan, strategy)) = self.plan(&request) else { return Ok(Verdict::Kept(None)) };
        // Some rows fail only while decoding, and only running them again can tell.
        Ok(match self.run_alone(strategy)? {
            None => Verdict::Kept(None),
            Some(_) if explains_failure(error, &request.prompt, &plan) => Verdict::Kept(Some(Correction::NowWorks)),
            Some(_) => Verdict::Refused(format!(
                "is an error, but line {line} of the input now works (mended rows can be run from a file of their \
                 own, with their ids)"
            )),
        })
    }

    /// The row's choices as they would read back from a result, or `None` if the row fails.
    fn run_alone(&self, strategy: Box<dyn Strategy>) -> Result<Option<Value>> {
        let mut jobs = InOrder::new(self.runtime.engine(), 1);
        jobs.push((), Some(strategy))?;
        loop {
            jobs.step()?;
            if let Some(done) = jobs.pop() {
                return Ok(done.outcome.ok().and_then(|(choices, _)| json_line(&choices).parse().ok()));
            }
        }
    }
}

fn now_fails(line: u64, why: &str) -> Verdict {
    let flag = if why.starts_with("the row has no ") { "; check `prompt_field`" } else { "" };
    Verdict::Refused(format!("is a result, but line {line} of the input now fails ({why}{flag})"))
}
