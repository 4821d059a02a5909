//! The tiny checkpoints saved in other ways, with what `scripts/variant_fixtures.py` recorded for each.

use nextok::Message;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::answers::recorded;
use super::fixture;
use super::folder::Folder;

#[derive(Deserialize)]
pub struct Variants {
    pub texts: Vec<String>,
    pub names_template: String,
    pub tokenizers: Vec<Variant<TokenizerAnswers>>,
    pub config_prompt: Vec<u32>,
    pub configs: Vec<Variant<ConfigAnswers>>,
    pub messages: Vec<Message>,
    /// Each with what it renders for `messages`.
    pub templates: Vec<(String, String)>,
}

#[derive(Deserialize)]
pub struct Variant<T> {
    pub name: String,
    fixture: String,
    edits: Map<String, Value>,
    #[serde(flatten)]
    pub answers: T,
}

#[derive(Deserialize)]
pub struct TokenizerAnswers {
    /// For each of the texts.
    pub tokens: Vec<Vec<u32>>,
    /// Of the template that writes each named token.
    pub chat: Vec<u32>,
    /// The third text's tokens as text again.
    pub decoded: String,
}

#[derive(Deserialize)]
pub struct ConfigAnswers {
    /// How many tokens of the prompt it was given.
    pub prompt_tokens: usize,
    /// The first few after the prompt.
    pub logits: Vec<f32>,
}

pub fn variants() -> Variants {
    recorded("variants")
}

impl<T> Variant<T> {
    pub fn folder(&self) -> Folder {
        let folder = Folder::copy_of(&self.fixture);
        for (name, edit) in &self.edits {
            match (edit, edit["copy"].as_str()) {
                (Value::Null, _) => folder.remove(name),
                (Value::String(text), _) => _ = folder.write(name, text),
                (_, Some(source)) => _ = folder.write(name, std::fs::read(fixture(source)).unwrap()),
                (members, None) => set_members(&folder, name, members.as_object().unwrap()),
            }
        }
        folder
    }
}

fn set_members(folder: &Folder, file: &str, members: &Map<String, Value>) {
    let exists = folder.path().join(file).exists();
    let mut content = if exists { serde_json::from_slice(&folder.read(file)).unwrap() } else { json!({}) };
    for (name, value) in members {
        let place = if name.starts_with('/') { content.pointer_mut(name).unwrap() } else { &mut content[name] };
        *place = value.clone();
    }
    folder.write(file, content.to_string());
}
