//! A saved conversation: a JSON list of messages. It is a stored format.

use std::io::Write;
use std::path::Path;

use serde_json::{Map, Value};

use crate::Message;
use crate::encoding::{MIB, read_file};
use crate::error::{Result, cannot, fail, fault};
use crate::replace::{Readers, check_folder, replace};
use crate::rows::{MESSAGES, key};

const LIMIT_MIB: usize = 256;

/// Also reads an object with `messages`, as in a request or a batch row, and one message a line.
pub fn load(path: &Path) -> Result<Vec<Message>> {
    let text = read_file(path, LIMIT_MIB)?;
    parse(&text).map_err(|why| fault!(Input, "{} is not a saved conversation: {why}", path.display()))
}

fn parse(text: &str) -> Result<Vec<Message>, String> {
    let values: Result<Vec<Value>, _> = serde_json::Deserializer::from_str(text).into_iter().collect();
    let mut values = values.map_err(|why| format!("its JSON is broken ({why})"))?;
    let list = match &mut values[..] {
        [] => return Err("it is empty".into()),
        [Value::Array(messages)] => Some(messages),
        [Value::Object(fields)] => {
            fields.iter_mut().find(|(name, _)| key(name) == MESSAGES).and_then(|(_, list)| list.as_array_mut())
        }
        _ => None,
    };
    let numbered = (1..).zip(list.map(std::mem::take).unwrap_or(values));
    numbered
        .map(|(number, json)| Message::try_from(json).map_err(|why| format!("at message {number}, {why}")))
        .collect()
}

/// The text of the file, if [`load`] would read it back.
fn loadable_text(messages: &[Message]) -> Result<String, String> {
    let json = serde_json::json!(messages);
    let fits = |text: &String| text.len() <= LIMIT_MIB * MIB;
    // Indentation alone must not keep a conversation from being saved.
    let text = Some(format!("{json:#}\n")).filter(fits).or_else(|| Some(json.to_string()).filter(fits));
    let text =
        text.ok_or_else(|| format!("it is larger than the limit of {LIMIT_MIB} MiB; take turns back with /undo"))?;
    drop(json);
    parse(&text).map(|_| text)
}

/// The file is replaced whole or not at all, and only if it holds nothing but an earlier conversation.
pub fn save(path: &Path, messages: &[Message]) -> Result<()> {
    let (existing, name) = (path.metadata().ok(), path.display());
    if existing.as_ref().is_some_and(|file| !file.is_file() || file.len() > 0) {
        let Some(Ok(earlier)) = path.is_file().then(|| load(path)) else {
            fail!(Io, "{name} exists and is not a saved conversation; give another name");
        };
        let has_turns = |messages: &[Message]| messages.iter().any(|message| message.role != "system");
        if has_turns(&earlier) && !has_turns(messages) {
            fail!(Io, "{name} holds a conversation, and this one has not begun; did you mean to load it?");
        }
        let object = serde_json::from_str::<Map<_, _>>(&read_file(path, LIMIT_MIB)?).unwrap_or_default();
        if object.len() > 1 && object.keys().any(|field| key(field) == MESSAGES) {
            fail!(Io, "{name} has fields beside its messages, which would be lost; give another name");
        }
    }
    check_folder(path).map_err(|why| fault!(Io, "cannot write {name}: {why}"))?;
    let text =
        loadable_text(messages).map_err(|why| fault!(Input, "{name} was not saved, as it would not load: {why}"))?;
    replace(path, Readers::Owner, |mut file| file.write_all(text.as_bytes())).map(drop).map_err(cannot("write", path))
}
