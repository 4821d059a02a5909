//! The perplexity of a long text under a sliding window, and the damage that narrow weights do.

use serde::Serialize;

use crate::api::runtime::Runtime;
use crate::decode::choosers::best_token;
use crate::decode::{Report, Scored, Scoring, log_sum_exp};
use crate::engine::{Engine, EngineOptions, Event};
use crate::error::{Error, ErrorKind, Result, fail, fault};
use crate::kernels::scan;
use crate::kernels::simd::Isa;

pub const TEXT_LIMIT_MIB: usize = 16;
const LARGEST_DEFAULT_STRIDE: usize = 1024;

#[derive(Debug, Serialize)]
pub struct Perplexity {
    /// Those that were scored. A window's first token has nothing before it, so it never is.
    pub tokens: usize,
    pub text_tokens: usize,
    /// Absent if it is the model's context.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<usize>,
    pub stride: usize,
    pub perplexity: f64,
    #[serde(flatten)]
    pub damage: Option<Damage>,
}

#[derive(Debug, Default, Clone, Serialize)]
pub struct Damage {
    /// The mean divergence from the reference's distribution, in nats.
    pub kl: f64,
    pub top1_agreement: f64,
}

/// All in tokens.
#[derive(Debug, Default, Clone, Copy)]
pub struct WindowOptions {
    pub window: Option<usize>,
    pub stride: Option<usize>,
    /// Only this much of the text is used.
    pub limit: Option<usize>,
}

/// A text cut as in the perplexity guide of transformers: each window scores the tokens that no earlier one reached.
pub struct Windows {
    tokens: Vec<u32>,
    window: usize,
    stride: usize,
}

impl Windows {
    pub fn new(runtime: &Runtime, text: &str, WindowOptions { window, stride, limit }: WindowOptions) -> Result<Self> {
        let context = runtime.language.context;
        let window = window.unwrap_or(context);
        if window > context {
            fail!(Settings, "`window` must be at most the context of {context} tokens, not {window}");
        }
        let stride = stride.unwrap_or(window.min(LARGEST_DEFAULT_STRIDE));
        if !(1..=window).contains(&stride) {
            fail!(Settings, "`stride` must be from 1 to the window of {window} tokens, not {stride}");
        }
        let tokens = runtime.tokenizer.encode_first(text, limit.unwrap_or(usize::MAX))?;
        if tokens.len().min(window) < 2 {
            fail!(Input, "a perplexity needs at least 2 tokens, and the text has {}", tokens.len());
        }
        Ok(Self { tokens: runtime.language.check_prompt(tokens)?, window, stride })
    }

    /// Each window's tokens, and the index of the first that it scores.
    fn iter(&self) -> impl Iterator<Item = (&[u32], usize)> {
        let (mut reached, starts) = (0usize, (0..self.tokens.len()).step_by(self.stride));
        starts.filter_map(move |start| {
            let end = self.tokens.len().min(start + self.window);
            let first = std::mem::replace(&mut reached, end).saturating_sub(start).max(1);
            (start + first < end).then(|| (&self.tokens[start..end], first))
        })
    }

    pub fn scored_tokens(&self) -> usize {
        self.iter().map(|(window, first)| window.len() - first).sum()
    }

    /// `on_progress` is told how many tokens each step scored.
    pub fn score(
        &self,
        runtime: &Runtime,
        reference: Option<&Runtime>,
        on_progress: &mut dyn FnMut(usize),
    ) -> Result<Perplexity> {
        let (isa, mut logprob, mut damage) = (runtime.cpu.isa, 0.0, Damage::default());
        let engine =
            |runtime: &Runtime| runtime.engine_with(EngineOptions { prefix_cache: false, ..Default::default() });
        // Both engines plan the same steps, so only one step's logits are ever held.
        let (mut ours, mut theirs) = (engine(runtime), reference.map(engine));
        for (window, first) in self.iter() {
            for engine in [&mut ours].into_iter().chain(&mut theirs) {
                let scoring = Scoring::new(isa, window.to_vec(), first, reference.is_some());
                engine.submit(Box::new(scoring)).map_err(naming_the_window)?;
            }
            while ours.requests() > 0 {
                let scores = step(&mut ours).map_err(naming_the_window)?;
                logprob = scores.iter().fold(logprob, |sum, token| sum + token.logprob);
                let expected = theirs.as_mut().map(step).transpose().map_err(naming_the_window)?.unwrap_or_default();
                let mut each = vec![Damage::default(); expected.len()];
                runtime.cpu.pool.for_each(each.iter_mut().zip(expected.iter().zip(&scores)), |(one, (from, to))| {
                    *one = Damage::between(isa, &from.logits, &to.logits);
                });
                for one in each {
                    damage.kl += one.kl;
                    damage.top1_agreement += one.top1_agreement;
                }
                on_progress(scores.len());
            }
        }
        let tokens = self.scored_tokens();
        let mean = |sum: f64| sum / tokens as f64;
        Ok(Perplexity {
            tokens,
            text_tokens: self.tokens.len(),
            window: Some(self.window).filter(|&window| window != runtime.language.context),
            stride: self.stride,
            perplexity: libm::exp(-mean(logprob)),
            damage: reference.map(|_| Damage { kl: mean(damage.kl), top1_agreement: mean(damage.top1_agreement) }),
        })
    }
}

fn naming_the_window(why: Error) -> Error {
    match why.kind() {
        ErrorKind::Memory => fault!(Memory, "{why}, or score fewer tokens at once with `window`"),
        _ => why,
    }
}

fn step(engine: &mut Engine) -> Result<Vec<Scored>> {
    let scores = engine.step()?.into_iter().filter_map(|event| match event {
        Event::Report(_, Report::Scored(scored)) => Some(Ok(scored)),
        Event::Report(..) => None,
        Event::Finished(_, outcome) => outcome.err().map(Err),
    });
    scores.collect()
}

impl Damage {
    /// At one position.
    pub fn between(isa: Isa, reference: &[f32], logits: &[f32]) -> Self {
        let mut weights = vec![0.0; reference.len()];
        let total = scan::exponentiate(isa, reference, scan::max(isa, reference), &mut weights);
        let shift = log_sum_exp(isa, reference) - log_sum_exp(isa, logits);
        let terms = weights.iter().zip(reference).zip(logits);
        let sum: f64 = terms.map(|((&weight, &a), &b)| f64::from(weight) * (f64::from(a) - f64::from(b) - shift)).sum();
        Self { kl: sum / total, top1_agreement: f64::from(best_token(isa, reference) == best_token(isa, logits)) }
    }
}
