//! A checkpoint's chat template, rendered as transformers renders it.

use std::path::Path;

use minijinja::ErrorKind;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;

use super::TokenizerConfig;
use crate::checkpoint::config::{Json, read_checkpoint_text};
use crate::encoding::MIB;
use crate::error::{Result, fail, fault};
use crate::jinja::{Jinja, OUTPUT_LIMIT_MIB, SOURCE_LIMIT_MIB as LIMIT_MIB};

pub struct Template {
    jinja: Jinja,
    /// Whether it uses `bos_token`.
    pub writes_start_token: bool,
    /// The template as the model has it.
    pub source: String,
}

impl Template {
    pub fn load(model: &str, config: &TokenizerConfig) -> Result<Self> {
        let (path, source) = match (&config.template_file, config.options_file.as_ref().zip(inline(&config.options))) {
            (Some(path), _) => (path, read_checkpoint_text(path, LIMIT_MIB)?),
            (_, Some((path, source))) => (path, source.to_owned()),
            _ => fail!(
                Model,
                "{model} has no chat template, so it can only continue text; for chat, try `model` smollm2-360m-instruct, \
                 or name a `tokenizer` that has one"
            ),
        };
        let mut template = Self::compile(&source, path)?;
        for (name, token) in &config.named_tokens {
            template.jinja.environment.add_global(name.clone(), token.content.clone());
        }
        Ok(template)
    }

    pub fn compile(source: &str, path: &Path) -> Result<Self> {
        if source.len() > LIMIT_MIB * MIB {
            fail!(Model, "the chat template in {} is larger than the limit of {LIMIT_MIB} MiB", path.display());
        }
        let broken =
            |why| fault!(Model, "the chat template in {} is broken ({why}); mend it or get it again", path.display());
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(broken)?;
        let jinja = Jinja::compile("chat template", source, syntax).map_err(broken)?;
        Ok(Self { jinja, writes_start_token: source.contains("bos_token"), source: source.to_owned() })
    }

    /// The conversation, and then the start of the assistant's turn. `arguments` are further variables, such as
    /// `enable_thinking`.
    pub fn render(&self, messages: serde_json::Value, arguments: &Json) -> Result<String> {
        let mut context = arguments.clone();
        context.extend(["tools", "documents"].map(|name| (name.into(), serde_json::Value::Null)));
        context.extend([("messages".into(), messages), ("add_generation_prompt".into(), true.into())]);
        self.jinja.render(Serde(context)).map_err(|why| match why.kind() {
            ErrorKind::WriteFailure => {
                fault!(Input, "the chat template makes these messages larger than the limit of {OUTPUT_LIMIT_MIB} MiB")
            }
            ErrorKind::OutOfFuel => {
                fault!(Model, "the model's chat template does not end; mend it, or send fewer messages")
            }
            _ => fault!(Input, "the model's chat template fails on these messages: {why}"),
        })
    }
}

/// `tokenizer_config.json` has one template, or several with names, of which we take the default.
fn inline(options: &Json) -> Option<&str> {
    match options.get("chat_template")? {
        serde_json::Value::Array(named) => named.iter().rfind(|entry| entry["name"] == "default")?["template"].as_str(),
        template => template.get("default").unwrap_or(template).as_str(),
    }
}
