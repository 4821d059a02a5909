//! The filters and the chooser of one branch, in their order.

use std::fmt::Display;

use super::choosers::{Pick, draw, greedy};
use super::samplers::{CUTS, EDITS, Effect, SHAPING, Sampler, Stage};
use super::{Chooser, Compiled, Context, Filter, Guide, Plan};
use crate::error::{Cause, Error, Result, fail, fault};
use crate::kernels::scan;
use crate::step::Shortlist;

/// The steps that a library user adds, and what is reported of each token.
#[derive(Clone, Default)]
pub struct Plugins {
    pub filters: Vec<Box<dyn Filter>>,
    pub chooser: Option<Box<dyn Chooser>>,
    /// If set, each step is traced with this many candidates.
    pub trace: Option<usize>,
    /// If set, log-probabilities come without the tokens' texts, and only with the pieces: the choices have none.
    pub compact_logprobs: bool,
}

#[derive(Clone)]
pub struct Chain {
    pub guide: Option<Guide>,
    /// The filters of [`EDITS`] and then the plugged-in ones. They may ban every token.
    edits: Vec<Box<dyn Filter>>,
    /// How many of the edits are built in. The plugged-in ones follow them.
    built_in_edits: usize,
    /// The filters of [`SHAPING`] and of [`CUTS`], which always leave a token.
    shaping: Vec<Box<dyn Filter>>,
    cuts: Vec<Box<dyn Filter>>,
    plugged_chooser: Option<Box<dyn Chooser>>,
    /// Set if the choice depends on only a few of the highest logits. [`Self::shortlist`] adds the history's tokens.
    shortlist: Option<Shortlist>,
    /// Whether a filter changes tokens for being in the prompt or the output.
    pub reads_history: bool,
    pub traced_candidates: Option<usize>,
}

/// Which of a chain's lists a filter is in.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Edit,
    Shaping,
    Cut,
}

/// Follows the stages up to the first that keeps a known number of tokens. `None` if one before it needs every logit.
fn shortlist<'a>(stages: impl Iterator<Item = &'a Stage>, draws: bool) -> Option<Shortlist> {
    let mut demoted = Vec::new();
    for stage in stages {
        match &stage.effect {
            Effect::Lowers(tokens) => demoted.extend(tokens),
            Effect::OnHistory { only_lowers: true } | Effect::KeepsOrder => {}
            &Effect::KeepsBest(count) => return Some(Shortlist::new(count, demoted)),
            Effect::OnHistory { only_lowers: false } | Effect::Other => return None,
        }
    }
    (!draws).then_some(Shortlist::new(1, demoted))
}

impl Chain {
    pub fn new(plan: &Plan, compiled: Compiled, plugins: Plugins) -> Self {
        let start = |samplers: &[Sampler]| Vec::from_iter(samplers.iter().filter_map(|sampler| (sampler.start)(plan)));
        let [edits, shaping, cuts] = [EDITS, SHAPING, CUTS].map(start);
        let filters = |stages: Vec<Stage>| stages.into_iter().map(|stage| stage.filter);
        let is_built_in = plugins.filters.is_empty() && plugins.chooser.is_none() && plugins.trace.is_none();
        Self {
            shortlist: shortlist(edits.iter().chain(&shaping).chain(&cuts), !shaping.is_empty())
                .filter(|_| is_built_in),
            reads_history: edits.iter().any(|stage| matches!(stage.effect, Effect::OnHistory { .. })),
            traced_candidates: plugins.trace,
            guide: Guide::new(plan, compiled),
            built_in_edits: edits.len(),
            edits: filters(edits).chain(plugins.filters).collect(),
            shaping: filters(shaping).collect(),
            cuts: filters(cuts).collect(),
            plugged_chooser: plugins.chooser,
        }
    }

    /// Whether the token is drawn at random. The shaping filters are on only with a temperature above 0.
    fn draws(&self) -> bool {
        !self.shaping.is_empty()
    }

    /// A copy with only the built-in steps, since a plugged-in one must never see a guess. The guide shares nothing
    /// with this chain's, so that guesses cannot use up its limits.
    pub fn for_guesses(&self) -> Self {
        Self {
            guide: self.guide.as_ref().map(Guide::deep_clone),
            edits: self.edits[..self.built_in_edits].to_vec(),
            shaping: self.shaping.clone(),
            cuts: self.cuts.clone(),
            plugged_chooser: None,
            shortlist: None,
            traced_candidates: None,
            ..*self
        }
    }

