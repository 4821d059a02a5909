//! `nextok batch`.

mod flags;

use std::path::Path;

pub use flags::Arguments;
use nextok::Model;
use nextok::internal::batch::{
    Batch, Existing, FieldRoles, OutputFile, Resumed, Survey, Table, TableOptions, refuse_stdout_onto,
};
use nextok::internal::rows::pipeline::Tally;
use nextok::internal::rows::{Input, Row};

use super::exit::{Outcome, Stop};
use super::rows::{Destination, Run, count_rows};
use super::spelling::with_flags;
use super::terminal;

pub fn run(mut arguments: Arguments) -> Outcome {
    arguments.chat.resolve(&arguments.decoding, &mut arguments.model.placement.source);
    let defaults = arguments.row_defaults()?;
    let quiet = arguments.model.quiet();
    let existing = arguments.existing();
    let labels = arguments.labels(&defaults)?;
    let roles = arguments.roles()?;
    let path = arguments.output_file()?;
    let input = open_input(&arguments, &roles, path)?;
    let table = arguments.table.as_deref().map(|table| {
        let (json_schema, has_decimal_comma) = (defaults.json_schema.as_deref(), arguments.decimal_comma);
        Table::new(
            TableOptions { path: table, existing, labels: &labels, json_schema, has_decimal_comma },
            &input,
            path,
        )
    });
    let table = table.transpose()?;
    let (mut survey, total) = survey(&arguments, &roles, &input, path)?;

    let model = arguments.model.load_for(&defaults)?;
    let mut batch = Batch::new(&model, defaults, &roles, arguments.shard)?;
    batch.labels = (!labels.is_empty()).then(|| model.labels(labels)).transpose()?;
    batch.retries_failures = arguments.retry_failed;
    if arguments.chat.is_on() {
        model.chat_template()?;
        batch.apply_chat_flags = Box::new(|prompt| arguments.chat.apply(prompt));
    }
    let mut file = path.map(|path| OutputFile::open(path, existing, &input)).transpose()?;
    if total.is_none() {
        // The rows could not be surveyed beforehand, so that happens as they come.
        batch.on_row = Box::new(|row| {
            let had_text_prompt = survey.has_text_prompt;
            if add_to_survey(&mut survey, row, &roles) && !quiet {
                terminal::note(&survey.to_string());
            }
            if survey.has_text_prompt && !had_text_prompt && !quiet {
                arguments.chat.hint_if_off(&model);
            }
        });
    } else if !quiet {
        terminal::note(&survey.to_string());
        if survey.has_text_prompt {
            arguments.chat.hint_if_off(&model);
        }
    }

    let stages = Stages { arguments: &arguments, model: &model, input: &input };
    let mut output = file.as_mut().zip(path);
    if let Some((file, path)) = output.as_mut().filter(|_| arguments.retry_failed) {
        stages.retry_failures(&mut batch, file, path)?;
    }
    // The table is attached after the retries, since the run below gives it every row, the retried ones too.
    batch.table = table;
    let outcome = stages.run_rows(&mut batch, output, total);
    stages.finish(batch, outcome)
}

fn open_input(arguments: &Arguments, roles: &FieldRoles, output: Option<&Path>) -> Outcome<Input> {
    let mut input = arguments.rows.input(&arguments.input);
    input.template_names = roles.template.as_ref().map(|template| template.names().to_vec());
    input.limit = arguments.limit.unwrap_or(u64::MAX);
    refuse_stdout_onto(&input)?;
    if let Some(output) = output.filter(|_| arguments.retry_failed) {
        input.make_repeatable(output)?;
    }
    Ok(input)
}

/// Surveys the input's fields and counts this run's rows. The count is `None` if the input cannot be read ahead.
fn survey(
    arguments: &Arguments,
    roles: &FieldRoles,
    input: &Input,
    output: Option<&Path>,
) -> Outcome<(Survey, Option<u64>)> {
    let mut survey = Survey::default();
    let total = count_rows(input, |row| {
        add_to_survey(&mut survey, row, roles);
        arguments.shard.holds(row.number)
    });
    if let (Some(template), Ok(Some(_))) = (&roles.template, &total) {
        template.check_names(input)?;
    }
    // An earlier release may have read a file that this one refuses, and `resume` then goes on as that release did.
    let is_resumed = arguments.existing() == Existing::Resume && roles.template.is_none();
    let has_results = is_resumed && output.is_some_and(|path| path.metadata().is_ok_and(|file| file.len() > 0));
    Ok((survey, total.or_else(|why| if has_results { Ok(None) } else { Err(why) })?))
}

/// Prints any warnings about the row, and returns whether it has a field whose name is new.
fn add_to_survey(survey: &mut Survey, row: &Row, roles: &FieldRoles) -> bool {
    let news = survey.add(row, roles);
    news.warnings.iter().for_each(|warning| terminal::warn(&with_flags(warning)));
    news.has_new_name
}

