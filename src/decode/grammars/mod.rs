//! Compiles JSON schemas, regular expressions, Lark grammars and tools for one vocabulary, once for all the requests that
//! use them.

mod cache;
mod calls;
mod dead_ends;

use std::sync::{Arc, OnceLock};

use cache::Cache;
pub use calls::{CallGrammar, CallTokens};
use dead_ends::refuse_dead_ends;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{JsonCompileOptions, Matcher, ParserFactory};
use regex::Regex;
use serde_json::{Value, json};

use super::schema::{MAX_PROPERTIES, prepare};
use super::tools::Tool;
use crate::error::{Error, Result, fail, fault};
use crate::text::Vocabulary;
use crate::text::markup::CallFormat;

/// What llguidance says when no token may come next.
pub const NO_TOKEN_ALLOWED: &str = "NoExtensionBias";
pub const LARK_EXAMPLE: &str = r#"start: "yes" | "no""#;

/// A compiled constraint, which requests share.
#[derive(Clone)]
pub struct Grammar {
    /// The option that gave it.
    pub option: &'static str,
    start: Arc<Matcher>,
}

impl Grammar {
    /// A matcher for one request. A plain clone would share the lexer and its limits, so that one request could make
    /// another fail.
    pub fn matcher(&self) -> Matcher {
        self.start.deep_clone()
    }
}

/// A model's compiled constraints.
#[derive(Default)]
pub struct Grammars {
    factory: OnceLock<Result<ParserFactory>>,
    of_outputs: Cache<Grammar>,
    of_calls: Cache<Arc<CallGrammar>>,
    call_tokens: Cache<Arc<CallTokens>>,
}

impl Grammars {
    /// How many compiled constraints and lists of tools are cached.
    pub fn count(&self) -> usize {
        self.of_outputs.len() + self.of_calls.len()
    }

    pub(super) fn get(&self, option: &'static str, source: &str, vocabulary: &Vocabulary) -> Result<Grammar> {
        let compile = || Ok(Grammar { option, start: Arc::new(self.compile(option, source, vocabulary)?) });
        self.of_outputs.get(option, source, compile)
    }

    /// `is_single` if only one call may follow an opening.
    pub(super) fn get_calls(
        &self,
        tools: &[Tool],
        format: &'static CallFormat,
        is_single: bool,
        vocabulary: &Vocabulary,
    ) -> Result<Arc<CallGrammar>> {
        self.of_calls.get("tools", &json!([format.example, is_single, tools]).to_string(), || {
            let factory = self.factory(vocabulary)?;
            let sort_tokens = || Ok(Arc::new(CallTokens::new(format, factory, vocabulary)));
            let tokens = self.call_tokens.get("tools", format.example, sort_tokens)?;
            CallGrammar::new(tools, format, is_single, factory, tokens).map(Arc::new)
        })
    }

    fn factory(&self, vocabulary: &Vocabulary) -> Result<&ParserFactory> {
        self.factory.get_or_init(|| factory(vocabulary)).as_ref().map_err(Error::clone)
    }

    fn compile(&self, option: &str, source: &str, vocabulary: &Vocabulary) -> Result<Matcher> {
        let factory = self.factory(vocabulary)?;
        let grammar = match option {
            "json_schema" => schema_grammar(source)?,
            "regex" => TopLevelGrammar::from_regex(source),
            _ => lark_grammar(source)?,
        };
        let parser = factory.create_parser(grammar);
        if let Some(parser) = parser.as_ref().ok().filter(|_| option == "json_schema") {
            refuse_dead_ends(parser.parser.grammar(), factory.limits())?;
        }
        let matcher = Matcher::new(parser);
        // Some grammars show only at their first step that they allow nothing.
        let failure =
            matcher.get_error().or_else(|| matcher.clone().compute_mask_or_eos().err().map(|why| why.to_string()));
        match failure.as_deref().map(one_line) {
            Some(why) if why.contains(NO_TOKEN_ALLOWED) => {
                fail!(
                    Settings,
                    "`{option}` allows no text that the model can write; check that each part of it can end"
                )
            }
            Some(why) => fail!(Settings, "`{option}` cannot be used: {why}"),
            None => Ok(matcher),
        }
    }
}

