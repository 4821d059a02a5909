//! Shows a text on a terminal at an even pace.
//!
//! A step whose guesses were right gives several tokens at once, after a longer wait. They are shown one by one, over as
//! long as they took to make, while the next step runs. A pipe gets all text at once.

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
        let spawn = || std::thread::Builder::new().spawn(move || type_out(&bursts, terminal::print)).ok();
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

/// What is left of a burst when the next one comes is shown at the pace of that one.
fn type_out(bursts: &Receiver<Burst>, mut print: impl FnMut(&str) -> Outcome) -> Outcome {
    let (mut waiting, mut tokens, mut pause) = (String::new(), 0, Duration::ZERO);
    loop {
        match bursts.recv_timeout(if tokens == 0 { Duration::MAX } else { pause }) {
            Ok(burst) => {
                waiting += &burst.text;
                tokens += burst.tokens;
                pause = burst.took / tokens;
                // A single token shows that guessing has paused, and then nothing should lag behind.
                if burst.tokens == 1 {
                    tokens = 1;
                }
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return print(&waiting),
        }
        let end = waiting.ceil_char_boundary(waiting.len() / tokens as usize);
        print(waiting.drain(..end).as_str())?;
        tokens -= 1;
    }
}
