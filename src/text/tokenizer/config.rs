//! What a checkpoint says about its tokenizer beside the vocabulary, gathered as transformers gathers it.
//!
//! | `tokenizer_config.json` has | The named tokens come from | The added tokens come from |
//! |---|---|---|
//! | `added_tokens_decoder` | That file | That list |
//! | No such list | `special_tokens_map.json`, and then that file | `tokenizer.json`, and then `added_tokens.json` |
//!
//! A name that no file mentions has the default of the tokenizer's class.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tokenizers::AddedToken;

use super::class::Class;
use super::pipeline::Pipeline;
use crate::checkpoint::config::{Json, invalid, is_on, is_truthy, read_optional_config};
use crate::checkpoint::{TokenizerFiles, VocabularyFiles};
use crate::error::{Result, fail};

/// The names that every tokenizer has, in the order in which tokens that are new to the vocabulary get their ids.
const USUAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const EXTRA: &str = "extra_special_tokens";
const OLDER_EXTRA: &str = "additional_special_tokens";

pub struct TokenizerConfig {
    /// The members of `tokenizer_config.json`, and of `special_tokens_map.json` where that counts.
    pub options: Json,
    pub(super) class: Class,
    /// The special tokens that have a name, such as `eos_token`. Chat templates see these.
    pub named_tokens: Vec<(String, AddedToken)>,
    /// Special tokens without a name.
    extra_tokens: Vec<AddedToken>,
    /// The added tokens by id, apart from those of `tokenizer.json`.
    listed_tokens: BTreeMap<u32, AddedToken>,
    /// The file that `options` come from.
    pub options_file: Option<PathBuf>,
    /// A chat template in a file of its own. It wins over one in `options`.
    pub template_file: Option<PathBuf>,
}

impl TokenizerConfig {
    /// For a tokenizer whose steps and added tokens are all in its pipeline.
    pub(super) fn plain(file: &Path, options: Json, named_tokens: Vec<(String, AddedToken)>) -> Self {
        Self {
            options,
            class: Class::AsSaved,
            named_tokens,
            extra_tokens: Vec::new(),
            listed_tokens: BTreeMap::new(),
            options_file: Some(file.to_owned()),
            template_file: None,
        }
    }

    /// `model_config` is `config.json`.
    pub(super) fn read(
        files: &TokenizerFiles,
        model_config: &Json,
        pipeline: &Pipeline,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let mut options = read_optional_config(files.config.as_deref())?;
        let path = files.special_tokens_map.as_deref().or(files.config.as_deref()).unwrap_or(files.vocabulary.path());
        if is_on(&options, "fast_tokenizer_files") {
            let path = files.config.as_deref().unwrap_or(path).display();
            fail!(Model, "{path}: fast_tokenizer_files is not supported; save that file as tokenizer.json instead");
        }
        if !is_on(&options, EXTRA) {
            options.shift_remove(OLDER_EXTRA).map(|tokens| options.insert(EXTRA.into(), tokens));
        }
        // Those that are plain text are set aside before the older file is read, so it cannot replace them.
        let mut own_names = take_own_names(&mut options, Value::is_string);
        apply_special_tokens_map(&mut options, read_optional_config(files.special_tokens_map.as_deref())?);
        let mut other_names =
            take_own_names(&mut options, |value| value.is_string() || value["__type"] == "AddedToken");
        other_names.append(&mut own_names);

        let is_whole = matches!(files.vocabulary, VocabularyFiles::Whole(_));
        let class = Class::declared(model_config, &options, is_whole, warnings).or_as_saved(pipeline, warnings);
        let usual = USUAL_NAMES.into_iter().filter_map(|name| {
            let given = options.get(name).cloned().or_else(|| class.default_token(name).map(Value::from));
            Some((name.to_owned(), given.filter(|token| !token.is_null())?))
        });
        let named = usual.chain(other_names).map(|(name, token)| Ok((name, special(&token, path)?)));
        let extra = options.get(EXTRA).or(options.get(OLDER_EXTRA)).and_then(Value::as_array).into_iter().flatten();
        let mut config = Self {
            class,
            named_tokens: named.collect::<Result<_>>()?,
            extra_tokens: extra.map(|token| extra_token(token, path)).collect::<Result<_>>()?,
            listed_tokens: BTreeMap::new(),
            options,
            options_file: files.config.clone(),
            template_file: files.chat_template.clone(),
        };
        config.listed_tokens = config.read_listed_tokens(files)?;
        Ok(config)
    }

