//! The interactive view: what each key does, and how the screen is drawn.

use ratatui::Frame;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{List, ListState, Paragraph, Wrap};
use unicode_width::UnicodeWidthChar;

use super::knobs::{KNOBS, Knob};
use super::output::Output;
use super::table::{self, Tone, visible};
use super::words::{SURPRISE_LEVELS, surprise_level};
use super::{Explorer, help};
use crate::decode::Settings;
use crate::error::{Error, Result};

const KEYS: &str = "Space:draw  ↑↓+Enter:pick  ←:back  a:run  t/T…r/R:lower/raise  q:quit  ?:help";
const SUMMARY_LINES: u16 = 6;
const HELP_KEYS: &str = "↑↓:scroll  any other key:back";
/// One for each of the [`SURPRISE_LEVELS`].
const COLOURS: [Color; 4] = [Color::Green, Color::Cyan, Color::Yellow, Color::Red];

pub struct Screen<'a> {
    pub explorer: Explorer<'a>,
    prompt: String,
    cursor: ListState,
    /// Whether a token is drawn at each [`tick`](Self::tick).
    pub is_running: bool,
    error: Option<Error>,
    /// While the help is shown, how many of its lines are scrolled away.
    help_scroll: Option<usize>,
}

impl<'a> Screen<'a> {
    pub fn new(explorer: Explorer<'a>, prompt: &str) -> Self {
        let cursor = ListState::default().with_selected(Some(0));
        Self { explorer, prompt: prompt.into(), cursor, is_running: false, error: None, help_scroll: None }
    }

    fn value(&self, knob: &Knob) -> f64 {
        (knob.get)(&self.explorer.settings).or((knob.get)(&self.explorer.plan().settings)).unwrap_or(knob.off)
    }

    /// The settings as given, with the value of each knob that is not simply off.
    pub fn settings(&self) -> Settings {
        let mut settings = self.explorer.settings.clone();
        KNOBS
            .iter()
            .filter(|knob| self.value(knob) != knob.off)
            .for_each(|knob| (knob.set)(&mut settings, self.value(knob)));
        settings
    }

    fn turn(&mut self, knob: &Knob, is_up: bool) -> Result<()> {
        let now = self.value(knob);
        let mut settings = self.settings();
        let mut values = knob.values.iter().copied();
        let next = if is_up { values.find(|&value| value > now) } else { values.rfind(|&value| value < now) };
        (knob.set)(&mut settings, next.unwrap_or(now));
        self.explorer.set(settings)
    }

    /// Handles a key, and returns false if it closes the view.
    pub fn press(&mut self, key: KeyEvent) -> bool {
        let was_running = std::mem::take(&mut self.is_running);
        if key.code == KeyCode::Char('d') && key.modifiers.contains(KeyModifiers::CONTROL) {
            return false;
        }
        if let Some(scroll) = self.help_scroll {
            self.help_scroll = match key.code {
                KeyCode::Up => Some(scroll.saturating_sub(1)),
                KeyCode::Down => Some(scroll + 1),
                _ => None,
            };
            return true;
        }
        let mut outcome = Ok(());
        match key.code {
            KeyCode::Char('?') | KeyCode::F(1) => self.help_scroll = Some(0),
            KeyCode::Char('q') | KeyCode::Esc => return false,
            KeyCode::Up => self.cursor.select_previous(),
            KeyCode::Down => self.cursor.select_next(),
            KeyCode::Char(' ') | KeyCode::Right => outcome = self.explorer.draw(),
            KeyCode::Left | KeyCode::Backspace => outcome = self.explorer.back(),
            KeyCode::Enter => {
                outcome = self.explorer.pick(self.cursor.selected().unwrap_or(0));
                self.cursor.select_first();
            }
            KeyCode::Char('a') => self.is_running = !was_running,
            KeyCode::Char('s') => {
                let mut settings = self.settings();
                settings.seed = Some(self.explorer.plan().seed.wrapping_add(1));
                outcome = self.explorer.set(settings);
            }
            KeyCode::Char(letter) => {
                let knob = KNOBS.iter().find(|knob| knob.key.eq_ignore_ascii_case(&letter));
                outcome = knob.map_or(Ok(()), |knob| self.turn(knob, letter.is_uppercase()));
                self.is_running = was_running;
            }
            _ => {}
        }
        self.error = outcome.err();
        true
    }

    pub fn tick(&mut self) {
        self.error = self.explorer.draw().err();
        self.is_running = self.error.is_none() && self.explorer.next.is_ok();
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        match self.help_scroll {
            Some(scroll) => self.draw_help(frame, scroll),
            None => self.draw_step(frame),
        }
    }

