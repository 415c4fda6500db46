//! Run ids and member names become file names, so they keep to a small alphabet.

/// An imported run has this label, with a digest of the files that it came from.
pub const IMPORTED_LABEL: &str = "imported";
const MAX_ID_BYTES: usize = 128;
const MAX_STEM_BYTES: usize = 64;
const MAX_KEY_BYTES: usize = 512;

fn is_safe(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '-' | '_' | '.')
}

/// Checks that `id` can name a folder at the top of a store.
pub fn check_run_id(id: &str) -> Result<(), String> {
    let well_formed = id.len() <= MAX_ID_BYTES
        && id.starts_with(|first: char| first.is_ascii_alphanumeric())
        && id.chars().all(is_safe);
    if !well_formed {
        return Err(format!(
            "a run id has 1 to {MAX_ID_BYTES} letters, digits, '-', '_' or '.', and starts with a letter or digit"
        ));
    }
    if id.starts_with("report.") && id.ends_with(".csv") {
        return Err("the store keeps its own report under that name; choose another run id".into());
    }
    Ok(())
}

/// Whether the collector makes up an id for this key. Any other key is the id.
pub fn is_indirect_key(key: &str) -> bool {
    key.contains(':')
}

pub fn check_run_key(key: &str) -> Result<(), String> {
    match is_indirect_key(key) {
        true if key.len() > MAX_KEY_BYTES => Err(format!("a run key has at most {MAX_KEY_BYTES} bytes")),
        true => Ok(()),
        false => check_run_id(key),
    }
}

/// Any text as a short, safe part of a file name.
pub fn stem(text: &str, fallback: &str) -> String {
    let safe: String = text
        .chars()
        .map(|character| if is_safe(character) { character } else { '-' })
        .skip_while(|character| !character.is_ascii_alphanumeric())
        .take(MAX_STEM_BYTES)
        .collect();
    match safe.trim_end_matches(['-', '.']) {
        "" => fallback.to_owned(),
        trimmed => trimmed.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_cannot_leave_the_store_or_take_its_files() {
        let long = "x".repeat(129);
        for id in ["", ".", "..", "../x", "a/b", "/a", "a\\b", "a#1", "a b", "é"] {
            assert!(check_run_id(id).is_err(), "{id:?}");
        }
        for id in [".trainmeter", "report.csv", "report.kubebench.csv", &long] {
            assert!(check_run_id(id).is_err(), "{id:?}");
        }
        assert_eq!(check_run_id("llama-3.1_8B"), Ok(()));
    }

    #[test]
    fn a_stem_is_always_a_valid_id() {
        assert_eq!(stem("../../etc/passwd", "run"), "etc-passwd");
        assert_eq!(stem("my model (v2)", "run"), "my-model--v2");
        assert_eq!(stem("模型", "run"), "run");
        assert_eq!(check_run_id(&stem(&"y".repeat(999), "run")), Ok(()));
    }
}
