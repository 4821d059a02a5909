//! A checkpoint's chat template, rendered as transformers renders it.

mod python;
mod rewrite;
mod to_json;

use std::fmt::Write;
use std::io;
use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, ErrorKind, Value};

use super::TokenizerConfig;
use crate::checkpoint::config::{Json, read_checkpoint_text};
use crate::encoding::MIB;
use crate::error::{Result, fail, fault};

const LIMIT_MIB: usize = 1;
const OUTPUT_LIMIT_MIB: usize = 8;
/// Instructions that one rendering may take. Real templates need a few hundred for a message.
const FUEL: u64 = 20_000_000;
const NAME: &str = "chat template";

pub struct Template {
    environment: Environment<'static>,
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
            template.environment.add_global(name.clone(), token.content.clone());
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
        let original = source.to_owned();
        // Jinja reads every line end as LF.
        let source = rewrite::rewrite(&source.replace("\r\n", "\n").replace('\r', "\n"), &syntax).map_err(broken)?;
        let writes_start_token = source.contains("bos_token");

        let mut environment = Environment::new();
        environment.set_syntax(syntax);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(python::call_method);
        environment.add_function("raise_exception", |why: String| Err::<Value, _>(refusal(why)));
        environment.add_function("strftime_now", |format: &str| {
            let mut now = String::new();
            write!(now, "{}", chrono::Local::now().format(format)).map(|()| now).map_err(refusal)
        });
        environment.add_filter("tojson", to_json::to_json);
        environment.add_filter(rewrite::PERCENT_FILTER, python::percent);
        environment.add_filter("center", python::center_filter);
        environment.add_filter("indent", python::indent_filter);
        environment.add_filter("wordcount", python::wordcount_filter);
        environment.add_function("joiner", minijinja_contrib::globals::joiner);
        environment.add_test("sequence", |value: &Value| {
            matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
        });
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_template_owned(NAME, source).map_err(broken)?;
        Ok(Self { environment, writes_start_token, source: original })
    }

    /// The conversation, and then the start of the assistant's turn. `arguments` are further variables, such as
    /// `enable_thinking`.
    pub fn render(&self, messages: serde_json::Value, arguments: &Json) -> Result<String> {
        let mut context = arguments.clone();
        context.extend(["tools", "documents"].map(|name| (name.into(), serde_json::Value::Null)));
        context.extend([("messages".into(), messages), ("add_generation_prompt".into(), true.into())]);
        let mut text = Bounded(Vec::new());
        let template = self.environment.get_template(NAME);
        let rendered = template.and_then(|template| template.render_captured_to(Serde(context), &mut text));
        rendered.map_err(|why| match why.kind() {
            ErrorKind::WriteFailure => {
                fault!(Input, "the chat template makes these messages larger than the limit of {OUTPUT_LIMIT_MIB} MiB")
            }
            ErrorKind::OutOfFuel => {
                fault!(Model, "the model's chat template does not end; mend it, or send fewer messages")
            }
            _ => fault!(Input, "the model's chat template fails on these messages: {why}"),
        })?;
        Ok(String::from_utf8_lossy(&text.0).into_owned())
    }
}

/// `tokenizer_config.json` has one template, or several with names, of which we take the default.
fn inline(options: &Json) -> Option<&str> {
    match options.get("chat_template")? {
        serde_json::Value::Array(named) => named.iter().rfind(|entry| entry["name"] == "default")?["template"].as_str(),
        template => template.get("default").unwrap_or(template).as_str(),
    }
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(&bytes[..bytes.len().min(OUTPUT_LIMIT_MIB * MIB - self.0.len())])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn refusal(why: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, why.to_string())
}
