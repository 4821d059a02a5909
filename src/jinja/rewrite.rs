//! Rewrites what Jinja2 in transformers accepts and minijinja does not, with minijinja's own lexer.

use minijinja::Error;
use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use super::to_json::utf16_escapes;

/// Takes the place of the operator `%`, which in Python also formats a string.
pub const PERCENT_FILTER: &str = "python_percent";
/// The words that end an operand.
const KEYWORDS: [&str; 7] = ["and", "or", "not", "in", "if", "else", "recursive"];

/// The product that is being read inside one pair of brackets.
#[derive(Default)]
struct Product {
    /// It has an operator already. A `%` that follows then has a number on its left, and can stay.
    has_operator: bool,
    /// A `%` has become a filter, whose argument has not been closed yet.
    is_in_filter: bool,
}

/// `a % b` becomes `a|python_percent(b)`. The `generation` tags, which only mark text for training, become `if true`.
pub fn rewrite(source: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    let mut rewritten = String::new();
    let mut products = vec![Product::default()];
    let mut previous = Token::BlockEnd;
    let mut copied = 0;
    for token in tokenize(source, false, syntax.clone()) {
        let (token, span) = token?;
        let (start, end) = (span.start_offset as usize, span.end_offset as usize);
        let mut product = products.pop().unwrap_or_default();
        let multiplies = matches!(token, Token::Mul | Token::Div | Token::FloorDiv | Token::Mod);
        let ends_product = ends_product(&previous, &token);
        if (multiplies || ends_product) && std::mem::take(&mut product.is_in_filter) {
            rewritten.push(')');
        }
        let replacement = match (&previous, &token) {
            (Token::BlockStart, Token::Ident("generation")) => "if true".into(),
            (Token::BlockStart, Token::Ident("endgeneration")) => "endif".into(),
            (_, Token::Mod) if !product.has_operator => {
                product.is_in_filter = true;
                format!("|{PERCENT_FILTER}(")
            }
            (_, Token::Str(_) | Token::String(_)) => with_python_escapes(&source[start..end]),
            _ => source[start..end].to_owned(),
        };
        rewritten += &source[copied..start];
        rewritten += &replacement;
        copied = end;

        let is_operator = (multiplies || matches!(token, Token::Pow)) && !product.is_in_filter;
        product.has_operator = !ends_product && (product.has_operator || is_operator);
        match token {
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => products.extend([product, Product::default()]),
            Token::ParenClose | Token::BracketClose | Token::BraceClose => {}
            _ => products.push(product),
        }
        previous = token;
    }
    Ok(rewritten + &source[copied..])
}

/// Rewrites the two escapes in a string that minijinja reads otherwise: `\U0001F600` is one character, and `\/` is two.
fn with_python_escapes(literal: &str) -> String {
    let (mut rewritten, mut rest) = (String::new(), literal);
    while let Some((before, escape)) = rest.split_once('\\') {
        rewritten += before;
        let code = escape.strip_prefix('U').and_then(|digits| u32::from_str_radix(digits.get(..8)?, 16).ok());
        let length = match code.and_then(char::from_u32) {
            Some(letter) => {
                rewritten += &utf16_escapes(letter);
                "U0001F600".len()
            }
            None => {
                let length = escape.ceil_char_boundary(1);
                rewritten.extend([if escape.starts_with('/') { r"\\" } else { r"\" }, &escape[..length]]);
                length
            }
        };
        rest = &escape[length..];
    }
    rewritten + rest
}

/// Whether `token` binds less tightly than `*`, `/` and `%` do.
fn ends_product(previous: &Token, token: &Token) -> bool {
    use Token::*;
    match (previous, token) {
        // A sign, an attribute's name, and the name of a test or a filter are all part of an operand.
        (Mul | Div | FloorDiv | Mod | Pow, Plus | Minus) | (Dot | Pipe | Ident("is"), Ident(_)) => false,
        (_, Ident(word)) => KEYWORDS.contains(word),
        (_, Plus | Minus | Tilde | Eq | Ne | Gt | Gte | Lt | Lte | Comma | Colon | Assign) => true,
        (_, ParenClose | BracketClose | BraceClose | VariableEnd | BlockEnd) => true,
        _ => false,
    }
}
