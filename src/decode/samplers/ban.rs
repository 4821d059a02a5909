//! Keeps given texts out of the output, however they are split into tokens.
//!
//! A token is cut if it would complete one: because it holds all of it, or because it begins with the rest of one that the
//! output's last bytes have begun.

use std::collections::BTreeSet;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, AhoCorasickKind};

use super::{CUT, Effect, Sampler, Stage, check_texts};
use crate::decode::{Context, Filter, Plan, Settings};
use crate::error::{Result, fail};

pub const SAMPLER: Sampler = Sampler { resolve, start };

const MAX_TEXTS: usize = 1024;
const MAX_TEXT_BYTES: usize = 256;

fn resolve(given: &Settings, effective: &mut Settings) -> Result<()> {
    let texts = check_texts("ban", &given.ban, MAX_TEXTS, MAX_TEXT_BYTES)?;
    if texts.iter().flatten().any(String::is_empty) {
        fail!(Settings, "`ban` has an empty text, which every output contains; leave it out");
    }
    if texts.iter().flatten().any(|text| text.contains(char::REPLACEMENT_CHARACTER)) {
        fail!(
            Settings,
            "`ban` has U+FFFD, which stands for any bytes that are not text; to keep those out, use `regex`"
        );
    }
    effective.ban = texts.filter(|texts| !texts.is_empty());
    Ok(())
}

fn start(plan: &Plan) -> Option<Stage> {
    let (texts, vocabulary) = (plan.settings.ban.as_deref()?, &plan.language.vocabulary);
    // This kind is the quickest to build, and it is used only once.
    let searcher = AhoCorasick::builder().kind(Some(AhoCorasickKind::NoncontiguousNFA)).build(texts);
    let searcher = searcher.expect("the texts are within the limits");
    let always = (0..vocabulary.size() as u32).filter(|&token| searcher.is_match(vocabulary.bytes(token))).collect();
    Effect::Other.of(Ban { texts: texts.into(), always, end_tokens: Arc::clone(&plan.end_tokens) })
}

#[derive(Clone)]
struct Ban {
    texts: Arc<[String]>,
    /// The tokens that hold a whole text.
    always: Arc<[u32]>,
    /// An end token's text never joins the output, so these are never cut.
    end_tokens: Arc<[u32]>,
}

impl Filter for Ban {
    fn name(&self) -> &str {
        "ban"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        let backwards = context.generated().iter().rev().flat_map(|&token| context.token_bytes(token).iter().rev());
        let mut tail: Vec<u8> = backwards.take(MAX_TEXT_BYTES).copied().collect();
        tail.reverse();

        let splits = self.texts.iter().flat_map(|text| (1..text.len()).map(|at| text.as_bytes().split_at(at)));
        // Many texts may share a rest, whose tokens are then visited once.
        let rests: BTreeSet<_> = splits.filter(|(start, _)| tail.ends_with(start)).map(|(_, rest)| rest).collect();
        let completing = rests.into_iter().flat_map(|rest| context.vocabulary.starting_with(rest));
        let end_logits: Vec<_> = self.end_tokens.iter().map(|&token| logits[token as usize]).collect();
        self.always.iter().chain(completing).for_each(|&token| logits[token as usize] = CUT);
        self.end_tokens.iter().zip(end_logits).for_each(|(&token, logit)| logits[token as usize] = logit);
        Ok(())
    }
}
