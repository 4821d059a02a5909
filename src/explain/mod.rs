//! Views of the traces that decoding records: tables, an interactive screen and a page.

mod beams;
mod explorer;
mod help;
mod knobs;
mod odds;
mod output;
mod page;
mod screen;
pub mod table;
mod words;

use beams::Outputs;
pub use explorer::Explorer;
pub use odds::{Odds, Scale};
pub use page::Page;
pub use screen::Screen;
use serde::Serialize;

use crate::api::{Model, Prepared};
use crate::decode::{Completion, Event, Extension, Trace};
use crate::error::Result;

/// One line of JSON.
#[derive(Debug, Clone, Serialize)]
#[serde(untagged)]
pub enum Step {
    Token(Box<Trace>),
    Beams { step: usize, beams: Vec<Extension> },
}

/// Runs a traced request as `generate` does, and passes each step to `show`. If that returns false, the run stops and
/// the completion has no choices.
///
/// A beam's `before` holds at most the last `bytes_before` of its output.
pub fn run(
    model: &Model,
    request: &Prepared,
    bytes_before: usize,
    show: &mut dyn FnMut(Step) -> bool,
) -> Result<Completion> {
    let mut outputs = Outputs::new(bytes_before);
    let mut beam_steps = 0..;
    let mut steps_of = |event| match event {
        Event::Piece(piece) => piece.traces.into_iter().map(|trace| Step::Token(trace.into())).collect(),
        Event::Beams(mut beams) => {
            outputs.extend(&mut beams);
            vec![Step::Beams { step: beam_steps.next().unwrap_or_default(), beams }]
        }
        _ => Vec::new(),
    };
    model.session().run(request, |events| events.into_iter().flat_map(&mut steps_of).all(&mut *show))
}
