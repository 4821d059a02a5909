//! Takes over the terminal for the interactive view, and gives it back.

use std::io;
use std::time::Duration;

use nextok::internal::explain::Screen;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};

use crate::cli::exit::{Outcome, Stop};
use crate::cli::interrupt;

/// The time between tokens while the view runs by itself, slow enough to watch.
const PACE: Duration = Duration::from_millis(80);

pub fn run(screen: &mut Screen) -> Outcome {
    interrupt::defer();
    let outcome = ratatui::try_init().and_then(|mut terminal| watch(screen, &mut terminal));
    outcome.and(ratatui::try_restore()).map_err(|why| Stop::writing("the terminal", why))
}

fn watch(screen: &mut Screen, terminal: &mut DefaultTerminal) -> io::Result<()> {
    while !interrupt::pressed() {
        terminal.draw(|frame| screen.draw(frame))?;
        match event::poll(PACE)?.then(event::read).transpose()? {
            // In raw mode, Ctrl-C arrives as a key and not as a signal.
            Some(Event::Key(KeyEvent { code: KeyCode::Char('c'), modifiers: KeyModifiers::CONTROL, .. })) => {
                interrupt::press()
            }
            Some(Event::Key(key)) if !key.is_release() && !screen.press(key) => break,
            None if screen.is_running => screen.tick(),
            _ => {}
        }
    }
    Ok(())
}
