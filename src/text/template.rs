//! A checkpoint's chat template, rendered as transformers renders it.

use std::path::Path;
use std::sync::OnceLock;

use minijinja::ErrorKind;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use serde_json::{Value, json};

use super::TokenizerConfig;
use super::markup::Markup;
use crate::checkpoint::config::{Json, read_checkpoint_text};
use crate::encoding::MIB;
use crate::error::{Error, Result, fail, fault};
use crate::jinja::{Jinja, OUTPUT_LIMIT_MIB, SOURCE_LIMIT_MIB as LIMIT_MIB, print_as_python};

const DEFAULT: &str = "default";

pub struct Template {
    jinja: Jinja,
    /// Whether it uses `bos_token`.
    pub writes_start_token: bool,
    /// The template as the model has it.
    pub source: String,
    /// Some models have a second template for conversations with tools. If it is broken, only those fail.
    for_tools: Option<Result<Box<Template>>>,
    markup: OnceLock<Markup>,
}

impl Template {
    pub fn load(model: &str, config: &TokenizerConfig) -> Result<Self> {
        let inline = |name| config.options_file.as_ref().zip(inline(&config.options, name));
        let (path, source) = match (&config.template_file, inline(DEFAULT)) {
            (Some(path), _) => (path, read_checkpoint_text(path, LIMIT_MIB)?),
            (_, Some((path, source))) => (path, source.to_owned()),
            _ => fail!(
                Model,
                "{model} has no chat template, so it can only continue text; for chat, try `model` smollm2-360m-instruct, \
                 or name a `tokenizer` that has one"
            ),
        };
        let compile = |source: &str, path| {
            let mut template = Self::compile(source, path)?;
            for (name, token) in &config.named_tokens {
                template.jinja.environment.add_global(name.clone(), token.content.clone());
            }
            Ok(template)
        };
        let for_tools = inline("tool_use").filter(|_| config.template_file.is_none());
        let for_tools = for_tools.map(|(path, source)| compile(source, path).map(Box::new));
        Ok(Self { for_tools, ..compile(&source, path)? })
    }

    pub fn compile(source: &str, path: &Path) -> Result<Self> {
        if source.len() > LIMIT_MIB * MIB {
            fail!(Model, "the chat template in {} is larger than the limit of {LIMIT_MIB} MiB", path.display());
        }
        let broken =
            |why| fault!(Model, "the chat template in {} is broken ({why}); mend it or get it again", path.display());
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(broken)?;
        let mut jinja = Jinja::compile("chat template", source, syntax).map_err(broken)?;
        print_as_python(&mut jinja.environment);
        let writes_start_token = source.contains("bos_token");
        Ok(Self { jinja, writes_start_token, source: source.to_owned(), for_tools: None, markup: OnceLock::new() })
    }

    /// The template for a conversation that has tools, or for one that has none.
    pub fn variant(&self, has_tools: bool) -> Result<&Self> {
        let for_tools = self.for_tools.as_ref().filter(|_| has_tools);
        for_tools.map_or(Ok(self), |template| template.as_deref().map_err(Error::clone))
    }

    pub fn markup(&self) -> Markup {
        let render = |messages, tools| {
            self.render(json!({"messages": messages, "tools": tools, "add_generation_prompt": false}))
        };
        *self.markup.get_or_init(|| Markup::recognise(&self.source, render))
    }

    /// `context` is an object of the template's variables.
    pub fn render(&self, mut context: Value) -> Result<String> {
        // transformers always defines these two.
        for name in ["tools", "documents"] {
            if context.get(name).is_none() {
                context[name] = Value::Null;
            }
        }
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

/// `tokenizer_config.json` has one template, or several with names.
fn inline<'a>(options: &'a Json, name: &str) -> Option<&'a str> {
    match options.get("chat_template")? {
        Value::Array(named) => named.iter().rfind(|entry| entry["name"] == name)?["template"].as_str(),
        Value::String(only) => (name == DEFAULT).then_some(only),
        named => named[name].as_str(),
    }
}