/// llguidance's view of a vocabulary. Its end token is an extra id, since each request has its own end tokens.
fn factory(vocabulary: &Vocabulary) -> Result<ParserFactory> {
    let size = vocabulary.size() as u32;
    let spelling = |id: u32| match vocabulary.bytes(id) {
        [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
        // Marked like this, a control token matches no text, but a Lark grammar can name it.
        bytes if vocabulary.is_control(id) => [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat(),
        bytes => bytes.to_vec(),
    };
    let words: Vec<_> = (0..size).map(spelling).chain([b"\xFF<end>".to_vec()]).collect();
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(size + 1, size), &words)));
    let mut factory =
        ParserFactory::new_simple(&tokens).map_err(|why| fault!(Model, "cannot constrain this vocabulary: {why}"))?;
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    // Each optional property that may come next takes four items, which the defaults allow for only 500.
    limits.max_items_in_row = 16 * MAX_PROPERTIES;
    limits.step_max_items = 25 * limits.max_items_in_row;
    Ok(factory)
}

fn schema_grammar(source: &str) -> Result<TopLevelGrammar> {
    let mut schema = match serde_json::from_str(source) {
        Ok(Value::Bool(true)) => json!({}),
        Ok(schema @ Value::Object(_)) => schema,
        Ok(_) => fail!(Settings, r#"`json_schema` must be an object, such as {{"type": "integer"}}"#),
        Err(why) => fail!(Settings, "`json_schema` is not valid JSON: {why}"),
    };
    prepare(&mut schema)?;
    JsonCompileOptions { whitespace_pattern: Some(" ".into()), ..Default::default() }.apply_to(&mut schema);
    Ok(TopLevelGrammar::from_json_schema(schema))
}

fn lark_grammar(source: &str) -> Result<TopLevelGrammar> {
    let is_name = |name: &str| name.trim().chars().all(|c| c.is_alphanumeric() || "-_".contains(c));
    if source.lines().any(|line| line.split_once("::=").is_some_and(|(name, _)| is_name(name))) {
        fail!(Settings, "`grammar` is in llama.cpp's GBNF; write it in Lark, such as {LARK_EXAMPLE}");
    }
    if !source.contains(':') {
        fail!(
            Settings,
            "`grammar` has no rule, such as {LARK_EXAMPLE}; give its text, since only the flag takes a file"
        );
    }
    Ok(TopLevelGrammar::from_lark(source.into()))
}

/// llguidance's message as one line, without the excerpt of the generated grammar that may follow.
pub(super) fn one_line(why: &str) -> String {
    let is_excerpt =
        |line: &str| line.trim_start_matches(|c: char| c.is_ascii_digit()).trim_start().starts_with(['|', '^', '<']);
    let lines = why.lines().map(str::trim).filter(|line| !is_excerpt(line));
    let line = lines
        .take_while(|line| !line.contains("backtrace"))
        .filter(|line| !line.is_empty())
        .collect::<Vec<_>>()
        .join("; ");
    let line =
        line.replace("Enable 'coerce_one_of' option to approximate oneOf with anyOf", "Use anyOf").replace(":; ", ": ");
    let position = Regex::new(r"^(?:at )?(\d+)\((\d+)\)").expect("the pattern is valid");
    let line = position.replace(&line, "at line $1, column $2");
    // The list that follows would have only our own end token.
    let line = match line.split_once("; following special tokens") {
        Some((cause, _)) => cause.replace("unknown special token", "the model has no such control token"),
        None => line.into(),
    };
    format!("{:.300}", line.replace("Unimplemented keys", "these keywords are not supported").replace('`', "'"))
}
