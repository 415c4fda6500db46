//! Lines in which a launcher says how many processes it has started, or that they have stopped.

use super::prelude::*;

/// By default, torchrun says no more than this of a restart.
const STOPS: [&str; 2] = ["failed (exitcode", " closing signal SIG"];

pub const FORMAT: Format = Format {
    name: "launcher",
    hints: &["dist_world_size=", "All distributed processes registered", STOPS[0], STOPS[1]],
    new: || Box::new(read),
};

fn read(line: &str, found: &mut Observer<'_>) {
    found.mark_if(Header, &["dist_world_size="]);
    found.mark_if(RanksFailed, &STOPS[..1]);
    found.mark_if(RanksStopping, &STOPS[1..]);
    found.amount(FactKind::WorldSize, value(after_any(line, &["dist_world_size", "Starting with"])));
}
