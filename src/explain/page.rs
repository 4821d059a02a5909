//! One HTML page that needs no network. The data goes in as JSON, and the script sets it only as text.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::Step;
use super::output::{Fragment, Output};
use super::table::visible;
use super::words::{BEAM_GLOSSARY, SURPRISE_LEVELS, TOKEN_GLOSSARY, ending, surprise_level};
use crate::decode::{Candidate, Choice, Extension, FinishReason, Plan, Trace};

const FRAME: &str = include_str!("page/page.html");
const STYLE: &str = include_str!("page/page.css");
const SCRIPT: &str = concat!(
    include_str!("page/common.js"),
    include_str!("page/tokens.js"),
    include_str!("page/beams.js"),
    include_str!("page/main.js"),
);

pub struct Page<'a> {
    pub model: &'a str,
    pub prompt: &'a str,
    /// The settings as they would be typed, with one item for each flag and its value.
    pub flags: &'a [String],
    pub plan: &'a Plan,
    pub steps: &'a [Step],
    /// The results of a beam search.
    pub choices: &'a [Choice],
    /// `None` if the user stopped the output.
    pub finish_reason: Option<FinishReason>,
}

impl Page<'_> {
    pub fn html(&self) -> String {
        let mut traces = Vec::new();
        let mut beams = Vec::new();
        for step in self.steps {
            match step {
                Step::Token(trace) => traces.push(&**trace),
                Step::Beams { beams: extensions, .. } => beams.push(Value::from_iter(extensions.iter().map(extension))),
            }
        }
        let output = Output::new(self.plan, traces.iter().copied());
        let data = json!({
            "model": self.model,
            "prompt": self.prompt,
            "gap": output.separator,
            "flags": self.flags,
            "vocabulary": self.plan.language.vocabulary.size(),
            "levels": SURPRISE_LEVELS.map(|(_, label)| label),
            "glossary": if beams.is_empty() { &TOKEN_GLOSSARY[..] } else { &BEAM_GLOSSARY },
            "ending": self.finish_reason.map(|reason| output.ending(reason)),
            "tokens": Value::from_iter(traces.iter().zip(&output.fragments).map(|(trace, text)| token(trace, text))),
            "beams": beams,
            "results": Value::from_iter(self.choices.iter().map(result)),
        });
        // With < escaped, the data cannot close its script element. It goes in last, so no marker in it is replaced.
        let data = data.to_string().replace('<', "\\u003c");
        FRAME.replace("/*STYLE*/", STYLE).replace("/*SCRIPT*/", SCRIPT).replace("/*DATA*/", &data)
    }
}

fn token(trace: &Trace, fragment: &Fragment) -> Value {
    let shown = trace.candidates.iter().chain(&trace.around_cut).chain([&trace.drawn]);
    let by_rank: BTreeMap<_, _> = shown.map(|candidate| (candidate.rank, candidate)).collect();
    json!({
        "piece": fragment.text,
        "removed": fragment.removed,
        "level": surprise_level(trace.drawn.model_prob),
        "rank": trace.drawn.rank,
        "rows": Value::from_iter(by_rank.into_values().map(row)),
        "entropy": trace.entropy,
        "kept": trace.kept,
        "cutting": trace.cutting_filters(),
    })
}

fn row(candidate: &Candidate) -> Value {
    // Seven digits are more than the page shows, and keep it small.
    let short = |share: f64| format!("{share:.6e}").parse().unwrap_or(share);
    json!({
        "rank": candidate.rank,
        "label": visible(&candidate.bytes),
        "model": short(candidate.model_prob),
        "shaped": candidate.shaped_prob.map(short),
        "total": candidate.total.map(short),
        "draw": short(candidate.prob),
        "cutBy": candidate.cut_by,
        "lowered": candidate.lowered_by,
        "raised": candidate.raised_by,
    })
}

/// The script joins a beam's bytes, since its whole text at every step would make the page quadratic.
fn extension(Extension { parent, bytes, sum, fate, score, .. }: &Extension) -> Value {
    json!({"parent": parent, "label": visible(bytes), "bytes": bytes, "sum": sum, "fate": fate, "score": score})
}

fn result(choice: &Choice) -> Value {
    let ending = match choice.finish_reason {
        FinishReason::Eos => "It ended by itself.".into(),
        reason => ending(reason, choice.stop.as_deref(), false),
    };
    json!({"text": choice.text, "score": choice.score, "ending": ending})
}
