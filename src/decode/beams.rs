//! Beam search, ranked and stopped as transformers does by default.

use std::sync::Arc;

use super::branch::{Branch, Ending};
use super::ranking::best;
use super::{CompactLogprob, Event, Extension, Fate, Need, Report, Row, Strategy, Task, Timings, log_sum_exp};
use crate::error::Result;
use crate::kernels::scan;
use crate::kv::Footprint;

struct Beam {
    branch: Branch,
    sum: f64,
    /// Set once its logits are read. It then waits for the other beams.
    offers: Option<Result<Vec<Offer>>>,
}

/// A way for a beam to go on.
struct Offer {
    token: u32,
    sum: f64,
    ends: bool,
    logprob: Option<CompactLogprob>,
}

impl Beam {
    /// Its best tokens: enough to include `width` that do not end the output, if there are so many.
    fn make_offers(&mut self, logits: &[f32], width: usize) -> Result<Vec<Offer>> {
        // The filters need the branch mutably, so the test for an ending uses a copy of it.
        let judge = self.branch.clone();
        let ranked = self.branch.with_copy(logits, |chain, logprobs, context| {
            scan::shift_and_divide(context.isa, logprobs, log_sum_exp(context.isa, logits) as f32, 1.0);
            chain.filter(logprobs, context)?;
            let mut count = width + judge.plan.end_tokens.len();
            loop {
                let ranked = best(context.isa, logprobs, count);
                let going_on = ranked.iter().filter(|&&(token, _)| !judge.would_end(token)).count();
                if going_on >= width || ranked.len() < count || judge.next_is_last() {
                    return Ok(ranked);
                }
                count *= 2;
            }
        })?;
        let describe = self.branch.describer(logits);
        let offer = |(token, logprob): (u32, f32)| Offer {
            token,
            sum: self.sum + f64::from(logprob),
            ends: self.branch.would_end(token),
            logprob: describe.as_ref().map(|describe| describe(token)),
        };
        Ok(ranked.into_iter().map(offer).collect())
    }
}

/// A beam that has ended.
struct Hypothesis {
    branch: Branch,
    ending: Ending,
    score: f64,
}

pub struct Beams {
    width: usize,
    live: Vec<Beam>,
    /// Best first.
    finished: Vec<Hypothesis>,
}

impl Beams {
    pub fn new(root: Branch, width: usize) -> Self {
        Self { width, live: vec![Beam { branch: root, sum: 0.0, offers: None }], finished: Vec::new() }
    }
}

impl Strategy for Beams {
    fn need(&self, sequence: usize) -> Need<'_> {
        let Beam { branch, offers, .. } = &self.live[sequence];
        Need { tokens: &branch.tokens, logits_from: branch.tokens.len() - usize::from(offers.is_none()) }
    }

    fn footprint(&self) -> Footprint {
        self.live[0].branch.plan.footprint()
    }

    fn read<'a>(&'a mut self, rows: &[Row<'a>]) -> Vec<Task<'a>> {
        let width = self.width;
        let task = |(sequence, beam): (usize, &'a mut Beam)| -> Option<Task<'a>> {
            let logits = rows.iter().find(|row| row.sequence == sequence)?.logits;
            Some(Box::new(move || beam.offers = Some(beam.make_offers(logits, width))))
        };
        self.live.iter_mut().enumerate().filter_map(task).collect()
    }

    fn advance(&mut self, report: &mut Report) -> Result<Vec<usize>> {
        if self.live.iter().any(|beam| beam.offers.is_none()) {
            return Ok((0..self.live.len()).collect());
        }
        let (mut previous, mut offers) = (std::mem::take(&mut self.live), Vec::new());
        for (parent, beam) in previous.iter_mut().enumerate() {
            offers.extend(beam.offers.take().transpose()?.into_iter().flatten().map(|offer| (parent, offer)));
        }
        offers.sort_by(|a, b| b.1.sum.total_cmp(&a.1.sum));

        let first = &previous[0].branch;
        let length = (first.generated().len() + 1) as f64;
        let divisor = libm::pow(length, first.plan.settings.length_penalty.unwrap_or(1.0));
        let mut parents = Vec::new();
        let mut extensions = Vec::new();
        let mut has_had_offer = vec![false; previous.len()];
        for (rank, (parent, offer)) in offers.into_iter().enumerate() {
            let fate = match offer.ends {
                true if rank < self.width => Fate::Finished,
                false if self.live.len() < self.width => Fate::Kept,
                _ => Fate::Dropped,
            };
            let score = offer.sum / divisor;
            // Each beam's best offer is traced too, so that none vanishes from the trace without a cause.
            let is_beams_best = !std::mem::replace(&mut has_had_offer[parent], true);
            if first.chain.traced_candidates.is_some_and(|count| rank < count || fate != Fate::Dropped || is_beams_best)
            {
                let (id, vocabulary) = (offer.token, &first.plan.language.vocabulary);
                extensions.push(Extension {
                    parent,
                    id,
                    text: vocabulary.text(&[id]),
                    sum: offer.sum,
                    fate,
                    before: String::new(),
                    bytes: vocabulary.bytes(id).to_vec(),
                    score: (fate == Fate::Finished).then_some(score),
                });
            }
            if fate == Fate::Dropped {
                continue;
            }
            let mut branch = previous[parent].branch.clone();
            match branch.push(offer.token, offer.logprob) {
                Some(ending) => self.finished.push(Hypothesis { branch, ending, score }),
                None => {
                    self.live.push(Beam { branch, sum: offer.sum, offers: None });
                    parents.push(parent);
                }
            }
        }
        if !extensions.is_empty() {
            report.events.push(Event::Beams(extensions));
        }
        self.finished.sort_by(|a, b| b.score.total_cmp(&a.score));
        self.finished.truncate(self.width);

        let to_beat = self.finished.get(self.width - 1).map_or(f64::NEG_INFINITY, |worst| worst.score);
        if self.live.first().is_some_and(|best| best.sum / divisor > to_beat) {
            return Ok(parents);
        }
        if self.finished.is_empty() {
            return Err(first.chain.all_banned());
        }
        self.finished.truncate(first.plan.choices());
        for (choice, hypothesis) in self.finished.iter_mut().enumerate() {
            report.events.push(Event::Piece(hypothesis.branch.take_piece(choice, 0, Vec::new())));
        }
        Ok(Vec::new())
    }

    fn finish(self: Box<Self>, timings: Timings) -> Event {
        let plan = Arc::clone(&self.finished[0].branch.plan);
        let choice = |Hypothesis { branch, ending, score }| branch.into_choice(ending, Some(score));
        Event::Finished(Box::new(plan.completion(self.finished.into_iter().map(choice).collect(), timings)))
    }
}
