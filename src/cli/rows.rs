//! What `batch` and `score --pairs` share: their input options, progress and summary.

use std::io::{self, Write};
use std::path::Path;
use std::time::Instant;

use clap::Args;
use encoding_rs::Encoding;
use nextok::Model;
use nextok::internal::rows::options::option_of;
use nextok::internal::rows::pipeline::{Halt, Pipeline, Tally, Work};
use nextok::internal::rows::{CONTINUATION, Feed, Format, Hooks, Input, Row, encoding_named};

use super::exit::{Outcome, Stop};
use super::options::in_range;
use super::spelling::with_flags;
use super::{interrupt, terminal};

#[derive(Args)]
#[command(about = None)]
pub struct RowOptions {
    /// The format of the rows (default: by extension; jsonl for standard input)
    #[arg(long, value_enum, ignore_case = true, value_name = "FORMAT")]
    input_format: Option<Format>,

    /// The rows' text encoding, such as windows-1252 for Excel's plain CSV (default: UTF-8)
    #[arg(long, value_name = "NAME", value_parser = encoding_named)]
    encoding: Option<&'static Encoding>,

    /// The field or column that holds the prompt
    #[arg(long, value_name = "NAME", default_value = "prompt")]
    pub prompt_field: String,

    /// Rows that run together. It changes speed and memory, never the results
    #[arg(short, long, value_name = "N", default_value = "32", value_parser = in_range(1, 4096))]
    batch_size: usize,
}

impl RowOptions {
    pub fn input(&self, path: &Path) -> Input {
        let hooks = Hooks {
            is_known: |name| name == CONTINUATION || option_of(name).is_some(),
            warn: |text| terminal::warn(&with_flags(text)),
        };
        let mut input = Input::new(path, self.input_format, &self.prompt_field, hooks);
        input.encoding = self.encoding;
        input
    }
}

/// Counts the rows that `wanted` accepts, unless the input can be read only once. A file that is unusable from its
/// start is refused here, before a model is loaded.
pub fn count_rows(input: &Input, mut wanted: impl FnMut(&Row) -> bool) -> Outcome<Option<u64>> {
    let Some(mut rows) = input.preview()?.map(Iterator::peekable) else { return Ok(None) };
    rows.next_if(Result::is_err).transpose()?;
    Ok(Some(rows.flatten().filter(|row| wanted(row)).count() as u64))
}

pub struct Run<'a> {
    pub model: &'a Model,
    pub options: &'a RowOptions,
    pub quiet: bool,
    pub total: Option<u64>,
    /// What an earlier run finished.
    pub earlier: Tally,
    pub destination: Destination<'a>,
}

/// Where the lines of JSON go.
pub enum Destination<'a> {
    Stdout,
    /// A file, and its name.
    File(&'a mut dyn Write, &'a Path),
    Nowhere,
}

impl Run<'_> {
    pub fn execute(self, feed: &Feed, work: &mut impl Work) -> Outcome {
        let template = match self.total {
            Some(_) => "[{wide_bar}] {pos}/{len} rows, {msg}, {eta} left",
            None => "{pos} rows, {msg}",
        };
        // Results on the terminal are progress enough, and a bar would be drawn through them.
        let is_printed = matches!(self.destination, Destination::Stdout);
        let bar = terminal::progress_bar(template, self.quiet || (is_printed && terminal::is_interactive()));
        self.total.inspect(|&total| bar.set_length(total));
        bar.set_position(self.earlier.rows);
        bar.reset_eta();

        let started = Instant::now();
        let mut tally = self.earlier.clone();
        let rate = |tally: &Tally| format!("{:.0} tokens/s", tally.tokens as f64 / started.elapsed().as_secs_f64());
        let watch = &mut |tally: &Tally| {
            bar.set_position(tally.rows);
            bar.set_message(rate(tally));
            !interrupt::pressed()
        };
        let resumable = matches!(self.destination, Destination::File(..));
        let (output, place): (&mut dyn Write, _) = match self.destination {
            Destination::File(file, name) => (file, name.display().to_string()),
            Destination::Stdout => (&mut Printed, "standard output".into()),
            Destination::Nowhere => (&mut io::sink(), String::new()),
        };
        interrupt::defer();
        let batch_size = self.options.batch_size;
        let outcome = Pipeline { model: self.model, batch_size, output, tally: &mut tally, watch }.run(feed, work);
        bar.finish_and_clear();

        let write_error = if let Err(Halt::Writing(why)) = &outcome { Some(why.kind()) } else { None };
        if !self.quiet && write_error != Some(io::ErrorKind::BrokenPipe) {
            let earlier = self.earlier.rows;
            let earlier = if earlier > 0 { format!(" ({earlier} from the earlier run)") } else { String::new() };
            let (rows, failed, seconds) = (tally.rows, tally.failed, started.elapsed().as_secs_f64());
            let speed = format!("{} tokens in {seconds:.1} s, {}", tally.tokens, rate(&tally));
            terminal::note(&format!("rows {rows}{earlier}, failed {failed}{} | {speed}", work.summary()));
        }
        // Only our own errors have this kind: the output was changed, so the finished rows may not be in it.
        let is_lost = write_error == Some(io::ErrorKind::Other);
        if outcome.is_err() && resumable && tally.rows > 0 && !is_lost {
            terminal::note(&format!("the finished rows are in {place}; run again with --resume to go on"));
        }
        match (outcome, tally.first_failure) {
            (Ok(()), None) => Ok(()),
            (Ok(()), Some((line, why))) => {
                let (failed, rows) = (tally.failed, tally.rows);
                Err(Stop::RowsFailed(format!("{failed} of {rows} rows failed, the first at line {line}: {why}")))
            }
            (Err(Halt::Failed(why)), _) => Err(why.into()),
            (Err(Halt::Writing(why)), _) => Err(Stop::writing(place, why)),
            (Err(Halt::Asked), _) => Err(Stop::Interrupted),
        }
    }
}

/// Standard output, for whole lines of text.
struct Printed;

impl Write for Printed {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        terminal::write(anstyle::Style::new(), &String::from_utf8_lossy(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
