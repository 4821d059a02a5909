//! `nextok tokenize`.

use clap::{Arg, Args};
use nextok::Prompt;
use nextok::internal::explain::table::visible;
use nextok::internal::runtime::load::open_tokenizer;
use nextok::internal::runtime::refuse_huge_prompt;
use nextok::internal::runtime::text::Text;
use serde_json::json;

use super::decoding::Decoding;
use super::exit::Outcome;
use super::options::{Source, print_warnings};
use super::prompt::PromptOptions;
use super::statistics::token_count;
use super::table::Table;
use super::terminal;

#[derive(Args)]
#[command(
    allow_negative_numbers = true,
    mut_args = only_for_the_template,
    mut_arg("text", |text| text.value_name("TEXT").help("The text to split; without one, standard input is read"))
)]
pub struct Arguments {
    #[command(flatten)]
    pub prompt: PromptOptions,

    /// Leave out the token that the model expects at the start of a text, if it has one
    #[arg(long)]
    no_start_token: bool,

    /// Print one line of JSON, with token_ids and tokens
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    source: Source,

    #[command(flatten)]
    decoding: Decoding,
}

/// Of the decoding options, only these change a prompt's tokens. The others are accepted, so that the arguments of
/// `generate` can be pasted.
fn only_for_the_template(flag: Arg) -> Arg {
    let has_no_effect =
        matches!(flag.get_help_heading(), Some("Decoding" | "More samplers")) || flag.get_id() == "parallel_tool_calls";
    if has_no_effect { flag.hide(true) } else { flag }
}

pub fn run(mut arguments: Arguments) -> Outcome {
    let settings = arguments.decoding.settings()?;
    arguments.prompt.chat.resolve(&arguments.decoding, &mut arguments.source);
    let prompt = arguments.prompt.read()?;
    let checkpoint = open_tokenizer(&arguments.source.model_or_tokenizer(), &arguments.source.load_options())?;
    let text = Text::load(&checkpoint)?;
    let Text { tokenizer, template, warnings } = &text;
    print_warnings(checkpoint.warnings.iter().chain(warnings));

    let (ids, start) = match &prompt {
        Prompt::Text(text) => {
            refuse_huge_prompt(text.len())?;
            (tokenizer.encode(text)?, tokenizer.prefix())
        }
        Prompt::Messages(messages) => {
            let writes_start = template.as_ref().is_ok_and(|template| template.writes_start_token);
            (text.encode_chat(messages, &settings)?, if writes_start { tokenizer.start_token.as_slice() } else { &[] })
        }
        _ => unreachable!("a command line gives a text or messages"),
    };
    let ids = ids.strip_prefix(start).filter(|_| arguments.no_start_token).unwrap_or(&ids);
    let vocabulary = tokenizer.vocabulary(ids.iter().max().map_or(0, |&id| id as usize + 1));
    if arguments.json {
        let tokens: Vec<_> = ids.iter().map(|&id| vocabulary.text(&[id])).collect();
        let bytes: Vec<_> = ids.iter().map(|&id| vocabulary.bytes(id)).collect();
        return terminal::print_json(&json!({"token_ids": ids, "tokens": tokens, "bytes": bytes}));
    }
    let mut table = Table::new(["id", "token"]).with_text_in(1);
    ids.iter().for_each(|&id| table.push([id.to_string(), visible(vocabulary.bytes(id))]));
    terminal::print(&table.plain())?;
    if !arguments.source.quiet {
        terminal::note(&token_count(ids.len()));
    }
    Ok(())
}
