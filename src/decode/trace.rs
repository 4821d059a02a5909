//! What the filters did in one step. It is recorded by watching the very chain that chooses the token.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use serde::Serialize;

use super::chain::Phase;
use super::choosers::Pick;
use super::ranking::best;
use super::samplers::CUT;
use super::{Chain, Context, log_sum_exp};
use crate::error::Result;

/// How many cut tokens show where a cut fell.
const CUT_TOKENS_SHOWN: usize = 3;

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
    /// How many tokens had any chance before the filters.
    #[serde(skip)]
    pub(crate) possible: usize,
    /// How many tokens were left for the draw.
    pub kept: usize,
    /// The entropy of the model's own distribution, in nats.
    pub entropy: f64,
    /// The model's likeliest tokens, best first.
    pub candidates: Vec<Candidate>,
    /// The chosen token, whether or not it is among those.
    pub drawn: Candidate,
    /// Each filter that ran, in order.
    pub filters: Vec<Survivors>,
    /// The tokens that show where the cut fell, in the model's order, apart from those among the candidates: the last
    /// one that was kept, the few after it, and the first few that were cut.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub around_cut: Vec<Candidate>,
}

impl Trace {
    /// The filters that left fewer tokens than they were given.
    pub(crate) fn cutting_filters(&self) -> Vec<&Survivors> {
        let mut left = self.possible;
        self.filters.iter().filter(|filter| std::mem::replace(&mut left, filter.kept) > filter.kept).collect()
    }
}

/// One token's odds before and after the filters.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Candidate {
    /// The token's id.
    pub id: u32,
    /// Its bytes as text, with U+FFFD for part of a character.
    pub text: String,
    /// Its logit before any filter.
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
    /// The probability that `total` adds up: after penalties, temperature, top-n-sigma and top-k.
    pub shaped_prob: Option<f64>,
    /// The names of the biases, penalties and plugged-in filters that lowered its logit without cutting it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lowered_by: Vec<String>,
    /// The names of those that raised it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub raised_by: Vec<String>,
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

/// The logits that one filter left.
struct Snapshot {
    phase: Phase,
    name: String,
    logits: Vec<f32>,
}

/// One step's logits, from the model's own to those of the draw.
struct Recording<'a> {
    raw: &'a [f32],
    snapshots: Vec<Snapshot>,
}

impl Recording<'_> {
    /// Each filter, with a token's logit before and after it.
    fn changes(&self, id: u32) -> impl Iterator<Item = (&Snapshot, f32, f32)> {
        let mut logit = self.raw[id as usize];
        self.snapshots.iter().map(move |snapshot| {
            let after = snapshot.logits[id as usize];
            (snapshot, std::mem::replace(&mut logit, after), after)
        })
    }

    /// The filter that cut a token. A plugged-in filter may bring a token back, so it is the last cut that counts.
    fn cut_by(&self, id: u32) -> Option<String> {
        let (snapshot, _, after) =
            self.changes(id).filter(|&(_, before, after)| (before == CUT) != (after == CUT)).last()?;
        (after == CUT).then(|| snapshot.name.clone())
    }

    /// The edits that moved a token's logit in this direction, and did not cut it.
    fn moved_by(&self, id: u32, direction: Ordering) -> Vec<String> {
        let moves = |&(snapshot, before, after): &(&Snapshot, f32, f32)| {
            snapshot.phase == Phase::Edit && after != CUT && after.partial_cmp(&before) == Some(direction)
        };
        self.changes(id).filter(moves).map(|(snapshot, ..)| snapshot.name.clone()).collect()
    }

    /// The logits that top-p sees, or would see if it were on.
    fn shaped(&self) -> &[f32] {
        self.snapshots.iter().rfind(|snapshot| snapshot.phase != Phase::Cut).map_or(self.raw, |last| &last.logits)
    }
}

fn count_kept(logits: &[f32]) -> usize {
    logits.iter().filter(|&&logit| logit != CUT).count()
}

/// Indexes into `order`: of the last token that is kept, of the few after it, and of the first few that are cut.
fn around_cut(order: &[u32], logits: &[f32]) -> BTreeSet<usize> {
    let is_cut = |&index: &usize| logits[order[index] as usize] == CUT;
    let mut indexes: BTreeSet<_> = (0..order.len()).filter(is_cut).take(CUT_TOKENS_SHOWN).collect();
    if !indexes.is_empty() {
        let last_kept = (0..order.len()).rfind(|index| !is_cut(index)).unwrap_or_default();
        indexes.extend((last_kept..order.len()).take(1 + CUT_TOKENS_SHOWN));
    }
    indexes
}

impl Chain {
    /// As [`choose`](Self::choose) on `logits`, which is a copy of `raw`, and describes the best `count` tokens.
    pub fn trace(&mut self, raw: &[f32], logits: &mut [f32], context: &Context, count: usize) -> Result<Trace> {
        let mut recording = Recording { raw, snapshots: Vec::new() };
        let mut watch = |phase, name: &str, logits: &[f32]| {
            recording.snapshots.push(Snapshot { phase, name: name.into(), logits: logits.to_vec() });
        };
        let Pick { token: chosen, margin } = self.choose_watched(logits, context, &mut watch)?;
        if self.is_greedy() {
            logits.fill(CUT);
            logits[chosen as usize] = 0.0;
            watch(Phase::Cut, "temperature", logits);
        }

        let [model, shaped, draw] = [raw, recording.shaped(), logits].map(|logits| {
            let total = log_sum_exp(context.isa, logits);
            move |id: u32| libm::exp(f64::from(logits[id as usize]) - total).min(1.0)
        });
        let mut totals = vec![None; raw.len()];
        let mut total = 0.0;
        for (id, _) in best(context.isa, recording.shaped(), raw.len()) {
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
                cut_by: recording.cut_by(id),
                total: totals[id as usize],
                rank: index + 1,
                bytes: context.token_bytes(id).to_vec(),
                shaped_prob: totals[id as usize].map(|_| shaped(id)),
                lowered_by: recording.moved_by(id, Ordering::Less),
                raised_by: recording.moved_by(id, Ordering::Greater),
            }
        };
        let survivors =
            |snapshot: &Snapshot| Survivors { name: snapshot.name.clone(), kept: count_kept(&snapshot.logits) };
        Ok(Trace {
            step: context.generated().len(),
            chosen,
            margin,
            possible: count_kept(raw),
            kept: count_kept(logits),
            entropy: order.iter().map(|&id| model(id)).filter(|&p| p > 0.0).fold(0.0, |sum, p| sum - p * libm::log(p)),
            candidates: (0..count.min(order.len())).map(describe).collect(),
            drawn: describe(order.iter().position(|&id| id == chosen).unwrap_or_default()),
            filters: recording.snapshots.iter().map(survivors).collect(),
            around_cut: around_cut(&order, logits).split_off(&count).into_iter().map(describe).collect(),
        })
    }
}
