//! A comparison for a terminal, a pull request or a CI system.

use crate::grid::markdown_text as plain;
use std::collections::BTreeSet;
use trainmeter_analysis::compare::{Check, Comparison, Difference, Verdict};
use trainmeter_model::text::tidy;
use trainmeter_proto::text::printable;

const MOST_IDS: usize = 3;

pub fn text(comparison: &Comparison) -> String {
    let mut lines =
        vec![format!("{}: {}", comparison.verdict.to_string().to_uppercase(), subject(comparison))];
    lines.extend(
        comparison
            .checks
            .iter()
            .map(|check| format!("  {:<12}  {}: {}", verdict_word(check), check.name, check.message)),
    );
    for difference in &comparison.differences {
        let [before, after] = sides(difference);
        lines.push(format!("  {:<12}  {}: {before} -> {after}", "differs", difference.what));
    }
    lines.extend(comparison.notes.iter().map(|note| format!("  {:<12}  {note}", "note")));
    lines.iter().map(|line| printable(line) + "\n").collect()
}

pub fn markdown(comparison: &Comparison) -> String {
    let row = |cells: [&str; 3]| format!("| {} |\n", cells.map(plain).join(" | "));
    let mut text = format!(
        "**{}**: {}\n\n| Check | Verdict | Detail |\n|---|---|---|\n",
        comparison.verdict.to_string().to_uppercase(),
        plain(&subject(comparison))
    );
    text.extend(
        comparison.checks.iter().map(|check| row([&check.name, &verdict_word(check), &check.message])),
    );
    if !comparison.differences.is_empty() {
        text += "\n| What differs | Baseline | Candidate |\n|---|---|---|\n";
    }
    for difference in &comparison.differences {
        let [before, after] = sides(difference);
        text += &row([&difference.what, &before, &after]);
    }
    text.extend(comparison.notes.iter().map(|note| format!("\nNote: {}.\n", plain(note))));
    text
}

/// An inconclusive check is an error and not a skip, which CI systems show as green.
pub fn junit(comparison: &Comparison) -> String {
    let judged = Vec::from_iter(comparison.checks.iter().filter(|check| check.verdict.is_some()));
    let count = |verdict| judged.iter().filter(|check| check.verdict == Some(verdict)).count();
    let suite = maud::html! {
        testsuites {
            testsuite name="trainmeter compare" tests=(judged.len()) failures=(count(Verdict::Regression)) errors=(count(Verdict::Inconclusive)) {
                @for check in &judged {
                    testcase classname="trainmeter" name=(printable(&check.name)) {
                        @match check.verdict {
                            Some(Verdict::Regression) => { failure type="regression" message=(printable(&check.message)) {} }
                            Some(Verdict::Inconclusive) => { error type="inconclusive" message=(printable(&check.message)) {} }
                            _ => {}
                        }
                    }
                }
                system-out { (text(comparison)) }
            }
        }
    };
    format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n{}\n", suite.into_string())
}

pub fn verdict_word(check: &Check) -> String {
    check.verdict.map_or(String::new(), |verdict| verdict.to_string())
}

/// The baseline's values and the candidate's. Of two long commands, only the words that differ.
pub fn sides(difference: &Difference) -> [String; 2] {
    let words = |values: &'_ BTreeSet<String>| {
        Vec::from_iter(values.iter().flat_map(|value| value.split(' ')).map(str::to_owned))
    };
    let told = |own: &BTreeSet<String>, other: &BTreeSet<String>| {
        let (all, theirs) = (words(own), words(other));
        let is_new = |index: usize| all.get(index).is_some_and(|word| !theirs.contains(word));
        // A value comes with its flag.
        let new = Vec::from_iter(
            (0..all.len())
                .filter(|&index| {
                    is_new(index)
                        || (all[index].starts_with('-')
                            && is_new(index + 1)
                            && !all[index + 1].starts_with('-'))
                })
                .map(|index| &*all[index]),
        );
        match own.len() {
            0 => "none".into(),
            _ if difference.what == "command" && all.len() > 8 && !new.is_empty() => {
                format!("… {} …", new.join(" "))
            }
            _ => Vec::from_iter(own.iter().map(String::as_str)).join(", "),
        }
    };
    [told(&difference.baseline, &difference.candidate), told(&difference.candidate, &difference.baseline)]
}

pub fn subject(comparison: &Comparison) -> String {
    let named = |ids: &[String]| {
        if ids.len() > MOST_IDS { format!("{} runs", ids.len()) } else { ids.join(", ") }
    };
    match comparison.baseline.is_empty() {
        true if comparison.candidate.is_empty() => "no run to judge".into(),
        true => named(&comparison.candidate),
        false => format!(
            "{} against {}, with a tolerance of {}%",
            named(&comparison.candidate),
            named(&comparison.baseline),
            tidy(100.0 * comparison.tolerance)
        ),
    }
}
