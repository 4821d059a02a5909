//! The perplexity of a long text under a sliding window.

use serde::Serialize;

use super::Damage;
use crate::error::fail;
use crate::{Error, ErrorKind, Event, Model, PrefixCache, Result, ScoreRequest, Session, SessionOptions, TokenScore};

pub const TEXT_LIMIT_MIB: usize = 16;
const LARGEST_DEFAULT_STRIDE: usize = 1024;

#[derive(Debug, Serialize)]
pub struct Perplexity {
    /// The tokens that were scored. A window's first token has nothing before it, so it never is.
    pub tokens: usize,
    pub text_tokens: usize,
    /// The window's length, or `None` if it is the model's context.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<usize>,
    pub stride: usize,
    pub perplexity: f64,
    #[serde(flatten)]
    pub damage: Option<Damage>,
}

/// Each of these counts tokens.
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
    pub fn new(model: &Model, text: &str, WindowOptions { window, stride, limit }: WindowOptions) -> Result<Self> {
        let context = model.context_length();
        let window = window.unwrap_or(context);
        if window > context {
            fail!(Settings, "`window` must be at most the context of {context} tokens, not {window}");
        }
        let stride = stride.unwrap_or(window.min(LARGEST_DEFAULT_STRIDE));
        if !(1..=window).contains(&stride) {
            fail!(Settings, "`stride` must be from 1 to the window of {window} tokens, not {stride}");
        }
        let tokens = model.tokenize_first(text, limit.unwrap_or(usize::MAX))?;
        if tokens.len().min(window) < 2 {
            fail!(Input, "a perplexity needs at least 2 tokens, and the text has {}", tokens.len());
        }
        Ok(Self { tokens, window, stride })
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
        model: &Model,
        reference: Option<&Model>,
        on_progress: &mut dyn FnMut(usize),
    ) -> Result<Perplexity> {
        let mut logprob = 0.0;
        let mut damage = Damage::default();
        let session = |model: &Model| model.session_with(&SessionOptions::default().prefix_cache(PrefixCache::Off));
        // Both sessions plan the same steps, so only one step's logits are ever held.
        let (mut ours, mut theirs) = (session(model), reference.map(session));
        for (window, first) in self.iter() {
            for session in [&mut ours].into_iter().chain(&mut theirs) {
                let request = ScoreRequest::tokens(&window[..first], &window[first..]);
                let request = if reference.is_some() { request.logits() } else { request };
                session.submit_score(request).map_err(suggest_smaller_window)?;
            }
            while ours.active_requests() > 0 {
                let scores = step(&mut ours).map_err(suggest_smaller_window)?;
                logprob = scores.iter().fold(logprob, |sum, token| sum + token.logprob);
                if let Some(theirs) = &mut theirs {
                    damage.add(model, &step(theirs).map_err(suggest_smaller_window)?, &scores);
                }
                on_progress(scores.len());
            }
        }
        let tokens = self.scored_tokens();
        let mean = |sum: f64| sum / tokens as f64;
        Ok(Perplexity {
            tokens,
            text_tokens: self.tokens.len(),
            window: Some(self.window).filter(|&window| window != model.context_length()),
            stride: self.stride,
            perplexity: libm::exp(-mean(logprob)),
            damage: reference.map(|_| Damage { kl: mean(damage.kl), top1_agreement: mean(damage.top1_agreement) }),
        })
    }
}

fn suggest_smaller_window(why: Error) -> Error {
    match why.kind() {
        ErrorKind::Memory => why.suffixed(", or score fewer tokens at once with `window`"),
        _ => why,
    }
}

fn step(session: &mut Session) -> Result<Vec<TokenScore>> {
    let scores = session.step()?.into_iter().filter_map(|(_, event)| match event {
        Event::TokenScore(score) => Some(Ok(score)),
        Event::Failed(why) => Some(Err(why)),
        _ => None,
    });
    scores.collect()
}
