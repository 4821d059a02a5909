//! What the filters did in one step. It is recorded by watching the very chain that chooses the token.

use serde::Serialize;

use super::choosers::Pick;
use super::cuts::best;
use super::{Chain, Context, log_sum_exp};
use crate::error::Result;

const CUT: f32 = f32::NEG_INFINITY;

/// How one token was chosen. See [`Request::trace`](crate::Request::trace).
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Trace {
    /// Counts the output's tokens from 0.
    pub step: usize,
    /// The id of the token that was chosen, which may be an end token.
    pub chosen: u32,
    #[serde(skip)]
    pub(crate) margin: f32,
    /// How many tokens were left for the draw.
    pub kept: usize,
    /// Of the model's own distribution, in nats.
    pub entropy: f64,
    /// The model's likeliest tokens, best first.
    pub candidates: Vec<Candidate>,
    /// The chosen token, whether or not it is among those.
    pub drawn: Candidate,
    /// Each filter that ran, in order.
    pub filters: Vec<Survivors>,
}

/// One token's odds before and after the filters.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Candidate {
    /// The token's id.
    pub id: u32,
    /// Its bytes as text, with U+FFFD for part of a character.
    pub text: String,
    /// The model's own.
    pub logit: f32,
    /// Its probability before any filter.
    pub model_prob: f64,
    /// Its chance in the draw.
    pub prob: f64,
    /// The name of the filter that cut it.
    pub cut_by: Option<String>,
    /// The running total that top-p sees at this token. `None` if an earlier filter cut it.
    pub total: Option<f64>,
    /// Its place in the model's own order, from 1.
    pub rank: usize,
    /// Its exact bytes.
    pub bytes: Vec<u8>,
}

/// What one filter left.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Survivors {
    /// The filter's name.
    pub name: String,
    /// The tokens that were not cut after it.
    pub kept: usize,
}

/// One way for a beam to go on, and what became of it.
#[derive(Debug, Clone, Serialize)]
pub struct Extension {
    /// Which of the last step's kept beams it extends, from 0.
    pub parent: usize,
    pub id: u32,
    pub text: String,
    /// The sum of the whole beam's log-probabilities.
    pub sum: f64,
    pub fate: Fate,
    /// The parent's output, or its end. The search leaves it empty, since only some views need it.
    pub before: String,
    pub bytes: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Fate {
    Kept,
    Finished,
    Dropped,
}

impl Chain {
    /// As [`choose`](Self::choose) on a copy of `raw`, and describes the best `count` tokens.
    pub fn trace(&mut self, raw: &[f32], logits: &mut [f32], context: &Context, count: usize) -> Result<Trace> {
        let (mut filters, mut cutter, mut before_top_p) =
            (Vec::<Survivors>::new(), vec![None; raw.len()], raw.to_vec());
        let mut watch = |name: &str, logits: &[f32]| {
            for (cutter, (&now, &raw)) in cutter.iter_mut().zip(logits.iter().zip(raw)) {
                *cutter = cutter.or(Some(filters.len())).filter(|_| now == CUT && raw != CUT);
            }
            filters.push(Survivors { name: name.into(), kept: logits.iter().filter(|&&logit| logit != CUT).count() });
            if name != "top_p" && name != "min_p" {
                before_top_p.copy_from_slice(logits);
            }
        };
        let Pick { token: chosen, margin } = self.choose_watched(logits, context, &mut watch)?;
        let seen_by_top_p = self.is_greedy().then(|| logits.to_vec());
        if self.is_greedy() {
            logits.fill(CUT);
            logits[chosen as usize] = 0.0;
            watch("temperature", logits);
        }
        let before_top_p = seen_by_top_p.unwrap_or(before_top_p);

        let [model, draw, shaped] = [raw, logits, &before_top_p].map(|logits| {
            let total = log_sum_exp(context.isa, logits);
            move |id: u32| libm::exp(f64::from(logits[id as usize]) - total).min(1.0)
        });
        let (mut totals, mut total) = (vec![None; raw.len()], 0.0);
        for (id, _) in best(context.isa, &before_top_p, raw.len()) {
            total += shaped(id);
            totals[id as usize] = Some(f64::min(total, 1.0));
        }
        let mut order: Vec<_> = best(context.isa, raw, raw.len()).into_iter().map(|(id, _)| id).collect();
        order.extend((0..).zip(raw).filter(|&(_, &logit)| logit == CUT).map(|(id, _)| id));
        let describe = |index: usize| {
            let id = order[index];
            Candidate {
                id,
                text: context.vocabulary.text(&[id]),
                logit: raw[id as usize],
                model_prob: model(id),
                prob: draw(id),
                cut_by: cutter[id as usize].map(|filter| filters[filter].name.clone()),
                total: totals[id as usize],
                rank: index + 1,
                bytes: context.token_bytes(id).to_vec(),
            }
        };
        Ok(Trace {
            step: context.generated().len(),
            chosen,
            margin,
            kept: logits.iter().filter(|&&logit| logit != CUT).count(),
            entropy: order.iter().map(|&id| model(id)).filter(|&p| p > 0.0).fold(0.0, |sum, p| sum - p * libm::log(p)),
            candidates: (0..count.min(order.len())).map(describe).collect(),
            drawn: describe(order.iter().position(|&id| id == chosen).unwrap_or_default()),
            filters,
        })
    }
}
