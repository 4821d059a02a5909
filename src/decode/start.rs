//! From a plan to the strategy that carries it out.

use std::sync::Arc;

use super::beams::Beams;
use super::labelling::Labelling;
use super::samples::Samples;
use super::{Branch, Grammar, Plan, Plugins, Strategy};
use crate::error::Result;

impl Plan {
    /// `grammar` is the plan's constraint, already compiled.
    pub fn strategy(self: &Arc<Self>, grammar: Option<Grammar>, plugins: Plugins) -> Box<dyn Strategy> {
        if let Some(labels) = &self.labels {
            return Box::new(Labelling::new(self, labels));
        }
        let root = Branch::new(self, grammar, plugins);
        match self.settings.beams {
            Some(width) => Box::new(Beams::new(root, width)),
            None => Box::new(Samples::new(root)),
        }
    }

    /// The start of an output that the caller takes forward itself.
    pub fn branch(self: &Arc<Self>) -> Result<Branch> {
        Ok(Branch::new(self, self.language.compile(&self.settings)?, Plugins::default()))
    }
}
