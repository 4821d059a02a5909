//! From a model's name to a [`Runtime`].

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::fit::{bytes_needed, refuse_unless_it_fits};
use super::format::{format_of, rounding_warning};
use super::packed::WritesCopy;
use super::processor::Processor;
use super::text::Text;
use super::{Kv, LoadOptions, Runtime, Weights};
use crate::backend::KvFormat;
use crate::backend::candle::CandleBackend;
use crate::backend::cpu::CpuBackend;
use crate::backend::cuda::CudaBackend;
use crate::checkpoint::config::Document;
use crate::checkpoint::packed::{CopyFolder, PackedCopy};
use crate::checkpoint::{Checkpoint, HubAccess, Opening};
use crate::error::Result;
use crate::kernels::Cpu;
use crate::kernels::pool::available_threads;
use crate::kernels::simd::Isa;
use crate::model::Architecture;
use crate::system::available_memory;

/// Finds a model's files, downloading them as `access` allows, unless its configuration is one that we cannot run.
pub fn open_checkpoint(name: &str, options: &LoadOptions, access: HubAccess) -> Result<Checkpoint> {
    let check = |config: &Path| Architecture::of(&Document::read(config)?).map(drop);
    Checkpoint::open(Opening { weights: Some(&check), ..opening(name, options, access) })
}

/// Finds only the files of a model's tokenizer.
pub fn open_tokenizer(name: &str, options: &LoadOptions) -> Result<Checkpoint> {
    Checkpoint::open(opening(name, options, HubAccess::IfNotCached))
}

fn opening<'a>(model: &'a str, options: &'a LoadOptions, access: HubAccess) -> Opening<'a> {
    Opening {
        model,
        adapter: options.adapter.as_deref(),
        tokenizer: options.tokenizer.as_deref(),
        weights: None,
        access: if options.offline { HubAccess::Never } else { access },
        observer: &options.on_download,
    }
}

impl Runtime {
    pub fn load(name: &str, options: &LoadOptions) -> Result<Self> {
        Self::load_on(name, options, Isa::from_environment()?)
    }

    pub fn load_on(name: &str, options: &LoadOptions, isa: Isa) -> Result<Self> {
        let (processor, why_no_gpu) = Processor::open(options.device)?;
        Ok(Self { why_no_gpu, ..Self::load_onto(name, options, isa, processor)? })
    }

    pub fn load_onto(name: &str, options: &LoadOptions, isa: Isa, processor: Processor) -> Result<Self> {
        let cpu = Arc::new(Cpu::new(isa, options.threads.unwrap_or_else(available_threads))?);
        let free_memory = available_memory();
        Self::load_one(name, options, |_| options.weights, cpu, processor)?.with_guessers(options, free_memory)
    }

    /// Loads a model without its guessers. `weights` chooses the format, from whether the model's file is quantized.
    pub(super) fn load_one(
        name: &str,
        options: &LoadOptions,
        weights: impl Fn(bool) -> Weights,
        cpu: Arc<Cpu>,
        processor: Processor,
    ) -> Result<Self> {
        let isa = cpu.isa;
        let mut checkpoint = open_checkpoint(name, options, HubAccess::IfNotCached)?;
        let started = Instant::now();
        let config = checkpoint.source.config()?;
        let architecture = Architecture::of(&config)?;
        let mut tensors = checkpoint.source.tensors()?;
        let weight_format = format_of(weights(tensors.quantization.is_some()), &tensors);
        let (processor, fallback) = processor.able_to_run(weight_format.format, &architecture);
        // candle cannot keep a state of f32 in the blocks of a tensor of f16.
        let needs_f32 = !processor.has_cpu_bits() && architecture.shape(KvFormat::F32).cache.groups.have_a_state();
        let kv = match options.kv {
            Kv::F16 if needs_f32 => {
                let warning = "on this device a model with a running state has a cache of f32, so `kv` has no effect";
                checkpoint.warnings.push(warning.into());
                KvFormat::F32
            }
            Kv::Auto if weight_format.format.is_integer() && processor.has_cpu_bits() => KvFormat::F16,
            Kv::Auto | Kv::F32 => KvFormat::F32,
            Kv::F16 => KvFormat::F16,
        };
        let memory = processor.memory();
        let need = |format| bytes_needed(&architecture, &tensors, &processor, format);
        refuse_unless_it_fits(&checkpoint.name, need, &weight_format, memory)?;
        let weight_bytes = need(weight_format.format);
        let copies =
            (options.packed_copies && processor.has_cpu_bits()).then(CopyFolder::from_environment).transpose()?;

        let (copy, network, text) = std::thread::scope(|scope| {
            let text = scope.spawn(|| Text::load_for(&checkpoint, &config, &architecture.shape(kv), isa));
            let copy =
                copies.and_then(|folder| PackedCopy::open(&folder, &checkpoint, weight_format.name)).map(Arc::new);
            copy.iter().for_each(|copy| tensors.keep_in(copy));
            let on_cpu = CpuBackend::new(Arc::clone(&cpu), weight_format.format);
            let network = match &processor {
                Processor::Cpu => architecture.load(on_cpu, &tensors, kv),
                Processor::Cuda(gpu) => {
                    CudaBackend::new(gpu, on_cpu).and_then(|backend| architecture.load(backend, &tensors, kv))
                }
                Processor::Candle(gpu) => {
                    architecture.load(CandleBackend::new(gpu.clone(), weight_format.format), &tensors, kv)
                }
            };
            (copy, network, text.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        // This comes first, since a change is the likely cause of any other failure.
        checkpoint.refuse_if_changed()?;
        let mut network = network?;
        let (Text { tokenizer, template, warnings }, language) = text?;
        let copy_writer = copy.and_then(|copy| copy.writer(&checkpoint)).map(Arc::new);
        if let Some(writer) = copy_writer.clone() {
            network = Arc::new(WritesCopy { network, writer });
        }
        let rounding = rounding_warning(&checkpoint.name, &tensors, &weight_format);
        checkpoint
            .warnings
            .extend(architecture.warnings().iter().cloned().chain(tensors.warnings).chain(rounding).chain(warnings));
        checkpoint.warnings.extend(fallback);
        Ok(Self {
            checkpoint,
            tokenizer,
            template,
            language: Arc::new(language),
            network,
            cpu,
            cache_bytes: options.cache_bytes.unwrap_or(memory / 4),
            processor,
            why_no_gpu: None,
            weights: weight_format,
            weight_bytes,
            copy_writer,
            narrow_copy_bytes: Err("it was loaded without guessers".into()),
            draft_model: None,
            load_time: started.elapsed(),
        })
    }
}
