//! Rows and columns, for a terminal, a pull request or a spreadsheet.

use maud::{Markup, html};
use serde_json::Value;
use std::borrow::Cow;
use trainmeter_model::text;
use trainmeter_proto::text::{printable, printable_lines};

/// Each column's title and its cell.
pub type GridRow = Vec<(String, Option<String>)>;

/// Each row is its columns' titles and cells. A column with nothing in it is left out.
pub fn aligned<Row: IntoIterator<Item = (impl AsRef<str>, Option<String>)>>(
    rows: impl IntoIterator<Item = Row>,
) -> String {
    let mut columns: Vec<Vec<Cow<'_, str>>> = Vec::new();
    for row in rows {
        for (index, (title, cell)) in row.into_iter().enumerate() {
            if index == columns.len() {
                columns.push(vec![printable(title.as_ref()).into()]);
            }
            let safe = |cell: String| {
                if cell.bytes().all(|byte| matches!(byte, b' '..=b'~')) { cell } else { printable(&cell) }
            };
            columns[index]
                .push(cell.filter(|cell| !cell.is_empty()).map_or("-".into(), |cell| safe(cell).into()));
        }
    }
    columns.retain(|column| column[1..].iter().any(|cell| cell != "-"));
    let widths = Vec::from_iter(
        columns.iter().map(|column| column.iter().map(|cell| cell.chars().count()).max().unwrap_or(0)),
    );
    let (mut text, blanks) = (String::new(), " ".repeat(widths.iter().max().map_or(0, |widest| widest + 2)));
    for row in 0..columns.first().map_or(0, Vec::len) {
        for (column, width) in columns.iter().zip(&widths) {
            let cell = column.get(row).map_or("-", |cell| cell);
            text.push_str(cell);
            text.push_str(&blanks[..(width + 2).saturating_sub(cell.chars().count())]);
        }
        text.truncate(text.trim_end_matches(' ').len());
        text.push('\n');
    }
    text
}

/// Text that Markdown shows as it is.
pub fn markdown_text(text: &str) -> String {
    let escaped = |c: char| if "\\`*_[]<>|&@#~$".contains(c) { format!("\\{c}") } else { c.into() };
    printable(text).chars().map(escaped).collect()
}

/// A column with nothing in it is left out.
pub fn markdown(rows: &[GridRow]) -> String {
    let Some(first) = rows.first() else { return String::new() };
    let has_a_cell =
        |column: &usize| rows.iter().any(|row| row[*column].1.as_ref().is_some_and(|cell| !cell.is_empty()));
    let columns = Vec::from_iter((0..first.len()).filter(has_a_cell));
    let line = |cell: &dyn Fn(usize) -> String| {
        format!("| {} |\n", Vec::from_iter(columns.iter().copied().map(cell)).join(" | "))
    };
    let head = [line(&|column| markdown_text(&first[column].0)), line(&|_| "---".into())];
    let body = rows.iter().map(|row| line(&|column| markdown_text(row[column].1.as_deref().unwrap_or(""))));
    head.into_iter().chain(body).collect()
}

/// A column with nothing in it is left out. `link` gives a cell's address, from its row, its title and its text.
pub fn html(rows: &[GridRow], link: impl Fn(usize, &str, &str) -> Option<String>) -> Markup {
    let has_a_cell =
        |column: &usize| rows.iter().any(|row| row[*column].1.as_ref().is_some_and(|cell| !cell.is_empty()));
    let columns = Vec::from_iter((0..rows.first().map_or(0, Vec::len)).filter(has_a_cell));
    html! {
        div.wide { table.grid {
            tr { @for &column in &columns { th { (rows[0][column].0) } } }
            @for (index, row) in rows.iter().enumerate() {
                tr {
                    @for (title, cell) in columns.iter().map(|&column| &row[column]) {
                        @let text = cell.as_deref().filter(|text| !text.is_empty()).unwrap_or("–");
                        td.prose[text.len() > 48] { @if let Some(href) = cell.as_ref().and_then(|_| link(index, title, text)) { a href=(href) { (text) } } @else { (text) } }
                    }
                }
            }
        } }
    }
}

/// A spreadsheet runs text that starts like a formula, quoted or not; an apostrophe stops it.
pub fn csv_cell(value: Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text)
            if text.starts_with(['\t', '\r', '\n'])
                || printable_lines(&text).trim_start().starts_with(['=', '+', '-', '@']) =>
        {
            format!("'{}", printable_lines(&text))
        }
        Value::String(text) => printable_lines(&text),
        other => text::escape_unprintable(other.to_string()),
    }
}

pub fn csv(titles: &[String], rows: impl Iterator<Item = Vec<Value>>) -> String {
    let (mut writer, head) =
        (csv::Writer::from_writer(Vec::new()), titles.iter().map(|title| title.as_str().into()).collect());
    // Writing to memory cannot fail.
    let _ = [head]
        .into_iter()
        .chain(rows)
        .try_for_each(|row: Vec<Value>| writer.write_record(row.into_iter().map(csv_cell)));
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn text_cannot_become_a_formula_and_numbers_stay_numbers() {
        let shown =
            [json!("=1+1"), json!(" @x"), json!("\tx"), json!("-2"), json!(-2), json!("a=b")].map(csv_cell);
        assert_eq!(shown, ["'=1+1", "' @x", "'\tx", "'-2", "-2", "a=b"]);
    }
}
