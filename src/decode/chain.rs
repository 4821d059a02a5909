//! The filters and the chooser of one branch, in their order.

use std::sync::Arc;

use super::choosers::{Pick, draw, greedy};
use super::cuts::{MinP, Temperature, TopK, TopP};
use super::penalties::{CountPenalty, LogitBias, MinTokens, NoRepeatNgram, RepetitionPenalty};
use super::{Chooser, Constraint, Context, Filter, Grammar, Plan};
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
    /// If set, log-probabilities are not spelled. They come once, with the pieces, and the choices have none.
    pub compact_logprobs: bool,
}

#[derive(Clone)]
pub struct Chain {
    /// It runs first, and unlike other filters it can end the output.
    pub(super) constraint: Option<Constraint>,
    /// These may ban every token.
    edits: Vec<Box<dyn Filter>>,
    /// How many of the edits are built in. The plugged-in ones follow them.
    built_in_edits: usize,
    /// These always keep the best one.
    cuts: Vec<Box<dyn Filter>>,
    plugged_chooser: Option<Box<dyn Chooser>>,
    has_temperature: bool,
    /// Set if the choice depends on only a few of the highest logits. [`Self::shortlist`] adds the history's tokens.
    shortlist: Option<Shortlist>,
    /// Whether a filter lowers tokens for being in the history.
    demotes_history: bool,
    pub traced_candidates: Option<usize>,
}

impl Chain {
    pub fn new(plan: &Plan, grammar: Option<Grammar>, plugins: Plugins) -> Self {
        let (settings, end_tokens) = (&plan.settings, &plan.end_tokens);
        let constraint = grammar.map(|grammar| Constraint::new(plan, &grammar));
        fn boxed(filter: impl Filter + 'static) -> Box<dyn Filter> {
            Box::new(filter)
        }
        let window = settings.repetition_window.map_or(usize::MAX, |window| window as usize);
        let [presence, frequency] =
            [settings.presence_penalty, settings.frequency_penalty].map(|x| x.unwrap_or(0.0) as f32);
        let edits = [
            settings.logit_bias.as_deref().map(|biases| boxed(LogitBias(biases.into()))),
            settings.min_tokens.map(|count| boxed(MinTokens { count, end_tokens: Arc::clone(end_tokens) })),
            settings.repetition_penalty.map(|penalty| boxed(RepetitionPenalty { penalty: penalty as f32, window })),
            (presence != 0.0 || frequency != 0.0).then(|| boxed(CountPenalty::new(presence, frequency))),
            settings.no_repeat_ngram.map(|size| boxed(NoRepeatNgram(size))),
        ];
        let temperature = settings.temperature.filter(|&temperature| temperature > 0.0);
        let cuts = [
            temperature.map(|temperature| boxed(Temperature(temperature))),
            settings.top_k.map(|k| boxed(TopK(k as usize))),
            settings.top_p.map(|p| boxed(TopP(p))),
            settings.min_p.map(|p| boxed(MinP(p))),
        ];
        let is_built_in = plugins.filters.is_empty() && plugins.chooser.is_none() && plugins.trace.is_none();
        let built_in_edits = edits.iter().flatten().count();
        let edits: Vec<_> = edits.into_iter().flatten().chain(plugins.filters).collect();
        let kept = if temperature.is_some() { settings.top_k.map(|k| k as usize) } else { Some(1) };
        let biases = settings.logit_bias.as_deref().unwrap_or_default();
        let only_lowers = biases.iter().all(|&(_, bias)| bias <= 0.0)
            && settings.repetition_penalty.is_none_or(|penalty| penalty >= 1.0)
            && presence >= 0.0
            && frequency >= 0.0;
        let held_back = settings.min_tokens.map_or(&[][..], |_| end_tokens);
        let demoted = biases.iter().map(|(token, _)| token).chain(held_back).copied().collect();
        Self {
            shortlist: kept
                .filter(|_| is_built_in && constraint.is_none() && only_lowers)
                .map(|count| Shortlist { count, demoted }),
            demotes_history: settings.repetition_penalty.is_some()
                || settings.no_repeat_ngram.is_some()
                || presence + frequency > 0.0,
            traced_candidates: plugins.trace,
            has_temperature: temperature.is_some(),
            constraint,
            edits,
            built_in_edits,
            cuts: cuts.into_iter().flatten().collect(),
            plugged_chooser: plugins.chooser,
        }
    }

