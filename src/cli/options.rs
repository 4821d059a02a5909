//! The options that several commands share.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use clap::builder::RangedU64ValueParser;
use clap::{Arg, ArgAction, Args, ValueHint};
use nextok::internal::replace::check_folder;
use nextok::internal::rows::has_extension;
use nextok::{Device, Kv, LoadOptions, Model, Notice, NoticeKind, Settings, Weights};
use parking_lot::Mutex;

use super::exit::Outcome;
use super::spelling::{as_flag, with_flags};
use super::{download, terminal};

/// Parses a count within these bounds.
pub fn in_range(lowest: u64, highest: u64) -> RangedU64ValueParser<usize> {
    (lowest..=highest).into()
}

/// For `mut_args`: keeps the options that a command refuses out of its help.
pub fn hiding(options: &'static [&str]) -> impl Fn(Arg) -> Arg {
    move |arg| if options.contains(&arg.get_id().as_str()) { arg.short(None).hide(true) } else { arg }
}

/// Parses the name of a file to write. It is checked now, and not after the work is done.
pub fn output_path(extensions: &'static [&str]) -> impl Fn(&str) -> Result<PathBuf, String> + Clone {
    move |name| {
        let path = Path::new(name);
        if !extensions.iter().any(|wanted| has_extension(path, wanted)) {
            return Err(format!("give a name that ends in .{}", extensions.join(" or .")));
        }
        check_folder(path)?;
        Ok(path.to_owned())
    }
}

/// Which model, and how to get it.
#[derive(Args)]
#[command(about = None, next_help_heading = "Model")]
pub struct Source {
    /// A folder, a GGUF file, a LoRA adapter, a preset from 'nextok models list', or a hub id:
    /// owner/name[:TYPE][@revision] (default: NEXTOK_MODEL, or gpt2; for chat, smollm2-360m-instruct)
    #[arg(short, long, action = ArgAction::Set)]
    model: Vec<String>,

    /// A LoRA adapter to merge into the model: a folder or a hub id. Without --model, it names its own base
    #[arg(long, value_hint = ValueHint::DirPath)]
    adapter: Option<String>,

    /// Take the tokenizer and the chat template from this folder, GGUF file or hub id
    #[arg(long, value_hint = ValueHint::AnyPath)]
    tokenizer: Option<String>,

    /// Use only cached files (also HF_HUB_OFFLINE)
    #[arg(long)]
    offline: bool,

    /// No progress or statistics
    #[arg(short, long)]
    pub quiet: bool,

    #[arg(skip)]
    pub is_for_chat: bool,
}

impl Source {
    /// The name to open for a command that needs no weights: `--tokenizer` if it is given alone, or else the model.
    pub fn model_or_tokenizer(&self) -> String {
        self.tokenizer
            .clone()
            .filter(|_| self.model.is_empty() && self.adapter.is_none())
            .unwrap_or_else(|| self.model())
    }

    pub fn model(&self) -> String {
        let from_environment = || std::env::var("NEXTOK_MODEL").ok().filter(|name| !name.is_empty());
        (self.model.first().or(self.adapter.as_ref()).cloned())
            .or_else(from_environment)
            .unwrap_or_else(|| if self.is_for_chat { "smollm2-360m-instruct" } else { "gpt2" }.into())
    }

    /// The models of a command that takes a comma list. A folder whose name has a comma is still one model.
    pub fn models(&self) -> Vec<String> {
        let given = if self.model.is_empty() { &[self.model()] } else { &self.model[..] };
        let is_list = |name: &str| !Path::new(name).exists();
        given.iter().flat_map(|name| name.split(move |c| c == ',' && is_list(name))).map(String::from).collect()
    }

    pub fn load_options(&self) -> LoadOptions {
        let options = LoadOptions::default().offline(self.offline).packed_copies(true);
        let options = self.adapter.iter().fold(options, LoadOptions::adapter);
        let options = self.tokenizer.iter().fold(options, LoadOptions::tokenizer);
        if self.quiet { options } else { download::show_progress(options) }
    }
}

/// Prints each warning once, although `bench` and `score --against` load a model several times.
fn warn_once(warning: String) {
    static PRINTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if PRINTED.lock().insert(warning.clone()) {
        terminal::warn(&warning);
    }
}

