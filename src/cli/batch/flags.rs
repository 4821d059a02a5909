//! The flags of `nextok batch`, and what can be made of them before a model is loaded.

use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};
use nextok::Settings;
use nextok::internal::batch::{Existing, FieldRoles, RowTemplate, Shard, check_labels};
use nextok::internal::encoding::read_file;
use nextok::internal::jinja::SOURCE_LIMIT_MIB;

use crate::cli::decoding::Decoding;
use crate::cli::exit::{Outcome, Stop};
use crate::cli::options::{ModelOptions, output_path};
use crate::cli::prompt::ChatOptions;
use crate::cli::rows::RowOptions;
use crate::cli::spelling::as_flag;
use crate::cli::terminal;

const AFTER_HELP: &str = "\
A row has a prompt or messages, and may have an id and any decoding option (top_k for --top-k), which overrides the flag. \
Other fields come back under \"extra\".

Try:  nextok batch reviews.csv --chat --template 'Is this positive or negative? {{ review }}' \\
          --labels positive,negative --table labelled.csv";

#[derive(Args)]
#[command(
    allow_negative_numbers = true,
    mut_arg("seed", |seed| seed.help("Rows without a seed get one from this and their id; -1 is random (default 0)")),
    group(ArgGroup::new("written").args(["output", "table"]).multiple(true)),
    after_help = AFTER_HELP
)]
pub struct Arguments {
    /// CSV, TSV, JSON Lines, a JSON array, or text with one prompt a line, any of them as .gz; - is standard input
    pub input: PathBuf,

    /// Make each row's prompt from its columns, in Jinja: 'Summarise: {{ review }}'. It understands \n and \t, and
    /// implies --data-columns
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, overrides_with = "template_file")]
    template: Option<String>,

    /// The same, from a file
    #[arg(long, value_name = "FILE")]
    template_file: Option<PathBuf>,

    /// Take no column, such as temperature, as a decoding option, unless it is named nextok_NAME
    #[arg(long)]
    data_columns: bool,

    /// Classify each row: give the probability of each of these answers, and generate nothing
    #[arg(long, value_name = "A,B,...", value_parser = label_list, allow_hyphen_values = true)]
    labels: Option<LabelList>,

    /// Write the input's columns and the results to this spreadsheet (.csv or .tsv) when the run ends
    #[arg(long, value_name = "FILE", value_parser = output_path(&["csv", "tsv"]))]
    pub table: Option<PathBuf>,

    /// Write the table's results as 0,5 and not as 0.5
    #[arg(long, requires = "table")]
    pub decimal_comma: bool,

    /// Write the results, as JSON Lines, to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Check the rows that are already in the output, and go on after them
    #[arg(long, requires = "output", conflicts_with = "overwrite")]
    resume: bool,

    /// With --resume, also run the rows that failed again
    #[arg(long, requires = "resume")]
    pub retry_failed: bool,

    /// Replace the output and the table if they exist
    #[arg(long, requires = "written")]
    overwrite: bool,

    /// Run only the first N rows
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub limit: Option<u64>,

    /// Run only every Nth row, starting at row K
    #[arg(long, value_name = "K/N", default_value = "1/1")]
    pub shard: Shard,

    #[command(flatten)]
    pub rows: RowOptions,

    #[command(flatten)]
    pub chat: ChatOptions,

    #[command(flatten)]
    pub model: ModelOptions,

    #[command(flatten)]
    pub decoding: Decoding,
}

#[derive(Clone)]
struct LabelList(Vec<String>);

/// The list is one record of CSV, so a label in double quotes may hold a comma.
fn label_list(flag: &str) -> Result<LabelList, csv::Error> {
    // A quote counts only at the very start of a cell.
    let flag = flag.trim().replace(", \"", ",\"");
    let mut reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(flag.as_bytes());
    let records = reader.records().collect::<Result<Vec<_>, _>>()?;
    Ok(LabelList(records.iter().flatten().map(|label| label.trim().to_owned()).collect()))
}

impl Arguments {
    pub fn existing(&self) -> Existing {
        match (self.resume, self.overwrite) {
            (true, _) => Existing::Resume,
            (_, true) => Existing::Overwrite,
            _ => Existing::Refuse,
        }
    }

    /// The file for the results, or `None` for standard output.
    pub fn output_file(&self) -> Outcome<Option<&Path>> {
        let path = self.output.as_deref().filter(|&path| path != Path::new("-"));
        if path.is_none() && self.resume {
            return Err(Stop::usage("`resume` needs a file as `output`"));
        }
        let extension = path.and_then(Path::extension).map(|extension| extension.to_string_lossy().to_lowercase());
        if let Some(other @ ("csv" | "tsv" | "xlsx" | "parquet" | "gz")) = extension.as_deref() {
            let fix = if other == "gz" { "" } else { "; for a spreadsheet, use --table" };
            terminal::warn(&format!("the output is JSON Lines, whatever its name; it will not open as .{other}{fix}"));
        }
        Ok(path)
    }

    /// With a table, lines of JSON would only bury the progress on a terminal. A program may still read them.
    pub fn prints_results(&self) -> bool {
        self.table.is_none() || self.output.is_some() || !terminal::is_interactive()
    }

    /// The flags that rows may override.
    pub fn row_defaults(&self) -> Outcome<Settings> {
        let mut defaults = self.decoding.row_defaults()?;
        if self.decoding.wants_random_seed() {
            if self.resume {
                return Err(Stop::usage("`resume` needs the same `seed` each time; give a number, not -1"));
            }
            let seed = rand::random::<u32>();
            terminal::note(&format!("the run's seed is {seed}; to repeat or resume it, give --seed {seed}"));
            defaults.seed = Some(seed.into());
        }
        Ok(defaults)
    }

    /// The names in `--labels`, if it is given. Warns of the decoding options that have no effect beside it.
    pub fn labels(&self, defaults: &Settings) -> Outcome<Vec<String>> {
        let names: Vec<_> = self.labels.iter().flat_map(|list| list.0.clone()).collect();
        if self.labels.is_some() {
            let ignored: Vec<_> = check_labels(&names, defaults)?.into_iter().map(as_flag).collect();
            if !ignored.is_empty() {
                terminal::warn(&format!(
                    "--labels gives the model's own odds, so these have no effect: {}",
                    ignored.join(", ")
                ));
            }
        }
        Ok(names)
    }

    pub fn roles(&self) -> Outcome<FieldRoles> {
        let template = match (&self.template, &self.template_file) {
            (Some(text), _) => Some(RowTemplate::from_flag(text)?),
            (_, Some(file)) => Some(RowTemplate::from_file(&read_file(file, SOURCE_LIMIT_MIB)?)?),
            _ => None,
        };
        if template.as_ref().is_some_and(|template| template.is_constant()) {
            terminal::warn(
                "the template names no column, so every row gets the same prompt; write one as {{ name }}, or give a file with --template-file",
            );
        }
        Ok(FieldRoles { template, has_data_columns: self.data_columns, ..FieldRoles::new(&self.rows.prompt_field) })
    }
}
