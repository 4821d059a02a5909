//! Greedy decoding and sampling: independent branches that share the prompt.

use std::collections::BTreeMap;

use super::branch::Branch;
use super::{Choice, Footprint, Need, Piece, Report, Row, Strategy, Task, TokenLogprob};
use crate::error::Result;

struct Sample {
    branch: Branch,
    /// The sequence that holds its tokens.
    sequence: usize,
    next: Option<Result<(u32, Option<TokenLogprob>)>>,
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
        Self { live: vec![Sample { branch: root, sequence: 0, next: None }], unborn, finished: BTreeMap::new() }
    }
}

impl Strategy for Samples {
    fn need(&self, sequence: usize) -> Need<'_> {
        let tokens = &self.live[sequence].branch.tokens;
        Need { tokens, logits_from: tokens.len() - 1 }
    }

    fn footprint(&self) -> Footprint {
        self.live[0].branch.plan.footprint()
    }

    fn only_best(&self) -> Option<usize> {
        let Branch { plan, chain, .. } = &self.live[0].branch;
        let kept = chain.only_best.filter(|_| plan.settings.logprobs.is_none())?;
        Some(kept + plan.language.vocabulary.textless().len())
    }

    fn read<'a>(&'a mut self, rows: &[Row<'a>]) -> Vec<Task<'a>> {
        for sample in 1..=std::mem::take(&mut self.unborn) {
            self.live.push(Sample {
                branch: Branch { sample, ..self.live[0].branch.clone() },
                sequence: 0,
                next: None,
            });
        }
        let task = |Sample { branch, sequence, next }: &'a mut Sample| -> Option<Task<'a>> {
            let logits = rows.iter().find(|row| row.sequence == *sequence)?.logits;
            Some(Box::new(move || {
                let token = branch.with_copy(logits, |chain, logits, context| chain.choose(logits, context));
                *next = Some(token.map(|token| (token, branch.describer(logits).map(|describe| describe(token)))));
            }))
        };
        self.live.iter_mut().filter_map(task).collect()
    }

    fn advance(&mut self, report: &mut dyn FnMut(Report)) -> Result<Vec<usize>> {
        let mut parents = Vec::new();
        for Sample { mut branch, sequence, next } in std::mem::take(&mut self.live) {
            if let Some((token, logprob)) = next.transpose()? {
                let before = branch.generated().len();
                let ending = branch.push(token, logprob);
                report(Report::Piece(Piece {
                    choice: branch.sample,
                    text: branch.text.take_new().to_owned(),
                    token_ids: branch.generated()[before..].to_vec(),
                    logprobs: branch.logprobs.iter().skip(before).map(|logprob| (**logprob).clone()).collect(),
                }));
                if let Some(ending) = ending {
                    self.finished.insert(branch.sample, branch.into_choice(ending, None));
                    continue;
                }
            }
            self.live.push(Sample { branch, sequence: parents.len(), next: None });
            parents.push(sequence);
        }
        Ok(parents)
    }

    fn into_choices(self: Box<Self>) -> Vec<Choice> {
        self.finished.into_values().collect()
    }
}
