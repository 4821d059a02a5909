//! The steps from text to tokens for a tokenizer that is saved as a list, as in GGUF, where they are only named.

use serde_json::{Value, json};
use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, Merges, Vocab};

use super::TokenizerConfig;
use super::pipeline::{Pipeline, token_pairs};
use super::steps::{DIGIT, GPT2_WORDS, GPT4O_WORDS, LLAMA3_WORDS, QWEN_WORDS, QWEN35_WORDS, TEKKEN_WORDS};
use super::steps::{metaspace, nfc, replace_spaces, split_then_byte_level};
use super::texts::TokenTexts;
use crate::checkpoint::config::{Json, invalid};
use crate::checkpoint::source::{Token, TokenKind, TokenList};
use crate::error::{Result, fail};

const HINT: &str = "name the original model's tokenizer with `tokenizer`";

/// A way to split text into words, before their bytes are merged.
struct PreTokenizer {
    /// What llama.cpp calls it.
    names: &'static [&'static str],
    /// Each splits the pieces that the one before has left.
    patterns: &'static [&'static str],
    is_nfc: bool,
    /// Llama 3 takes a word that is in its vocabulary whole, and starts every text with a token.
    is_llama3: bool,
}

const PLAIN: PreTokenizer = PreTokenizer { names: &[], patterns: &[GPT2_WORDS], is_nfc: false, is_llama3: false };

const PRE_TOKENIZERS: [PreTokenizer; 9] = [
    PreTokenizer { names: &["gpt-2", "phi-2"], ..PLAIN },
    PreTokenizer { names: &["mpt", "olmo"], is_nfc: true, ..PLAIN },
    PreTokenizer { names: &["smollm", "starcoder", "refact", "command-r"], patterns: &[DIGIT, GPT2_WORDS], ..PLAIN },
    PreTokenizer {
        names: &["llama-bpe", "llama3", "llama-v3", "lfm2"],
        patterns: &[LLAMA3_WORDS],
        is_llama3: true,
        ..PLAIN
    },
    PreTokenizer { names: &["dbrx", "smaug-bpe"], patterns: &[LLAMA3_WORDS], ..PLAIN },
    PreTokenizer { names: &["qwen2", "deepseek-r1-qwen"], patterns: &[QWEN_WORDS], is_nfc: true, ..PLAIN },
    // transformers normalises for Qwen3.5 too, but llama.cpp does so only if the file says it, and its tests hold to that.
    PreTokenizer { names: &["qwen35"], patterns: &[QWEN35_WORDS], ..PLAIN },
    PreTokenizer { names: &["gpt-4o"], patterns: &[GPT4O_WORDS], ..PLAIN },
    PreTokenizer { names: &["tekken"], patterns: &[TEKKEN_WORDS], is_llama3: true, ..PLAIN },
];

/// What differs between the kinds of tokenizer.
struct Steps {
    normalizer: Value,
    pre_tokenizer: Value,
    ignores_merges: bool,
    adds_start: bool,
}

pub fn read(list: &TokenList, warnings: &mut Vec<String>) -> Result<(Pipeline, TokenizerConfig)> {
    let is_byte_level = list.model == "gpt2";
    let steps = match list.model {
        "gpt2" => byte_level(list, warnings)?,
        "llama" | "gemma4" => sentencepiece(list),
        other => fail!(
            Model,
            "{} has a tokenizer of the kind {other:.60?}, which is not supported; {HINT}",
            list.path.display()
        ),
    };
    let in_use = || (0..).zip(&list.tokens).filter(|(_, token)| token.kind != TokenKind::Unused);
    let tokens: Vec<_> = in_use().map(|(id, token)| (token.text.to_owned(), id)).collect();
    let texts = TokenTexts::of(&tokens);
    let ids = Vocab::from_iter(tokens);
    let merges = if list.model == "llama" { merges_by_score(&list.tokens, &ids) } else { listed_merges(list)? };
    let model =
        BPE::builder().vocab_and_merges(ids, merges).byte_fallback(!is_byte_level).ignore_merges(steps.ignores_merges);

    let added = in_use().filter(|(_, token)| token.kind != TokenKind::Normal);
    let pipeline = Pipeline {
        added_tokens: added.map(|(id, token)| (id, added_token(token))).collect(),
        normalizer: steps.normalizer,
        pre_tokenizer: steps.pre_tokenizer,
        texts,
        ..Pipeline::of_model(model.build().map_err(|why| invalid(&list.path, why))?)
    };
    let options = [
        ("add_bos_token", list.adds_start.unwrap_or(steps.adds_start).into()),
        ("add_eos_token", list.adds_end.into()),
        ("chat_template", list.chat_template.into()),
    ];
    let named = list.named_tokens.iter().filter_map(|&(name, id)| {
        let token = list.tokens.get(id).filter(|token| token.kind != TokenKind::Unused)?;
        Some((name.to_owned(), added_token(token).special(true)))
    });
    let options: Json = options.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
    Ok((pipeline, TokenizerConfig::plain(&list.path, options, named.collect())))
}

