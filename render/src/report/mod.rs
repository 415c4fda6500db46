//! A run as one HTML page that needs no network, and reads without its script too.

mod charted;
mod heat;
mod ranks;
mod sections;

use crate::charts::of_run::RunCharts;
use crate::charts::{self, SCRIPT};
use crate::cut;
use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use sha2::{Digest, Sha256};
use trainmeter_model::Details;
use trainmeter_model::RunResult;

const STYLE: &str = include_str!("style.css");

/// `policy` says what the page may load or run, so that not even a slip in escaping could.
pub fn page(title: &str, policy: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content={ "default-src 'none'; style-src 'unsafe-inline'; img-src data:" (policy) };
                link rel="icon" href="data:,";
                title { (title) " · trainmeter" }
                style { (PreEscaped(STYLE)) }
            }
            body { (body) }
        }
    };
    trainmeter_proto::text::printable_lines(&page.into_string())
}

/// `output_page` is the address at which all of the output can be read, if there is one.
pub fn body(result: &RunResult, details: &Details, output_page: Option<&str>) -> Markup {
    let run = RunCharts { result, details };
    let timeline = [run.timeline()];
    let charted = html! {
        (charted::throughput(&run, &timeline[0]))
        (charted::metrics(&run, &timeline[0]))
        (ranks::times(&run, &timeline[0]))
        (charted::gpus(&run, &timeline[0]))
        (charted::hosts(&run, &timeline[0]))
    };
    html! {
        (sections::verdict(result, details, output_page))
        (sections::findings(&run))
        (ranks::stacks(result, details))
        (charts::group(&timeline, run.pickers(), charted))
        (sections::goodput(result))
        (sections::environment(result, details))
        (sections::output(result, details, output_page))
    }
}

pub fn render(result: &RunResult, details: &Details) -> String {
    let policy = format!("; script-src 'sha256-{}'", BASE64_STANDARD.encode(Sha256::digest(SCRIPT)));
    page(
        &result.id,
        &policy,
        html! { main { (body(result, details, None)) } script { (PreEscaped(SCRIPT)) } },
    )
}

/// Says how many of `all` things are not among those shown, and where they are.
fn left_out(all: usize, shown: usize, place: &str) -> Markup {
    html! { @if all > shown { p.hint { (all - shown) " more are in " code { (place) } "." } } }
}

/// How many of the texts fit in so many bytes of a page, at most. A quote takes six.
fn fitting(texts: impl Iterator<Item = String>, mut room_bytes: usize) -> usize {
    const ROW_BYTES: usize = 40;
    let sizes = texts.map(|text| ROW_BYTES + text.len() + 5 * text.matches(['"', '&', '<', '>']).count());
    sizes.map_while(|size| room_bytes.checked_sub(size).inspect(|rest| room_bytes = *rest)).count()
}
