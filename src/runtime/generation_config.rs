//! What a checkpoint says about decoding: in `generation_config.json`, or in `config.json` if it has no such file.

use std::path::PathBuf;

use serde_json::Value;

use crate::checkpoint::config::{Document, Json, is_on, is_truthy};
use crate::decode::{Plan, Settings};
use crate::error::{Result, fail};

/// The options that become our defaults, under the same names.
const APPLIED: [&str; 5] = ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"];

/// Older releases of transformers wrote each of their own defaults into `config.json`, where they say nothing of the model.
const OLD_DEFAULTS: [(&str, f64); 6] = [
    ("do_sample", 0.0),
    ("temperature", 1.0),
    ("top_k", 50.0),
    ("top_p", 1.0),
    ("repetition_penalty", 1.0),
    ("max_length", 20.0),
];

/// When an option changes what transformers generates.
#[derive(Clone, Copy)]
enum Effect {
    /// Unless it is null, false, zero or empty.
    IfOn,
    /// Whenever it is given, since zero is a token.
    IfGiven,
    UnlessOne,
    /// If it is between 0 and 1, and `do_sample` is on.
    IfTruncating,
    /// If it ends an output sooner than we would.
    IfShort,
}

/// The options that we do not apply, each with our option that does the same, if there is one.
const NOT_APPLIED: [(&str, Effect, Option<&str>); 28] = [
    ("max_new_tokens", Effect::IfShort, Some("max_tokens")),
    ("max_length", Effect::IfShort, Some("max_tokens")),
    ("min_new_tokens", Effect::IfOn, Some("min_tokens")),
    ("min_length", Effect::IfOn, Some("min_tokens")),
    ("stop_strings", Effect::IfOn, Some("stop")),
    ("num_beams", Effect::UnlessOne, Some("beams")),
    ("num_return_sequences", Effect::UnlessOne, Some("samples")),
    ("no_repeat_ngram_size", Effect::IfOn, Some("no_repeat_ngram")),
    ("suppress_tokens", Effect::IfOn, Some("logit_bias")),
    ("bad_words_ids", Effect::IfOn, Some("logit_bias")),
    ("sequence_bias", Effect::IfOn, Some("logit_bias")),
    ("begin_suppress_tokens", Effect::IfOn, None),
    ("forced_bos_token_id", Effect::IfGiven, None),
    ("forced_eos_token_id", Effect::IfGiven, None),
    ("force_words_ids", Effect::IfOn, Some("regex")),
    ("typical_p", Effect::IfTruncating, Some("typical_p")),
    ("top_h", Effect::IfTruncating, None),
    ("epsilon_cutoff", Effect::IfTruncating, None),
    ("eta_cutoff", Effect::IfTruncating, None),
    ("encoder_repetition_penalty", Effect::UnlessOne, None),
    ("encoder_no_repeat_ngram_size", Effect::IfOn, None),
    ("exponential_decay_length_penalty", Effect::IfOn, None),
    ("guidance_scale", Effect::UnlessOne, None),
    ("num_beam_groups", Effect::UnlessOne, None),
    ("penalty_alpha", Effect::IfOn, None),
    ("dola_layers", Effect::IfOn, None),
    ("token_healing", Effect::IfOn, None),
    ("watermarking_config", Effect::IfOn, None),
];

pub struct GenerationConfig<'a> {
    path: PathBuf,
    options: Json,
    model_config: &'a Json,
}

impl<'a> GenerationConfig<'a> {
    pub fn new(own: Option<Document>, model_config: &'a Document) -> Self {
        let Document { path, json: mut options } = own.unwrap_or_else(|| {
            let mut config = model_config.clone();
            config.json.retain(|name, value| {
                number(value).is_none_or(|number| !OLD_DEFAULTS.contains(&(name.as_str(), number)))
            });
            config
        });
        options.retain(|_, value| !value.is_null());
        Self { path, options, model_config: &model_config.json }
    }

    /// The ids under a name such as `eos_token_id`, from this file and then from `config.json`.
    pub fn tokens(&self, name: &str) -> impl Iterator<Item = u32> {
        let of_text_model = self.model_config.get("text_config").and_then(|config| config.get(name));
        let given = [self.options.get(name), self.model_config.get(name).or(of_text_model)].into_iter().flatten();
        let ids = given.flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        ids.filter_map(|id| id.as_u64()?.try_into().ok())
    }

    /// The model's default settings. A wrong value is an error only if transformers would use it.
    pub fn defaults(&self) -> Result<Settings> {
        let do_sample = is_on(&self.options, "do_sample");
        let mut defaults = Json::new();
        for (name, value) in self.options.iter().filter(|(name, _)| APPLIED.contains(&name.as_str())) {
            let alone = serde_json::from_value::<Settings>(serde_json::json!({name: value}));
            let alone = alone.map_err(|why| format!("{name}: {why}"));
            // The file spells its options bare, and they are not the user's flags.
            match alone.and_then(|alone| alone.check_ranges().map_err(|why| why.with_bare_options())) {
                Ok(()) => _ = defaults.entry(name).or_insert(value.clone()),
                Err(_) if !do_sample && name != "repetition_penalty" => {}
                // transformers keeps one token at least.
                Err(_) if name == "top_p" && number(value) == Some(0.0) => {
                    _ = defaults.insert("top_k".into(), 1.into())
                }
                Err(why) => fail!(Model, "{}: {why}", self.path.display()),
            }
        }
        if self.options.contains_key("do_sample") && !do_sample {
            defaults.insert("temperature".into(), 0.into());
        }
        Ok(serde_json::from_value(defaults.into()).unwrap_or_default())
    }

    /// A warning for each option that would change the result in transformers, and that we do not apply.
    pub fn warnings(&self) -> Vec<String> {
        let file = self.path.file_name().unwrap_or_default().display();
        let warning = |(name, effect, ours): (&str, Effect, Option<&str>)| {
            let value = self.options.get(name)?;
            let changes_result = match effect {
                Effect::IfOn => is_truthy(value),
                Effect::IfGiven => true,
                Effect::UnlessOne => number(value) != Some(1.0),
                Effect::IfTruncating => {
                    is_on(&self.options, "do_sample") && number(value).is_some_and(|share| share > 0.0 && share < 1.0)
                }
                Effect::IfShort => number(value)? < Plan::DEFAULT_MAX_TOKENS as f64,
            };
            let fix = ours.map_or("no option does the same".into(), |ours| format!("use `{ours}` for that"));
            changes_result
                .then(|| format!("{file} sets {name} to {:.60}, which is not applied; {fix}", value.to_string()))
        };
        NOT_APPLIED.into_iter().filter_map(warning).collect()
    }
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or(value.as_bool().map(f64::from))
}
