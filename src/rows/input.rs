//! The file or pipe that a run reads. Every pass over a file sees the same bytes, or ends in an error.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use same_file::Handle;

use super::lines::Lines;
use super::snapshot::Snapshot;
use super::tee::tee;
use super::{Format, Hooks, Reading, Rows, Rules, key};
use crate::encoding::open_input;
use crate::error::{Result, cannot, fail};

/// A file of rows, or `-` for standard input.
#[derive(Clone)]
pub struct Input {
    pub path: PathBuf,
    format: Option<Format>,
    main_field: String,
    hooks: Hooks,
    source: Source,
    snapshot: Snapshot,
}

#[derive(Clone)]
enum Source {
    File,
    /// Standard input that comes from a file, and where in that file it starts.
    Redirected(Arc<File>, u64),
    /// It can be read only once.
    Pipe,
}

impl Source {
    fn of(path: &Path) -> Self {
        if path != Path::new("-") {
            // A missing file or a folder counts as a file, so that the preview reports it.
            return if path.exists() && !path.is_file() && !path.is_dir() { Self::Pipe } else { Self::File };
        }
        let redirected = || {
            let mut file = Handle::stdin().ok()?.as_file().try_clone().ok()?;
            let start = file.stream_position().ok()?;
            file.metadata().ok()?.is_file().then(|| Self::Redirected(Arc::new(file), start))
        };
        redirected().unwrap_or(Self::Pipe)
    }
}

impl Input {
    /// `main_field` marks a table's header, and a row of bare text stands for it.
    pub fn new(path: &Path, format: Option<Format>, main_field: &str, hooks: Hooks) -> Self {
        let (source, snapshot) = (Source::of(path), Snapshot::default());
        Self { path: path.to_owned(), format, main_field: main_field.to_owned(), hooks, source, snapshot }
    }

    pub fn is_stdin(&self) -> bool {
        self.path == Path::new("-")
    }

    pub(super) fn is_pipe(&self) -> bool {
        matches!(self.source, Source::Pipe)
    }

    /// What errors call it.
    pub(super) fn name(&self) -> &Path {
        if self.is_stdin() { Path::new("standard input") } else { &self.path }
    }

    /// A first pass, which gives the warnings and fixes what later passes must see. A pipe has none.
    pub fn preview(&self) -> Result<Option<Rows>> {
        if self.is_pipe() {
            return Ok(None);
        }
        let (bytes, reading) = self.open()?;
        Ok(Some(Reading { hooks: self.hooks, ..reading }.rows(bytes, self.name())))
    }

    pub fn rows(&self) -> Result<Rows> {
        let (bytes, reading) = self.open()?;
        Ok(reading.rows(bytes, self.name()))
    }

    /// The rows, and the same bytes as the first release read them. Whatever only one of the two has read is held in
    /// memory, until the other is dropped.
    pub fn rows_now_and_earlier(&self) -> Result<(Rows, Rows)> {
        let (bytes, reading) = self.open()?;
        let earlier = Reading { rules: Rules::FirstRelease, ..reading.clone().silent() };
        let [bytes, copy] = tee(bytes);
        Ok((reading.rows(bytes, self.name()), earlier.rows(copy, self.name())))
    }

    /// Fails if the file no longer holds what was read from it. One that was removed has no other version to be
    /// mistaken for.
    pub(super) fn confirm_unchanged(&self) -> Result<()> {
        if !self.is_pipe() && (self.is_stdin() || self.path.exists()) {
            io::copy(&mut self.bytes()?, &mut io::sink()).map_err(cannot("read", self.name()))?;
        }
        Ok(())
    }

    fn bytes(&self) -> Result<Box<dyn Read + Send>> {
        Ok(match &self.source {
            Source::Pipe => open_input(&self.path)?.0,
            Source::File => Box::new(self.snapshot.check(open_input(&self.path)?.0)),
            Source::Redirected(file, start) => {
                (&**file).seek(SeekFrom::Start(*start)).map_err(cannot("read", self.name()))?;
                Box::new(self.snapshot.check(Arc::clone(file)))
            }
        })
    }

    fn open(&self) -> Result<(Box<dyn Read + Send>, Reading)> {
        let (bytes, format) = (self.bytes()?, self.format()?);
        if self.format.is_none() && format == Format::Text && !self.is_pipe() {
            self.refuse_table_as_text()?;
        }
        let reading = Reading { format, main_field: self.main_field.clone(), rules: Rules::Current, hooks: self.hooks };
        // The preview of a file has given its warnings.
        Ok((bytes, if self.is_pipe() { reading } else { reading.silent() }))
    }

    fn format(&self) -> Result<Format> {
        let extension = self.path.extension().map(|extension| extension.to_string_lossy());
        let by_extension = match extension {
            Some(extension) => clap::ValueEnum::from_str(&extension, true).ok(),
            None => (self.is_stdin() || !self.path.is_file()).then_some(Format::Jsonl),
        };
        match self.format.or(by_extension) {
            Some(format) => Ok(format),
            None => fail!(
                Settings,
                "the name {} does not say what format it has; save it as .csv, .tsv, .jsonl, .json or .txt, \
                 or give `input_format`",
                self.path.display()
            ),
        }
    }

    /// Spreadsheets save a table with tabs as .txt.
    fn refuse_table_as_text(&self) -> Result<()> {
        let first = Lines::new(self.bytes()?, &self.path).next_filled()?.and_then(|line| line.text.ok());
        let is_header = |line: &String| line.split('\t').any(|cell| key(cell) == key(&self.main_field));
        if first.is_some_and(|line| line.contains('\t') && is_header(&line)) {
            let name = self.path.display();
            fail!(
                Input,
                "{name} starts like a table with tabs; give `input_format` tsv, or text to read each line whole"
            );
        }
        Ok(())
    }
}