    fn read_listed_tokens(&self, files: &TokenizerFiles) -> Result<BTreeMap<u32, AddedToken>> {
        if let Some((listed, path)) = self.options.get("added_tokens_decoder").zip(files.config.as_ref()) {
            let entry = |(id, token): (&String, &Value)| {
                let id = id.parse().map_err(|_| invalid(path, format!("{id:?} in added_tokens_decoder is no id")))?;
                Ok((id, token_of(token, None, path)?))
            };
            return listed.as_object().into_iter().flatten().map(entry).collect();
        }
        let Some(path) = &files.added_tokens else { return Ok(BTreeMap::new()) };
        let usual = self.named_tokens.iter().filter(|(name, _)| USUAL_NAMES.contains(&name.as_str()));
        let extra = self.extra_tokens.iter().filter(|_| self.options.contains_key(EXTRA));
        let special: Vec<_> = usual.map(|(_, token)| token).chain(extra).map(|token| &token.content).collect();
        let entry = |(text, id): (String, Value)| {
            let id = serde_json::from_value(id).map_err(|why| invalid(path, why))?;
            Ok((id, AddedToken::from(&text, special.contains(&&text))))
        };
        read_optional_config(Some(path))?.into_iter().map(entry).collect()
    }

    /// The tokens that the files give an id. `saved` are those of `tokenizer.json`.
    pub(super) fn tokens_with_ids(&self, saved: &BTreeMap<u32, AddedToken>) -> BTreeMap<u32, AddedToken> {
        let saved = saved.iter().filter(|_| !self.options.contains_key("added_tokens_decoder"));
        self.listed_tokens.iter().chain(saved).map(|(&id, token)| (id, token.clone())).collect()
    }

    pub(super) fn special_tokens(&self) -> impl Iterator<Item = &AddedToken> {
        self.named_tokens.iter().map(|(_, token)| token).chain(&self.extra_tokens)
    }

    /// The text of a named token, such as `bos_token`.
    pub fn token(&self, name: &str) -> Option<&str> {
        self.named_tokens.iter().find(|(other, _)| other == name).map(|(_, token)| token.content.as_str())
    }
}

/// Takes out the tokens with a name of the checkpoint's own, such as `boi_token`.
fn take_own_names(options: &mut Json, is_token: fn(&Value) -> bool) -> Json {
    let is_own = |name: &str| name.ends_with("_token") && !USUAL_NAMES.contains(&name);
    let (mut own, rest): (Json, Json) =
        std::mem::take(options).into_iter().partition(|(name, value)| is_own(name) && is_token(value));
    *options = rest;
    for list in [EXTRA, "model_specific_special_tokens"] {
        if let Some(Value::Object(named)) = options.get_mut(list) {
            own.append(named);
            options.shift_remove(list);
        }
    }
    own
}

fn apply_special_tokens_map(options: &mut Json, map: Json) {
    for (name, mut value) in map {
        match (&mut value, options.get_mut(&name)) {
            (Value::Array(more), Some(Value::Array(tokens))) if name == EXTRA => tokens.append(more),
            (given, _) => {
                if let Some(token) = given.as_object_mut().filter(|_| name != EXTRA) {
                    token.extend([("__type".into(), "AddedToken".into()), ("special".into(), true.into())]);
                }
                options.insert(name, value);
            }
        }
    }
}

fn special(token: &Value, path: &Path) -> Result<AddedToken> {
    Ok(token_of(token, None, path)?.special(true))
}

fn extra_token(token: &Value, path: &Path) -> Result<AddedToken> {
    token_of(token, Some(true).filter(|_| token.get("__type").is_none()), path)
}

/// A token is written as its text, which is then special, or as an object with its text and its flags.
fn token_of(token: &Value, is_special: Option<bool>, path: &Path) -> Result<AddedToken> {
    let Some(content) = token.as_str().or(token["content"].as_str()) else {
        return Err(invalid(
            path,
            format!("{:.60} is neither a token's text nor an object with its content", token.to_string()),
        ));
    };
    let flag = |name: &str| token.get(name).map(is_truthy);
    let usual = AddedToken::from(content, is_special.or(flag("special")).unwrap_or(token.is_string()));
    Ok(AddedToken {
        single_word: flag("single_word").unwrap_or(false),
        lstrip: flag("lstrip").unwrap_or(false),
        rstrip: flag("rstrip").unwrap_or(false),
        normalized: flag("normalized").unwrap_or(usual.normalized),
        ..usual
    })
}
