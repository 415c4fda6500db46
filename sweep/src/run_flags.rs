//! The flags of `run`, as `sweep` takes them. They stay text, since a trial's values may stand in them.

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use trainmeter_agent::job::RunOptions;

/// The sweep sets these itself, or they cannot hold for all its trials.
const WITHHELD: &str =
    "name run-id agents lead lead-rank enough role rank sidecar termination-log quiet require-stored";

/// Each as one word, such as `--until=2%`.
#[derive(Default)]
pub struct RunFlags(pub Vec<String>);

fn of_run() -> Command {
    RunOptions::augment_args(Command::new("run").no_binary_name(true))
}

fn passed_on(run: &Command) -> impl Iterator<Item = (&Arg, &'static str)> {
    let named =
        run.get_arguments().filter_map(|flag| Some((flag, flag.get_long().filter(|_| !flag.is_hide_set())?)));
    named
        .filter(|(_, long)| !WITHHELD.split(' ').any(|own| own == *long))
        .map(|(flag, long)| (flag, &*long.to_owned().leak()))
}

/// What `run` would say to these flags, if it would refuse them.
pub fn check(words: &[String]) -> Result<(), String> {
    let checked = of_run().try_get_matches_from(words.iter().map(String::as_str).chain(["--", "job"]));
    checked
        .map(drop)
        .map_err(|error| error.to_string().lines().next().unwrap_or("").trim_start_matches("error: ").into())
}

impl Args for RunFlags {
    fn augment_args(command: Command) -> Command {
        command.args(passed_on(&of_run()).map(|(flag, long)| {
            let twin = Arg::new(long).long(long).help(flag.get_help().cloned().unwrap_or_default());
            let twin = twin.help_heading("For each trial, as for `run`; {NAME} stands for a trial's value");
            match flag.get_action().takes_values() {
                true => twin
                    .action(ArgAction::Append)
                    .value_names(flag.get_value_names().unwrap_or_default().iter().cloned()),
                false => twin.action(ArgAction::SetTrue),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for RunFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut words = Vec::new();
        for (flag, long) in passed_on(&of_run()) {
            match flag.get_action().takes_values() {
                true => words.extend(
                    matches
                        .get_many::<String>(long)
                        .into_iter()
                        .flatten()
                        .map(|value| format!("--{long}={value}")),
                ),
                false => words.extend(matches.get_flag(long).then(|| format!("--{long}"))),
            }
        }
        Ok(Self(words))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
