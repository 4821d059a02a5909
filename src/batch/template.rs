//! A user's Jinja template, which makes each row's prompt from its fields. A field is only ever a value to it.

use std::collections::BTreeSet;
use std::sync::Arc;

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Enumerator, Object, Serde};
use minijinja::{ErrorKind, UndefinedBehavior, Value};

use crate::encoding::unescape;
use crate::error::{Error, Result, fault};
use crate::jinja::{Jinja, OUTPUT_LIMIT_MIB};
use crate::rows::{Cell, Input, Row, key, unknown_name};

/// The name of the whole row, which reaches a column such as `row["Price ($)"]`.
const WHOLE_ROW: &str = "row";

pub struct RowTemplate {
    jinja: Jinja,
    /// The fields that it uses. The `id` is not among them, since every row has one.
    pub names: Vec<String>,
    /// Whether it gives every row the same prompt.
    pub is_constant: bool,
}

fn broken(why: minijinja::Error) -> Error {
    fault!(Settings, "the template is not valid Jinja ({why}); a column is written as {{{{ name }}}}")
}

impl RowTemplate {
    /// For a flag, in which `\n` and `\t` outside the tags stand for those characters.
    pub fn from_flag(source: &str) -> Result<Self> {
        let source = without_last_line_end(source);
        let (mut unescaped, mut copied) = (String::new(), 0);
        for token in tokenize(source, false, SyntaxConfig::default()) {
            if let (Token::TemplateData(_), span) = token.map_err(broken)? {
                let (start, end) = (span.start_offset as usize, span.end_offset as usize);
                unescaped.extend([&source[copied..start], &unescape(&source[start..end])]);
                copied = end;
            }
        }
        Self::compile(&(unescaped + &source[copied..]))
    }

    pub fn from_file(source: &str) -> Result<Self> {
        Self::compile(without_last_line_end(source))
    }

    fn compile(source: &str) -> Result<Self> {
        let syntax = SyntaxConfig::builder().keep_trailing_newline(true).build().map_err(broken)?;
        let mut jinja = Jinja::compile("template", source, syntax).map_err(broken)?;
        jinja.environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        let mut names = BTreeSet::from_iter(jinja.template().undeclared_variables(false));
        let tokens: Vec<_> =
            tokenize(source, false, SyntaxConfig::default()).flatten().map(|(token, _)| token).collect();
        for tokens in tokens.windows(4) {
            use Token::*;
            match tokens {
                // A name that is called, such as `range`, is a function and not a column.
                [_, Ident(name), ParenOpen, _] if jinja.environment.globals().any(|(own, _)| own == *name) => {
                    names.remove(*name);
                }
                [Ident(WHOLE_ROW), Dot, _, ParenOpen] => {}
                [Ident(WHOLE_ROW), Dot, Ident(name), _] | [Ident(WHOLE_ROW), BracketOpen, Str(name), BracketClose]
                    if names.contains(WHOLE_ROW) =>
                {
                    names.insert((*name).to_owned());
                }
                _ => {}
            }
        }
        let is_constant = names.is_empty();
        let names = names.into_iter().filter(|name| name != WHOLE_ROW && key(name) != "id").collect();
        Ok(Self { jinja, names, is_constant })
    }

    /// Fails if no row of the file has one of the names. It reads only until it has met them all.
    pub fn check_names(&self, input: &Input) -> Result<()> {
        const MOST_LISTED: usize = 100;
        let (mut unseen, mut seen) = (Vec::from_iter(&self.names), Vec::new());
        for row in input.rows()?.flatten() {
            for name in row.names.iter() {
                unseen.retain(|wanted| key(wanted) != key(name));
                if seen.len() < MOST_LISTED && !seen.contains(name) {
                    seen.push(name.clone());
                }
            }
            if unseen.is_empty() {
                break;
            }
        }
        // Without one readable row there are no names to compare, and the rows' own errors say more.
        unseen.first().filter(|_| !seen.is_empty()).map_or(Ok(()), |name| Err(unknown_name(name, input.name(), &seen)))
    }

    /// `row` no longer has its `id`.
    pub fn render(&self, id: &Cell, row: &Row) -> Result<String, String> {
        let set = row.fields.as_ref().map_err(String::clone)?;
        let value = |name: &String| match set.iter().find(|field| field.name == *name) {
            Some(field) => value_of(&field.value),
            None if key(name) == "id" => value_of(id),
            None => Value::from(""),
        };
        let fields = Arc::new(RowValues(row.names.iter().map(|name| (name.clone(), value(name))).collect()));
        let absent = self.names.iter().find(|name| fields.find(name).is_none());
        self.jinja.render(Value::from_object(Variables { fields, id: value_of(id) })).map_err(|why| {
            match (why.kind(), absent) {
                (ErrorKind::UndefinedError, Some(name)) => {
                    format!(
                        "the row has no {name}; fill it in, or write {{{{ {name} | default('') }}}} in the template"
                    )
                }
                (ErrorKind::WriteFailure, _) => {
                    format!("the template makes this row larger than the limit of {OUTPUT_LIMIT_MIB} MiB")
                }
                (ErrorKind::OutOfFuel, _) => "the template does not end on this row; mend its loops".into(),
                _ => format!("the template fails on this row: {why}"),
            }
        })
    }
}

/// Jinja drops one.
fn without_last_line_end(source: &str) -> &str {
    source.strip_suffix("\r\n").or(source.strip_suffix(['\n', '\r'])).unwrap_or(source)
}

fn value_of(cell: &Cell) -> Value {
    match cell {
        Cell::Text(text) => Value::from(text.as_str()),
        // A whole number may have more digits than a float keeps.
        Cell::Json(json) => json.get().parse::<i128>().map_or_else(
            |_| Serde(serde_json::from_str::<serde_json::Value>(json.get()).unwrap_or_default()).into(),
            Value::from,
        ),
    }
}

/// A row's fields in their order. An empty one is the empty text.
#[derive(Debug)]
struct RowValues(Vec<(String, Value)>);

impl RowValues {
    /// The field of exactly this name, or else of the same [`key`].
    fn find(&self, wanted: &str) -> Option<Value> {
        let exact = self.0.iter().find(|(name, _)| name == wanted);
        exact.or_else(|| self.0.iter().find(|(name, _)| key(name) == key(wanted))).map(|(_, value)| value.clone())
    }
}

impl Object for RowValues {
    fn get_value(self: &Arc<Self>, name: &Value) -> Option<Value> {
        self.find(name.as_str()?)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.iter().map(|(name, _)| Value::from(name.as_str())).collect())
    }
}

/// The names that a template can use.
#[derive(Debug)]
struct Variables {
    fields: Arc<RowValues>,
    id: Value,
}

impl Object for Variables {
    fn get_value(self: &Arc<Self>, name: &Value) -> Option<Value> {
        self.fields.get_value(name).or_else(|| match name.as_str()? {
            WHOLE_ROW => Some(Value::from_dyn_object(Arc::clone(&self.fields))),
            name => (key(name) == "id").then(|| self.id.clone()),
        })
    }
}
