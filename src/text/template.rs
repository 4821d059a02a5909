//! A checkpoint's chat template, rendered as transformers renders it.

use std::fmt::Write;
use std::io;
use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value, context};

use super::to_json::to_json;
use crate::checkpoint::Files;
use crate::checkpoint::config::{TokenizerConfig, read_optional_json};
use crate::encoding::{MIB, read_file};
use crate::error::{Result, fail, fault};

const LIMIT_MIB: usize = 1;
const OUTPUT_LIMIT_MIB: usize = 8;
/// Instructions that one rendering may take. Real templates need a few hundred for a message.
const FUEL: u64 = 20_000_000;
const NAME: &str = "chat template";

pub struct Template(Environment<'static>);

impl Template {
    pub fn load(model: &str, files: &Files) -> Result<Self> {
        let config: TokenizerConfig = read_optional_json(files.tokenizer_config.as_deref())?;
        let listed = config.chat_template.as_array().into_iter().flatten().find(|entry| entry["name"] == "default");
        let inline = listed.map_or(&config.chat_template, |entry| &entry["template"]).as_str();
        let (path, source) = match (&files.chat_template, files.tokenizer_config.as_ref().zip(inline)) {
            (Some(path), _) => (path, read_file(path, LIMIT_MIB)?),
            (_, Some((path, source))) => (path, source.to_owned()),
            _ => fail!(
                Model,
                "{model} has no chat template, so it can only continue text; for chat, try `model` smollm2-360m-instruct"
            ),
        };
        let mut template = Self::compile(&source, path)?;
        let TokenizerConfig { bos_token, eos_token, unk_token, pad_token, .. } = config;
        for (name, token) in
            [("bos_token", bos_token), ("eos_token", eos_token), ("unk_token", unk_token), ("pad_token", pad_token)]
        {
            token.inspect(|token| template.0.add_global(name, token.text()));
        }
        Ok(template)
    }

    pub fn compile(source: &str, path: &Path) -> Result<Self> {
        if source.len() > LIMIT_MIB * MIB {
            fail!(Model, "the chat template in {} is larger than the limit of {LIMIT_MIB} MiB", path.display());
        }
        let broken =
            |why| fault!(Model, "the chat template in {} is broken ({why}); mend it or get it again", path.display());
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(broken)?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |why: String| Err::<Value, _>(refusal(why)));
        environment.add_function("strftime_now", |format: &str| {
            let mut now = String::new();
            write!(now, "{}", chrono::Local::now().format(format)).map(|()| now).map_err(refusal)
        });
        environment.add_filter("tojson", to_json);
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());

        // Jinja reads every line end as LF. transformers' generation tags only mark text for training.
        let mut source = source.replace("\r\n", "\n");
        for (open, close) in
            ["{% ", "{%- ", "{%", "{%-"].iter().flat_map(|open| [" ", "%}", "-%}"].map(|close| (open, close)))
        {
            source = source.replace(&format!("{open}generation{close}"), &format!("{open}if true{close}"));
            source = source.replace(&format!("{open}endgeneration{close}"), &format!("{open}endif{close}"));
        }
        environment.add_template_owned(NAME, source).map_err(broken)?;
        Ok(Self(environment))
    }

    /// The conversation, and then the start of the assistant's turn.
    pub fn render(&self, messages: &serde_json::Value) -> Result<String> {
        let context =
            context!(messages => Serde(messages), add_generation_prompt => true, tools => (), documents => ());
        let mut text = Bounded(Vec::new());
        let rendered = self.0.get_template(NAME).and_then(|template| template.render_captured_to(context, &mut text));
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

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(&bytes[..bytes.len().min(OUTPUT_LIMIT_MIB * MIB - self.0.len())])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn refusal(why: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, why.to_string())
}
