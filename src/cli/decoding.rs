//! The decoding options as flags, with the special values that llama.cpp gives them.

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use nextok::Settings;
use nextok::internal::api::inside::needs_chat;

use super::exit::Outcome;

const RANDOM_SEED: &str = "-1";
const MAX_TOKENS_HELP: &str =
    "The output's maximum length, in new tokens; -1 is until the context is full (default 128; for chat, -1)";
const SEED_HELP: &str = "The same seed gives the same text; -1 is random, and reported (default -1)";

fn with_special_values(arg: Arg) -> Arg {
    match arg.get_id().as_str() {
        "max_tokens" => arg.help(MAX_TOKENS_HELP).value_parser(|text: &str| match text {
            "-1" | "-2" => Ok(Settings::UNTIL_FULL),
            _ => text
                .parse::<usize>()
                .map_err(|_| "expected a number of tokens, or -1 to go on until the context is full"),
        }),
        "seed" => arg.help(SEED_HELP).value_parser(|text: &str| match text {
            // The 0 is never used: see `WantsRandomSeed`.
            RANDOM_SEED => Ok(0),
            _ => text.parse::<u64>().map_err(|_| "expected a whole number, or -1 for a random one"),
        }),
        _ => arg,
    }
}

/// Whether the flag `--seed` is -1, which `Settings` cannot hold. It adds no flag of its own.
struct WantsRandomSeed(bool);

impl FromArgMatches for WantsRandomSeed {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.get_raw("seed").is_some_and(|mut given| given.any(|seed| seed == RANDOM_SEED))))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

impl Args for WantsRandomSeed {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

#[derive(Args)]
#[command(about = None, next_help_heading = "Decoding", mut_args = with_special_values)]
pub struct Decoding {
    /// Always take the best token: the same as --temperature 0
    #[arg(long, overrides_with = "temperature")]
    greedy: bool,

    // It comes first, since reading the settings takes their values out of the matches.
    #[command(flatten)]
    wants_random_seed: WantsRandomSeed,

    #[command(flatten)]
    settings: Settings,
}

impl Decoding {
    fn unchecked(&self) -> Settings {
        let mut settings = self.settings.clone();
        if self.greedy {
            settings.temperature = Some(0.0);
        }
        settings.seed.take_if(|_| self.wants_random_seed());
        settings
    }

    pub fn wants_random_seed(&self) -> bool {
        self.wants_random_seed.0
    }

    /// Whether a flag is given that only a conversation can have.
    pub fn needs_chat(&self) -> bool {
        needs_chat(&self.settings)
    }

    /// The settings that the flags give. They are checked here, so that a wrong value is refused before a model is
    /// loaded.
    pub fn settings(&self) -> Outcome<Settings> {
        let settings = self.unchecked();
        settings.check()?;
        Ok(settings)
    }

    /// As [`settings`](Self::settings), but rows may still supply the `beams` that `length_penalty` depends on, and the
    /// `tools` that `tool_choice` does.
    pub fn row_defaults(&self) -> Outcome<Settings> {
        let mut others = self.unchecked();
        // The range of `length_penalty` can be checked only beside beams.
        let mut with_beams = Settings::default();
        with_beams.beams = Some(2);
        with_beams.length_penalty = others.length_penalty.take();
        with_beams.check()?;
        others.tool_choice.take_if(|_| others.tools.is_none());
        others.check()?;
        Ok(self.unchecked())
    }
}
