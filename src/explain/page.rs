//! One HTML page that needs no network. The data goes in as JSON, and the script sets it only as text.

use serde_json::{Value, json};

use super::table::visible;
use super::{Step, pieces};
use crate::decode::{Candidate, Choice, Plan};

const FRAME: &str = include_str!("page/page.html");
const STYLE: &str = include_str!("page/page.css");
const SCRIPT: &str = include_str!("page/page.js");

pub struct Page<'a> {
    pub model: &'a str,
    pub prompt: &'a str,
    /// The settings, as they would be typed.
    pub flags: &'a str,
    pub plan: &'a Plan,
    pub steps: &'a [Step],
    pub choices: &'a [Choice],
}

impl Page<'_> {
    pub fn html(&self) -> String {
        let row = |Candidate { id, rank, model_prob, prob, total, cut_by, bytes, .. }: &Candidate| {
            let round = |share: &f64| *share as f32;
            json!({"id": id, "rank": rank, "label": visible(bytes), "model": round(model_prob), "draw": round(prob), "total": total.as_ref().map(round), "cutBy": cut_by})
        };
        let (mut traces, mut beams) = (Vec::new(), Vec::<Value>::new());
        for step in self.steps {
            match step {
                Step::Token(trace) => traces.push(trace),
                // The script joins a beam's bytes, since its whole text at every step would make the page quadratic.
                Step::Beams { beams: step, .. } => beams.push(Value::from_iter(step.iter().map(|way| {
                    json!({"parent": way.parent, "label": visible(&way.bytes), "bytes": way.bytes, "sum": way.sum, "fate": way.fate})
                }))),
            }
        }
        let tokens = traces.iter().zip(pieces(traces.iter().copied())).map(|(trace, piece)| {
            let candidates = Value::from_iter(trace.candidates.iter().map(row));
            json!({"piece": piece, "drawn": row(&trace.drawn), "candidates": candidates, "entropy": trace.entropy, "kept": trace.kept, "filters": trace.filters})
        });
        let data = json!({
            "model": self.model,
            "prompt": self.prompt,
            "gap": if self.plan.prompt.is_empty() { " " } else { "" },
            "flags": self.flags,
            "vocabulary": self.plan.language.vocabulary.size(),
            "tokens": Value::from_iter(tokens),
            "beams": beams,
            "results": Value::from_iter(self.choices.iter().map(|choice| json!({"text": choice.text, "score": choice.score}))),
        });
        // With no <, nothing in the data can end its element. It goes in last, so that it is never searched.
        let data = data.to_string().replace('<', "\\u003c");
        FRAME.replace("/*STYLE*/", STYLE).replace("/*SCRIPT*/", SCRIPT).replace("/*DATA*/", &data)
    }
}
