//! From a plan to the strategy that carries it out.

use std::sync::Arc;

use super::beams::Beams;
use super::labelling::Labelling;
use super::reply::Reader;
use super::samples::Samples;
use super::{Branch, Compiled, Language, Plan, Plugins, Strategy};
use crate::error::{Result, fail};

impl Plan {
    /// Compiles its constraint and its tools, if it has any.
    pub fn compile(&self) -> Result<Compiled> {
        let Language { grammars, vocabulary, .. } = &*self.language;
        let calls = self.reply_form.as_ref().and_then(|form| form.calls.as_ref());
        let calls = calls.map(|calls| grammars.get_calls(&calls.tools, calls.format, calls.is_single, vocabulary));
        let compiled = Compiled { output: self.language.compile(&self.settings)?, calls: calls.transpose()? };
        if let Some(form) = self.reply_form.as_ref().filter(|form| !form.prefill.is_empty())
            && Reader::new(self, form, compiled.calls.clone(), None).has_failed()
        {
            let option = if self.settings.prefill.is_some() { "prefill" } else { "continue_final_message" };
            fail!(Settings, "the start of the reply (`{option}`) opens a call that fits none of the tools; mend it");
        }
        Ok(compiled)
    }

    pub fn strategy(self: &Arc<Self>, compiled: Compiled, plugins: Plugins) -> Box<dyn Strategy> {
        if let Some(labels) = &self.labels {
            return Box::new(Labelling::new(self, labels));
        }
        let root = Branch::new(self, compiled, plugins);
        match self.settings.beams {
            Some(width) => Box::new(Beams::new(root, width)),
            None => Box::new(Samples::new(root)),
        }
    }

    /// The start of an output that the caller takes forward itself.
    pub fn branch(self: &Arc<Self>) -> Result<Branch> {
        Ok(Branch::new(self, self.compile()?, Plugins::default()))
    }
}
