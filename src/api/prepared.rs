//! A request that is ready to run.

use std::fmt;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::decode::{Compiled, Completion, Plan, Plugins, Settings, Strategy, Timings};
use crate::error::{Result, fail};

/// A request whose prompt is tokens and whose settings and seed are settled. See [`Model::prepare`](crate::Model::prepare).
///
/// Clones are cheap, and may go to other threads. On the CPU, each run of one gives the same result.
#[derive(Clone)]
pub struct Prepared {
    shared: Arc<Shared>,
    pub(super) group: u64,
}

struct Shared {
    plan: Arc<Plan>,
    /// The lock is there because a plugged-in step need not be `Sync`.
    plugins: Mutex<Plugins>,
    compiled: OnceLock<Result<Compiled>>,
}

impl Prepared {
    pub(super) fn new(plan: Arc<Plan>, plugins: Plugins) -> Result<Self> {
        if plan.settings.beams.is_some() && plugins.chooser.is_some() {
            fail!(Settings, "beam search ranks tokens itself, so a chooser cannot go with `beams`");
        }
        let shared = Shared { plan, plugins: Mutex::new(plugins), compiled: OnceLock::new() };
        Ok(Self { shared: Arc::new(shared), group: 0 })
    }

    /// The tokens that the model will read.
    pub fn prompt(&self) -> &[u32] {
        &self.plan().prompt
    }

    /// How many tokens `truncate` dropped from the start of the prompt.
    pub fn truncated_tokens(&self) -> usize {
        self.plan().truncated_tokens
    }

    /// The settings that will shape the output. Here `None` means off.
    pub fn settings(&self) -> &Settings {
        &self.plan().settings
    }

    /// The seed that was given, or the one that was drawn.
    pub fn seed(&self) -> u64 {
        self.plan().seed
    }

    /// The most tokens that each choice may get, which is less than `max_tokens` if the context ends sooner.
    pub fn max_tokens(&self) -> usize {
        self.plan().limit.tokens
    }

    /// How many outputs grow side by side: its beams, or else its samples.
    pub(crate) fn branches(&self) -> usize {
        self.settings().beams.or(self.settings().samples).unwrap_or(1)
    }

    /// Puts it in a group, such as one user's. Each group gets an equal share of a session's steps, of its cache and of
    /// the places that come free in its batch, however many requests it has. The default is group 0.
    pub fn group(self, group: u64) -> Self {
        Self { group, ..self }
    }

    /// Compiles any JSON schema, regular expression, grammar or tools that it has. Submitting the request does this too, but
    /// it can take a second, so a server does it first on a thread that no other request waits for.
    pub fn compile(&self) -> Result<()> {
        self.compiled().map(drop)
    }

    fn compiled(&self) -> Result<Compiled> {
        self.shared.compiled.get_or_init(|| self.plan().compile()).clone()
    }

    pub(super) fn plan(&self) -> &Arc<Plan> {
        &self.shared.plan
    }

    pub(super) fn strategy(&self) -> Result<Box<dyn Strategy>> {
        let plugins = self.shared.plugins.lock().clone();
        Ok(self.plan().strategy(self.compiled()?, plugins))
    }

    /// Its result without any output, which still says how the output would be made.
    pub(crate) fn without_choices(&self, timings: Timings) -> Completion {
        self.plan().completion(Vec::new(), timings)
    }
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = f.debug_struct("Prepared");
        fields.field("prompt", &self.prompt()).field("settings", self.settings()).field("seed", &self.seed());
        fields.finish_non_exhaustive()
    }
}
