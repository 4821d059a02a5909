//! From layers of settings to the effective ones: precedence, defaults and contradictions.
//!
//! The options that say when an output ends, or how many there are, are settled here. Each sampler settles its own.

use super::Settings;
use super::samplers::{CUTS, EDITS, SHAPING, check_texts, within};
use super::schema::check_size;
use crate::error::{Result, fail};

const MAX_BRANCHES: usize = 1024;
const MAX_ALTERNATIVES: usize = 1000;
const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 4096;

impl Settings {
    /// The highest `max_tokens`. The output may go on until the context is full, or the cache's budget is spent.
    pub const UNTIL_FULL: usize = u32::MAX as usize;

    /// Refuses values out of range and contradictions, without a model. A request does this too when it starts.
    pub fn check(&self) -> Result<()> {
        Self::resolve(&[self], &Self::default()).map(drop)
    }

    pub(crate) fn check_ranges(&self) -> Result<()> {
        within("max_tokens", self.max_tokens, 1..=Self::UNTIL_FULL)?;
        within("samples", self.samples, 1..=MAX_BRANCHES)?;
        within("beams", self.beams, 1..=MAX_BRANCHES)?;
        within("length_penalty", self.length_penalty, -10.0..=10.0)?;
        within("logprobs", self.logprobs, 0..=MAX_ALTERNATIVES)?;
        if check_texts("stop", &self.stop, MAX_STOPS, MAX_STOP_BYTES)?.iter().flatten().any(String::is_empty) {
            fail!(Settings, "`stop` has an empty text, which would match at once; leave it out");
        }
        self.check_constraint()?;
        self.check_chat_options()?;
        let mut unused = Self::default();
        [EDITS, SHAPING, CUTS].into_iter().flatten().try_for_each(|sampler| (sampler.resolve)(self, &mut unused))
    }

    /// Refuses the options that ask for an output which a choice among labels cannot give.
    pub(crate) fn check_beside_labels(&self) -> Result<()> {
        let asked = [
            ("beams", self.beams > Some(1)),
            ("samples", self.samples > Some(1)),
            ("logprobs", self.logprobs.is_some()),
            ("tools", self.tools.is_some()),
            ("think", self.asks_to_think()),
        ];
        let asked = asked.into_iter().find_map(|(option, is_asked)| is_asked.then_some(option));
        match self.constraint().map(|(option, _)| option).or(asked) {
            Some(option) => {
                fail!(Settings, "`labels` generates nothing, so `{option}` cannot go with it; leave one out")
            }
            None => Ok(()),
        }
    }

    /// Each option that constrains the output, and its source.
    fn constraints(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let sources = [("json_schema", &self.json_schema), ("regex", &self.regex), ("grammar", &self.grammar)];
        sources.into_iter().filter_map(|(option, source)| Some((option, source.as_deref()?)))
    }

    /// The option that constrains the output, and its source. Settings that have been checked have at most one.
    pub(crate) fn constraint(&self) -> Option<(&'static str, &str)> {
        self.constraints().next()
    }

    fn check_constraint(&self) -> Result<()> {
        self.constraints().try_for_each(|(option, source)| check_size(option, source))?;
        if let [(one, _), (other, _), ..] = self.constraints().collect::<Vec<_>>()[..] {
            fail!(Settings, "`{one}` and `{other}` cannot go together; leave one out");
        }
        Ok(())
    }

    /// Takes each option from the first of the layers that gives it. A constraint hides those of the later layers.
    pub(super) fn merge<'a>(layers: impl IntoIterator<Item = &'a Settings>) -> Settings {
        layers.into_iter().fold(Self::default(), |above, layer| match above.constraint() {
            Some(_) => above.or(Self { json_schema: None, regex: None, grammar: None, ..layer.clone() }),
            None => above.or(layer.clone()),
        })
    }

    /// The effective settings, in which `None` means off. `given` is the user's layers, highest precedence first.
    pub(crate) fn resolve(given: &[&Settings], model: &Settings) -> Result<Settings> {
        given.iter().try_for_each(|layer| layer.check_ranges())?;
        let ours = Self { temperature: Some(0.8), top_p: Some(0.95), length_penalty: Some(1.0), ..Self::default() };
        let all = Self::merge(given.iter().copied().chain([model, &ours]));

        let beams = all.beams.filter(|&beams| beams > 1);
        let mut effective = Self { temperature: all.temperature.filter(|_| beams.is_none()), ..Self::default() };
        let draws = effective.temperature.is_some_and(|temperature| temperature > 0.0);
        let lists = if draws { &[EDITS, SHAPING, CUTS][..] } else { &[EDITS] };
        lists.iter().copied().flatten().try_for_each(|sampler| (sampler.resolve)(&all, &mut effective))?;

        let effective = effective.or(Self::for_chat(given)?);
        let effective = Self {
            max_tokens: all.max_tokens,
            stop: all.stop.filter(|texts| !texts.is_empty()),
            stop_token_ids: all.stop_token_ids.filter(|ids| !ids.is_empty()),
            ignore_eos: all.ignore_eos.filter(|&on| on),
            // A seed that is drawn is short enough to type again.
            seed: all.seed.or_else(|| Some(rand::random::<u32>().into())),
            samples: all.samples.filter(|&samples| samples > 1),
            beams,
            length_penalty: all.length_penalty.filter(|_| beams.is_some()),
            logprobs: all.logprobs,
            json_schema: all.json_schema,
            regex: all.regex,
            grammar: all.grammar,
            truncate: all.truncate.filter(|&on| on),
            draft: all.draft,
            ..effective
        };
        effective.refuse_contradictions(given)?;
        Ok(effective)
    }

    fn refuse_contradictions(&self, given: &[&Settings]) -> Result<()> {
        if let Some((min, max)) = self.min_tokens.zip(self.max_tokens).filter(|(min, max)| min > max) {
            fail!(Settings, "`min_tokens` ({min}) is above `max_tokens` ({max}); raise `max_tokens`");
        }
        // Only options of at least the precedence of `beams` can contradict it.
        let layers = given.iter().position(|layer| layer.beams.is_some()).map_or(given.len(), |at| at + 1);
        let mut beside = Self::merge(given[..layers].iter().copied());
        let Some(beams) = self.beams else {
            if beside.length_penalty.is_some_and(|penalty| penalty != 1.0) {
                fail!(Settings, "`length_penalty` ranks beams; give `beams` above 1, or leave it out");
            }
            return Ok(());
        };
        // A temperature of 0 (no sampling) or 1 (no scaling) does not contradict beam search.
        beside.temperature.take_if(|&mut temperature| temperature == 0.0 || temperature == 1.0);
        let mut sampling = Self::default();
        [SHAPING, CUTS].into_iter().flatten().try_for_each(|sampler| (sampler.resolve)(&beside, &mut sampling))?;
        if let Some(option) = sampling.given_options().next() {
            fail!(Settings, "beam search does not sample, so `{option}` cannot go with `beams`; leave one out");
        }
        if let Some(samples) = self.samples.filter(|&samples| samples > beams) {
            fail!(Settings, "`samples` ({samples}) is above `beams` ({beams}); raise `beams`");
        }
        Ok(())
    }
}
