//! The line that follows an output.

use nextok::{Choice, Completion, FinishReason, Model};

pub fn token_count(count: usize) -> String {
    format!("{count} token{}", if count == 1 { "" } else { "s" })
}

pub fn ending(choice: &Choice) -> String {
    match choice.finish_reason {
        FinishReason::Eos => "ended by the model".into(),
        FinishReason::ToolCalls => "ended with a tool call".into(),
        FinishReason::Stop => "ended by --stop".into(),
        FinishReason::Context => "cut off by a full context".into(),
        _ => format!("cut off by -n {}", choice.token_ids.len()),
    }
}

/// The speeds, the ending and the seed. A completion without choices was interrupted.
pub fn statistics(model: &Model, completion: &Completion) -> String {
    let Completion { timings, choices, seed, .. } = completion;
    let speed = |phase: &str, rate: f64| match rate > 0.0 {
        true => format!(" ({phase}, {rate:.*} tok/s)", usize::from(rate < 99.95)),
        false => String::new(),
    };
    let read =
        format!("read {}{}", token_count(timings.prefill_tokens), speed("prefill", timings.prefill_tokens_per_s));
    // The first token comes with the prompt's last, so it is no decoding step.
    let until_interrupted = timings.decode_tokens + usize::from(timings.prefill_ms > 0.0);
    let written = choices.iter().map(|choice| choice.token_ids.len()).max().unwrap_or(until_interrupted);
    let wrote = format!("wrote {written}{}", speed("decode", timings.decode_tokens_per_s));
    let mut endings: Vec<_> = choices.iter().map(ending).collect();
    endings.sort_unstable();
    endings.dedup();
    let ending = if endings.is_empty() { "interrupted".to_owned() } else { endings.join(" or ") };
    let drafts = match (timings.accepted_tokens * 100).checked_div(timings.drafted_tokens) {
        Some(percent) => format!(", {percent}% of {} drafts accepted", timings.drafted_tokens),
        None => String::new(),
    };
    format!("{}: {read}, {wrote}, {ending}, seed {seed}{drafts}", model.device_name())
}