fn added_token(token: &Token) -> AddedToken {
    AddedToken::from(token.text, token.kind == TokenKind::Control).normalized(false).rstrip(token.strips_right)
}

fn byte_level(list: &TokenList, warnings: &mut Vec<String>) -> Result<Steps> {
    let path = list.path.display();
    let known = match list.pre_tokenizer {
        None | Some("default") => {
            warnings.push(format!(
                "{path} does not say how it splits text, so GPT-2's way is used; if that is wrong, {HINT}"
            ));
            &PLAIN
        }
        Some(name) => match PRE_TOKENIZERS.iter().find(|known| known.names.contains(&name)) {
            Some(known) => known,
            None => fail!(Model, "{path} has the pre-tokenizer {name:.60?}, which is not supported; {HINT}"),
        },
    };
    Ok(Steps {
        normalizer: if list.is_nfc.unwrap_or(known.is_nfc) { nfc() } else { Value::Null },
        pre_tokenizer: split_then_byte_level(known.patterns, false),
        ignores_merges: known.is_llama3,
        adds_start: known.is_llama3,
    })
}

fn sentencepiece(list: &TokenList) -> Steps {
    let spaces = replace_spaces();
    let (normalizer, pre_tokenizer) = match (list.adds_space.unwrap_or(list.model == "llama"), list.prepend_scheme) {
        (false, _) => (spaces, Value::Null),
        (true, Some(scheme)) => (Value::Null, metaspace(scheme)),
        (true, None) => {
            (json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]}), Value::Null)
        }
    };
    Steps { normalizer, pre_tokenizer, ignores_merges: false, adds_start: true }
}

fn listed_merges(list: &TokenList) -> Result<Merges> {
    if list.merges.is_empty() {
        fail!(Model, "the tokenizer in {} has no merges; {HINT}", list.path.display());
    }
    let pair = |merge: &&str| {
        let (left, right) =
            merge.split_once(' ').ok_or_else(|| invalid(&list.path, format!("{merge:.60?} is no merge")))?;
        Ok((left.to_owned(), right.to_owned()))
    };
    list.merges.iter().map(pair).collect()
}

/// SentencePiece joins whichever two neighbours make the token with the highest score. So every way to cut a token into
/// two others is a merge, in the order of the scores. Where those are equal, the lower id was learnt first.
fn merges_by_score(tokens: &[Token], ids: &Vocab) -> Merges {
    let mut ranked: Vec<_> =
        tokens.iter().filter(|token| matches!(token.kind, TokenKind::Normal | TokenKind::Added)).collect();
    ranked.sort_by(|a, b| b.score.total_cmp(&a.score));
    // A real token is short, and the cuts of a long one would take time with the square of its length.
    const LONGEST_BYTES: usize = 512;
    let texts = ranked.into_iter().map(|token| token.text).filter(|text| text.len() <= LONGEST_BYTES);
    texts.flat_map(|text| token_pairs(text, ids)).map(|(left, right)| (left.to_owned(), right.to_owned())).collect()
}
