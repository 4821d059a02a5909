//! From layers of settings to the effective ones: ranges, precedence, contradictions and defaults.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use super::Settings;
use super::schema::compact;
use crate::error::{Result, fail};

const MAX_BRANCHES: usize = 1024;
const MAX_ALTERNATIVES: usize = 1000;
const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 4096;
const MAX_GRAMMAR_KIB: usize = 256;
/// Keeps every logit finite.
const LARGE: f64 = 1e9;

impl Settings {
    /// Refuses values out of range and contradictions, without a model. A request does this too when it starts.
    pub fn check(&self) -> Result<()> {
        Self::resolve(&[self], &Self::default()).map(drop)
    }

    /// Refuses values out of range.
    pub(crate) fn check_ranges(&self) -> Result<()> {
        within("max_tokens", self.max_tokens, 1..=u32::MAX as usize)?;
        within("temperature", self.temperature, 0.0..=LARGE)?;
        within("top_k", self.top_k, -1..=u32::MAX.into())?;
        within("top_p", self.top_p, 0.0..=1.0)?;
        within("min_p", self.min_p, 0.0..=1.0)?;
        within("repetition_penalty", self.repetition_penalty, 0.001..=1000.0)?;
        within("repetition_window", self.repetition_window, -1..=u32::MAX.into())?;
        within("presence_penalty", self.presence_penalty, -LARGE..=LARGE)?;
        within("frequency_penalty", self.frequency_penalty, -LARGE..=LARGE)?;
        within("samples", self.samples, 1..=MAX_BRANCHES)?;
        within("beams", self.beams, 1..=MAX_BRANCHES)?;
        within("length_penalty", self.length_penalty, -10.0..=10.0)?;
        within("logprobs", self.logprobs, 0..=MAX_ALTERNATIVES)?;
        if self.top_p == Some(0.0) {
            fail!(Settings, "`top_p` must be above 0; 1 turns it off");
        }
        for &(_, bias) in self.logit_bias.iter().flatten().filter(|(_, bias)| *bias != f64::NEG_INFINITY) {
            within("logit_bias", Some(bias), -LARGE..=LARGE)?;
        }
        let stops = self.stop.as_deref().unwrap_or_default();
        if stops.iter().any(String::is_empty) {
            fail!(Settings, "`stop` has an empty text, which would match at once; leave it out");
        }
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            fail!(Settings, "`stop` takes up to {MAX_STOPS} texts, each of up to {MAX_STOP_BYTES} bytes");
        }
        let is_too_long = |source: &String| source.len() > MAX_GRAMMAR_KIB << 10;
        let compacted = self.json_schema.as_ref().filter(|text| is_too_long(text)).and_then(|text| compact(text));
        let schema = compacted.as_ref().or(self.json_schema.as_ref());
        for (option, source) in [("json_schema", schema), ("regex", self.regex.as_ref())] {
            if source.is_some_and(is_too_long) {
                fail!(Settings, "`{option}` is larger than the limit of {MAX_GRAMMAR_KIB} KiB");
            }
        }
        if self.json_schema.is_some() && self.regex.is_some() {
            fail!(Settings, "`json_schema` and `regex` cannot go together; leave one out");
        }
        Ok(())
    }

    /// The option that constrains the output, and its source.
    pub(crate) fn constraint(&self) -> Option<(&'static str, &str)> {
        let sources = [("json_schema", &self.json_schema), ("regex", &self.regex)];
        sources.into_iter().find_map(|(option, source)| Some((option, source.as_deref()?)))
    }

    /// The effective settings, in which `None` means off. `given` is the user's layers, highest precedence first.
    pub(crate) fn resolve(given: &[&Settings], model: &Settings) -> Result<Settings> {
        given.iter().try_for_each(|layer| layer.check_ranges())?;
        macro_rules! first {
            ($option:ident) => {
                given.iter().chain([&model]).find_map(|layer| layer.$option.clone())
            };
        }
        let beams = first!(beams).filter(|&beams| beams > 1);
        let temperature = beams.is_none().then(|| first!(temperature).unwrap_or(0.8));
        let draws = temperature.is_some_and(|temperature| temperature > 0.0);
        let window = first!(repetition_window).filter(|&window| window >= 0);
        let repetition_penalty = first!(repetition_penalty).filter(|&penalty| penalty != 1.0 && window != Some(0));
        let biases: BTreeMap<_, _> = first!(logit_bias).into_iter().flatten().collect();
        let constrained = given.iter().find(|layer| layer.json_schema.is_some() || layer.regex.is_some());
        let effective = Settings {
            max_tokens: first!(max_tokens),
            min_tokens: first!(min_tokens).filter(|&tokens| tokens > 0),
            temperature,
            top_k: first!(top_k).filter(|&k| draws && k > 0),
            top_p: first!(top_p).or(Some(0.95)).filter(|&p| draws && p < 1.0),
            min_p: first!(min_p).filter(|&p| draws && p > 0.0),
            repetition_penalty,
            repetition_window: window.filter(|_| repetition_penalty.is_some()),
            presence_penalty: first!(presence_penalty).filter(|&penalty| penalty != 0.0),
            frequency_penalty: first!(frequency_penalty).filter(|&penalty| penalty != 0.0),
            no_repeat_ngram: first!(no_repeat_ngram).filter(|&size| size > 0),
            logit_bias: unless_empty(biases.into_iter().filter(|&(_, bias)| bias != 0.0).collect()),
            stop: first!(stop).and_then(unless_empty),
            stop_token_ids: first!(stop_token_ids).and_then(unless_empty),
            ignore_eos: first!(ignore_eos).filter(|&on| on),
            // Short enough to type again.
            seed: first!(seed).or_else(|| Some(rand::random::<u32>().into())),
            samples: first!(samples).filter(|&samples| samples > 1),
            beams,
            length_penalty: beams.map(|_| first!(length_penalty).unwrap_or(1.0)),
            logprobs: first!(logprobs),
            json_schema: constrained.and_then(|layer| layer.json_schema.clone()),
            regex: constrained.and_then(|layer| layer.regex.clone()),
            truncate: first!(truncate).filter(|&on| on),
            draft: first!(draft),
        };
        effective.refuse_contradictions(given)?;
        Ok(effective)
    }

    fn refuse_contradictions(&self, given: &[&Settings]) -> Result<()> {
        if let Some((min, max)) = self.min_tokens.zip(self.max_tokens).filter(|(min, max)| min > max) {
            fail!(Settings, "`min_tokens` ({min}) is above `max_tokens` ({max}); raise `max_tokens`");
        }
        // Only options of at least the precedence of `beams` can contradict it.
        let beside = &given[..given.iter().position(|layer| layer.beams.is_some()).map_or(given.len(), |at| at + 1)];
        let value = |option: fn(&Settings) -> Option<f64>| beside.iter().find_map(|layer| option(layer));
        let Some(beams) = self.beams else {
            if value(|s| s.length_penalty).is_some_and(|penalty| penalty != 1.0) {
                fail!(Settings, "`length_penalty` ranks beams; give `beams` above 1, or leave it out");
            }
            return Ok(());
        };
        let sampling = [
            ("temperature", value(|s| s.temperature).is_some_and(|t| t != 0.0 && t != 1.0)),
            ("top_k", value(|s| s.top_k.map(|k| k as f64)).is_some_and(|k| k > 0.0)),
            ("top_p", value(|s| s.top_p).is_some_and(|p| p < 1.0)),
            ("min_p", value(|s| s.min_p).is_some_and(|p| p > 0.0)),
        ];
        if let Some((option, _)) = sampling.iter().find(|(_, has_effect)| *has_effect) {
            fail!(Settings, "beam search does not sample, so `{option}` cannot go with `beams`; leave one out");
        }
        if let Some(samples) = self.samples.filter(|&samples| samples > beams) {
            fail!(Settings, "`samples` ({samples}) is above `beams` ({beams}); raise `beams`");
        }
        Ok(())
    }
}

fn within<T: PartialOrd + Display>(option: &str, value: Option<T>, range: RangeInclusive<T>) -> Result<()> {
    match value.filter(|value| !range.contains(value)) {
        Some(value) => fail!(Settings, "`{option}` must be from {} to {}, not {value}", range.start(), range.end()),
        None => Ok(()),
    }
}

fn unless_empty<T>(list: Vec<T>) -> Option<Vec<T>> {
    Some(list).filter(|list| !list.is_empty())
}
