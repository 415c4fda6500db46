//! Some events of a run as a message that Slack takes, and the many chat services that follow it.

use crate::cut;
use serde_json::{Value, json};
use trainmeter_analysis::events::Event;
use trainmeter_model::RunResult;
use trainmeter_proto::text::printable;

const MOST_CAUSES: usize = 5;

/// So that a job's words cannot make a link of their own or call the whole channel.
fn plain(text: &str, longest: usize) -> String {
    cut(&printable(text), longest).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

pub fn text(text: &str) -> Value {
    json!({"text": text, "unfurl_links": false})
}

/// `place` is the address of the run's page, or else where its files are.
pub fn message(result: &RunResult, events: &[Event], place: &str) -> Value {
    let mut what = Vec::from_iter(events.iter().map(|event| event.what));
    what.dedup();
    let owner = result.provenance.user.as_ref().or(result.namespace.as_ref());
    let owner = owner.map_or(String::new(), |owner| format!(", of {}", plain(owner, 60)));
    let mut lines =
        vec![format!("*{}* ({}{owner}) {}", plain(&result.name, 100), result.id, what.join(" and "))];
    let mut causes = Vec::from_iter(events.iter().map(|event| format!("• {}", plain(&event.cause, 500))));
    causes.dedup();
    let more = causes.len().saturating_sub(MOST_CAUSES);
    lines
        .extend(causes.into_iter().take(MOST_CAUSES).chain((more > 0).then(|| format!("• and {more} more"))));
    lines.push(if place.starts_with("http") {
        format!("<{}>", plain(place, 2000))
    } else {
        plain(place, 2000)
    });
    text(&lines.join("\n"))
}
