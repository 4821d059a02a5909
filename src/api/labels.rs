//! The answers that a request may choose among.

use std::fmt;
use std::sync::Arc;

use crate::decode::{LabelSet, Language, Settings};
use crate::error::{Result, fail};
use crate::runtime::Runtime;

/// Answers to choose among, split into one model's tokens. Clones are cheap.
///
/// A label's probability is the sum over its spellings, with and without a leading space, as given and capitalised, less
/// that of the longer labels that begin with its tokens.
///
/// ```no_run
/// use nextok::{Model, Request};
///
/// let model = Model::load("gpt2")?;
/// let labels = model.labels(["positive", "negative"])?;
/// let completion = model.generate(Request::new("Review: I love it.\nSentiment:").labels(&labels))?;
/// println!("{} of {:?}", completion.text(), completion.labels);
/// # Ok::<(), nextok::Error>(())
/// ```
#[derive(Clone)]
pub struct Labels {
    set: Arc<LabelSet>,
    language: Arc<Language>,
}

impl Labels {
    pub(super) fn new(runtime: &Runtime, names: Vec<String>) -> Result<Self> {
        let set = LabelSet::new(names, |text| runtime.tokenizer.encode_continuation(text))?;
        runtime.language.check_prompt(set.spellings.iter().flat_map(|one| one.tokens.clone()).collect())?;
        Ok(Self { set: Arc::new(set), language: Arc::clone(&runtime.language) })
    }

    /// The labels, as they were given.
    pub fn names(&self) -> &[String] {
        &self.set.names
    }

    /// Refuses labels and settings that no model could run together.
    pub(crate) fn check(names: &[String], settings: &Settings) -> Result<()> {
        LabelSet::check_names(names)?;
        settings.check_beside_labels()
    }

    pub(super) fn for_language(&self, language: &Arc<Language>) -> Result<&Arc<LabelSet>> {
        if !Arc::ptr_eq(&self.language, language) {
            fail!(Input, "the labels were made by another model; make them with this request's");
        }
        Ok(&self.set)
    }
}

impl fmt::Debug for Labels {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Labels").field(&self.names()).finish()
    }
}
