//! About how many bytes a request's parts take, for the budget.

use crate::openai::request::Order;
use crate::{CompactLogprob, Event, Piece, Prepared, Settings};

/// About what a compiled grammar takes for each byte of its source. llguidance does not say, so this was measured.
const GRAMMAR_EXPANSION: usize = 16;

/// One copy of the compiled constraint and tools.
pub fn of_grammar(request: &Prepared) -> usize {
    of_grammar_sources(request.settings()) * GRAMMAR_EXPANSION
}

fn of_grammar_sources(settings: &Settings) -> usize {
    settings.constraint().map_or(0, |(_, source)| source.len()) + settings.tools.as_ref().map_or(0, String::len)
}

/// A piece's answer, thinking and calls.
pub fn of_text(piece: &Piece) -> usize {
    let calls = piece.tool_calls.iter().map(|call| call.id.len() + call.name.len() + call.arguments.len());
    piece.text.len() + piece.reasoning.len() + calls.sum::<usize>()
}

fn of_settings(settings: &Settings) -> usize {
    let Settings { stop, ban, dry_sequence_breakers, logit_bias, stop_token_ids, template_arg, prefill, .. } = settings;
    let texts = [stop, ban, dry_sequence_breakers].into_iter().flatten().flatten().chain(prefill);
    // The end tokens are listed once more, with the model's own.
    let end_tokens = 2 * stop_token_ids.as_deref().map_or(0, size_of_val);
    size_of::<Settings>()
        + of_grammar_sources(settings)
        + template_arg.iter().flatten().map(|(name, value)| name.len() + value.len()).sum::<usize>()
        + texts.map(String::len).sum::<usize>()
        + logit_bias.as_deref().map_or(0, size_of_val)
        + end_tokens
}

/// What a prompt holds before any output: its settings, its tokens, and each branch's copy of those.
fn of_prompt(request: &Prepared) -> usize {
    of_settings(request.settings()) + (1 + request.branches()) * size_of_val(request.prompt())
}

/// The text of a finished choice is left out, since it was counted as it grew.
pub fn of_event(event: &Event) -> usize {
    // A list of alternatives also has the headers of its allocation.
    let of_logprob = |top: &[(u32, f32)]| size_of::<CompactLogprob>() + 4 * size_of::<usize>() + size_of_val(top);
    size_of::<Event>()
        + match event {
            Event::Piece(piece) => {
                of_text(piece) + piece.compact_logprobs.iter().map(|token| of_logprob(&token.top)).sum::<usize>()
            }
            Event::TokenScore(score) => of_logprob(&score.top),
            Event::Finished(completion) => of_settings(&completion.settings) + size_of_val(&completion.choices[..]),
            _ => 0,
        }
}

/// What a request holds before any output. Its prompts share one compiled grammar.
pub fn of_order(order: &Order) -> usize {
    let echoes = order.echoes.iter().flatten().map(String::len);
    of_grammar(&order.prompts[0]) + order.prompts.iter().map(of_prompt).chain(echoes).sum::<usize>()
}
