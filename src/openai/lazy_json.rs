//! JSON that is written only as fast as it is read, so that a large answer is never in memory as text.

use std::iter::once;

use serde::Serialize;

/// A text, as the short fragments that join to it.
pub struct Fragments(Box<dyn Iterator<Item = String> + Send>);

impl Fragments {
    pub fn text(text: impl Into<String>) -> Self {
        Self(Box::new(once(text.into())))
    }

    pub fn value(value: impl Serialize) -> Self {
        Self::text(serde_json::to_string(&value).expect("every key is a string"))
    }

    /// An item is not made until the text before it has been read.
    pub fn array(items: impl Iterator<Item = Self> + Send + 'static) -> Self {
        Self::separated("[", items, "]")
    }

    /// The names must need no escapes.
    pub fn object<'a>(members: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        let member = |(name, value)| Self::text(format!("\"{name}\":")).then(value);
        let members: Vec<_> = members.into_iter().map(member).collect();
        Self::separated("{", members.into_iter(), "}")
    }

    fn separated(open: &str, items: impl Iterator<Item = Self> + Send + 'static, close: &str) -> Self {
        let items =
            items.enumerate().flat_map(|(index, item)| (index > 0).then(|| ",".into()).into_iter().chain(item.0));
        Self(Box::new(once(open.into()).chain(items).chain(once(close.into()))))
    }

    pub fn join(parts: impl Iterator<Item = Self> + Send + 'static) -> Self {
        Self(Box::new(parts.flat_map(|part| part.0)))
    }

    pub fn then(self, next: Self) -> Self {
        Self(Box::new(self.0.chain(next.0)))
    }

    /// Writes at least `bytes` of the text, or all of it. Gives that, and the rest if there may be any.
    pub fn write(mut self, bytes: usize) -> (String, Option<Self>) {
        let mut text = String::new();
        while text.len() < bytes {
            let Some(fragment) = self.0.next() else { return (text, None) };
            text += &fragment;
        }
        (text, Some(self))
    }
}
