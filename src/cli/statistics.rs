//! The line that follows an output.

use nextok::{Choice, Completion, FinishReason, Model};

pub fn ending(choice: &Choice) -> &'static str {
    match choice.finish_reason {
        FinishReason::Eos => "end",
        FinishReason::Stop => "stop",
        FinishReason::Context => "context",
        _ => "length",
    }
}

/// Without choices, the output was interrupted.
pub fn statistics(model: &Model, completion: &Completion) -> String {
    let Completion { timings, choices, seed, .. } = completion;
    let phase = |name: &str, count: usize, rate: f64| match count {
        0 => format!("no {name}"),
        _ => format!("{name} {count} at {rate:.*} tok/s", usize::from(rate < 99.95)),
    };
    let prefill = phase("prefill", timings.prefill_tokens, timings.prefill_tokens_per_s);
    let decode = phase("decode", timings.decode_tokens, timings.decode_tokens_per_s);
    let mut endings: Vec<_> = choices.iter().map(ending).collect();
    endings.sort_unstable();
    endings.dedup();
    let ending = if endings.is_empty() { "interrupted".to_owned() } else { endings.join(", ") };
    let drafts = match (timings.accepted_tokens * 100).checked_div(timings.drafted_tokens) {
        Some(percent) => format!(", {percent}% of {} drafts accepted", timings.drafted_tokens),
        None => String::new(),
    };
    format!("{}: {prefill}, {decode}, {ending}, seed {seed}{drafts}", model.device_name())
}
