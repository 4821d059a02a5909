//! A loaded model with all its parts in view: how it is loaded, and the engines that run it.

pub mod fit;
pub mod format;
mod generation_config;
mod guessers;
pub mod load;
mod options;
mod packed;
pub mod processor;
pub mod text;

use std::sync::Arc;
use std::time::Duration;

use format::WeightFormat;
pub use options::{Device, Kv, LoadOptions, Weights};
use processor::Processor;

use crate::checkpoint::Checkpoint;
use crate::checkpoint::packed::Writer;
use crate::decode::Language;
use crate::encoding::{MIB, PROMPT_LIMIT_MIB};
use crate::engine::{Engine, EngineOptions};
use crate::error::{Error, Result, fail};
use crate::kernels::Cpu;
use crate::kv::Budget;
use crate::model::Network;
use crate::text::{Template, TemplateInput, Tokenizer};

pub struct Runtime {
    pub checkpoint: Checkpoint,
    pub tokenizer: Tokenizer,
    /// A template that is missing or broken stops only chat.
    template: Result<Template>,
    pub language: Arc<Language>,
    pub network: Arc<dyn Network>,
    pub cpu: Arc<Cpu>,
    pub processor: Processor,
    /// Why `auto` found no GPU, in a build that supports one.
    pub why_no_gpu: Option<Error>,
    pub weights: WeightFormat,
    /// About how many bytes the weights take.
    weight_bytes: u64,
    /// Set if this run is to leave a packed copy.
    pub copy_writer: Option<Arc<Writer>>,
    /// About what a narrow copy would take, or why the model can have none.
    pub narrow_copy_bytes: Result<u64, String>,
    pub draft_model: Option<Box<Runtime>>,
    pub cache_bytes: usize,
    /// How long loading took, without any download.
    pub load_time: Duration,
}

impl Runtime {
    pub fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        refuse_huge_prompt(prompt.len())?;
        self.tokenizer.encode(prompt)
    }

    pub fn template(&self) -> Result<&Template> {
        self.template.as_ref().map_err(Error::clone)
    }

    pub fn encode_chat(&self, conversation: TemplateInput) -> Result<Vec<u32>> {
        encode_chat(&self.tokenizer, self.template()?, conversation)
    }

    pub fn cache_budget(&self) -> Budget<'_> {
        let cache = &self.network.shape().cache;
        Budget { blocks: self.cache_bytes / cache.bytes_per_block(), groups: &cache.groups }
    }

    /// How far a long-lived engine's cache may grow just to keep prefixes. Such a cache always fills up, so whatever
    /// its budget, it takes at most half of the memory that the weights leave.
    pub fn retained_cache_bytes(&self) -> usize {
        self.cache_bytes.min(self.processor.memory().saturating_sub(self.all_weight_bytes() as usize) / 2)
    }

    /// The cache's budget and the guessers are this model's, whatever `options` says.
    pub fn engine_with(&self, options: EngineOptions) -> Engine {
        let options = EngineOptions { cache_bytes: self.cache_bytes, guessers: self.guessers(), ..options };
        Engine::new(&self.network, &self.cpu, options)
    }

    /// The writers of the packed copies that this run is to leave.
    pub fn copy_writers(&self) -> impl Iterator<Item = &Arc<Writer>> {
        self.copy_writer.iter().chain(self.draft_model.iter().flat_map(|draft| &draft.copy_writer))
    }
}

fn encode_chat(tokenizer: &Tokenizer, template: &Template, conversation: TemplateInput) -> Result<Vec<u32>> {
    refuse_huge_prompt(conversation.messages.iter().map(|message| message.role.len() + message.content.len()).sum())?;
    tokenizer.encode_chat(template.variant(conversation.arguments.contains_key("tools"))?, conversation)
}

pub fn refuse_huge_prompt(bytes: usize) -> Result<()> {
    if bytes > PROMPT_LIMIT_MIB * MIB {
        fail!(Input, "the prompt is larger than the limit of {PROMPT_LIMIT_MIB} MiB");
    }
    Ok(())
}
