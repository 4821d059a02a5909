//! From a model's name to a [`Runtime`].

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::generation_config::GenerationConfig;
use super::memory::{machine_memory, refuse_if_too_large, refuse_unless_it_fits};
use super::runtime::Runtime;
use super::{Device, Kv, LoadOptions, Weights};
use crate::backend::KvFormat;
use crate::backend::candle::{Accelerator, CandleBackend};
use crate::backend::cpu::CpuBackend;
use crate::checkpoint::config::read_config;
use crate::checkpoint::tensors::{Stored, Tensors};
use crate::checkpoint::{Checkpoint, HubAccess};
use crate::decode::Language;
use crate::error::{ErrorKind, Result, contain, fault};
use crate::kernels::Cpu;
use crate::kernels::formats::Format;
use crate::kernels::pool::available_threads;
use crate::kernels::simd::Isa;
use crate::model::{Architecture, Shape};
use crate::text::{Template, Tokenizer};

/// Finds a model's files, downloading them as `access` allows, unless its configuration is one that we cannot run.
pub fn open_checkpoint(name: &str, options: &LoadOptions, access: HubAccess) -> Result<Checkpoint> {
    let access = if options.offline { HubAccess::Never } else { access };
    Checkpoint::open(name, access, options.on_download.clone(), &vet)
}

pub fn vet(config: &Path) -> Result<()> {
    Architecture::read(config).map(drop)
}

pub fn format_for(weights: Weights, tensors: &Tensors) -> Format {
    match (weights, tensors.matrix_format()) {
        (Weights::F32, _) | (Weights::Auto, Stored::F32) => Format::F32,
        (Weights::F16, _) | (Weights::Auto, Stored::F16) => Format::F16,
        (Weights::Bf16, _) | (Weights::Auto, Stored::Bf16) => Format::Bf16,
        (Weights::Q8, _) => Format::Q8,
        (Weights::Q4, _) => Format::Q4,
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
        let mut checkpoint = open_checkpoint(name, options, HubAccess::IfNotCached)?;
        let started = Instant::now();
        let architecture = Architecture::read(&checkpoint.files.config)?;
        let tensors = Tensors::open(&checkpoint)?;
        let format = format_for(options.weights, &tensors);
        let kv = match options.kv {
            Kv::Auto if format.is_integer() && accelerator.is_none() => KvFormat::F16,
            Kv::Auto | Kv::F32 => KvFormat::F32,
            Kv::F16 => KvFormat::F16,
        };
        let memory = accelerator.as_ref().and_then(|accelerator| accelerator.memory).unwrap_or_else(machine_memory);
        let shape = architecture.shape();
        match &accelerator {
            Some(accelerator) => {
                let in_tables = shape.vocabulary * shape.width * if tensors.contains("lm_head.weight") { 2 } else { 1 };
                let need = |format| accelerator.weight_bytes(shape.parameters, in_tables, format);
                refuse_unless_it_fits(&checkpoint.name, need, format, memory)?;
            }
            None => refuse_if_too_large(&checkpoint.name, shape.parameters, format, memory)?,
        }

        let (network, text) = std::thread::scope(|scope| {
            let text = scope.spawn(|| contain(|| load_text(&checkpoint, architecture.shape(), isa)));
            let network = match accelerator.clone() {
                Some(accelerator) => architecture.load(CandleBackend::new(accelerator, format), &tensors, kv),
                None => architecture.load(CpuBackend::new(Arc::clone(&cpu), format), &tensors, kv),
            };
            (network, text.join().ok().flatten())
        });
        // This comes first, since a change is the likely cause of any other failure.
        checkpoint.refuse_if_changed()?;
        let damaged = || fault!(Model, "the tokenizer of {name} is damaged; {}", checkpoint.remedy);
        let (network, Text { tokenizer, template, language, warnings }) = (network?, text.ok_or_else(damaged)??);
        checkpoint.warnings.extend(architecture.warnings().chain(warnings));
        Ok(Self {
            checkpoint,
            tokenizer,
            template,
            language: Arc::new(language),
            network,
            cpu,
            cache_bytes: options.cache_bytes.unwrap_or(memory / 4),
            accelerator,
            why_no_gpu: None,
            format,
            load_time: started.elapsed(),
        })
    }
}

/// All of a checkpoint but its weights.
struct Text {
    tokenizer: Tokenizer,
    template: Result<Template>,
    language: Language,
    warnings: Vec<String>,
}

fn load_text(Checkpoint { name, files, .. }: &Checkpoint, shape: Shape, isa: Isa) -> Result<Text> {
    let model_config = read_config(&files.config)?;
    let generation = GenerationConfig::read(files, &model_config)?;
    let mut warnings = generation.warnings();
    let tokenizer = Tokenizer::load(files, &model_config, &mut warnings)?;
    let template = match Template::load(name, files, &tokenizer.config) {
        // This may pass, and must not be remembered as the template's fault.
        Err(why) if why.kind() == ErrorKind::Io => return Err(why),
        template => template,
    };

    let exists = |&token: &u32| (token as usize) < shape.vocabulary;
    let mut end_tokens: Vec<_> = generation.tokens("eos_token_id").chain(tokenizer.end_token).filter(exists).collect();
    end_tokens.sort_unstable();
    end_tokens.dedup();
    let mut vocabulary = tokenizer.vocabulary(shape.vocabulary);
    if vocabulary.sequence_start.is_empty() && template.as_ref().is_ok_and(|template| template.writes_start_token) {
        vocabulary.sequence_start.extend(tokenizer.start_token);
    }
    let language = Language {
        vocabulary,
        context: shape.context,
        start_token: generation.tokens("bos_token_id").chain(tokenizer.start_token).find(exists),
        end_tokens,
        defaults: generation.defaults()?,
        isa,
        grammars: Default::default(),
    };
    Ok(Text { tokenizer, template, language, warnings })
}
