//! A call that is being written: each way to read it so far, checked against the tools' schemas.

use std::sync::Arc;

use llguidance::earley::{BiasComputer, Parser, ParserRecognizer};
use llguidance::toktrie::{Recognizer, SimpleVob, TokTrie, TrieNode};
use serde_json::value::RawValue;

use crate::decode::constraint::explain_failure;
use crate::decode::grammars::CallGrammar;
use crate::decode::numbers::DigitLimit;
use crate::error::{Error, Result};
use crate::text::Vocabulary;
use crate::text::markup::{CallFormat, Cursor, Opening};

#[derive(Clone)]
pub struct OpenCall {
    grammar: Arc<CallGrammar>,
    /// The preferred one comes first. Most bytes leave only one.
    readings: Vec<Reading>,
}

#[derive(Clone)]
struct Reading {
    cursor: Cursor,
    /// The translation so far, which `parser` and `number` have taken.
    json: Vec<u8>,
    parser: Parser,
    number: DigitLimit,
    /// The cursor that the parser's cached mask is for.
    masked_at: Option<Cursor>,
}

impl OpenCall {
    pub fn new(grammar: Arc<CallGrammar>) -> Self {
        let (cursor, parser) = (Cursor::BEFORE_OPENING, grammar.start.deep_clone());
        let blank = Reading { cursor, json: Vec::new(), parser, number: DigitLimit::default(), masked_at: None };
        Self { grammar, readings: Vec::from_iter(blank.moved(cursor, Cursor::FIRST_JSON)) }
    }

    /// This call, which must be new, once the opening's marker has been written.
    pub fn after(&self, opening: &Opening) -> Self {
        let at = |cursor| self.readings.iter().map(move |reading| Reading { cursor, ..reading.clone() });
        Self { grammar: Arc::clone(&self.grammar), readings: Cursor::after(opening).flat_map(at).collect() }
    }

    pub fn deep_clone(&self) -> Self {
        let mut copy = self.clone();
        copy.readings.iter_mut().for_each(|reading| reading.parser = reading.parser.deep_clone());
        copy
    }

    /// Reads one byte. `None` if it fits no tool. If it ends the call, gives the name and the arguments of each tool
    /// called, and until then an empty list.
    pub fn read(&mut self, byte: u8) -> Option<Vec<(String, String)>> {
        for mut reading in std::mem::take(&mut self.readings) {
            let mut moves = reading.moves(self.grammar.format, byte);
            let last = moves.pop();
            self.readings.extend(moves.iter().filter_map(|(cursor, json)| reading.clone().moved(*cursor, json)));
            self.readings.extend(last.and_then(|(cursor, json)| reading.moved(cursor, &json)));
        }
        match self.readings.iter().find(|reading| reading.cursor.is_at_end()) {
            Some(whole) => calls_in(&whole.json),
            None => (!self.readings.is_empty()).then(Vec::new),
        }
    }

    /// Of the readings that have come to the same place, keeps the preferred one. Once a reading has begun a further
    /// argument or call, those that still take its bytes for part of a string are dropped.
    pub fn merge_readings(&mut self) {
        let most_names = self.readings.iter().map(|reading| reading.cursor.names).max();
        self.readings.retain(|reading| Some(reading.cursor.names) == most_names);
        let mut places = Vec::new();
        self.readings.retain(|reading| {
            let is_new = !places.contains(&reading.cursor);
            places.push(reading.cursor);
            is_new
        });
    }

    /// The tokens that some reading can go on with.
    pub fn allowed(&mut self, vocabulary: &Vocabulary) -> Result<SimpleVob> {
        let mut by_any = self.grammar.tokens.markers.alloc_token_set();
        for Reading { cursor, parser, number, masked_at, .. } in &mut self.readings {
            // Inside a string the mask then stays the same from token to token, and the parser gives it from its cache.
            let (cursor, forbidden) = cursor.without_partial();
            if masked_at.replace(cursor) != Some(cursor) {
                parser.invalidate_bias_cache();
            }
            let mut allowed = parser.compute_bias(&Mask { grammar: &self.grammar, cursor }, &[]);
            if let Some(why) = parser.get_error() {
                return Err(explain_failure("tools", &why.message()));
            }
            let completing = forbidden.into_iter().flat_map(|rest| vocabulary.starting_with(rest));
            completing.for_each(|&token| allowed.disallow_token(token));
            allowed.disallow_token(vocabulary.size() as u32);
            number.limit_digits(&mut allowed, vocabulary);
            by_any.or(&allowed);
        }
        if by_any.is_zero() {
            return Err(Error::decoding(format!(
                "the schema needs a name or a text that this model's calls cannot spell; change what follows {:.200}",
                self.readings.first().map_or("".into(), |reading| String::from_utf8_lossy(&reading.json))
            )));
        }
        Ok(by_any)
    }
}

