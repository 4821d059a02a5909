//! An output made a token at a time, under settings that may change at any step.

use std::sync::Arc;

use super::Odds;
use crate::api::inside::plan_of;
use crate::api::{Model, PrefixCache, Prompt, Request, ScoreRequest, SessionOptions};
use crate::decode::{Branch, Event, Filter, FinishReason, Plan, Settings, Trace};
use crate::error::{Result, fail};

type Planner<'a> = Box<dyn Fn(&Settings) -> Result<Arc<Plan>> + 'a>;
/// Gives the logits that follow these tokens.
type Source<'a> = Box<dyn FnMut(&[u32]) -> Result<Vec<f32>> + 'a>;

pub struct Explorer<'a> {
    planner: Planner<'a>,
    source: Source<'a>,
    candidates: usize,
    branch: Branch,
    logits: Vec<f32>,
    /// The user's settings, with the seed filled in.
    pub settings: Settings,
    /// The steps taken. In one that was picked by hand, `chosen` and `drawn` are the pick.
    pub history: Vec<Trace>,
    /// What the next draw would do, unless the output has ended.
    pub next: Result<Trace, FinishReason>,
    /// How often the logits were computed.
    pub passes: usize,
}

impl<'a> Explorer<'a> {
    pub fn of_model(model: &'a Model, prompt: &'a Prompt, settings: Settings, candidates: usize) -> Result<Self> {
        let mut session = model.session_with(&SessionOptions::default().prefix_cache(PrefixCache::Conversation));
        let source = move |tokens: &[u32]| {
            // Scoring any one more token gives the logits before it.
            session.submit_score(ScoreRequest::tokens(tokens, [0]).logits())?;
            let mut logits = Vec::new();
            while let Some((_, event)) = session.next_event()? {
                match event {
                    Event::TokenScore(score) => logits = score.logits,
                    Event::Failed(why) => return Err(why),
                    _ => {}
                }
            }
            Ok(logits)
        };
        let planner = |settings: &Settings| {
            let request = model.prepare(Request::from(prompt.clone()).settings(settings.clone()))?;
            Ok(Arc::clone(plan_of(&request)))
        };
        Self::new(Box::new(planner), Box::new(source), settings, candidates)
    }

    pub fn of_odds(odds: &'a Odds, settings: Settings, candidates: usize) -> Result<Self> {
        let planner = |settings: &Settings| Plan::without_prompt(&odds.language, &[settings]);
        Self::new(Box::new(planner), Box::new(|_| Ok(odds.logits.clone())), settings, candidates)
    }

    fn new(planner: Planner<'a>, mut source: Source<'a>, mut settings: Settings, candidates: usize) -> Result<Self> {
        let mut branch = planner(&settings)?.branch()?;
        if branch.plan.settings.beams.is_some() {
            fail!(Settings, "`beams` needs a model, and cannot be stepped through; `html` draws their tree");
        }
        settings.seed = Some(branch.plan.seed);
        let logits = source(&branch.tokens)?;
        let next = Ok(branch.trace(&logits, candidates)?);
        Ok(Self { planner, source, candidates, branch, logits, settings, history: Vec::new(), next, passes: 1 })
    }

    pub fn plan(&self) -> &Arc<Plan> {
        &self.branch.plan
    }

    /// `None` while the output can go on.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.next.as_ref().err().copied()
    }

    pub fn has_penalty(&self) -> bool {
        self.branch.chain.reads_history
    }

    /// The output, without a stop text.
    pub fn text(&self) -> String {
        let mut text = self.branch.text.clone();
        text.end();
        text.text().to_owned()
    }

    /// Changes the settings, and filters the same logits again without running the model.
    pub fn set(&mut self, settings: Settings) -> Result<()> {
        self.replay(&(self.planner)(&settings)?, false)?;
        self.settings = settings;
        Ok(())
    }

    pub fn draw(&mut self) -> Result<()> {
        self.next.clone().map_or(Ok(()), |trace| self.take(trace))
    }

    /// Takes a candidate, even one that was cut.
    pub fn pick(&mut self, index: usize) -> Result<()> {
        let Ok(trace) = &self.next else { return Ok(()) };
        let Some(drawn) = trace.candidates.get(index).cloned() else { return Ok(()) };
        let constraint = self.branch.chain.guide.as_ref().map(Filter::name);
        if let Some(name) = drawn.cut_by.as_deref().filter(|&name| name == "vocabulary" || Some(name) == constraint) {
            fail!(Decoding, "the {name} does not allow that token");
        }
        self.take(Trace { chosen: drawn.id, drawn, ..trace.clone() })
    }

    pub fn back(&mut self) -> Result<()> {
        self.history.pop().map_or(Ok(()), |_| self.replay(&Arc::clone(self.plan()), true))
    }

    fn take(&mut self, trace: Trace) -> Result<()> {
        let mut branch = self.branch.clone();
        let ending = branch.push(trace.chosen, None).map(|(reason, _)| reason);
        self.look_ahead(branch, ending, true)?;
        self.history.push(trace);
        Ok(())
    }

    /// Filters keep state, so new ones are shown the whole output again.
    fn replay(&mut self, plan: &Arc<Plan>, needs_logits: bool) -> Result<()> {
        let mut branch = plan.branch()?;
        let ending = self.history.iter().find_map(|trace| branch.push(trace.chosen, None));
        self.look_ahead(branch, ending.map(|(reason, _)| reason), needs_logits)
    }

    /// Makes `branch` the current one, and works out its next draw. After an error, nothing has changed.
    fn look_ahead(&mut self, mut branch: Branch, ending: Option<FinishReason>, needs_logits: bool) -> Result<()> {
        let fresh = (needs_logits && ending.is_none()).then(|| (self.source)(&branch.tokens)).transpose()?;
        self.next = match ending {
            Some(reason) => Err(reason),
            None => Ok(branch.trace(fresh.as_ref().unwrap_or(&self.logits), self.candidates)?),
        };
        if let Some(logits) = fresh {
            self.logits = logits;
            self.passes += 1;
        }
        self.branch = branch;
        Ok(())
    }
}
