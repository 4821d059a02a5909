//! `nextok models info`.

use nextok::Weights;
use nextok::internal::backend::KvFormat;
use nextok::internal::checkpoint::HubAccess;
use nextok::internal::error::byte_size;
use nextok::internal::kernels::simd::Isa;
use nextok::internal::model::Architecture;
use nextok::internal::runtime::format::format_of;
use nextok::internal::runtime::load::open_checkpoint;
use nextok::internal::runtime::text::Text;
use serde_json::{Value, json};

use crate::cli::exit::Outcome;
use crate::cli::options::{Source, print_warnings};
use crate::cli::terminal;

pub fn run(name: &str, source: &Source, as_json: bool) -> Outcome {
    let checkpoint = open_checkpoint(name, &source.load_options(), HubAccess::IfNotCached)?;
    print_warnings(&checkpoint.warnings);
    let config = checkpoint.source.config()?;
    let architecture = Architecture::of(&config)?;
    let shape = architecture.shape(KvFormat::F32);
    // The rest is worth knowing even of a model whose tokenizer cannot be used.
    let text = Text::load_for(&checkpoint, &config, &shape, Isa::best());
    print_warnings(&text.as_ref().map_or_else(|why| vec![why.to_string()], |(text, _)| text.warnings.clone()));
    let (text, language) = text.ok().unzip();
    let adapter = checkpoint.places().get(1).filter(|place| place.files.adapter_config.is_some());
    let facts = json!({
        "model": checkpoint.name,
        "checkpoint": checkpoint.identity()?,
        "folder": checkpoint.place().folder.to_string_lossy(),
        "base": adapter.map(|_| &checkpoint.places()[0].name),
        "adapter": adapter.map(|adapter| &adapter.name),
        "architecture": architecture.name(),
        "parameters": shape.parameters,
        "layers": shape.layers,
        "width": shape.hidden_size,
        "heads": shape.heads,
        "context": shape.context,
        "sliding_window": shape.cache.groups.windows.iter().flatten().max(),
        "vocabulary": shape.vocabulary,
        "stored_weights": format_of(Weights::Auto, &checkpoint.source.tensors()?).name,
        "file_bytes": checkpoint.places().iter().map(|place| place.files.bytes()).sum::<u64>(),
        "cache_bytes_per_token": shape.cache.bytes_per_token(),
        "state_bytes": Some(shape.cache.bytes_per_state()).filter(|&bytes| bytes > 0),
        "end_tokens": language.as_ref().map(|language| &language.end_tokens),
        "sampling_defaults": language.as_ref().map(|language| &language.defaults),
        "chat_template": text.and_then(|text| Some(text.template.ok()?.source)),
    });
    if as_json {
        return terminal::print_json(&facts);
    }
    let mut facts = facts.as_object().into_iter().flatten();
    facts.try_for_each(|(name, value)| match display_value(name, value) {
        Some(value) => terminal::print(&format!("{:22}{value}\n", name.replace("bytes", "size").replace('_', " "))),
        None => Ok(()),
    })
}

/// A fact's value as plain text, or `None` if its line is left out.
fn display_value(name: &str, value: &Value) -> Option<String> {
    let listed = |items: Vec<String>| if items.is_empty() { "none".into() } else { items.join(", ") };
    Some(match value {
        Value::Null if name == "chat_template" => "none".into(),
        Value::Null => return None,
        Value::String(text) => text.trim_end().replace('\n', &format!("\n{:22}", "")),
        Value::Number(bytes) if name.contains("bytes") => byte_size(bytes.as_u64()?),
        Value::Array(items) => listed(items.iter().map(Value::to_string).collect()),
        Value::Object(members) => listed(members.iter().map(|(name, value)| format!("{name} {value}")).collect()),
        other => other.to_string(),
    })
}
