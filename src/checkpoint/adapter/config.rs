//! `adapter_config.json`, with peft's defaults.

use std::path::Path;

use regex::Regex;
use serde_json::Value;

use crate::checkpoint::config::{Document, invalid, is_on};
use crate::error::{Result, fail};

const MERGE: &str = "merge it with peft's merge_and_unload() and save that to a new folder";

/// The variants of LoRA whose result is not the base plus a product of two matrices.
const REFUSED_OPTIONS: [&str; 10] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
];

/// The other values of `init_lora_weights`, such as `pissa`, change the base's weights before training.
const HARMLESS_INITS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

pub struct AdapterConfig {
    pub document: Document,
    rank: PerModule,
    alpha: PerModule,
}

/// A setting's default, and its overrides for the modules whose names end in a pattern.
struct PerModule {
    default: f64,
    patterns: Vec<(Regex, f64)>,
}

impl AdapterConfig {
    pub fn read(path: &Path) -> Result<Self> {
        let document = Document::read(path)?;
        let (json, place) = (&document.json, path.display());
        let text = |option: &str| json.get(option).and_then(Value::as_str);
        match text("peft_type") {
            Some("LORA") => {}
            Some(other) => fail!(Model, "{place} has the peft_type {other:.60}, and only LORA is supported; {MERGE}"),
            None => return Err(invalid(path, "it has no peft_type")),
        }
        if let Some(task) = text("task_type").filter(|&task| task != "CAUSAL_LM") {
            fail!(Model, "{place} has the task_type {task:.60}, so it does not generate text; use one for CAUSAL_LM");
        }
        if let Some(option) = REFUSED_OPTIONS.iter().find(|option| is_on(json, option)) {
            fail!(Model, "{place} sets {option}, which is not supported; {MERGE}");
        }
        if let Some(init) = text("init_lora_weights").filter(|init| !HARMLESS_INITS.contains(&&*init.to_lowercase())) {
            fail!(Model, "{place} sets init_lora_weights to {init:.60}, which changes the base's weights; {MERGE}");
        }
        let rank = PerModule::read(&document, "r", "rank_pattern")?;
        let alpha = PerModule::read(&document, "lora_alpha", "alpha_pattern")?;
        Ok(Self { document, rank, alpha })
    }

    /// The model that it was trained on, as `model` would name it.
    pub fn base(&self) -> Option<String> {
        let text = |option: &str| self.document.json.get(option)?.as_str().filter(|text| !text.is_empty());
        let base = text("base_model_name_or_path")?;
        let revision = text("revision").filter(|_| !Path::new(base).exists());
        Some(revision.map_or_else(|| base.to_owned(), |revision| format!("{base}@{revision}")))
    }

    pub fn rank(&self, module: &str) -> f64 {
        self.rank.of(module)
    }

    /// What the product of a module's two matrices is multiplied by.
    pub fn scale(&self, module: &str) -> f32 {
        let rank = self.rank(module);
        (self.alpha.of(module) / if is_on(&self.document.json, "use_rslora") { rank.sqrt() } else { rank }) as f32
    }

    /// Whether peft trained a copy of this whole module.
    pub fn saves(&self, module: &str) -> bool {
        let saved = self.document.json.get("modules_to_save").and_then(Value::as_array).into_iter().flatten();
        saved.filter_map(Value::as_str).any(|end| module.ends_with(end))
    }

    /// False if the configuration may select only some layers, by their numbers or by a pattern.
    pub fn targets_every_layer(&self) -> bool {
        let json = &self.document.json;
        let is_given = |option| json.get(option).is_some_and(|value| !value.is_null());
        let is_plain = |name: &Value| name.as_str().is_some_and(|name| !name.contains(|c: char| c.is_ascii_digit()));
        let targets = json.get("target_modules").and_then(Value::as_array);
        targets.is_some_and(|names| names.iter().all(is_plain))
            && !is_given("layers_to_transform")
            && !is_given("exclude_modules")
    }

    pub fn asks_for_tied_tables(&self) -> bool {
        is_on(&self.document.json, "ensure_weight_tying")
    }
}

impl PerModule {
    fn read(Document { path, json }: &Document, default: &str, patterns: &str) -> Result<Self> {
        let number = |option: &str, value: &Value| {
            value.as_f64().ok_or_else(|| invalid(path, format!("{option} has {:.60} for a number", value.to_string())))
        };
        let pattern = |(pattern, value): (&String, &Value)| {
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"));
            let unreadable =
                |_| invalid(path, format!("{pattern:.60} in {patterns} is no supported regular expression"));
            Ok((regex.map_err(unreadable)?, number(patterns, value)?))
        };
        let given = json.get(patterns).and_then(Value::as_object).into_iter().flatten();
        let default = json.get(default).map_or(Ok(8.0), |value| number(default, value))?;
        Ok(Self { default, patterns: given.map(pattern).collect::<Result<_>>()? })
    }

    /// The first pattern that matches decides.
    fn of(&self, module: &str) -> f64 {
        self.patterns.iter().find(|(pattern, _)| pattern.is_match(module)).map_or(self.default, |&(_, number)| number)
    }
}
