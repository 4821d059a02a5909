//! Runs a thousand prompts through one session: `cargo run --release --example thousand_prompts`.
//!
//! Each line of output is also a row for `nextok batch`, which gives the same text for it.

use std::collections::HashMap;
use std::io::Write;
use std::time::Instant;

use nextok::{Event, Model, Request, Settings};
use serde_json::json;

const PEOPLE: [&str; 10] =
    ["keeper", "pilot", "baker", "doctor", "child", "thief", "judge", "sailor", "queen", "robot"];
const VERBS: [&str; 10] = ["found", "lost", "sold", "painted", "hid", "broke", "stole", "mended", "buried", "opened"];
const THINGS: [&str; 10] = ["lamp", "map", "key", "boat", "letter", "clock", "ring", "book", "box", "bell"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = Model::load(&std::env::args().nth(1).unwrap_or("gpt2".into()))?;
    let started = Instant::now();

    // All are submitted at once. The session runs 32 together, and starts the next whenever one ends.
    let mut session = model.session();
    let mut prompts = HashMap::new();
    for number in 0..1000 {
        let prompt = format!("The {} {} the {}", PEOPLE[number / 100], VERBS[number / 10 % 10], THINGS[number % 10]);
        let mut settings = Settings::default();
        settings.max_tokens = Some(32);
        settings.seed = Some(number as u64);
        prompts.insert(session.submit(Request::new(&prompt).settings(settings))?, prompt);
    }

    let mut tokens = 0;
    while let Some((id, event)) = session.next_event()? {
        match event {
            Event::Piece(piece) => tokens += piece.token_ids.len(),
            Event::Finished(completion) => {
                let line = json!({"prompt": prompts[&id], "seed": completion.seed, "text": completion.text()});
                writeln!(std::io::stdout(), "{line}")?;
            }
            Event::Failed(why) => eprintln!("{}: {why}", prompts[&id]),
            _ => {}
        }
    }
    let seconds = started.elapsed().as_secs_f64();
    eprintln!("{tokens} tokens in {seconds:.1} s, {:.0} tokens/s", tokens as f64 / seconds);
    Ok(())
}
