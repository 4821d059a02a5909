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
    /// The sum of the log-probabilities of its output.
    sum: f64,
    /// Set once its logits are read. It then waits for the other beams.
    candidates: Option<Result<Vec<BeamCandidate>>>,
}

/// A token that may extend a beam.
struct BeamCandidate {
    token: u32,
    sum: f64,
    ends: bool,
    logprob: Option<CompactLogprob>,
}

impl Beam {
    /// The beam's best next tokens: enough to include `width` that do not end the output, if there are so many.
    fn find_candidates(&mut self, logits: &[f32], width: usize) -> Result<Vec<BeamCandidate>> {
        // The filters need the branch mutably, so the test for an ending uses a copy of it.
        let copy = self.branch.clone();
        let ranked = self.branch.with_copy(logits, |chain, logprobs, context| {
            scan::shift_and_divide(context.isa, logprobs, log_sum_exp(context.isa, logits) as f32, 1.0);
            chain.filter(logprobs, context)?;
            let mut count = width + copy.plan.end_tokens.len();
            loop {
                let ranked = best(context.isa, logprobs, count);
                let going_on = ranked.iter().filter(|&&(token, _)| !copy.would_end(token)).count();
                if going_on >= width || ranked.len() < count || copy.next_is_last() {
                    return Ok(ranked);
                }
                count *= 2;
            }
        })?;
        let describe = self.branch.describer(logits);
        let candidate = |(token, logprob): (u32, f32)| BeamCandidate {
            token,
            sum: self.sum + f64::from(logprob),
            ends: self.branch.would_end(token),
            logprob: describe.as_ref().map(|describe| describe(token)),
        };
        Ok(ranked.into_iter().map(candidate).collect())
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
        Self { width, live: vec![Beam { branch: root, sum: 0.0, candidates: None }], finished: Vec::new() }
    }
}

impl Strategy for Beams {
    fn need(&self, sequence: usize) -> Need<'_> {
        let Beam { branch, candidates, .. } = &self.live[sequence];
        Need { tokens: &branch.tokens, logits_from: branch.tokens.len() - usize::from(candidates.is_none()) }
    }

    fn footprint(&self) -> Footprint {
        self.live[0].branch.plan.footprint()
    }

    fn read<'a>(&'a mut self, rows: &[Row<'a>]) -> Vec<Task<'a>> {
        let width = self.width;
        let task = |(sequence, beam): (usize, &'a mut Beam)| -> Option<Task<'a>> {
            let logits = rows.iter().find(|row| row.sequence == sequence)?.logits;
            Some(Box::new(move || beam.candidates = Some(beam.find_candidates(logits, width))))
        };
        self.live.iter_mut().enumerate().filter_map(task).collect()
    }

    fn advance(&mut self, report: &mut Report) -> Result<Vec<usize>> {
        if self.live.iter().any(|beam| beam.candidates.is_none()) {
            return Ok((0..self.live.len()).collect());
        }
        let (mut previous, mut candidates) = (std::mem::take(&mut self.live), Vec::new());
        for (parent, beam) in previous.iter_mut().enumerate() {
            candidates
                .extend(beam.candidates.take().transpose()?.into_iter().flatten().map(|candidate| (parent, candidate)));
        }
        candidates.sort_by(|a, b| b.1.sum.total_cmp(&a.1.sum));

        let first = &previous[0].branch;
        let length = (first.generated().len() + 1) as f64;
        let divisor = libm::pow(length, first.plan.settings.length_penalty.unwrap_or(1.0));
        let mut parents = Vec::new();
        let mut extensions = Vec::new();
        let mut has_had_candidate = vec![false; previous.len()];
        for (rank, (parent, candidate)) in candidates.into_iter().enumerate() {
            let fate = match candidate.ends {
                true if rank < self.width => Fate::Finished,
                false if self.live.len() < self.width => Fate::Kept,
                _ => Fate::Dropped,
            };
            let score = candidate.sum / divisor;
            // Each beam's best candidate is traced too, so that none vanishes from the trace without a cause.
            let is_beams_best = !std::mem::replace(&mut has_had_candidate[parent], true);
            if first.chain.traced_candidates.is_some_and(|count| rank < count || fate != Fate::Dropped || is_beams_best)
            {
                let (id, vocabulary) = (candidate.token, &first.plan.language.vocabulary);
                extensions.push(Extension {
                    parent,
                    id,
                    text: vocabulary.text(&[id]),
                    sum: candidate.sum,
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
            match branch.push(candidate.token, candidate.logprob) {
                Some(ending) => self.finished.push(Hypothesis { branch, ending, score }),
                None => {
                    self.live.push(Beam { branch, sum: candidate.sum, candidates: None });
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
