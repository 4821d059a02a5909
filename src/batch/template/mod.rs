//! A user's Jinja template, which makes each row's prompt from its fields. A field is only ever a value to it.

mod uses;

use std::sync::Arc;

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Enumerator, Object, Serde};
use minijinja::{ErrorKind, UndefinedBehavior, Value};

use uses::{Uses, WHOLE_ROW};

use crate::encoding::unescape;
use crate::error::{Error, Result, fail, fault};
use crate::jinja::{Jinja, OUTPUT_LIMIT_MIB};
use crate::rows::{Cell, Input, Row, key, unknown_name};

pub struct RowTemplate {
    jinja: Jinja,
    uses: Uses,
}

fn syntax_error(why: minijinja::Error) -> Error {
    fault!(
        Settings,
        "the template is not valid Jinja ({why}); a column such as Product Name is written {{{{ product_name }}}}"
    )
}

impl RowTemplate {
    /// For a flag, in which `\n` and `\t` outside the tags stand for those characters.
    pub fn from_flag(source: &str) -> Result<Self> {
        let source = without_last_line_end(source);
        let (mut unescaped, mut copied) = (String::new(), 0);
        for token in tokenize(source, false, SyntaxConfig::default()) {
            if let (Token::TemplateData(_), span) = token.map_err(syntax_error)? {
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
        if source.trim().is_empty() {
            fail!(Settings, "the template is empty; write a prompt, with each column as {{{{ name }}}}");
        }
        let syntax = SyntaxConfig::builder().keep_trailing_newline(true).build().map_err(syntax_error)?;
        let mut jinja = Jinja::compile("template", source, syntax).map_err(syntax_error)?;
        jinja.environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        let uses = Uses::of(source, &jinja)?;
        Ok(Self { jinja, uses })
    }

    /// The fields that it uses. The `id` is not among them, since every row has one.
    pub fn names(&self) -> &[String] {
        &self.uses.fields
    }

    /// Whether it gives every row the same prompt.
    pub fn is_constant(&self) -> bool {
        self.uses.is_constant
    }

    /// Refuses to compare a table's cell with a number.
    ///
    /// A text is never equal to a number and always sorts after one, so every row would take the same branch.
    fn refuse_text_as_number(&self, row: &Row) -> Result<(), String> {
        let is_text = |name: &&String| matches!(row.get(name), Some(Cell::Text(_)));
        self.uses.compared_with_numbers.iter().find(is_text).map_or(Ok(()), |name| {
            Err(format!("the template compares {name} with a number, but a cell is text; write {name} | float"))
        })
    }

    /// Fails if no row of the file has one of the names. It reads only until it has met them all.
    pub fn check_names(&self, input: &Input) -> Result<()> {
        const MOST_LISTED: usize = 100;
        let (mut unseen, mut seen) = (Vec::from_iter(self.names()), Vec::new());
        for row in input.rows()?.flatten() {
            self.refuse_text_as_number(&row).map_err(|why| fault!(Settings, "{why}"))?;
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

    /// The row's prompt. `id` is passed apart, since it has been taken out of `row`.
    pub fn render(&self, id: &Cell, row: &Row) -> Result<String, String> {
        self.refuse_text_as_number(row)?;
        let set = row.fields.as_ref().map_err(String::clone)?;
        let value = |name: &String| match set.iter().find(|field| field.name == *name) {
            Some(field) => value_of(&field.value),
            None if key(name) == "id" => value_of(id),
            None => Value::from(""),
        };
        let fields = Arc::new(RowValues(row.names.iter().map(|name| (name.clone(), value(name))).collect()));
        let absent = self.names().iter().find(|name| fields.find(name).is_none());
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

/// Jinja drops a template's last line end. It is dropped here instead, so that a flag may still end with `\n`.
fn without_last_line_end(source: &str) -> &str {
    source.strip_suffix("\r\n").or(source.strip_suffix(['\n', '\r'])).unwrap_or(source)
}

fn value_of(cell: &Cell) -> Value {
    match cell {
        Cell::Text(text) => Value::from(text.as_str()),
        // A whole number may have more digits than a float keeps.
        Cell::Json(json) => json.get().parse::<i128>().map_or_else(|_| Serde(cell.value()).into(), Value::from),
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