    pub(super) fn is_greedy(&self) -> bool {
        !self.draws() && self.plugged_chooser.is_none()
    }

    /// The shortlist for the token after `history`, whose last tokens are `guesses` that the chain has not accepted.
    pub fn shortlist(&self, history: &[u32], guesses: usize) -> Option<Shortlist> {
        let mut shortlist = self.shortlist.clone()?;
        if let Some(guide) = &self.guide {
            shortlist = guide.narrow(shortlist, &history[history.len() - guesses..])?;
        }
        if self.reads_history {
            shortlist.demoted.extend(history);
        }
        Some(shortlist)
    }

    /// Runs every filter. False if they leave no token.
    pub fn filter(&mut self, logits: &mut [f32], context: &Context) -> Result<bool> {
        self.filter_watched(logits, context, |_, _, _| ())
    }

    /// `watch` gets each filter's phase and name, and the logits that it left.
    fn filter_watched(
        &mut self,
        logits: &mut [f32],
        context: &Context,
        mut watch: impl FnMut(Phase, &str, &[f32]),
    ) -> Result<bool> {
        refuse_non_numbers(logits, context, "the model").map_err(|why| {
            why.suffixed("; its weights may be damaged, or need `weights` f32").caused_by(Cause::ModelGaveNoNumber)
        })?;
        if !context.vocabulary.textless().is_empty() {
            context.vocabulary.textless().iter().for_each(|&token| logits[token as usize] = f32::NEG_INFINITY);
            watch(Phase::Edit, "vocabulary", logits);
        }
        for filter in self.editors() {
            filter
                .apply(logits, context)
                .map_err(|why| Error::decoding(format!("the filter {}: {why}", filter.name())))?;
            refuse_non_numbers(logits, context, format_args!("the filter {}", filter.name()))?;
            watch(Phase::Edit, filter.name(), logits);
        }
        if scan::max(context.isa, logits) == f32::NEG_INFINITY {
            return Ok(false);
        }
        for (phase, filters) in [(Phase::Shaping, &mut self.shaping), (Phase::Cut, &mut self.cuts)] {
            for filter in filters {
                filter.apply(logits, context)?;
                watch(phase, filter.name(), logits);
            }
        }
        Ok(true)
    }

    pub fn choose(&mut self, logits: &mut [f32], context: &Context) -> Result<Pick> {
        self.choose_watched(logits, context, |_, _, _| ())
    }

    pub(super) fn choose_watched(
        &mut self,
        logits: &mut [f32],
        context: &Context,
        watch: impl FnMut(Phase, &str, &[f32]),
    ) -> Result<Pick> {
        if !self.filter_watched(logits, context, watch)? {
            return Err(self.all_banned());
        }
        let pick = if self.draws() { draw(logits, context) } else { greedy(context.isa, logits) };
        let token = self.plugged_chooser.as_mut().map_or(Ok(pick.token), |chooser| chooser.choose(logits, context))?;
        if logits.get(token as usize).is_none_or(|&logit| logit == f32::NEG_INFINITY) {
            fail!(Decoding, "the chooser picked token {token}, which was cut or does not exist");
        }
        // Guesses come from the built-in chooser, so a token that it would not pick is left no margin.
        Ok(if token == pick.token { pick } else { Pick { token, margin: 0.0 } })
    }

    fn editors(&mut self) -> impl Iterator<Item = &mut (dyn Filter + 'static)> {
        let guide = self.guide.iter_mut().map(|guide| guide as &mut dyn Filter);
        guide.chain(self.edits.iter_mut().map(Box::as_mut))
    }

    pub fn accept(&mut self, token: u32) {
        self.editors().for_each(|filter| filter.accept(token));
    }

    pub(super) fn all_banned(&self) -> Error {
        let names: Vec<_> =
            self.guide.iter().map(Filter::name).chain(self.edits.iter().map(|filter| filter.name())).collect();
        fault!(Decoding, "every token is banned; loosen one of the filters: {}", names.join(", "))
    }
}

fn refuse_non_numbers(logits: &[f32], context: &Context, source: impl Display) -> Result<()> {
    let best = scan::max(context.isa, logits);
    if best.is_nan() || best == f32::INFINITY {
        fail!(
            Decoding,
            "{source} gave a logit of {best} at position {}, so no token can be chosen",
            context.tokens.len()
        );
    }
    Ok(())
}
