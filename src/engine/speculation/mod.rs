//! Before each step, decides which samples guess ahead, and by what: a cheaper model, or their own earlier text.

mod draft_model;
mod estimates;
mod guesser;
mod self_draft;

use std::sync::Arc;
use std::time::Duration;

use draft_model::DraftModel;
use guesser::Guesser;
use self_draft::SelfDraft;

use super::{EngineOptions, Request, Slot};
use crate::decode::{Draft, Drafting};
use crate::error::{ErrorKind, Result};
use crate::kernels::Cpu;
use crate::kv::{BlockPool, BlockTable};
use crate::model::{Forward, Network};
use crate::step::Step;

/// A decoding step waits for the weights to come from memory, and about this many rows share that wait.
const CHEAP_ROWS: usize = 12;

/// The models that may guess in an engine. Each comes with its *size ratio*: its bytes over those of the exact model.
#[derive(Clone, Default)]
pub struct Guessers {
    /// Set if the model can make a narrow copy of itself, and there is memory for that.
    pub narrow_copy: Option<f64>,
    /// Whether `auto` may make that copy. Otherwise only `self` does.
    pub auto_makes_copy: bool,
    /// It has the model's vocabulary. `auto` prefers it to the copy.
    pub draft_model: Option<(Arc<dyn Network>, f64)>,
}

/// A sample, by its request and its index.
type SampleId = (Slot, usize);

/// A sample that may guess in this step.
struct Sequence<'a> {
    id: SampleId,
    draft: Drafting<'a>,
    /// Its blocks in the model's cache.
    table: &'a mut BlockTable,
}

/// The parts of the engine that guessing uses.
pub struct EngineParts<'a> {
    pub forward: &'a mut Forward,
    pub blocks: &'a mut BlockPool,
    pub cpu: &'a Cpu,
    pub options: &'a EngineOptions,
}

/// How full the coming step is without guesses.
#[derive(Clone, Copy)]
struct Occupancy {
    sequences: usize,
    /// How many more rows for each sequence would cost the step little.
    spare_rows: usize,
    has_prefill: bool,
}

pub struct Speculation {
    narrow_copy: Option<Guesser<SelfDraft>>,
    draft_model: Option<Guesser<DraftModel>>,
}

impl Speculation {
    pub fn new(network: &Arc<dyn Network>, options: &EngineOptions) -> Self {
        let Guessers { narrow_copy, auto_makes_copy, draft_model } = &options.guessers;
        Self {
            narrow_copy: narrow_copy
                .map(|size_ratio| Guesser::new(SelfDraft::new(network, *auto_makes_copy), size_ratio)),
            draft_model: (draft_model.as_ref())
                .map(|(model, size_ratio)| Guesser::new(DraftModel::new(model, options.cache_bytes), *size_ratio)),
        }
    }

    /// Adds guesses to the samples of `requests`. Their blocks hold the same tokens afterwards as before.
    pub fn draft(&mut self, requests: &mut [Request], mut engine: EngineParts) -> Result<()> {
        let count = requests.iter().map(|request| request.tables.len()).sum::<usize>().max(1);
        let occupancy = Occupancy {
            sequences: count,
            spare_rows: (CHEAP_ROWS / count).saturating_sub(1),
            has_prefill: requests.iter().any(|request| !request.stopwatch.has_prefilled()),
        };
        let mut sequences = Vec::new();
        for Request { id, strategy, tables, .. } in requests {
            let samples = strategy.drafts().into_iter().zip(tables);
            sequences.extend(samples.map(|(draft, table)| Sequence { id: (*id, draft.sample()), draft, table }));
        }

        let has_draft_model = self.draft_model.is_some();
        if let Some(guesser) = &mut self.draft_model {
            match guesser.draft(&mut sequences, |mode| mode == Draft::Auto, occupancy, &mut engine) {
                // The requests can do without it, and dropping it frees its cache for them.
                Err(why) if why.kind() == ErrorKind::Memory => self.draft_model = None,
                outcome => outcome?,
            }
        }
        if let Some(guesser) = &mut self.narrow_copy {
            let is_served = |mode| mode == Draft::NarrowCopy || (mode == Draft::Auto && !has_draft_model);
            guesser.draft(&mut sequences, is_served, occupancy, &mut engine)?;
        }
        // A sample for which no model has guessed settles for a shorter match.
        sequences.iter_mut().for_each(|sequence| sequence.draft.copy_earlier_text(0, occupancy.spare_rows));
        Ok(())
    }

    /// The model's pass over `step`, with the choice of its tokens, took so long.
    pub fn observe(&mut self, step: &Step, time: Duration) {
        // A prompt's rows skip the head, and so say little about those of a draft.
        if step.logit_rows.len() == step.tokens.len() {
            self.narrow_copy.iter_mut().for_each(|guesser| guesser.observe_model(step.tokens.len(), time));
            self.draft_model.iter_mut().for_each(|guesser| guesser.observe_model(step.tokens.len(), time));
        }
    }
}
