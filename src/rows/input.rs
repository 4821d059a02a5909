//! The file or pipe that a run reads. Every pass over a file sees the same bytes, or ends in an error.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use encoding_rs::Encoding;
use same_file::Handle;

use super::container::{decompressed, has_extension, inner_name, transcoded};
use super::lines::Lines;
use super::snapshot::Snapshot;
use super::tee::tee;
use super::{Format, Heading, Hooks, Reading, Rows, Rules, key};
use crate::encoding::{input_name, is_stdin, open_input};
use crate::error::{Result, cannot, fail};
use crate::replace::scratch_beside;

/// A file of rows, or `-` for standard input.
#[derive(Clone)]
pub struct Input {
    pub path: PathBuf,
    pub encoding: Option<&'static Encoding>,
    /// The fields that a template uses. They mark a table's header in place of the main field.
    pub template_names: Option<Vec<String>>,
    /// The number of the last row that the run is to do.
    pub limit: u64,
    format: Option<Format>,
    main_field: String,
    hooks: Hooks,
    source: Source,
    snapshot: Snapshot,
    heading: Arc<OnceLock<Heading>>,
}

#[derive(Clone)]
enum Source {
    File,
    /// A file that standard input comes from or a pipe was copied to, and where in that file the input starts.
    Redirected(Arc<File>, u64),
    /// It can be read only once.
    Pipe,
}

impl Source {
    fn of(path: &Path) -> Self {
        if !is_stdin(path) {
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
        Self {
            path: path.to_owned(),
            encoding: None,
            template_names: None,
            limit: u64::MAX,
            format,
            main_field: main_field.to_owned(),
            hooks,
            source: Source::of(path),
            snapshot: Snapshot::default(),
            heading: Arc::default(),
        }
    }

    /// Lets a pipe be read more than once, by copying all of it to a scratch file beside `place`.
    pub fn make_repeatable(&mut self, place: &Path) -> Result<()> {
        if self.is_pipe() {
            let mut copy = scratch_beside(place).map_err(cannot("write beside", place))?;
            io::copy(&mut self.bytes()?, &mut copy).map_err(cannot("keep a copy of", self.name()))?;
            self.source = Source::Redirected(Arc::new(copy), 0);
        }
        Ok(())
    }

    /// A table's header, once it has been read.
    pub fn heading(&self) -> Option<&Heading> {
        self.heading.get()
    }

    /// The separator of a CSV file with several columns, once its header has been read.
    pub fn csv_separator(&self) -> Option<u8> {
        self.heading().filter(|_| matches!(self.format(), Ok(Format::Csv)))?.separator
    }

    pub fn is_stdin(&self) -> bool {
        is_stdin(&self.path)
    }

    pub fn is_pipe(&self) -> bool {
        matches!(self.source, Source::Pipe)
    }

    /// What errors call it.
    pub fn name(&self) -> &Path {
        input_name(&self.path)
    }

    /// The first pass over a file: it gives the warnings, and later passes must see the same bytes. `None` for a pipe.
    pub fn preview(&self) -> Result<Option<Rows>> {
        if self.is_pipe() {
            return Ok(None);
        }
        let (bytes, reading) = self.open()?;
        Ok(Some(self.limited(Reading { hooks: self.hooks, ..reading }.rows(bytes, self.name()))))
    }

    /// Ends the rows at the limit, without waiting for the row after it.
    pub(super) fn limited(&self, mut rows: Rows) -> Rows {
        let (limit, mut last) = (self.limit, 0);
        Box::new(std::iter::from_fn(move || {
            let row = (last < limit).then(|| rows.next())??;
            last = row.as_ref().map_or(last, |row| row.number);
            (last <= limit).then_some(row)
        }))
    }

    /// All the rows, including those past the limit.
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

    /// Fails if the file no longer holds what was read from it. A file that was deleted is accepted, since
    /// nobody can take the results to be for a newer version of it.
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

    fn contents(&self) -> Result<Box<dyn Read + Send>> {
        decompressed(self.bytes()?).map_err(cannot("read", self.name()))
    }

    fn open(&self) -> Result<(Box<dyn Read + Send>, Reading)> {
        let (bytes, format) = (self.contents()?, self.format()?);
        if self.format.is_none() && format == Format::Text && !self.is_pipe() {
            self.refuse_table_as_text()?;
        }
        let reading = Reading {
            template_names: self.template_names.clone(),
            encoding: self.encoding,
            hooks: self.hooks,
            heading: Arc::clone(&self.heading),
            ..Reading::new(format, &self.main_field)
        };
        // The preview of a file has given its warnings.
        Ok((bytes, if self.is_pipe() { reading } else { reading.silent() }))
    }

    fn format(&self) -> Result<Format> {
        self.refuse_binary_formats()?;
        let extension = inner_name(&self.path).extension().map(|extension| extension.to_string_lossy());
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

    fn refuse_binary_formats(&self) -> Result<()> {
        let is = |extensions: &[&str]| extensions.iter().any(|wanted| has_extension(inner_name(&self.path), wanted));
        let name = self.path.display().to_string();
        if is(&["parquet", "pq"]) {
            let program = "import pandas, sys; pandas.read_parquet(sys.argv[1])\
                           .to_json(sys.argv[2], orient=\"records\", lines=True)";
            let names = [name.clone(), self.path.with_extension("jsonl").display().to_string()];
            let names = shlex::try_join(names.iter().map(String::as_str)).unwrap_or_default();
            fail!(Settings, "{name} is Parquet; convert it to JSON Lines first: python -c '{program}' {names}");
        }
        if is(&["xlsx", "xls", "ods"]) && self.format.is_none() {
            fail!(
                Settings,
                "{name} is a workbook; save its sheet as .csv (in Excel, CSV UTF-8), or if it is text, give `input_format`"
            );
        }
        Ok(())
    }

    /// Refuses a .txt file that starts with a header of tab-separated names. Spreadsheets save TSV as .txt.
    fn refuse_table_as_text(&self) -> Result<()> {
        let text = transcoded(self.contents()?, self.encoding);
        let first = Lines::new(text, &self.path).next_non_blank()?.and_then(|line| line.text.ok());
        let names: Vec<_> =
            self.template_names.iter().flatten().chain([&self.main_field]).map(|name| key(name)).collect();
        let is_header = |line: &String| line.split('\t').any(|cell| names.contains(&key(cell)));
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
