//! Plugs a filter and a chooser of your own into decoding: `cargo run --release --example plug_in`.

use std::io::Write;

use nextok::{Chooser, Context, Filter, Model, Request, Result, Settings};

/// Bans every token that has a certain letter.
#[derive(Clone)]
struct Lipogram(u8);

impl Filter for Lipogram {
    fn name(&self) -> &str {
        "lipogram"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        for (token, logit) in (0..).zip(logits) {
            if context.token_bytes(token).iter().any(|byte| byte.eq_ignore_ascii_case(&self.0)) {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }
}

/// Gives every token that survived the cuts the same chance.
#[derive(Clone)]
struct Uniform;

impl Chooser for Uniform {
    fn choose(&mut self, logits: &[f32], context: &Context) -> Result<u32> {
        let left: Vec<u32> = (0..).zip(logits).filter(|(_, logit)| logit.is_finite()).map(|(token, _)| token).collect();
        // The step's own random number keeps the text repeatable.
        Ok(left[(context.random() * left.len() as f64) as usize])
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = Model::load(&std::env::args().nth(1).unwrap_or("gpt2".into()))?;
    let mut settings = Settings::default();
    settings.top_k = Some(4);
    settings.max_tokens = Some(60);
    settings.seed = Some(1);

    let prompt = "A ship was lost in a storm, and";
    print!("{prompt}");
    for piece in model.stream(Request::new(prompt).settings(settings).filter(Lipogram(b'e')).chooser(Uniform))? {
        print!("{}", piece?.text);
        std::io::stdout().flush()?;
    }
    println!();
    Ok(())
}
