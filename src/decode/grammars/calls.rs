//! A request's compiled tools, and the sets of tokens that speed up their masks in one call format.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::earley::{Parser, SlicedBiasComputer};
use llguidance::toktrie::{SimpleVob, TokTrie};
use regex::Regex;

use super::dead_ends::refuse_dead_ends;
use super::one_line;
use crate::decode::schema::call_grammar;
use crate::decode::tools::Tool;
use crate::error::{Result, fault};
use crate::text::Vocabulary;
use crate::text::markup::{CallFormat, Quote};

pub struct CallGrammar {
    pub format: &'static CallFormat,
    pub tokens: Arc<CallTokens>,
    /// The parser before its first byte. It reads a call's translation into JSON.
    pub start: Parser,
}

impl CallGrammar {
    pub(super) fn new(
        tools: &[Tool],
        format: &'static CallFormat,
        is_single: bool,
        factory: &ParserFactory,
        tokens: Arc<CallTokens>,
    ) -> Result<Self> {
        let compile = |tools: &[Tool]| {
            let grammar = TopLevelGrammar::from_lark(call_grammar(tools, format, is_single)?);
            let parser = factory.create_parser(grammar).map_err(|why| {
                // The user has not seen the grammar that this position is in.
                let position = Regex::new(r"^at line [^:]*: (failed to compile JSON schema: )?");
                let why = one_line(&why.to_string());
                fault!(
                    Settings,
                    "`json_schema` cannot be enforced: {}; leave that out, and check it in the tool",
                    position.expect("it is valid").replace(&why, "")
                )
            })?;
            refuse_dead_ends(parser.parser.grammar(), factory.limits()).map(|()| parser.parser)
        };
        let start = compile(tools).map_err(|of_all| {
            let blame = |tool: &Tool| {
                Some((format!("the schema of {}", tool.name), compile(std::slice::from_ref(tool)).err()?))
            };
            let (culprit, why) = tools.iter().find_map(blame).unwrap_or(("the whole list".into(), of_all));
            fault!(Settings, "in `tools`, {}", why.spelled(|_| culprit.clone()))
        })?;
        Ok(Self { format, tokens, start })
    }
}

pub struct CallTokens {
    /// Holds the trie of all tokens, and finds those that fit in a JSON string without trying each.
    pub slicer: Arc<SlicedBiasComputer>,
    /// The control tokens that are markers of the format. No other control token may be in a call.
    pub markers: TokTrie,
    in_strings: Vec<StringTokens>,
}

/// How the tokens behave inside one kind of string.
pub struct StringTokens {
    quote: &'static Quote,
    /// The tokens that translate to themselves.
    pub plain: SimpleVob,
    pub others: TokTrie,
}

impl CallTokens {
    pub(super) fn new(format: &CallFormat, factory: &ParserFactory, vocabulary: &Vocabulary) -> Self {
        let (all, ids) = (factory.tok_env().tok_trie(), 0..vocabulary.size() as u32);
        let is_text = |id: u32| all.token(id).first().is_some_and(|&first| first != TokTrie::SPECIAL_TOKEN_MARKER);
        let mut in_strings = Vec::<StringTokens>::new();
        for quote in format.quotes() {
            if in_strings.iter().all(|known| known.quote != quote) {
                let is_special: [bool; 256] = std::array::from_fn(|byte| quote.is_special(byte as u8));
                let (mut plain, mut others) = (all.alloc_token_set(), all.alloc_token_set());
                for id in ids.clone().filter(|&id| is_text(id)) {
                    let has_special = all.token(id).iter().any(|&byte| is_special[byte as usize]);
                    if has_special { &mut others } else { &mut plain }.allow_token(id);
                }
                in_strings.push(StringTokens { quote, plain, others: all.filter(&others) });
            }
        }
        let mut markers = vec![Vec::new(); all.vocab_size()];
        for id in ids.filter(|&id| !is_text(id) && format.example.contains(&vocabulary.text(&[id]))) {
            markers[id as usize] = vocabulary.bytes(id).to_vec();
        }
        // The vocabulary sorts itself on first use, which would otherwise be in the middle of a reply.
        vocabulary.starting_with(b"");
        Self { slicer: factory.slicer(), markers: TokTrie::from(all.info(), &markers), in_strings }
    }

    pub fn in_string(&self, quote: &Quote) -> &StringTokens {
        self.in_strings.iter().find(|tokens| tokens.quote == quote).expect("each quote of the format has an entry")
    }
}
