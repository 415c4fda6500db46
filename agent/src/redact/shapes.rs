//! Finds secrets in a job's text by how they look, or by the name in front of them.

use super::names::{is_secret_name, is_surely_secret};
use regex::bytes::Regex;
use std::ops::Range;
use std::sync::LazyLock;

fn pattern(text: &str) -> Regex {
    Regex::new(&format!("(?-u){text}")).expect("a valid pattern")
}

const KEY_PREFIXES: &str = "hf_|gh[pousr]_|github_pat_|glpat-|sk-|nvapi-|wandb_v1_|xox[abprs]-|AIza";

/// Well-known keys, and JSON web tokens.
static KEY: LazyLock<Regex> = LazyLock::new(|| pattern(&format!(r"(?:{KEY_PREFIXES}|A[KS]IA|eyJ)[\w.-]*")));
/// What comes before a secret, and in a group the secret.
static CARRIER: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r#"://[^/\s:@]*:([^\s@"']+(?:@[^\s@/"',]+)*)@|://([\w-]{20,})@|://[^/\s:@]*:([^\s@/\d][^\s@/]*)\z"#,
        r"|Bearer ([\w.~+/=-]{12,}|[\w.~+/=-]+\z)|wandb login (?:--\w+ )*([\w-]{20,}|\w+\z)|hooks\.slack\.com/services/([\w/]+)",
        r"|curl [^\n]*?(?:-u|--user) [^\s:]+:(\S+)|(?:docker|podman) login [^\n]*?-p (\S+)|mysql [^\n]*?-p([^\s-]\S{3,})",
    ))
});
/// The end of a name that may be a secret's, and what separates it from its value.
static NAME_END: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r"(?i:key|token|secret|pass|pwd|auth|cred|cookie|sig|jwt|webhook|connection_?string)[\w.-]*",
        r#"(?:\x1b\[[\d;]*m)*(?:\\?["']?(?: *[=:] *|, *)| \.{3,} | +(?:\||\xe2\x94\x82) +| +)(?:\x1b\[[\d;]*m)*(?:\\?["'])?(?:Bearer |Basic |[Tt]oken )?"#,
    ))
});

/// Too long and too mixed to be a word or a number.
pub fn looks_random(value: &[u8]) -> bool {
    let is_mixed = |run: &[u8]| run.iter().any(u8::is_ascii_digit) && run.iter().any(u8::is_ascii_alphabetic);
    value.split(|byte| !byte.is_ascii_alphanumeric()).any(|run| run.len() >= 16 && is_mixed(run))
}

/// A number, a truth value or a placeholder.
pub fn is_plain(value: &[u8]) -> bool {
    let text = String::from_utf8_lossy(value).to_lowercase();
    text.starts_with(['<', '[', '{', '*'])
        || text.starts_with("${")
        || text.trim_end_matches(['.', '%']).parse::<f64>().is_ok()
        || ["", "true", "false", "none", "null", "default", "enabled", "disabled"].contains(&text.as_str())
}

fn is_name_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_.-".contains(byte)
}

/// Whether a word starts here, perhaps after a colour or an escaped line break.
fn starts_a_word(before: &[u8]) -> bool {
    match before {
        [.., b'\\', b'n' | b't'] | [.., b'0'..=b'9' | b'[', b'm'] => true,
        [.., last] => !last.is_ascii_alphanumeric(),
        [] => true,
    }
}

/// With `may_go_on`, the text's last word may be the start of a longer one.
pub fn find(text: &[u8], may_go_on: bool, found: &mut Vec<Range<usize>>) {
    let is_open = |end: usize| may_go_on && end == text.len();
    let mut from = 0;
    while let Some(key) = KEY.find_at(text, from) {
        let (bytes, starts) = (key.as_bytes(), starts_a_word(&text[..key.start()]));
        let longest_run =
            || bytes.split(|byte| !byte.is_ascii_alphanumeric()).map(<[u8]>::len).max().unwrap_or(0);
        let is_whole = || {
            longest_run() >= 20 || (bytes.len() >= 24 && (looks_random(bytes) || !bytes.starts_with(b"hf_")))
        };
        if starts && (is_open(key.end()) || is_whole()) {
            found.push(key.range());
        }
        // A word that only contains a prefix may be followed by a key, as in `task-hf_…`.
        from = if starts {
            key.end()
        } else {
            key.start() + bytes.iter().take_while(|byte| byte.is_ascii_alphanumeric()).count()
        };
    }
    for groups in CARRIER.captures_iter(text) {
        let secret = groups.iter().skip(1).flatten().next().map(|secret| secret.range());
        found.extend(secret.filter(|secret| secret.end < text.len() || may_go_on || secret.len() >= 12));
    }
    for name_end in NAME_END.find_iter(text) {
        let value = value_at(text, name_end.end());
        // Nearly always it is a count of tokens.
        if text[value.clone()].iter().all(|byte| byte.is_ascii_digit() || b".+-eE".contains(byte)) {
            continue;
        }
        let start = name_end.start()
            - text[..name_end.start()].iter().rev().take(128).take_while(|byte| is_name_byte(byte)).count();
        let length = text[start..].iter().take_while(|byte| is_name_byte(byte)).count();
        let (name, separator) = text[start..name_end.end()].split_at(length);
        if is_secret(&String::from_utf8_lossy(name), separator, &text[value.clone()], is_open(value.end)) {
            found.push(value);
        }
    }
}

fn value_at(text: &[u8], start: usize) -> Range<usize> {
    let quote = text[..start].last().copied().filter(|byte| b"\"'".contains(byte));
    let goes_on = |byte: &&u8| match quote {
        Some(quote) => ![quote, b'\\', b'\n', b'\r'].contains(byte),
        None => byte.is_ascii_graphic() && !b"\"'\\,;&)}]".contains(byte),
    };
    start..start + text[start..].iter().take(4096).take_while(goes_on).count()
}

fn is_secret(name: &str, separator: &[u8], value: &[u8], is_open: bool) -> bool {
    let (is_flag, is_variable) =
        (name.starts_with('-'), name.contains('_') && !name.contains(char::is_lowercase));
    // The last two are the lines of a table.
    let is_assigned = separator.iter().any(|byte| b"=:.|\xe2".contains(byte));
    let is_path =
        value.starts_with(b"/") && !value.contains(&b'+') && !name.to_lowercase().contains("secret");
    if !(is_assigned || is_flag)
        || value.starts_with(b"--")
        || is_path
        || is_plain(value)
        || !is_secret_name(name)
    {
        return false;
    }
    let is_sure = is_surely_secret(name) || is_variable || (is_flag && value.len() >= 8);
    is_sure || looks_random(value) || (is_open && value.iter().all(u8::is_ascii_alphanumeric))
}
