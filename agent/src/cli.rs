//! What the two binaries' command lines have in common.

use crate::user;
use clap::{ArgMatches, Parser};
use std::env;
use std::process::ExitCode;

/// Parses the command line or exits with 2. A variable that is set but empty,
/// as templates leave them, counts as unset.
pub fn parse<T: Parser>(command: clap::Command) -> (T, ArgMatches) {
    let mut command = command.mut_subcommands(|subcommand| {
        subcommand.mut_args(|arg| match arg.get_env().and_then(env::var_os) {
            Some(value) if value.is_empty() => arg.env(None),
            _ => arg.hide_env_values(true),
        })
    });
    let matches = command.get_matches_mut();
    let parsed = T::from_arg_matches(&matches).unwrap_or_else(|error| error.format(&mut command).exit());
    drop(command);
    crate::heap::trim();
    (parsed, matches)
}

pub fn exit(outcome: anyhow::Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            user::say(&format!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// A duration such as `500ms` or `2m`; a bare number is seconds.
pub fn duration(text: &str) -> Result<std::time::Duration, String> {
    let parsed = match text.parse() {
        Ok(seconds) => std::time::Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    let year_s = 365 * 24 * 3600;
    parsed
        .filter(|duration| !duration.is_zero() && duration.as_secs() <= year_s)
        .ok_or_else(|| "expected a duration above zero, such as 500ms, 10s or 2m".into())
}

/// Exits with 2, as for any other wrong usage.
pub fn refuse(message: &str) -> ! {
    clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, format!("{message}\n")).exit()
}
