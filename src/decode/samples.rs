//! Greedy decoding and sampling: independent branches that share the prompt.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::branch::{Branch, Ending};
use super::choosers::Pick;
use super::draft::{Drafter, Drafting};
use super::{CheckedDraft, Choice, Event, Need, Plan, Report, Row, Strategy, Task, Timings, Trace};
use crate::error::Result;
use crate::kv::Footprint;
use crate::step::Shortlist;

struct Sample {
    branch: Branch,
    /// The sequence that holds its tokens.
    sequence: usize,
    drafter: Drafter,
    outcome: Option<Result<Progress>>,
}

/// What one step did for a sample.
struct Progress {
    /// How many tokens it had generated before the step.
    before: usize,
    drafted: usize,
    accepted: usize,
    ending: Option<Ending>,
    traces: Vec<Trace>,
}

impl Sample {
    fn new(branch: Branch, sequence: usize, mut drafter: Drafter) -> Self {
        drafter.clear();
        Self { branch, sequence, drafter, outcome: None }
    }

    /// Chooses a token from each row in turn. A row after the first is valid only if the guess before it was right.
    fn choose(&mut self, rows: &[&[f32]]) -> Result<Progress> {
        let (branch, mut accepted, mut traces) = (&mut self.branch, 0, Vec::new());
        let (before, drafted) = (branch.generated().len(), rows.len() - 1);
        loop {
            let logits = rows[accepted];
            let guess = (accepted < drafted).then(|| self.drafter.tokens(branch)[branch.tokens.len()]);
            let Pick { token, margin } = match branch.chain.traced_candidates {
                Some(count) => {
                    traces.push(branch.trace(logits, count)?);
                    Pick { token: traces[accepted].chosen, margin: traces[accepted].margin }
                }
                None => branch.with_copy(logits, |chain, logits, context| chain.choose(logits, context))?,
            };
            self.drafter.note_margin(margin);
            let logprob = branch.describer(logits).map(|describe| describe(token));
            let ending = branch.push(token, logprob);
            if ending.is_some() || guess != Some(token) {
                return Ok(Progress { before, drafted, accepted, ending, traces });
            }
            accepted += 1;
        }
    }
}

pub struct Samples {
    plan: Arc<Plan>,
    live: Vec<Sample>,
    /// How many samples the prompt has yet to be forked into.
    unforked: usize,
    finished: BTreeMap<usize, Choice>,
}

impl Samples {
    pub fn new(root: Branch) -> Self {
        let plan = Arc::clone(&root.plan);
        let unforked = plan.choices() - 1;
        Self { plan, live: vec![Sample::new(root, 0, Drafter::default())], unforked, finished: BTreeMap::new() }
    }
}

impl Strategy for Samples {
    fn need(&self, sequence: usize) -> Need<'_> {
        let Sample { branch, drafter, .. } = &self.live[sequence];
        Need { tokens: drafter.tokens(branch), logits_from: branch.tokens.len() - 1 }
    }

    fn footprint(&self) -> Footprint {
        self.plan.footprint()
    }

    fn cuts(&self, sequence: usize) -> Range<usize> {
        self.live[sequence].branch.tokens.len()..self.need(sequence).tokens.len()
    }

    fn shortlist(&self, sequence: usize, row: usize) -> Option<Shortlist> {
        let Branch { plan, chain, tokens, .. } = &self.live[sequence].branch;
        if plan.settings.logprobs.is_some() {
            return None;
        }
        let mut shortlist = chain.shortlist(&self.need(sequence).tokens[..tokens.len() + row], row)?;
        shortlist.demoted.extend(plan.language.vocabulary.textless());
        Some(shortlist)
    }

    fn drafts(&mut self) -> Vec<Drafting<'_>> {
        self.live.iter_mut().for_each(|sample| sample.drafter.clear());
        self.live.iter_mut().map(|Sample { branch, drafter, .. }| Drafting { branch, drafter }).collect()
    }

    fn read<'a>(&'a mut self, rows: &[Row<'a>]) -> Vec<Task<'a>> {
        for sample in 1..=std::mem::take(&mut self.unforked) {
            let Sample { branch, drafter, .. } = &mut self.live[0];
            let sibling = Sample::new(Branch { sample, ..branch.clone() }, 0, drafter.for_sibling(branch));
            self.live.push(sibling);
        }
        let task = |sample: &'a mut Sample| -> Option<Task<'a>> {
            let own: Vec<_> = rows.iter().filter(|row| row.sequence == sample.sequence).map(|row| row.logits).collect();
            (!own.is_empty()).then(|| Box::new(move || sample.outcome = Some(sample.choose(&own))) as Task)
        };
        self.live.iter_mut().filter_map(task).collect()
    }

    fn advance(&mut self, report: &mut Report) -> Result<Vec<usize>> {
        let mut parents = Vec::new();
        for Sample { mut branch, sequence, mut drafter, outcome } in std::mem::take(&mut self.live) {
            if let Some(Progress { before, drafted, accepted, ending, traces }) = outcome.transpose()? {
                if drafted > 0 {
                    drafter.learn(accepted);
                    report.drafts.push(CheckedDraft { drafted, accepted });
                }
                report.events.push(Event::Piece(branch.take_piece(branch.sample, before, traces)));
                if let Some(ending) = ending {
                    self.finished.insert(branch.sample, branch.into_choice(ending, None));
                    continue;
                }
            }
            self.live.push(Sample::new(branch, parents.len(), drafter));
            parents.push(sequence);
        }
        Ok(parents)
    }

    fn finish(self: Box<Self>, timings: Timings) -> Event {
        Event::Finished(Box::new(self.plan.completion(self.finished.into_values().collect(), timings)))
    }
}