/// Prints the warnings about a model's files, for a command that reads them without loading the model.
pub fn print_warnings<'a>(warnings: impl IntoIterator<Item = &'a String>) {
    warnings.into_iter().for_each(|warning| warn_once(with_flags(warning)));
}

/// Where the model runs.
#[derive(Args)]
#[command(about = None, next_help_heading = "Model")]
pub struct Placement {
    #[command(flatten)]
    pub source: Source,

    /// CPU or GPU: auto, cpu, cuda[:N], cuda-native[:N] (our kernels, with the CPU's bits), candle-cuda[:N] or metal;
    /// for testing, candle-cpu or cuda-emulated
    #[arg(long, default_value = "auto", value_hint = ValueHint::Other)]
    pub device: Device,

    /// Precision of the KV cache; f16 halves its memory
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    kv: Kv,

    /// The KV cache's budget, such as 512MiB or 2GB (default: a quarter of the device's memory)
    #[arg(long, value_name = "SIZE", value_parser = byte_count)]
    cache_size: Option<usize>,
}

fn byte_count(size: &str) -> Result<usize, &'static str> {
    let bytes = size.parse::<bytesize::ByteSize>().map_err(|_| "expected a size such as 512MiB or 2GB")?;
    Ok(bytes.as_u64().try_into().unwrap_or(usize::MAX))
}

impl Placement {
    pub fn load(&self, model: &str, weights: Weights, threads: Option<usize>) -> Outcome<Model> {
        self.load_on(model, self.device, self.options(weights, threads).kv(self.kv))
    }

    /// The model to compare with. Its cache is always f32, so that a comparison shows what `--kv` costs.
    pub fn load_reference(&self, device: Device, weights: Weights, threads: Option<usize>) -> Outcome<Model> {
        self.load_on(&self.source.model(), device, self.options(weights, threads).kv(Kv::F32))
    }

    fn options(&self, weights: Weights, threads: Option<usize>) -> LoadOptions {
        let mut options = self.source.load_options().weights(weights);
        if let Some(threads) = threads {
            options = options.threads(threads);
        }
        if let Some(bytes) = self.cache_size {
            options = options.cache_size(bytes);
        }
        options
    }

    fn load_on(&self, name: &str, device: Device, options: LoadOptions) -> Outcome<Model> {
        let model = Model::load_with(name, &options.device(device))?;
        model.notices().iter().for_each(|notice| self.show(notice, device));
        Ok(model)
    }

    fn show(&self, notice: &Notice, device: Device) {
        let text = notice.spelled(as_flag);
        match notice.kind() {
            NoticeKind::Device if device != Device::Auto || self.source.quiet => {}
            // The notice of a new cache folder comes only once, so even a quiet run prints it.
            NoticeKind::Device | NoticeKind::Disk => terminal::note(&text),
            _ => warn_once(text),
        }
    }
}

#[derive(Args)]
#[command(about = None, next_help_heading = "Model")]
pub struct ModelOptions {
    #[command(flatten)]
    pub placement: Placement,

    /// Precision or quantization of the weights, converted as they load; q8 and q4 are faster and use less memory
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub weights: Weights,

    /// A smaller model with the same vocabulary, whose guesses --draft auto uses where they pay
    #[arg(long, value_name = "MODEL", value_hint = ValueHint::AnyPath)]
    pub draft_model: Option<String>,

    /// CPU threads to compute on (default: the cores this process may use)
    #[arg(short, long, value_name = "N")]
    pub threads: Option<usize>,
}

impl ModelOptions {
    pub fn load(&self) -> Outcome<Model> {
        let Self { placement, .. } = self;
        let options = placement.options(self.weights, self.threads).kv(placement.kv);
        let options = self.draft_model.iter().fold(options, LoadOptions::draft_model);
        placement.load_on(&placement.source.model(), placement.device, options)
    }

    /// Loads the model, refuses settings that do not suit it, and warns of those that would have no effect.
    pub fn load_for(&self, settings: &Settings) -> Outcome<Model> {
        let model = self.load()?;
        model.check_settings(settings)?.iter().for_each(|notice| self.placement.show(notice, self.placement.device));
        Ok(model)
    }

    pub fn quiet(&self) -> bool {
        self.placement.source.quiet
    }
}
