//! Tool calls and thinking, through the small templates in `fixtures/tools`. `scripts/tool_fixtures.py` recorded what
//! transformers makes of them.

mod calls;
mod front_ends;
mod prompts;
mod splits;
mod thinking;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use nextok::{Choice, Chooser, Context, Error, Message, Model, Piece, Request, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::answers::recorded;
use crate::support::folder::Folder;
use crate::support::{fixture, settings};

const FORMATS: [&str; 5] = ["hermes", "xml", "llama", "gemma", "pythonic"];
const VOCABULARY: u32 = 331;
const END: u32 = 0;

#[derive(Deserialize)]
struct Recorded {
    tools: Value,
    formats: BTreeMap<String, Format>,
}

#[derive(Deserialize)]
struct Format {
    prompts: Vec<RecordedPrompt>,
    replies: Vec<RecordedReply>,
}

#[derive(Deserialize)]
struct RecordedPrompt {
    messages: Value,
    settings: Value,
    tokens: Vec<u32>,
}

/// How the template writes some calls.
#[derive(Deserialize)]
struct RecordedReply {
    text: String,
    calls: Vec<(String, Value)>,
}

static RECORDED: LazyLock<Recorded> = LazyLock::new(|| recorded("tools"));

/// The template's text for one call of `weather`, with the city Oslo.
fn one_call(format: &str) -> &'static str {
    &RECORDED.formats[format].replies[0].text
}

/// A model with random weights. Without `has_markers`, its tokenizer spells each marker with several tokens.
fn folder(format: &str, has_markers: bool) -> Folder {
    let folder = Folder::copy_of("tiny-qwen3");
    folder.amend("config.json", json!({"max_position_embeddings": 4096}));
    folder.write("chat_template.jinja", std::fs::read(fixture(&format!("tools/{format}.jinja"))).unwrap());
    if has_markers {
        folder.write("tokenizer.json", std::fs::read(fixture("tools/tokenizer.json")).unwrap());
    }
    folder.write("tools.json", json!([RECORDED.tools[0]]).to_string());
    folder
}

fn load(folder: &Folder) -> Model {
    Model::load(folder.path().to_str().unwrap()).unwrap()
}

/// One model for each format, loaded once.
fn model(format: &str) -> &'static Model {
    static MODELS: LazyLock<[(Folder, Model); 5]> = LazyLock::new(|| {
        FORMATS.map(|format| folder(format, true)).map(|folder| {
            let model = load(&folder);
            (folder, model)
        })
    });
    &MODELS[FORMATS.iter().position(|known| *known == format).unwrap()].1
}

/// `options`, with the tool `weather`.
fn with_weather(mut options: Value) -> Value {
    options["tools"] = json!([RECORDED.tools[0]]);
    options
}

/// Stands in for a model that wants to write this text and then end. It takes the longest token that is allowed.
#[derive(Clone)]
struct Script(String);

impl Chooser for Script {
    fn choose(&mut self, logits: &[f32], context: &Context) -> Result<u32> {
        let written: usize = context.generated().iter().map(|&token| context.token_bytes(token).len()).sum();
        let rest = &self.0.as_bytes()[written..];
        let fits =
            |&token: &u32| if token == END { rest.is_empty() } else { rest.starts_with(context.token_bytes(token)) };
        let allowed = (0..VOCABULARY).filter(|&token| logits[token as usize].is_finite());
        let best = allowed.filter(fits).max_by_key(|&token| context.token_bytes(token).len());
        best.ok_or_else(|| Error::decoding(format!("refused: {}", String::from_utf8_lossy(rest))))
    }
}

fn question(mut options: Value) -> Request {
    let fields = options.as_object_mut().unwrap();
    fields.entry("temperature").or_insert(0.into());
    fields.entry("seed").or_insert(1.into());
    Request::chat([Message::user("Is it cold?")]).settings(settings(options))
}

/// Also checks that the pieces join to the choice.
fn only_choice(model: &Model, request: Request) -> Result<Choice> {
    let mut stream = model.stream(request)?;
    let pieces: Vec<Piece> = stream.by_ref().collect::<Result<_>>()?;
    let choice = stream.finish()?.choices.remove(0);
    assert_eq!(String::from_iter(pieces.iter().map(|piece| &*piece.text)), choice.text);
    let reasoning = String::from_iter(pieces.iter().map(|piece| &*piece.reasoning));
    assert_eq!(reasoning, choice.reasoning.clone().unwrap_or_default());
    assert_eq!(Vec::from_iter(pieces.into_iter().flat_map(|piece| piece.tool_calls)), choice.tool_calls);
    Ok(choice)
}

fn scripted(format: &str, options: Value, text: &str) -> Result<Choice> {
    only_choice(model(format), question(options).chooser(Script(text.into())))
}

/// The rest of the text, from the first byte that the model may not write. It is empty if the model may not end.
#[track_caller]
fn refused_at(format: &str, options: Value, text: &str) -> String {
    let why = scripted(format, options, text).unwrap_err().to_string();
    why.strip_prefix("refused: ").unwrap_or_else(|| panic!("{why}")).into()
}

fn calls_of(choice: &Choice) -> Vec<(String, Value)> {
    choice.tool_calls.iter().map(|call| (call.name.clone(), call.arguments.parse().unwrap())).collect()
}
