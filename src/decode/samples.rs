//! Greedy decoding and sampling: independent branches that share the prompt.

use std::collections::BTreeMap;

use super::branch::{Branch, Ending};
use super::draft::Drafter;
use super::{Choice, Need, Report, Row, Strategy, Task, Trace};
use crate::error::Result;
use crate::kv::Footprint;
use crate::step::Shortlist;

struct Sample {
    branch: Branch,
    /// The sequence that holds its tokens.
    sequence: usize,
    drafter: Drafter,
    /// The branch's tokens and then the guessed ones. Empty if there is no guess.
    ahead: Vec<u32>,
    outcome: Option<Result<Progress>>,
}

/// What one step did for a sample.
struct Progress {
    /// Its generated tokens before the step.
    before: usize,
    drafted: usize,
    accepted: usize,
    ending: Option<Ending>,
    traces: Vec<Trace>,
}

impl Sample {
    fn new(branch: Branch, sequence: usize, drafter: Drafter) -> Self {
        Self { branch, sequence, drafter, ahead: Vec::new(), outcome: None }
    }

    /// Each row after the first holds only if the guess before it was right.
    fn choose(&mut self, rows: &[&[f32]]) -> Result<Progress> {
        let (branch, mut accepted, mut traces) = (&mut self.branch, 0, Vec::new());
        let (before, drafted) = (branch.generated().len(), rows.len() - 1);
        loop {
            let (logits, guess) = (rows[accepted], self.ahead.get(branch.tokens.len()).filter(|_| accepted < drafted));
            let token = match branch.chain.traced_candidates {
                Some(count) => {
                    traces.push(branch.trace(logits, count)?);
                    traces[accepted].chosen
                }
                None => branch.with_copy(logits, |chain, logits, context| chain.choose(logits, context))?,
            };
            let logprob = branch.describer(logits).map(|describe| describe(token));
            let ending = branch.push(token, logprob);
            if ending.is_some() || guess != Some(&token) {
                return Ok(Progress { before, drafted, accepted, ending, traces });
            }
            accepted += 1;
        }
    }
}

pub struct Samples {
    live: Vec<Sample>,
    /// How many samples the prompt has yet to be forked into.
    unborn: usize,
    finished: BTreeMap<usize, Choice>,
}

impl Samples {
    pub fn new(root: Branch) -> Self {
        let unborn = root.plan.choices() - 1;
        Self { live: vec![Sample::new(root, 0, Drafter::default())], unborn, finished: BTreeMap::new() }
    }
}

impl Strategy for Samples {
    fn need(&self, sequence: usize) -> Need<'_> {
        let Sample { branch, ahead, .. } = &self.live[sequence];
        Need { tokens: if ahead.is_empty() { &branch.tokens } else { ahead }, logits_from: branch.tokens.len() - 1 }
    }

    fn footprint(&self) -> Footprint {
        self.live[0].branch.plan.footprint()
    }

    fn shortlist(&self, sequence: usize) -> Option<Shortlist> {
        let Branch { plan, chain, .. } = &self.live[sequence].branch;
        if plan.settings.logprobs.is_some() {
            return None;
        }
        let mut shortlist = chain.shortlist(self.need(sequence).tokens)?;
        shortlist.demoted.extend(plan.language.vocabulary.textless());
        Some(shortlist)
    }

    fn keep_logprobs_compact(&mut self) {
        self.live.iter_mut().for_each(|sample| sample.branch.spells_logprobs = false);
    }

    fn draft(&mut self, spare_rows: usize) {
        for Sample { branch, drafter, ahead, .. } in
            self.live.iter_mut().filter(|sample| !sample.branch.generated().is_empty())
        {
            let mut guess = drafter.guess(branch.plan.draft, &branch.tokens, spare_rows);
            guess.truncate(branch.plan.limit.0 - branch.generated().len() - 1);
            *ahead = if guess.is_empty() { guess } else { [&branch.tokens[..], &guess].concat() };
        }
    }

    fn read<'a>(&'a mut self, rows: &[Row<'a>]) -> Vec<Task<'a>> {
        for sample in 1..=std::mem::take(&mut self.unborn) {
            self.live.push(Sample::new(Branch { sample, ..self.live[0].branch.clone() }, 0, Drafter::default()));
        }
        let task = |sample: &'a mut Sample| -> Option<Task<'a>> {
            let own: Vec<_> = rows.iter().filter(|row| row.sequence == sample.sequence).map(|row| row.logits).collect();
            (!own.is_empty()).then(|| Box::new(move || sample.outcome = Some(sample.choose(&own))) as Task)
        };
        self.live.iter_mut().filter_map(task).collect()
    }

    fn advance(&mut self, report: &mut dyn FnMut(Report)) -> Result<Vec<usize>> {
        let mut parents = Vec::new();
        for Sample { mut branch, sequence, mut drafter, outcome, .. } in std::mem::take(&mut self.live) {
            if let Some(Progress { before, drafted, accepted, ending, traces }) = outcome.transpose()? {
                if drafted > 0 {
                    drafter.learn(accepted);
                    report(Report::Drafted { drafted, accepted });
                }
                report(Report::Piece(branch.take_piece(branch.sample, before, traces)));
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

    fn into_choices(self: Box<Self>) -> Vec<Choice> {
        self.finished.into_values().collect()
    }
}
