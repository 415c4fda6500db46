//! All that a run has printed: to read, to search and to follow.

use super::frame::{self, Page, Refresh, field, link, refused};
use super::run::page_about;
use crate::access::{Caller, Refusal};
use crate::reader::View;
use crate::web::api::{Answer, download};
use crate::web::login::Visitor;
use crate::web::{ListForm, WebApp};
use axum::extract::{Path, Query, State};
use axum::response::Response;
use futures::TryStreamExt;
use maud::{Markup, html};
use trainmeter_analysis::shown_line;
use trainmeter_model::text::plural;
use trainmeter_model::{AttemptOutput, Status};

const LINES_IN_A_PAGE: usize = 1000;
/// The end of the output has fewer, so that a reader who scrolls back keeps them for a while.
const LAST_LINES: usize = LINES_IN_A_PAGE / 2;
const MATCHES_IN_A_PAGE: usize = 200;
const LINES_BEFORE_A_MATCH: usize = 20;
/// Of a longer line, a match shows the part around it.
const MATCH_CHARACTERS: usize = 300;

/// Such as `worker-3/2`.
fn key(about: &AttemptOutput) -> String {
    format!("{}/{}", about.member, about.attempt)
}

fn title(about: &AttemptOutput) -> String {
    let ranks = match &about.ranks[..] {
        [] => String::new(),
        [only] => format!(", rank {only}"),
        [first, .., last] => format!(", ranks {first} to {last}"),
    };
    let node = if about.node.is_empty() { String::new() } else { format!(" on {:.60}", about.node) };
    format!("{}, attempt {}{node}{ranks}", about.member, about.attempt)
}

/// A member alone means its last attempt.
fn find<'a>(attempts: &'a [AttemptOutput], asked: &str) -> Result<&'a AttemptOutput, Refusal> {
    let found =
        attempts.iter().rfind(|one| asked.is_empty() || one.member.as_str() == asked || key(one) == asked);
    found.ok_or_else(|| {
        Refusal::NotFound(if asked.is_empty() {
            "nothing has been printed".into()
        } else {
            format!("the run has no {asked}")
        })
    })
}

async fn attempts(site: &WebApp, id: &str) -> Result<Vec<AttemptOutput>, Refusal> {
    Ok(site.reader.output(id).await?.unwrap_or_default().attempts)
}

async fn text(site: &WebApp, id: &str, about: &AttemptOutput) -> Result<String, Refusal> {
    Ok(site.reader.output_text(id, about.member.as_str(), about.attempt, 0).await?.unwrap_or_default().text)
}

/// From the line `from`, or else the end.
fn lines(path: &str, about: &AttemptOutput, text: &str, from: Option<usize>, is_running: bool) -> Markup {
    let (count, member) = (text.lines().count(), key(about));
    let skip = from.map_or(count.saturating_sub(LAST_LINES), |from| from.clamp(1, count.max(1)) - 1);
    let address = |skip: usize| link(path, [("member", &*member), ("from", &(skip + 1).to_string())]);
    let (end, is_at_the_end) = (link(path, [("member", &*member)]), skip + LINES_IN_A_PAGE >= count);
    let moves = html! {
        div.moves {
            (frame::pager(skip, LINES_IN_A_PAGE, count, address))
            @if skip > 0 { a href=(address(0)) { "The start" } }
            @if !is_at_the_end { a href=(end) { (if is_running { "Follow the end" } else { "The end" }) } }
            a href=(link(&format!("{path}.log"), [("member", &*member)])) { "Download" }
        }
    };
    html! {
        @if !about.is_kept { p.hint { "Its output was not kept, because of " code { "--no-output" } "." } }
        @else if count == 0 { p.hint { "It has printed nothing" @if is_running { " so far" } "." } }
        @else {
            div #lines data-end=[is_at_the_end.then_some(&end)] data-here=(address(skip)) data-starts-at-end[from.is_none()] {
                @for (number, line) in (1..).zip(text.lines()).skip(skip).take(LINES_IN_A_PAGE) {
                    div id={ "L" (number) } data-number=(number) { (shown_line(line)) }
                }
            }
            (moves)
        }
    }
}

/// Each line that has these words, whatever their case: its number, and its text around them.
fn matches(text: &str, words: &str) -> Vec<(usize, String)> {
    let words = words.to_lowercase();
    let found = |(number, line): (usize, &str)| {
        let line = shown_line(line);
        let lower = line.to_lowercase();
        let before = lower[..lower.find(&words)?].chars().count().saturating_sub(MATCH_CHARACTERS / 2);
        let rest = String::from_iter(line.chars().skip(before));
        Some((
            number,
            format!(
                "{}{}",
                if before > 0 { "…" } else { "" },
                trainmeter_render::cut(&rest, MATCH_CHARACTERS)
            ),
        ))
    };
    (1..).zip(text.lines()).filter_map(found).collect()
}

