//! A sample's *draft*: the tokens that are guessed to come next, so that one pass of the model can check them all.
//!
//! A guess only decides which positions' logits are computed ahead. Each token is still chosen as usual, with its
//! position's own random number, so the output does not depend on it. Guesses are copied from [earlier text](super::ngram),
//! or picked from the logits of a cheaper model, which the engine runs.

use std::cell::Cell;
use std::collections::VecDeque;

use super::choosers::Pick;
use super::ngram::NgramGuesser;
use super::{Branch, Chain, Draft, with_buffer};

const REMEMBERED_MARGINS: usize = 48;

/// What one sample keeps for its drafts.
#[derive(Default)]
pub struct Drafter {
    /// The branch's tokens and then the guessed ones. Empty if there is no guess.
    ahead: Vec<u32>,
    ngram: NgramGuesser,
    /// The filters for a model's guesses, and how many of the branch's tokens they have accepted.
    chain: Option<(Chain, usize)>,
    /// A copy of those filters that has also accepted this step's guesses.
    chain_after_guesses: Option<Chain>,
    /// The margins of the sample's latest tokens.
    margins: VecDeque<f32>,
}

impl Drafter {
    /// A drafter for another sample of the same prompt. The two share one copy of the constraint's tables.
    pub fn for_sibling(&mut self, root: &Branch) -> Self {
        if root.chain.guide.is_some() && root.plan.draft != Draft::Off {
            self.chain_after_output(root);
        }
        Self { chain: self.chain.clone(), ..Self::default() }
    }

    /// The filters for a model's guesses, once they have accepted all of the branch's tokens.
    fn chain_after_output(&mut self, Branch { chain, tokens, .. }: &Branch) -> &Chain {
        let (own, accepted) = self.chain.get_or_insert_with(|| (chain.for_guesses(), tokens.len()));
        tokens[std::mem::replace(accepted, tokens.len())..].iter().for_each(|&token| own.accept(token));
        own
    }

    /// The tokens that the next step reads.
    pub fn tokens<'a>(&'a self, branch: &'a Branch) -> &'a [u32] {
        if self.ahead.is_empty() { &branch.tokens } else { &self.ahead }
    }

    pub fn note_margin(&mut self, margin: f32) {
        if self.margins.len() == REMEMBERED_MARGINS {
            self.margins.pop_front();
        }
        self.margins.push_back(margin);
    }

    /// Tells the n-gram guesser how many of this step's guesses were right, unless a model made them.
    pub fn learn(&mut self, accepted: usize) {
        if self.chain_after_guesses.is_none() {
            self.ngram.learn(accepted);
        }
    }

    pub fn clear(&mut self) {
        self.ahead.clear();
        self.chain_after_guesses = None;
    }
}

/// One sample, lent to the engine so that it can add guesses.
pub struct Drafting<'a> {
    pub(super) branch: &'a mut Branch,
    pub(super) drafter: &'a mut Drafter,
}

impl Drafting<'_> {
    pub fn mode(&self) -> Draft {
        self.branch.plan.draft
    }

    pub fn sample(&self) -> usize {
        self.branch.sample
    }

    /// The prompt, the output and the guesses so far.
    pub fn tokens(&self) -> &[u32] {
        self.drafter.tokens(self.branch)
    }

    pub fn guesses(&self) -> usize {
        self.tokens().len() - self.branch.tokens.len()
    }

    /// How many more guesses could be of use. The last token of an output is never read, so it needs none.
    pub fn room(&self) -> usize {
        let generated = self.branch.generated().len();
        if generated == 0 { 0 } else { self.branch.plan.limit.tokens - generated - 1 - self.guesses() }
    }

    pub fn margins(&self) -> impl ExactSizeIterator<Item = f32> {
        self.drafter.margins.iter().copied()
    }

    /// Guesses by copying from earlier text, if at least `least_match` tokens match it. `spare_rows` is how many more
    /// rows would cost the step little.
    pub fn copy_earlier_text(&mut self, least_match: usize, spare_rows: usize) {
        if self.room() > 0 && self.guesses() == 0 {
            let guess = self.drafter.ngram.guess(self.mode(), self.tokens(), least_match, spare_rows);
            guess.into_iter().take(self.room()).for_each(|token| self.push(token));
        }
    }

    /// Adds the token that this position's filters and random number pick from a cheaper model's logits. `None` if they
    /// pick none, or one that ends the output.
    pub fn guess_from(&mut self, logits: &[f32]) -> Option<Pick> {
        thread_local!(static LOGITS: Cell<Vec<f32>> = const { Cell::new(Vec::new()) });
        let mut chain = self
            .drafter
            .chain_after_guesses
            .take()
            .unwrap_or_else(|| self.drafter.chain_after_output(self.branch).clone());
        let plan = &self.branch.plan;
        // Two models may pad one vocabulary to different sizes. The ids that only one has are without text.
        let pick = with_buffer(&LOGITS, plan.language.vocabulary.size(), |own| {
            let shared = own.len().min(logits.len());
            own[..shared].copy_from_slice(&logits[..shared]);
            own[shared..].fill(f32::NEG_INFINITY);
            chain.choose(own, &plan.context(self.tokens(), self.sample()))
        });
        let pick = pick.ok().filter(|pick| !plan.end_tokens.contains(&pick.token));
        if let Some(Pick { token, .. }) = pick {
            chain.accept(token);
            self.push(token);
        }
        self.drafter.chain_after_guesses = (self.guesses() > 0).then_some(chain);
        pick
    }

    /// Takes the last guess back.
    pub fn retract(&mut self) {
        self.drafter.ahead.pop();
        if self.guesses() == 0 {
            self.drafter.clear();
        }
    }

    fn push(&mut self, token: u32) {
        if self.drafter.ahead.is_empty() {
            self.drafter.ahead.clone_from(&self.branch.tokens);
        }
        self.drafter.ahead.push(token);
    }
}