/// A finished translation has a tool's name and then its arguments, once for each call.
fn calls_in(json: &[u8]) -> Option<Vec<(String, String)>> {
    let values: Result<Vec<&RawValue>, _> = serde_json::Deserializer::from_slice(json).into_iter().collect();
    let call =
        |[name, arguments]: &[&RawValue; 2]| Some((serde_json::from_str(name.get()).ok()?, arguments.get().into()));
    values.ok()?.as_chunks().0.iter().map(call).collect()
}

impl Reading {
    /// Each reading of the byte that the schemas allow, with the JSON that it adds.
    fn moves(&mut self, format: &CallFormat, byte: u8) -> Vec<(Cursor, Vec<u8>)> {
        let mut moves = Vec::new();
        self.parser.with_recognizer(|parser| {
            parser.trie_started("call");
            self.cursor.read(format, byte, &mut Vec::new(), &mut |next, json| {
                if try_push(parser, json) {
                    parser.pop_bytes(json.len());
                    moves.push((next, json.clone()));
                }
            });
            parser.trie_finished();
        });
        moves
    }

    fn moved(mut self, cursor: Cursor, json: &[u8]) -> Option<Self> {
        // The translation is no token of the vocabulary.
        const NO_TOKEN: u32 = u32::MAX;
        if !json.is_empty() {
            self.parser.apply_token(json, NO_TOKEN).ok()?;
        }
        self.json.extend(json);
        Some(Self { cursor, number: self.number.after_all(json), ..self })
    }
}

/// Pushes all of the bytes, or none.
fn try_push(parser: &mut ParserRecognizer, json: &[u8]) -> bool {
    let pushed = json.iter().take_while(|&&byte| parser.try_push_byte(byte)).count();
    if pushed < json.len() {
        parser.pop_bytes(pushed);
    }
    pushed == json.len()
}

/// Finds the tokens whose translation, from this cursor, the parser allows.
struct Mask<'a> {
    grammar: &'a CallGrammar,
    cursor: Cursor,
}

impl BiasComputer for Mask<'_> {
    fn compute_bias(&self, parser: &mut ParserRecognizer, _: &[u8]) -> SimpleVob {
        let tokens = &self.grammar.tokens;
        // Nearly any token may fit in a string, and trying each would take as long as a step of the model.
        let (mut allowed, to_try) = match self.cursor.quote().map(|quote| tokens.in_string(quote)) {
            Some(in_string) => {
                let mut allowed = tokens.slicer.compute_bias(parser, &[]);
                allowed.and(&in_string.plain);
                (allowed, &in_string.others)
            }
            None => (self.trie().alloc_token_set(), self.trie()),
        };
        parser.trie_started("call");
        for trie in [to_try, &tokens.markers] {
            let mut walk = Walk { format: self.grammar.format, trie, parser, allowed: &mut allowed };
            walk.visit(trie.root(), self.cursor, &mut Vec::new());
        }
        parser.trie_finished();
        allowed
    }

    fn trie(&self) -> &TokTrie {
        self.grammar.tokens.slicer.trie()
    }
}

/// Goes down a trie of tokens as far as the parser lets it.
struct Walk<'a, 'b> {
    format: &'a CallFormat,
    trie: &'a TokTrie,
    parser: &'a mut ParserRecognizer<'b>,
    allowed: &'a mut SimpleVob,
}

impl Walk<'_, '_> {
    fn visit(&mut self, node: &TrieNode, cursor: Cursor, json: &mut Vec<u8>) {
        let start = json.len();
        for child in self.trie.node_children(node).filter(|child| child.byte() != TokTrie::SPECIAL_TOKEN_MARKER) {
            cursor.read(self.format, child.byte(), json, &mut |next, json| {
                if try_push(self.parser, &json[start..]) {
                    child.token_id().inspect(|&token| self.allowed.allow_token(token));
                    self.visit(child, next, json);
                    self.parser.pop_bytes(json.len() - start);
                }
            });
        }
    }
}