/// Whether every row has its line.
fn is_complete(outcome: &Outcome) -> bool {
    matches!(outcome, Ok(()) | Err(Stop::RowsFailed(_)))
}

/// The stages of a run, once its model is loaded.
struct Stages<'a> {
    arguments: &'a Arguments,
    model: &'a Model,
    input: &'a Input,
}

impl<'a> Stages<'a> {
    fn run(&self, total: Option<u64>, earlier: Tally, destination: Destination<'a>) -> Run<'a> {
        let Arguments { rows: options, model, .. } = self.arguments;
        Run { model: self.model, options, quiet: model.quiet(), total, earlier, destination }
    }

    /// Rows that fail again are reported by the run that follows, with any others.
    fn retry_failures(&self, batch: &mut Batch, file: &mut OutputFile, path: &Path) -> Outcome {
        if let Some(mut retry) = batch.find_failures(file, self.input)? {
            if !self.arguments.model.quiet() {
                terminal::note("running the failed rows again");
            }
            let run = self.run(Some(retry.rows()), Tally::default(), Destination::File(&mut retry.lines, path));
            let outcome = run.execute(&retry.feed, batch);
            retry.apply(file)?;
            if !is_complete(&outcome) {
                return outcome;
            }
        }
        // The run that follows counts every row again.
        batch.findings = Default::default();
        Ok(())
    }

    fn run_rows(&self, batch: &mut Batch, output: Option<(&mut OutputFile, &Path)>, total: Option<u64>) -> Outcome {
        let Some((file, path)) = output else {
            let destination = if self.arguments.prints_results() { Destination::Stdout } else { Destination::Nowhere };
            return self.run(total, Tally::default(), destination).execute(&self.input.feed()?, batch);
        };
        let Resumed { tally: earlier, feed, warnings } = match self.arguments.existing() {
            Existing::Resume => batch.resume(file, self.input)?,
            _ => {
                let feed = self.input.feed()?;
                file.keep(0)?;
                Resumed { tally: Tally::default(), feed, warnings: Vec::new() }
            }
        };
        warnings.iter().for_each(|warning| terminal::warn(&with_flags(warning)));
        let outcome = self.run(total, earlier, Destination::File(file, path)).execute(&feed, batch);
        let saved = file.sync().and_then(|()| if is_complete(&outcome) { file.confirm_contents() } else { Ok(()) });
        saved.map_err(|why| Stop::writing(path.display(), why)).and(outcome)
    }

    /// Says what the results show, and writes the table.
    fn finish(&self, batch: Batch, mut outcome: Outcome) -> Outcome {
        if is_complete(&outcome) {
            for limit in batch.findings.limits_hit().map(|limit| with_flags(&limit)) {
                match batch.findings.has_broken_output {
                    true => terminal::warn(&limit),
                    false if self.arguments.model.quiet() => {}
                    false => terminal::note(&limit),
                }
            }
            batch.findings.label_warning().inspect(|warning| terminal::warn(warning));
        }
        let Some((mut table, path)) = batch.table.zip(self.arguments.table.as_deref()) else { return outcome };
        if is_complete(&outcome) {
            outcome = self.write_table(&mut table, path).and(outcome);
        }
        if !is_complete(&outcome) && !self.arguments.prints_results() && table.has_rows() {
            match table.rescue_results() {
                Ok(saved) => terminal::note(&format!(
                    "the finished rows are in {0}; to go on, run again with -o {0} --resume",
                    saved.display()
                )),
                Err(why) => terminal::warn(&format!("the finished rows could not be saved: {why}")),
            }
        }
        match outcome {
            // A closed pipe is normally no failure, but here the table is missing.
            Err(Stop::OutputClosed) => {
                let name = path.display();
                terminal::error(&format!("standard output closed early, so {name} was not written; add --output"));
                Err(Stop::Reported)
            }
            outcome => outcome,
        }
    }

    fn write_table(&self, table: &mut Table, path: &Path) -> Outcome {
        let written = table.write(self.input)?;
        if self.arguments.model.quiet() {
            return Ok(());
        }
        for (wanted, given) in written.renamed {
            terminal::note(&format!("the table already has a column named {wanted}, so the result's is {given}"));
        }
        // Most spreadsheets that separate with semicolons do so because their decimal sign is the comma.
        let may_want_commas = written.separator == b';' && written.has_numbers && !self.arguments.decimal_comma;
        let hint = if may_want_commas { "; if your spreadsheet writes 0,5 for 0.5, add --decimal-comma" } else { "" };
        terminal::note(&format!("wrote {}{hint}", path.display()));
        Ok(())
    }
}
