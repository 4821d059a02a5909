//! A saved conversation: a JSON list of messages. It is a stored format.

use std::io::Write;
use std::path::Path;

use serde_json::{Map, Value};

use crate::encoding::read_file;
use crate::error::{Result, cannot, fail, fault};
use crate::rows::{MESSAGES, key};
use crate::text::Message;

const LIMIT_MIB: usize = 64;

/// Also reads an object with `messages`, as in a request or a batch row, and one message a line.
pub fn load(path: &Path) -> Result<Vec<Message>> {
    let refusal = |why: String| fault!(Input, "{} is not a saved conversation: {why}", path.display());
    let text = read_file(path, LIMIT_MIB)?;
    let values: Result<Vec<Value>, _> = serde_json::Deserializer::from_str(&text).into_iter().collect();
    let values = values.map_err(|why| refusal(format!("its JSON is broken ({why})")))?;
    let inner =
        |value: &'_ Value| value.as_object()?.iter().find(|(name, _)| key(name) == MESSAGES)?.1.as_array().cloned();
    let messages = match &values[..] {
        [] => return Err(refusal("it is empty".into())),
        [Value::Array(messages)] => messages.clone(),
        [one] => inner(one).unwrap_or(values),
        _ => values,
    };
    let numbered = (1..).zip(messages);
    numbered
        .map(|(number, json)| Message::try_from(json).map_err(|why| refusal(format!("at message {number}, {why}"))))
        .collect()
}

/// The file is replaced whole or not at all, and only by a conversation that can stand in for it.
pub fn save(path: &Path, messages: &[Message]) -> Result<()> {
    let (existing, name) = (path.metadata().ok(), path.display());
    if existing.as_ref().is_some_and(|file| !file.is_file() || file.len() > 0) {
        let Some(Ok(earlier)) = path.is_file().then(|| load(path)) else {
            fail!(Io, "{name} exists and is not a saved conversation; give another name");
        };
        let has_talk = |messages: &[Message]| messages.iter().any(|message| message.role != "system");
        if has_talk(&earlier) && !has_talk(messages) {
            fail!(Io, "{name} holds a conversation, and this one has not begun; did you mean to load it?");
        }
        let object = serde_json::from_str::<Map<_, _>>(&read_file(path, LIMIT_MIB)?).unwrap_or_default();
        if object.len() > 1 && object.keys().any(|field| key(field) == MESSAGES) {
            fail!(Io, "{name} has fields beside its messages, which would be lost; give another name");
        }
    }
    if path.parent().is_some_and(|folder| folder != Path::new("") && !folder.is_dir()) {
        fail!(Io, "cannot write {name}: its folder does not exist; make it first");
    }
    let write = || {
        // Through a link, its target is replaced.
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        draft.write_all(format!("{:#}\n", serde_json::json!(messages)).as_bytes())?;
        existing.map_or(Ok(()), |file| draft.as_file().set_permissions(file.permissions()))?;
        draft.as_file().sync_all()?;
        Ok(draft.persist(&path).map(drop)?)
    };
    write().map_err(cannot("write", path))
}