    /// The built-in steps alone, since a plugged-in one must never see a guess. The constraint shares nothing with this
    /// chain's, so that guesses cannot use up its limits.
    pub fn for_guesses(&self) -> Self {
        Self {
            constraint: self.constraint.as_ref().map(Constraint::deep_clone),
            edits: self.edits[..self.built_in_edits].to_vec(),
            cuts: self.cuts.clone(),
            plugged_chooser: None,
            shortlist: None,
            traced_candidates: None,
            ..*self
        }
    }

    pub(super) fn is_greedy(&self) -> bool {
        !self.has_temperature && self.plugged_chooser.is_none()
    }

    /// The shortlist for the token after `history`. It is also valid after any prefix of `history`.
    pub fn shortlist(&self, history: &[u32]) -> Option<Shortlist> {
        let mut shortlist = self.shortlist.clone()?;
        if self.demotes_history {
            shortlist.demoted.extend(history);
        }
        Some(shortlist)
    }

    /// Runs every filter. False if they leave no token.
    pub fn filter(&mut self, logits: &mut [f32], context: &Context) -> Result<bool> {
        self.filter_watched(logits, context, |_, _| ())
    }

    /// `watch` gets each filter's name, and the logits that it left.
    fn filter_watched(
        &mut self,
        logits: &mut [f32],
        context: &Context,
        mut watch: impl FnMut(&str, &[f32]),
    ) -> Result<bool> {
        refuse_non_numbers(logits, context, "the model").map_err(|why| {
            why.before("; its weights may be damaged, or need `weights` f32").caused_by(Cause::ModelGaveNoNumber)
        })?;
        if !context.vocabulary.textless().is_empty() {
            context.vocabulary.textless().iter().for_each(|&token| logits[token as usize] = f32::NEG_INFINITY);
            watch("vocabulary", logits);
        }
        for filter in self.editors() {
            filter
                .apply(logits, context)
                .map_err(|why| Error::decoding(format!("the filter {}: {why}", filter.name())))?;
            refuse_non_numbers(logits, context, &format!("the filter {}", filter.name()))?;
            watch(filter.name(), logits);
        }
        if scan::max(context.isa, logits) == f32::NEG_INFINITY {
            return Ok(false);
        }
        for filter in &mut self.cuts {
            filter.apply(logits, context)?;
            watch(filter.name(), logits);
        }
        Ok(true)
    }

    pub fn choose(&mut self, logits: &mut [f32], context: &Context) -> Result<Pick> {
        self.choose_watched(logits, context, |_, _| ())
    }

    pub(super) fn choose_watched(
        &mut self,
        logits: &mut [f32],
        context: &Context,
        watch: impl FnMut(&str, &[f32]),
    ) -> Result<Pick> {
        if !self.filter_watched(logits, context, watch)? {
            return Err(self.all_banned());
        }
        let pick = if self.has_temperature { draw(logits, context) } else { greedy(context.isa, logits) };
        let token = self.plugged_chooser.as_mut().map_or(Ok(pick.token), |chooser| chooser.choose(logits, context))?;
        if logits.get(token as usize).is_none_or(|&logit| logit == f32::NEG_INFINITY) {
            fail!(Decoding, "the chooser picked token {token}, which was cut or does not exist");
        }
        // Guesses come from the built-in chooser, so a token that it would not pick is left no margin.
        Ok(if token == pick.token { pick } else { Pick { token, margin: 0.0 } })
    }

    fn editors(&mut self) -> impl Iterator<Item = &mut (dyn Filter + 'static)> {
        let constraint = self.constraint.iter_mut().map(|constraint| constraint as &mut dyn Filter);
        constraint.chain(self.edits.iter_mut().map(Box::as_mut))
    }

    pub fn accept(&mut self, token: u32) {
        self.editors().for_each(|filter| filter.accept(token));
    }

    pub(super) fn all_banned(&self) -> Error {
        let names: Vec<_> =
            self.constraint.iter().map(Filter::name).chain(self.edits.iter().map(|filter| filter.name())).collect();
        fault!(Decoding, "every token is banned; loosen one of the filters: {}", names.join(", "))
    }
}

fn refuse_non_numbers(logits: &[f32], context: &Context, source: &str) -> Result<()> {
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
