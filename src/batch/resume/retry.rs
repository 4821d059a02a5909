//! Runs the failed rows of an output again, and puts their new lines in the place of the old ones.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};

use super::{Failure, with_numbers};
use crate::batch::{Batch, OutputFile};
use crate::error::{Result, cannot};
use crate::replace::scratch_beside;
use crate::rows::{Feed, Input};

pub struct Retry {
    failures: Vec<Failure>,
    /// The rows that failed.
    pub feed: Feed,
    /// Where their new lines are to be written, in order.
    pub lines: File,
}

impl Batch<'_> {
    /// Checks the output as resuming does. `None` if no row has failed. The input must not be a pipe.
    pub fn find_failures(&mut self, output: &mut OutputFile, input: &Input) -> Result<Option<Retry>> {
        let failures = self.check(output, input)?.failures;
        if failures.is_empty() {
            return Ok(None);
        }
        let numbers: Vec<_> = failures.iter().map(|failure| failure.row_number).collect();
        let rows = with_numbers(input.rows()?, move |number| numbers.binary_search(&number).is_ok());
        let feed = input.feed_from(Box::new(rows.take(failures.len())))?;
        let lines = scratch_beside(&output.path).map_err(cannot("write beside", &output.path))?;
        Ok(Some(Retry { failures, feed, lines }))
    }
}

impl Retry {
    pub fn rows(&self) -> u64 {
        self.failures.len() as u64
    }

    /// Replaces the output in one step. After an interruption, the failures that were not reached stay as they are.
    pub fn apply(self, output: &mut OutputFile) -> Result<()> {
        let mut new_lines = BufReader::new(self.lines);
        output.rewrite(|old, merged| {
            new_lines.rewind()?;
            let mut copied = 0;
            for Failure { offset, .. } in self.failures {
                let mut line = Vec::new();
                if new_lines.read_until(b'\n', &mut line)? == 0 || !line.ends_with(b"\n") {
                    break;
                }
                io::copy(&mut old.by_ref().take(offset - copied), merged)?;
                copied = offset + old.skip_until(b'\n')? as u64;
                merged.write_all(&line)?;
            }
            io::copy(old, merged).map(drop)
        })
    }
}