    fn draw_help(&mut self, frame: &mut Frame, scroll: usize) {
        let [body, keys] = Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
        let mut lines = help::lines(body.width.into());
        let scroll = scroll.min(lines.len().saturating_sub(body.height.into()));
        self.help_scroll = Some(scroll);
        frame.render_widget(Paragraph::new(lines.split_off(scroll)), body);
        frame.render_widget(Paragraph::new(HELP_KEYS).reversed(), keys);
    }

    fn draw_step(&mut self, frame: &mut Frame) {
        let output = Output::new(self.explorer.plan(), &self.explorer.history);
        let rows = self.explorer.next.as_ref().map_or(0, |trace| trace.candidates.len() as u16);
        let wrapped = if frame.area().width < 80 { 2 } else { 1 };
        let heights =
            [Constraint::Min(1), Constraint::Length(2), Constraint::Max(rows), Constraint::Max(SUMMARY_LINES)];
        let [main, knobs, keys] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(wrapped), Constraint::Length(wrapped)])
                .areas(frame.area());
        let [text, header, list, summary] = Layout::vertical(heights).areas(main);
        frame.render_widget(self.text(&output, text), text);

        let step = format!(
            "Step {}, seed {}. Colours show the model's odds:",
            self.explorer.history.len(),
            self.explorer.plan().seed
        );
        let legend = SURPRISE_LEVELS.iter().zip(COLOURS).map(|((_, label), colour)| format!(" {label}").fg(colour));
        let mut above = vec![Line::from_iter([step.bold()].into_iter().chain(legend))];
        let mut below: Vec<_> = self.error.iter().map(|why| Line::from(why.with_bare_options().red())).collect();
        match &self.explorer.next {
            Ok(trace) => {
                let mut lines = table::candidates(trace).into_iter().map(styled);
                above.extend(
                    lines.next().map(|header| Line::from_iter([" ".into()].into_iter().chain(header.spans)).dim()),
                );
                frame.render_stateful_widget(List::new(lines).highlight_symbol("•"), list, &mut self.cursor);
                let lines = table::summary(trace, self.explorer.plan().language.vocabulary.size()).into_iter();
                below.extend(lines.map(|(tone, text)| styled((tone, format!(" {text}")))));
            }
            Err(reason) => below.push(output.ending(*reason).into()),
        }
        frame.render_widget(Paragraph::new(above), header);
        frame.render_widget(Paragraph::new(below), summary);

        let knob = |knob: &Knob| {
            let value = Some(self.value(knob))
                .filter(|&value| value != knob.off)
                .map_or("off".into(), |value| value.to_string());
            [format!("{}:{} ", knob.key, knob.name).into(), format!("{value}  ").bold()]
        };
        let wrap = Wrap { trim: true };
        frame.render_widget(Paragraph::new(Line::from_iter(KNOBS.iter().flat_map(knob))).wrap(wrap), knobs);
        frame.render_widget(Paragraph::new(KEYS).wrap(wrap).reversed(), keys);
    }

    /// As much of the end of the text as fits, with each token coloured by its probability.
    fn text(&self, output: &Output, area: Rect) -> Paragraph<'static> {
        let tokens = output.fragments.iter().zip(&self.explorer.history).flat_map(|(fragment, trace)| {
            let style = Style::new().fg(COLOURS[surprise_level(trace.drawn.model_prob)]);
            let text = if fragment.text.is_empty() && fragment.removed.is_empty() { "◦" } else { &fragment.text };
            [(text.to_owned() + output.separator, style), (fragment.removed.clone(), style.crossed_out())]
        });
        let (mut lines, mut used) = (vec![Line::default()], 0);
        for (text, style) in [(self.prompt.clone(), Style::new().dim())].into_iter().chain(tokens) {
            let show = |letter: char| {
                if letter.is_control() && letter != '\n' {
                    visible(letter.to_string().as_bytes())
                } else {
                    letter.into()
                }
            };
            for letter in text.chars().map(show).collect::<String>().chars() {
                let width = letter.width().unwrap_or(0);
                if letter == '\n' || used + width > area.width.into() {
                    lines.push(Line::default());
                    used = 0;
                }
                if let Some(line) = lines.last_mut().filter(|_| letter != '\n') {
                    line.push_span(Span::styled(letter.to_string(), style));
                    used += width;
                }
            }
        }
        Paragraph::new(lines.split_off(lines.len().saturating_sub(area.height.into())))
    }
}

fn styled((tone, text): table::Line) -> Line<'static> {
    match tone {
        Tone::Heading | Tone::Chosen => Line::from(text).bold(),
        Tone::Plain => Line::from(text),
        Tone::Faint => Line::from(text).dim(),
    }
}
