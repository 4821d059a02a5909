//! The tip under a usage error: what to type for another program's command or flag, or for a typo.
//!
//! clap's own suggestions take any name with some letters in common, and would offer --cache-size for --ctx-size.

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, Command};

/// Commands of Ollama and others, and ours. MODEL stands for the word that follows them.
const COMMANDS: [(&[&str], &str); 6] = [
    (&["run"], "to talk to a model, use 'nextok chat -m MODEL'; for one prompt, 'nextok generate -m MODEL PROMPT'"),
    (&["pull", "download"], "use 'nextok models pull MODEL'"),
    (&["list", "ls"], "use 'nextok models list'"),
    (&["rm", "remove"], "use 'nextok models rm MODEL'"),
    (&["show", "info"], "use 'nextok models info MODEL'"),
    (&["perplexity"], "use 'nextok score FILE'"),
];

/// Flags of llama.cpp and others. Each comes with the flag of ours that its tip needs the command to have.
const FLAGS: [(&[&str], &str, &str); 13] = [
    (
        &["-ngl", "--ngl", "--gpu-layers", "--n-gpu-layers", "--gpu"],
        "device",
        "a model runs whole on one device; choose it with --device, such as --device cuda",
    ),
    (
        &["-c", "--ctx-size", "--num-ctx", "--context", "--context-size", "--max-model-len"],
        "device",
        "the context is always the model's own, and takes memory only as it fills; leave this out",
    ),
    (&["-hf", "--hf-repo"], "model", "give a hub id as -m owner/name, or -m owner/name-GGUF:Q4_K_M"),
    (&["-sys", "--system-prompt"], "system", "use --system"),
    (&["-cnv", "--conversation", "--interactive", "-i"], "prompt", "for a conversation, use 'nextok chat'"),
    (&["-ctk", "-ctv", "--cache-type-k", "--cache-type-v"], "kv", "use --kv f16 or --kv f32"),
    (
        &["--quantize", "--quantization", "--quant", "--dtype", "--precision"],
        "weights",
        "use --weights, such as --weights q8",
    ),
    (
        &["--format", "--json"],
        "table",
        "the results are JSON Lines; --table writes CSV, and --input-format is for the input",
    ),
    (
        &["--format"],
        "json-schema",
        "use --json-schema to constrain the text; generate also has --json for the whole result",
    ),
    (&["-p", "--prompt"], "template", "make each row's prompt with --template"),
    (&["--lora"], "adapter", "use --adapter"),
    (&["-md", "--model-draft"], "draft-model", "use --draft-model"),
    (&["--max-length"], "max-tokens", "use -n, which counts only the new tokens"),
];

/// `cli` is the definition that gave the error, so that the tip has its colours.
pub fn with_tip(mut cli: Command, mut why: clap::Error) -> clap::Error {
    let words: Vec<_> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    cli.build();
    let (mut command, mut rest) = (&cli, &words[..]);
    while let Some(inner) = rest.first().and_then(|name| command.find_subcommand(name)) {
        (command, rest) = (inner, &rest[1..]);
    }
    // `-ngl` reads as `-n gl` and `-hf` as `-h`, so clap's own error would be about another flag.
    let is_parsing_error = why.use_stderr() || why.kind() == ErrorKind::DisplayHelp;
    let tip = match foreign_flag(command, rest).filter(|_| is_parsing_error) {
        Some((flag, tip)) => {
            why = clap::Error::new(ErrorKind::UnknownArgument).with_cmd(command);
            why.insert(ContextKind::InvalidArg, ContextValue::String(flag.into()));
            Some(tip.into())
        }
        None => match why.kind() {
            ErrorKind::InvalidSubcommand => for_command(command, rest),
            ErrorKind::UnknownArgument => {
                why.get(ContextKind::InvalidArg).and_then(|stray| for_argument(&cli, command, &stray.to_string()))
            }
            _ => return why,
        },
    };
    for kind in [ContextKind::SuggestedArg, ContextKind::SuggestedSubcommand, ContextKind::Suggested] {
        why.remove(kind);
    }
    // clap's line of usage has the flag that it would have suggested.
    why.insert(ContextKind::Usage, ContextValue::StyledStr(command.clone().render_usage()));
    if let Some(tip) = tip {
        why.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    why
}

/// The command's flag of this name, which is given with its dashes.
fn flag<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    let is_short = |flag: &Arg| flag.get_short().is_some_and(|short| name == format!("-{short}"));
    command
        .get_arguments()
        .find(|flag| is_short(flag) || long_names(flag).any(|own| name.strip_prefix("--") == Some(own)))
}

fn has_flag(command: &Command, name: &str) -> bool {
    flag(command, name).is_some()
}

