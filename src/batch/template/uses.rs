//! What a template does with names, read from its source so that a mistake is found before any row runs.

use std::collections::BTreeSet;

use minijinja::ErrorKind;
use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use crate::error::{Result, fail};
use crate::jinja::Jinja;
use crate::rows::key;

/// The name of the whole row, which reaches a column such as `row["Price ($)"]`.
pub const WHOLE_ROW: &str = "row";

pub struct Uses {
    /// The fields that a row must have.
    pub fields: Vec<String>,
    /// Whether it reads nothing of a row.
    pub is_constant: bool,
    /// The fields in a test such as `stars > 3`.
    pub compared_with_numbers: Vec<String>,
}

impl Uses {
    /// Fails on a filter that does not exist.
    pub fn of(source: &str, jinja: &Jinja) -> Result<Self> {
        use Token::*;
        let mut names = BTreeSet::from_iter(jinja.template().undeclared_variables(false));
        let mut compared = BTreeSet::new();
        let tokens = Vec::from_iter(tokenize(source, false, SyntaxConfig::default()).flatten().map(|(token, _)| token));
        for start in 0..tokens.len() {
            match &tokens[start..] {
                [Pipe, Ident(name), ..] if !has_filter(jinja, name) => {
                    fail!(Settings, "the template is not valid: there is no filter {name}")
                }
                // What follows one of these is a filter or an attribute, and no field.
                [Pipe | Dot, ..] => {}
                // A name that is called, such as `range`, is a function and not a column.
                [_, Ident(name), ParenOpen, ..] if jinja.environment.globals().any(|(own, _)| own == *name) => {
                    names.remove(*name);
                }
                [Ident(WHOLE_ROW), Dot, _, ParenOpen, ..] => {}
                [Ident(WHOLE_ROW), Dot, Ident(name), ..]
                | [Ident(WHOLE_ROW), BracketOpen, Str(name), BracketClose, ..]
                    if names.contains(WHOLE_ROW) =>
                {
                    names.insert((*name).to_owned());
                }
                [_, Ident(name), Gt | Gte | Lt | Lte | Eq | Ne, Int(_) | Float(_) | Minus, ..] => {
                    _ = compared.insert(*name)
                }
                [Int(_) | Float(_), Gt | Gte | Lt | Lte | Eq | Ne, Ident(name), next, ..]
                    if !matches!(next, Pipe | Dot | BracketOpen) =>
                {
                    compared.insert(*name);
                }
                _ => {}
            }
        }
        let is_constant = names.is_empty();
        let fields = Vec::from_iter(names.into_iter().filter(|name| name != WHOLE_ROW && key(name) != "id"));
        let compared_with_numbers = fields.iter().filter(|name| compared.contains(name.as_str())).cloned().collect();
        Ok(Self { fields, is_constant, compared_with_numbers })
    }
}

/// minijinja has no list of its filters, and looks one up only when it is used.
fn has_filter(jinja: &Jinja, name: &str) -> bool {
    let tried = jinja.environment.render_str(&format!("{{{{ '' | {name} }}}}"), ());
    !tried.is_err_and(|why| why.kind() == ErrorKind::UnknownFilter)
}
