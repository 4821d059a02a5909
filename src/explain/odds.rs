//! Odds that the user types in, in place of a model's.

use std::sync::Arc;

use crate::decode::{Language, Settings};
use crate::error::{Result, fail};
use crate::kernels::simd::Isa;
use crate::text::Vocabulary;

/// How far from 1 the probabilities may add up, since textbooks round them.
const SUM_TOLERANCE: f64 = 0.0201;
const MAX_DRAWS: usize = 1 << 16;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scale {
    Probs,
    Logits,
}

pub struct Odds {
    pub logits: Vec<f32>,
    /// Its tokens are the labels, and every option defaults to off.
    pub language: Arc<Language>,
}

impl Odds {
    /// An entry is a number or `LABEL=NUMBER`. Between semicolons, a number may have a decimal comma.
    pub fn parse(scale: Scale, list: &str, labels: &[String]) -> Result<Self> {
        let option = if scale == Scale::Probs { "probs" } else { "logits" };
        let list = list.trim().trim_start_matches('[').trim_end_matches([']', ',', ';']);
        let entries: Vec<_> = list.split(if list.contains(';') { ';' } else { ',' }).collect();
        if !labels.is_empty() && labels.len() != entries.len() {
            fail!(Settings, "`labels` has {} names for {} numbers; give one for each", labels.len(), entries.len());
        }
        let (mut values, mut names) = (Vec::new(), Vec::new());
        for (index, entry) in entries.into_iter().enumerate() {
            let (label, number) = entry.rsplit_once('=').map_or((None, entry), |(label, number)| (Some(label), number));
            let plain = number.trim().replace(',', ".").replace('\u{2212}', "-");
            let value = match plain.strip_suffix('%').filter(|_| scale == Scale::Probs) {
                Some(percent) => percent.trim().parse().map(|percent: f64| percent / 100.0),
                None => plain.parse(),
            };
            values.push(match (scale, value) {
                (Scale::Probs, Ok(value @ 0.0..=1.0))
                | (Scale::Logits, Ok(value @ (-1e30..=1e30 | f64::NEG_INFINITY))) => value,
                (Scale::Probs, Ok(value)) if value.is_finite() => {
                    fail!(
                        Settings,
                        "`probs` has {value}, but a probability is from 0 to 1; for raw scores, use `logits`"
                    )
                }
                _ => {
                    fail!(Settings, "`{option}` has {number:?}, which is not a usable number; write, say, 0.6,0.3,0.1")
                }
            });
            let name = labels.get(index).map(String::as_str).or(label).map(|name| name.trim().to_owned());
            names.push(Some(name.unwrap_or_else(|| index.to_string()).into_bytes()));
        }
        let sum: f64 = values.iter().sum();
        if scale == Scale::Probs && (sum - 1.0).abs() > SUM_TOLERANCE {
            let fix = if sum < 1.0 {
                format!("add the rest as one more entry, such as rest={:.3}", 1.0 - sum)
            } else {
                "lower some".into()
            };
            fail!(Settings, "`probs` add up to {sum:.3}, not 1; {fix}");
        }
        if values.iter().all(|&value| value == f64::NEG_INFINITY) {
            fail!(Settings, "every one of `logits` is -inf; make one finite");
        }
        let logits = values
            .into_iter()
            .map(|value| if scale == Scale::Probs { libm::log(value) } else { value } as f32)
            .collect();
        let defaults =
            Settings { temperature: Some(1.0), top_p: Some(1.0), max_tokens: Some(1), ..Settings::default() };
        let (vocabulary, isa) = (Vocabulary::new(names), Isa::from_environment()?);
        let language = Language {
            vocabulary,
            context: MAX_DRAWS,
            start_token: None,
            end_tokens: Vec::new(),
            defaults,
            isa,
            grammars: Default::default(),
        };
        Ok(Self { logits, language: Arc::new(language) })
    }
}