fn long_names(flag: &Arg) -> impl Iterator<Item = &str> {
    flag.get_long().into_iter().chain(flag.get_all_aliases().into_iter().flatten())
}

/// The first of the `words` that is another program's flag, and its tip.
fn foreign_flag<'a>(command: &Command, words: &'a [String]) -> Option<(&'a str, &'static str)> {
    // Before any command, a flag of llama.cpp's is meant for generating.
    let command = command.find_subcommand("generate").unwrap_or(command);
    let mut words = words.iter().take_while(|word| *word != "--");
    while let Some(word) = words.next() {
        let typed = word.split('=').next().unwrap_or(word);
        if let Some(own) = flag(command, typed) {
            // Its value may start with a dash.
            if own.is_allow_hyphen_values_set() && typed == word {
                words.next();
            }
        } else if let Some((.., tip)) =
            FLAGS.iter().find(|(names, ours, _)| names.contains(&typed) && has_flag(command, &format!("--{ours}")))
        {
            return Some((typed, tip));
        }
    }
    None
}

fn for_command(command: &Command, words: &[String]) -> Option<String> {
    let typed = words.first()?;
    if let Some((_, tip)) = COMMANDS.iter().find(|(names, _)| names.contains(&typed.as_str())) {
        let model = words.get(1).filter(|word| !word.starts_with('-')).and_then(|word| shlex::try_quote(word).ok());
        return Some(tip.replace("MODEL", model.as_deref().unwrap_or("MODEL")));
    }
    match nearest(typed, command.get_subcommands().map(|inner| (inner.get_name(), inner.get_name()))) {
        Some(name) => Some(format!("a similar command exists: '{name}'")),
        None => typed.contains(' ').then(|| "to continue a text, use 'nextok generate PROMPT'".into()),
    }
}

fn for_argument(cli: &Command, command: &Command, stray: &str) -> Option<String> {
    let is_flag = stray.starts_with('-');
    let takes_a_prompt = has_flag(command, "--prompt");
    match command.get_name() {
        _ if takes_a_prompt && !is_flag => return Some("put the whole prompt in quotes; a model goes after -m".into()),
        _ if takes_a_prompt && stray.contains(' ') => {
            return Some("give a prompt that starts with a dash as --prompt TEXT".into());
        }
        "chat" if stray.contains(' ') || ["-p", "--prompt"].contains(&stray) => {
            return Some("for one answer, use 'nextok generate --chat PROMPT'".into());
        }
        "chat" if ["-f", "--file"].contains(&stray) => return Some("in the chat, type /read FILE".into()),
        name @ ("chat" | "serve" | "bench") if !is_flag => {
            return Some(format!("a model goes after -m: 'nextok {name} -m {}'", shlex::try_quote(stray).ok()?));
        }
        _ if !is_flag => return None,
        _ => {}
    }
    if command.has_subcommands() {
        let owner = cli.get_subcommands().find(|other| has_flag(other, stray))?.get_name();
        return Some(format!("a command comes first: 'nextok {owner} {stray} ...'"));
    }
    let typed = stray.trim_start_matches('-').to_lowercase().replace('_', "-");
    let shown = || command.get_arguments().filter(|flag| !flag.is_hide_set());
    // One word of a longer name, such as "top", is no misspelling of "stop".
    let has_word = |name: &&str| typed.len() > 1 && name.split('-').any(|word| word == typed);
    let mut similar: Vec<_> = shown().filter_map(Arg::get_long).filter(has_word).take(3).collect();
    if similar.is_empty() {
        similar.extend(nearest(
            &typed,
            shown().flat_map(|flag| long_names(flag).zip(flag.get_long().into_iter().cycle())),
        ));
    }
    let similar: Vec<_> = similar.iter().map(|name| format!("'--{name}'")).collect();
    (!similar.is_empty()).then(|| format!("a similar flag exists: {}", similar.join(", ")))
}

/// What `typed` is a misspelling of, or an unfinished word of. Each candidate is a name, and what to call it by.
fn nearest<'a>(typed: &str, candidates: impl Iterator<Item = (&'a str, &'a str)>) -> Option<&'a str> {
    let max_distance = match typed.len() {
        ..3 => return None,
        3..8 => 1,
        _ => 2,
    };
    let is_unfinished = |name: &str| name.strip_prefix(typed).is_some_and(|rest| !rest.contains('-'));
    let measured = candidates.map(|(name, shown)| (strsim::damerau_levenshtein(typed, name), name, shown));
    let near = measured.filter(|&(distance, name, _)| distance <= max_distance || is_unfinished(name));
    near.min_by_key(|&(distance, ..)| distance).map(|(.., shown)| shown)
}
