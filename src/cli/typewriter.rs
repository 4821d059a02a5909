//! Shows a text on a terminal at an even pace.
//!
//! A step whose draft tokens were accepted gives several tokens at once, after a longer wait. They are shown one
//! by one while the next step runs. A pipe gets all text at once.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::exit::{Outcome, Stop};
use super::terminal;

/// The text of one step.
struct Burst {
    text: String,
    tokens: u32,
    took: Duration,
}

pub struct Typewriter {
    typist: Option<(Sender<Burst>, JoinHandle<Outcome>)>,
    last_burst: Instant,
}

impl Typewriter {
    pub fn new() -> Self {
        let (sender, bursts) = channel();
        let spawn = || std::thread::Builder::new().spawn(move || type_out(&bursts)).ok();
        let typist = terminal::is_interactive().then(spawn).flatten().map(|thread| (sender, thread));
        Self { typist, last_burst: Instant::now() }
    }

    pub fn write(&mut self, text: &str, tokens: usize) -> Outcome {
        let Some((sender, _)) = &self.typist else { return terminal::print(text) };
        let took = std::mem::replace(&mut self.last_burst, Instant::now()).elapsed();
        match sender.send(Burst { text: text.into(), tokens: tokens.max(1) as u32, took }) {
            Ok(()) => Ok(()),
            // The thread has ended, since it could not write.
            Err(_) => self.finish(),
        }
    }

    /// Shows at once what is left.
    pub fn finish(&mut self) -> Outcome {
        let Some((sender, thread)) = self.typist.take() else { return Ok(()) };
        drop(sender);
        thread.join().unwrap_or(Err(Stop::Reported))
    }
}

/// Spreads the waiting tokens over the longest of the recent waits for a burst, since the next may be as long.
fn type_out(bursts: &Receiver<Burst>) -> Outcome {
    const DECAY: f64 = 0.9;
    let (mut waiting, mut tokens) = (String::new(), 0);
    let (mut longest_wait, mut pause) = (Duration::ZERO, Duration::ZERO);
    loop {
        match bursts.recv_timeout(if tokens == 0 { Duration::MAX } else { pause }) {
            Ok(burst) => {
                longest_wait = longest_wait.mul_f64(DECAY);
                // The wait for a single token may have been a prefill.
                if burst.tokens > 1 {
                    longest_wait = longest_wait.max(burst.took);
                }
                waiting += &burst.text;
                tokens += burst.tokens;
                pause = longest_wait / tokens;
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return terminal::print(&waiting),
        }
        let end = waiting.ceil_char_boundary(waiting.len().div_ceil(tokens as usize));
        terminal::print(waiting.drain(..end).as_str())?;
        tokens -= 1;
    }
}
