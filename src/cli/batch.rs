//! `nextok batch`.

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Args;
use nextok::internal::batch::{Batch, Existing, FieldNames, OutputFile, Resumed, Shard, refuse_stdout_onto};
use nextok::internal::rows::pipeline::Tally;

use super::exit::{Outcome, Stop};
use super::options::{Decoding, ModelOptions};
use super::prompt::ChatOptions;
use super::rows::{RowOptions, Run, preview};
use super::spelling::with_flags;
use super::terminal;

#[derive(Args)]
#[command(
    allow_negative_numbers = true,
    mut_arg("seed", |seed| seed.help("Rows without a seed get one from this and their id (default 0)")),
    after_help = "A row has a prompt or messages, and may have an id and any decoding option (top_k for --top-k), which overrides \
                  the flag. Other fields come back under \"extra\"."
)]
pub struct Arguments {
    /// JSON Lines, a JSON array, CSV, TSV, or text with one prompt a line; - is standard input
    input: PathBuf,

    /// Write the results, as JSON Lines, to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Check the rows that are already in the output, and go on after them
    #[arg(long, requires = "output", conflicts_with = "overwrite")]
    resume: bool,

    /// Replace the output if it exists
    #[arg(long, requires = "output")]
    overwrite: bool,

    /// Run only every Nth row, starting at row K
    #[arg(long, value_name = "K/N", default_value = "1/1")]
    shard: Shard,

    #[command(flatten)]
    rows: RowOptions,

    #[command(flatten)]
    chat: ChatOptions,

    #[command(flatten)]
    model: ModelOptions,

    #[command(flatten)]
    decoding: Decoding,
}

pub fn run(mut arguments: Arguments) -> Outcome {
    arguments.model.placement.source.is_for_chat = arguments.chat.is_on();
    let Arguments { rows: options, shard, .. } = &arguments;
    let (defaults, quiet) = (arguments.decoding.row_defaults()?, arguments.model.quiet());
    let existing = match (arguments.resume, arguments.overwrite) {
        (true, _) => Existing::Resume,
        (_, true) => Existing::Overwrite,
        _ => Existing::Refuse,
    };
    let path = arguments.output.as_deref().filter(|&path| path != Path::new("-"));
    if path.is_none() && arguments.resume {
        return Err(Stop::usage("`resume` needs a file as `output`"));
    }
    let input = options.input(&arguments.input);
    refuse_stdout_onto(&input)?;
    let extension = path.and_then(Path::extension).map(|extension| extension.to_string_lossy().to_lowercase());
    if let Some(other @ ("csv" | "tsv" | "xlsx" | "parquet")) = extension.as_deref() {
        terminal::warn(&format!("the output is JSON Lines, whatever its name; it will not open as .{other}"));
    }

    let mut names = FieldNames::default();
    let total = preview(&input, |row| {
        names.add(row, &options.prompt_field);
        shard.holds(row.number)
    });
    // An earlier release may have read a file that this one refuses, and `resume` then goes on as that release did.
    let has_results = arguments.resume && path.is_some_and(|path| path.metadata().is_ok_and(|file| file.len() > 0));
    let total = total.or_else(|why| if has_results { Ok(None) } else { Err(why) })?;
    let model = arguments.model.load_for(&defaults)?;
    let mut batch = Batch::new(&model, defaults, &options.prompt_field, *shard)?;
    if arguments.chat.is_on() {
        model.chat_template()?;
        batch.apply_chat_flags = Box::new(|prompt| arguments.chat.apply(prompt));
    }
    let mut file = path.map(|path| OutputFile::open(path, existing, &input)).transpose()?;
    if !quiet && total.is_some() {
        terminal::note(&names.to_string());
    } else if !quiet {
        batch.on_row = Box::new(move |row| {
            if names.add(row, &options.prompt_field) {
                terminal::note(&names.to_string());
            }
        });
    }

    let Resumed { tally: earlier, feed, warnings } = match &mut file {
        Some(file) if existing == Existing::Resume => batch.resume(file, &input)?,
        file => {
            let feed = input.feed()?;
            file.as_mut().map(|file| file.keep(0)).transpose()?;
            Resumed { tally: Tally::default(), feed, warnings: Vec::new() }
        }
    };
    warnings.iter().for_each(|warning| terminal::warn(&with_flags(warning)));
    let named_file = file.as_mut().map(|file| file as &mut dyn Write).zip(path);
    let outcome = Run { model: &model, options, quiet, total, earlier, file: named_file }.go(&feed, &mut batch);
    let Some((mut file, path)) = file.zip(path) else { return outcome };
    let is_complete = matches!(outcome, Ok(()) | Err(Stop::RowsFailed(_)));
    let saved = file.sync().and_then(|()| if is_complete { file.confirm_contents() } else { Ok(()) });
    saved.map_err(|why| Stop::writing(path.display(), why)).and(outcome)
}
