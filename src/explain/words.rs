//! What the page and the interactive view both tell a learner, so that they say the same.

use crate::decode::FinishReason;

const PARTIAL_CHARACTER: (&str, &str) =
    ("\\xEC\\x9D", "Bytes that are only part of a character. A later token completes it.");

/// The words and signs in a step's table, and what each means.
pub const TOKEN_GLOSSARY: [(&str, &str); 10] = [
    ("token", "A word, or a piece of one. The model writes one at each step."),
    ("model", "The probability that the model gave the token, before any option. Its rank is its place by that."),
    ("shaped", "Its probability after the penalties, the temperature, top-n-sigma and top-k."),
    (
        "total",
        "The shaped probabilities added up, from the highest down to this one. Top-p keeps tokens until this reaches p.",
    ),
    ("draw", "Its chance of being picked, once the tokens that were not cut share 100%."),
    ("cut by", "The option that took it out of the draw. A temperature of 0 cuts all but the best."),
    (
        "entropy",
        "How unsure the model is, in nats. 0 is certain, 2.3 is like an even choice among 10 tokens, and 4.6 among 100.",
    ),
    ("␣", "A space, which begins most words' tokens. \\n and ↵ are a line end."),
    PARTIAL_CHARACTER,
    ("◦", "Such a token in the text, to which it adds no character yet."),
];

pub const BEAM_GLOSSARY: [(&str, &str); 7] = [
    (
        "beam",
        "One of the texts that the search follows at once. Each step extends them all by a token, and keeps the likeliest.",
    ),
    (
        "log-probability",
        "The logarithm of a whole text's probability. Nearer to 0 is likelier, and each token lowers it.",
    ),
    ("finished", "The text ended here, and competes for the result."),
    (
        "score",
        "A finished text's log-probability, divided by its length to the power of the length penalty. The highest wins.",
    ),
    ("✕", "A beam that ends here, since no way to extend it was among the likeliest."),
    ("␣", "A space, which begins most words' tokens. \\n is a line end."),
    PARTIAL_CHARACTER,
];

/// The least probability for each colour of a token, in tenths of a percent, and its label.
pub const SURPRISE_LEVELS: [(u32, &str); 4] = [(500, "≥50%"), (100, "≥10%"), (10, "≥1%"), (0, "less")];

/// An index into [`SURPRISE_LEVELS`]. It goes by the figure that is shown, so that "10.0%" never has the colour of less.
pub fn surprise_level(probability: f64) -> usize {
    let tenths = (probability * 1000.0).round() as u32;
    SURPRISE_LEVELS.iter().take_while(|&&(least, _)| tenths < least).count()
}

/// Why an output ended, as a sentence. `stop` is the stop text that matched.
pub fn ending(reason: FinishReason, stop: Option<&str>, is_by_end_token: bool) -> String {
    match reason {
        FinishReason::Eos if is_by_end_token => "The model chose an end token, which is not part of the text.".into(),
        FinishReason::Eos => "The text is complete, and its constraint allows nothing more.".into(),
        FinishReason::Stop => {
            format!("The stop text {:?} came, and the output ends before it.", stop.unwrap_or_default())
        }
        FinishReason::Length => "The output has reached --max-tokens.".into(),
        FinishReason::ToolCalls => "The model has called a tool, and waits for the result.".into(),
        FinishReason::Context => "The model's context is full.".into(),
    }
}