async fn search(site: &WebApp, id: &str, path: &str, form: &ListForm) -> Result<Markup, Refusal> {
    let (skip, only) = (frame::number(form, "skip").unwrap_or(0), form.get("only"));
    let (mut outputs, mut shown, mut count, mut members) = (site.reader.outputs(id).await?, Vec::new(), 0, 0);
    while let Some((about, text)) = outputs.try_next().await? {
        if !only.is_empty() && key(&about) != only {
            continue;
        }
        let words = form.get("q").to_owned();
        let found =
            tokio::task::spawn_blocking(move || matches(&text, &words)).await.map_err(anyhow::Error::from)?;
        members += usize::from(!found.is_empty());
        let (passed, room) = (skip.saturating_sub(count), MATCHES_IN_A_PAGE - shown.len());
        count += found.len();
        shown.extend(
            found
                .into_iter()
                .skip(passed)
                .take(room)
                .map(|(number, line)| (key(&about), title(&about), number, line)),
        );
    }
    let address = |skip: usize| link(path, form.without(&["skip"]).chain([("skip", &*skip.to_string())]));
    Ok(html! {
        p { (plural(count, "line")) " found" @if members > 1 { ", in " (members) " outputs" } "." }
        @for some in shown.chunk_by(|a, b| a.0 == b.0) {
            h3 { (some[0].1) @if members > 1 { " " a.hint href=(link(path, [("q", form.get("q")), ("only", &some[0].0)])) { "only this one" } } }
            div.matches {
                @for (member, _, number, line) in some {
                    @let from = number.saturating_sub(LINES_BEFORE_A_MATCH).max(1).to_string();
                    a data-number=(number) href={ (link(path, [("member", &**member), ("from", &from)])) "#L" (number) } { (line) }
                }
            }
        }
        @if count > MATCHES_IN_A_PAGE { (frame::pager(skip, MATCHES_IN_A_PAGE, count, address)) }
    })
}

pub async fn page(
    State(site): State<WebApp>,
    Visitor(caller): Visitor,
    Path(id): Path<String>,
    Query(form): Query<ListForm>,
) -> Response {
    let (View { result, details }, attempts) =
        match async { Ok((site.view(&id, &caller).await?, attempts(&site, &id).await?)) }.await {
            Ok(found) => found,
            Err(refusal) => return refused(&site, refusal),
        };
    // The report puts first the member that failed first.
    let usual = details.outputs.first().map_or("", |(member, _)| member.as_str());
    let chosen = find(&attempts, Some(form.get("member")).filter(|asked| !asked.is_empty()).unwrap_or(usual));
    let (path, is_a_search) = (format!("/runs/{id}/output"), !form.get("q").is_empty());
    let mut in_order = Vec::from_iter(&attempts);
    in_order.sort_by_key(|one| {
        (one.member.as_str().trim_end_matches(char::is_numeric), one.member.as_str().len(), &one.member)
    });
    let controls = html! {
        h1 { "Output of " a href={ "/runs/" (id) } { (id) } }
        form.filters action=(path) autocomplete="off" { (field(&form, "q", "Search all members and attempts", "Traceback")) button { "Search" } }
    };
    let chooser = html! {
        form.filters #chooser action=(path) autocomplete="off" {
            select name="member" aria-label="Member and attempt" {
                @for one in in_order { option id={ "of-" (key(one)) } value=(key(one)) selected[chosen.as_ref().is_ok_and(|chosen| std::ptr::eq(*chosen, one))] { (title(one)) } }
            }
            button { "Show" }
        }
    };
    let content = async {
        if is_a_search {
            return search(&site, &id, &path, &form).await;
        }
        let (about, from) = (chosen?, frame::number(&form, "from"));
        Ok(lines(&path, about, &text(&site, &id, about).await?, from, result.status == Status::Running))
    };
    let content = content.await.map(|content| html! { (chooser) (content) });
    let page = page_about(&result);
    // A search reads all of the output.
    let refresh = match page.refresh {
        Refresh::Often if is_a_search => Refresh::Seldom,
        Refresh::Seldom => Refresh::Never,
        other => other,
    };
    Page { title: format!("Output of {id}"), controls, refresh, ..page }.with(&site, content)
}

/// As it was printed, with every draw of its bars.
pub async fn file(
    State(site): State<WebApp>,
    caller: Caller,
    Path(id): Path<String>,
    Query(form): Query<ListForm>,
) -> Answer {
    site.reader.check_reader(&id, &caller).await?;
    let attempts = attempts(&site, &id).await?;
    let about = find(&attempts, form.get("member"))?;
    Ok(download(
        &format!("{id}-{}.log", key(about)),
        "text/plain; charset=utf-8",
        text(&site, &id, about).await?,
    ))
}
