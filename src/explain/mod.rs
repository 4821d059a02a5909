//! Views of the traces that decoding records: tables, an interactive screen and a page.

mod beams;
mod explorer;
mod knobs;
mod odds;
mod page;
mod screen;
pub mod table;

use std::sync::Arc;

use beams::Outputs;
pub use beams::Way;
pub use explorer::Explorer;
pub use odds::{Odds, Scale};
pub use page::Page;
pub use screen::Screen;
use serde::Serialize;

use crate::api::runtime::Runtime;
use crate::decode::{Choice, Plan, Plugins, Report, Trace};
use crate::engine::{Event, Timings};
use crate::error::Result;
use crate::text::TextStream;

/// One line of JSON.
#[derive(Debug, Clone, Serialize)]
#[serde(untagged)]
pub enum Step {
    Token(Trace),
    Beams { step: usize, beams: Vec<Way> },
}

/// Runs the plan as `generate` does, and shows each step while `show` says so. `None` if it said no.
///
/// A beam's `before` holds at most the last `bytes_before` of its output.
pub fn run(
    runtime: &Runtime,
    plan: &Arc<Plan>,
    candidates: usize,
    bytes_before: usize,
    show: &mut dyn FnMut(Step) -> bool,
) -> Result<Option<(Vec<Choice>, Timings)>> {
    let (mut engine, mut beam_steps) = (runtime.engine(), 0..);
    let mut outputs = Outputs::new(bytes_before);
    engine.submit(plan.strategy(Plugins { trace: Some(candidates), ..Plugins::default() })?)?;
    loop {
        for event in engine.step()? {
            let steps = match event {
                Event::Report(_, Report::Piece(piece)) => piece.traces.into_iter().map(Step::Token).collect(),
                Event::Report(_, Report::Extensions(extensions)) => {
                    let beams = outputs.extend(extensions);
                    vec![Step::Beams { step: beam_steps.next().unwrap_or_default(), beams }]
                }
                Event::Report(..) => Vec::new(),
                Event::Finished(_, outcome) => return outcome.map(Some),
            };
            if !steps.into_iter().all(&mut *show) {
                return Ok(None);
            }
        }
    }
}

/// The whole characters that each step's token completes.
fn pieces<'a>(traces: impl IntoIterator<Item = &'a Trace>) -> Vec<String> {
    let mut text = TextStream::new(&[]);
    let piece = |trace: &Trace| {
        text.push(&trace.drawn.bytes);
        text.take_new().to_owned()
    };
    traces.into_iter().map(piece).collect()
}
