//! From a model's name to a [`Runtime`].

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::memory::{machine_memory, refuse_if_too_large};
use super::runtime::Runtime;
use super::{Device, LoadOptions, Weights};
use crate::backend::candle::{Accelerator, CandleBackend};
use crate::backend::cpu::CpuBackend;
use crate::checkpoint::config::{GenerationConfig, OneOrMany, read_json, read_optional_json};
use crate::checkpoint::tensors::{Stored, Tensors};
use crate::checkpoint::{Checkpoint, HubAccess, TokenizerFiles};
use crate::decode::{Language, Settings};
use crate::error::{Result, contain, fail, fault};
use crate::kernels::Cpu;
use crate::kernels::formats::Width;
use crate::kernels::pool::available_threads;
use crate::kernels::simd::Isa;
use crate::model::{Architecture, Shape};
use crate::text::Tokenizer;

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
            let text = scope.spawn(|| contain(|| load_text(&checkpoint, architecture.shape(), isa)));
            let network = match accelerator.clone() {
                Some(accelerator) => architecture.load(CandleBackend::new(accelerator, width), &tensors),
                None => architecture.load(CpuBackend::new(Arc::clone(&cpu), width), &tensors),
            };
            (network, text.join().ok().flatten())
        });
        let damaged = || fault!(Model, "the tokenizer of {name} is damaged; {}", checkpoint.remedy);
        let (network, (tokenizer, language)) = (network?, text.ok_or_else(damaged)??);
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
