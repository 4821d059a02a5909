//! A loaded model with all its parts in view, for the commands and the tests.

use std::sync::Arc;
use std::time::Duration;

use super::Prompt;
use super::load::Width;
use super::processor::Processor;
use super::record::{Numerics, Provenance};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::config::Json;
use crate::checkpoint::packed::Writer;
use crate::decode::{Language, Plan, Settings};
use crate::encoding::MIB;
use crate::engine::{Engine, EngineOptions};
use crate::error::{Error, Result, fail};
use crate::kernels::Cpu;
use crate::kv::Budget;
use crate::model::Network;
use crate::text::{Message, Template, Tokenizer};

pub const PROMPT_LIMIT_MIB: usize = 4;

pub struct Runtime {
    pub checkpoint: Checkpoint,
    pub tokenizer: Tokenizer,
    /// A template that is missing or broken stops only chat.
    pub(super) template: Result<Template>,
    pub language: Arc<Language>,
    pub network: Arc<dyn Network>,
    pub cpu: Arc<Cpu>,
    pub processor: Processor,
    /// Why `auto` found no GPU, in a build that supports one.
    pub why_no_gpu: Option<Error>,
    pub width: Width,
    /// About what the weights take.
    pub(super) weight_bytes: u64,
    /// Set if this run is to leave a packed copy.
    pub copy_writer: Option<Arc<Writer>>,
    /// About what a narrow copy would take, or why the model can have none.
    pub narrow_copy_bytes: Result<u64, String>,
    pub draft_model: Option<Box<Runtime>>,
    pub cache_bytes: usize,
    /// Without any download.
    pub load_time: Duration,
}

impl Runtime {
    pub fn device_name(&self) -> &'static str {
        self.processor.name()
    }

    pub fn provenance(&self) -> Result<Provenance> {
        let (model, checkpoint) = (self.checkpoint.name.clone(), self.checkpoint.identity()?.to_owned());
        Ok(Provenance {
            model,
            checkpoint,
            weights: self.width.name,
            device: self.device_name(),
            numerics: self.numerics(),
        })
    }

    pub fn numerics(&self) -> Numerics {
        let mut numerics = Numerics { kv: self.network.shape().cache.kv, ..Numerics::default() };
        if self.width.format.is_rotated() && self.processor.has_cpu_bits() {
            numerics.arithmetic = Numerics::ROTATED;
        }
        numerics
    }

    pub fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        refuse_too_many_bytes(prompt.len())?;
        self.tokenizer.encode(prompt)
    }

    pub fn template(&self) -> Result<&Template> {
        self.template.as_ref().map_err(Error::clone)
    }

    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_chat_with(messages, &Json::new())
    }

    /// `arguments` are further variables for the template.
    pub fn encode_chat_with(&self, messages: &[Message], arguments: &Json) -> Result<Vec<u32>> {
        refuse_too_many_bytes(bytes_of(messages))?;
        self.tokenizer.encode_chat(self.template()?, messages, arguments)
    }

    pub fn cache_budget(&self) -> Budget<'_> {
        let cache = &self.network.shape().cache;
        Budget { blocks: self.cache_bytes / cache.bytes_per_block(), groups: &cache.groups }
    }

    /// The longest sequence that both the context and the cache's budget allow.
    pub fn reach(&self) -> usize {
        self.language.context.min(self.cache_budget().longest(1, 0))
    }

    /// `given` is the user's layers of settings, highest precedence first.
    pub fn plan(&self, prompt: &Prompt, given: &[&Settings]) -> Result<Arc<Plan>> {
        self.plan_within(prompt, given, self.cache_budget())
    }

    /// `cache` bounds a reply.
    pub fn plan_within(&self, prompt: &Prompt, given: &[&Settings], cache: Budget) -> Result<Arc<Plan>> {
        match prompt {
            Prompt::Text(text) => Plan::new(&self.language, self.encode(text)?, given),
            Prompt::Messages(messages) => Plan::reply(&self.language, self.encode_chat(messages)?, given, cache),
        }
    }

    pub fn engine(&self) -> Engine {
        self.engine_with(EngineOptions::default())
    }

    /// Its steps have room for a token of each of `batch_size` requests.
    pub fn engine_for(&self, batch_size: usize) -> Engine {
        self.engine_with(EngineOptions::default().with_room_for(batch_size))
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

pub fn refuse_huge_prompt(prompt: &Prompt) -> Result<()> {
    refuse_too_many_bytes(match prompt {
        Prompt::Text(text) => text.len(),
        Prompt::Messages(messages) => bytes_of(messages),
    })
}

fn bytes_of(messages: &[Message]) -> usize {
    messages.iter().map(|message| message.role.len() + message.content.len()).sum()
}

fn refuse_too_many_bytes(bytes: usize) -> Result<()> {
    if bytes > PROMPT_LIMIT_MIB * MIB {
        fail!(Input, "the prompt is larger than the limit of {PROMPT_LIMIT_MIB} MiB");
    }
    Ok(())
}
