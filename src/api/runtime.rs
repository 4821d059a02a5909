//! A loaded model with all its parts in view, for the commands and the tests.

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::memory::{machine_memory, refuse_if_too_large};
use super::record::Provenance;
use super::{Device, LoadOptions, Prompt, Weights};
use crate::backend::candle::{Accelerator, CandleBackend};
use crate::backend::cpu::CpuBackend;
use crate::checkpoint::config::{GenerationConfig, OneOrMany, read_json, read_optional_json};
use crate::checkpoint::tensors::{Stored, Tensors};
use crate::checkpoint::{Checkpoint, HubAccess, TokenizerFiles};
use crate::decode::{Language, Plan, Settings};
use crate::encoding::MIB;
use crate::engine::{Engine, EngineOptions};
use crate::error::{Error, Result, fail, fault};
use crate::kernels::Cpu;
use crate::kernels::formats::Width;
use crate::kernels::pool::available_threads;
use crate::kernels::simd::Isa;
use crate::kv::BLOCK_TOKENS;
use crate::model::{Architecture, Network, Shape};
use crate::text::{Message, Template, Tokenizer};

pub const PROMPT_LIMIT_MIB: usize = 4;

pub struct Runtime {
    pub checkpoint: Checkpoint,
    pub tokenizer: Tokenizer,
    /// Read on first use, so that a broken one stops only chat.
    template: OnceLock<Result<Template>>,
    pub language: Arc<Language>,
    pub network: Arc<dyn Network>,
    pub cpu: Arc<Cpu>,
    /// `None` if the model runs on our own kernels.
    pub accelerator: Option<Accelerator>,
    /// Why `auto` found no GPU, in a build that supports one.
    pub why_no_gpu: Option<Error>,
    pub width: Width,
    pub cache_bytes: usize,
    /// Without any download.
    pub load_time: Duration,
}

/// Finds a model's files, downloading them as `access` allows, unless its configuration is one that we cannot run.
pub fn open_checkpoint(name: &str, options: &LoadOptions, access: HubAccess) -> Result<Checkpoint> {
    let access = if options.offline { HubAccess::Never } else { access };
    Checkpoint::open(name, access, options.on_download.clone(), &vet)
}

pub fn vet(config: &Path) -> Result<()> {
    Architecture::read(config).map(drop)
}

pub fn width_for(weights: Weights, tensors: &Tensors) -> Width {
    match (weights, tensors.matrix_format()) {
        (Weights::F32, _) | (Weights::Auto, Stored::F32) => Width::F32,
        (Weights::F16, _) | (Weights::Auto, Stored::F16) => Width::F16,
        (Weights::Bf16, _) | (Weights::Auto, Stored::Bf16) => Width::Bf16,
        (Weights::Q8, _) => Width::Q8,
        (Weights::Q4, _) => Width::Q4,
    }
}

impl Runtime {
    pub fn load(name: &str, options: &LoadOptions) -> Result<Self> {
        Self::load_on(name, options, Isa::from_environment()?)
    }

    pub fn load_on(name: &str, options: &LoadOptions, isa: Isa) -> Result<Self> {
        let (accelerator, why_no_gpu) = match options.device {
            Device::Auto => Accelerator::first().transpose().map_or_else(|why| (None, Some(why)), |gpu| (gpu, None)),
            Device::Cpu => (None, None),
            Device::Cuda(index) => (Some(Accelerator::cuda(index)?), None),
            Device::Metal => (Some(Accelerator::metal()?), None),
            Device::CandleCpu => (Some(Accelerator::cpu()), None),
        };
        Ok(Self { why_no_gpu, ..Self::load_onto(name, options, isa, accelerator)? })
    }

    pub fn load_onto(name: &str, options: &LoadOptions, isa: Isa, accelerator: Option<Accelerator>) -> Result<Self> {
        let cpu = Arc::new(Cpu::new(isa, options.threads.unwrap_or_else(available_threads))?);
        let checkpoint = open_checkpoint(name, options, HubAccess::IfNotCached)?;
        let started = Instant::now();
        let architecture = Architecture::read(&checkpoint.files.config)?;
        if matches!(checkpoint.files.tokenizer, TokenizerFiles::Parts { .. })
            && !matches!(architecture, Architecture::Gpt2(_))
        {
            fail!(Model, "{name} needs tokenizer.json, since vocab.json and merges.txt do not say how it splits words");
        }
        let tensors = Tensors::open(&checkpoint)?;
        let width = width_for(options.weights, &tensors);
        let memory = accelerator.as_ref().and_then(|accelerator| accelerator.memory).unwrap_or_else(machine_memory);
        refuse_if_too_large(&checkpoint.name, architecture.shape().parameters, width, memory)?;

        let (network, text) = std::thread::scope(|scope| {
            let text = scope.spawn(|| load_text(&checkpoint, architecture.shape(), isa));
            let network = match accelerator.clone() {
                Some(accelerator) => architecture.load(CandleBackend::new(accelerator, width), &tensors),
                None => architecture.load(CpuBackend::new(Arc::clone(&cpu), width), &tensors),
            };
            (network, text.join().unwrap_or_else(|_| Err(fault!(Model, "the tokenizer of {name} is damaged"))))
        });
        let (network, (tokenizer, language)) = (network?, text?);
        Ok(Self {
            checkpoint,
            tokenizer,
            template: OnceLock::new(),
            language: Arc::new(language),
            network,
            cpu,
            cache_bytes: options.cache_bytes.unwrap_or(memory / 4),
            accelerator,
            why_no_gpu: None,
            width,
            load_time: started.elapsed(),
        })
    }

    pub fn device_name(&self) -> &'static str {
        self.accelerator.as_ref().map_or("cpu", |accelerator| accelerator.kind)
    }

    pub fn provenance(&self) -> Result<Provenance> {
        let (model, checkpoint) = (self.checkpoint.name.clone(), self.checkpoint.identity()?.to_owned());
        Ok(Provenance { model, checkpoint, weights: self.width.name(), device: self.device_name() })
    }

    pub fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        refuse_huge_prompt(prompt.len())?;
        self.tokenizer.encode(prompt)
    }

    pub fn template(&self) -> Result<&Template> {
        self.template
            .get_or_init(|| Template::load(&self.checkpoint.name, &self.checkpoint.files))
            .as_ref()
            .map_err(Error::clone)
    }

    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        refuse_huge_prompt(messages.iter().map(|message| message.role.len() + message.content.len()).sum())?;
        self.tokenizer.encode_chat(self.template()?, messages)
    }

    /// How many tokens the cache's budget holds.
    pub fn cache_tokens(&self) -> usize {
        self.cache_bytes / self.network.shape().attention.cache_bytes_per_token() / BLOCK_TOKENS * BLOCK_TOKENS
    }

    /// The longest sequence that both the context and the cache's budget allow.
    pub fn reach(&self) -> usize {
        self.language.context.min(self.cache_tokens())
    }

    /// `cache_tokens` bounds a reply.
    pub fn plan_within(&self, prompt: &Prompt, given: &[&Settings], cache_tokens: usize) -> Result<Arc<Plan>> {
        match prompt {
            Prompt::Text(text) => self.plan(text, given),
            Prompt::Messages(messages) => Plan::reply(&self.language, self.encode_chat(messages)?, given, cache_tokens),
        }
    }

    /// `given` is the user's layers of settings, highest precedence first.
    pub fn plan(&self, prompt: &str, given: &[&Settings]) -> Result<Arc<Plan>> {
        Plan::new(&self.language, self.encode(prompt)?, given)
    }

    pub fn engine_options(&self) -> EngineOptions {
        EngineOptions { cache_bytes: self.cache_bytes, ..EngineOptions::default() }
    }

    pub fn engine(&self) -> Engine {
        self.engine_for(1)
    }

    /// Its steps have room for a token of each of `batch_size` requests.
    pub fn engine_for(&self, batch_size: usize) -> Engine {
        let mut options = self.engine_options();
        options.step_tokens = options.step_tokens.max(batch_size);
        options.step_logits = options.step_logits.max(batch_size);
        Engine::new(&self.network, &self.cpu, options)
    }
}

fn refuse_huge_prompt(bytes: usize) -> Result<()> {
    if bytes > PROMPT_LIMIT_MIB * MIB {
        fail!(Input, "the prompt is larger than the limit of {PROMPT_LIMIT_MIB} MiB");
    }
    Ok(())
}

fn load_text(checkpoint: &Checkpoint, shape: Shape, isa: Isa) -> Result<(Tokenizer, Language)> {
    let tokenizer = Tokenizer::load(&checkpoint.files)?;
    let generation: GenerationConfig = read_optional_json(checkpoint.files.generation_config.as_deref())?;
    let config: GenerationConfig = read_json(&checkpoint.files.config)?;
    let defaults = Settings::from_model(&generation);
    if let (Err(why), Some(file)) = (defaults.check(), &checkpoint.files.generation_config) {
        fail!(Model, "{}: {}", file.display(), why.to_string().replace('`', ""));
    }

    let exists = |token: i64| u32::try_from(token).ok().filter(|&token| (token as usize) < shape.vocabulary);
    let starts = [generation.bos_token_id, config.bos_token_id, tokenizer.start_token.map(i64::from)];
    let ends = [generation.eos_token_id, config.eos_token_id].into_iter().flatten().flat_map(OneOrMany::into_vec);
    let mut end_tokens: Vec<_> = ends.chain(tokenizer.end_token.map(i64::from)).filter_map(exists).collect();
    end_tokens.sort_unstable();
    end_tokens.dedup();
    let language = Language {
        vocabulary: tokenizer.vocabulary(shape.vocabulary),
        context: shape.context,
        start_token: starts.into_iter().flatten().find_map(exists),
        end_tokens,
        defaults,
        isa,
        grammars: Default::default(),
    };
    Ok((tokenizer, language))
}
