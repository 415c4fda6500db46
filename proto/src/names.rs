//! Run ids and member names become file names, so they keep to a small alphabet.

/// An imported run has this label, with a digest of the files that it came from.
pub const IMPORTED_LABEL: &str = "imported";
/// An attachment of this name makes its run the baseline of `gate`.
pub const ACCEPTANCE_FILE: &str = "trainmeter-baseline.json";
/// One of this name changes its run, as `edit` does.
pub const EDIT_FILE: &str = "trainmeter-edit.json";
const MAX_ID_BYTES: usize = 128;
const MAX_STEM_BYTES: usize = 64;
const MAX_KEY_BYTES: usize = 512;
/// File systems allow 255 and S3 1,024, of which a store needs some for itself.
const MAX_FILE_NAME_BYTES: usize = 240;
const MAX_PATH_BYTES: usize = 640;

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

/// The two in an id of the form `<stem>-<YYYYMMDDHHMM>-<4 characters>`.
pub fn stem_and_minute(id: &str) -> Option<(&str, &str)> {
    let (stem, minute) = id.rsplit_once('-').filter(|(_, suffix)| suffix.len() == 4)?.0.rsplit_once('-')?;
    (minute.len() == 12 && minute.bytes().all(|byte| byte.is_ascii_digit())).then_some((stem, minute))
}

/// Whether it has the random end of an id that we made, and so cannot have been meant for another run.
pub fn is_ending_of(part: &str, id: &str) -> bool {
    stem_and_minute(id).is_some() && part.len() >= 4 && id.ends_with(part)
}

/// A part does not split a number that somebody chose, since `pr-12` is another run than `pr-123`.
pub fn is_part_of(part: &str, id: &str) -> bool {
    let chosen = stem_and_minute(id).map_or(id, |(stem, _)| stem).as_bytes();
    let splits_at =
        |at: usize| at > 0 && chosen.get(at - 1..=at).is_some_and(|pair| pair.iter().all(u8::is_ascii_digit));
    id.match_indices(part).any(|(at, _)| !splits_at(at) && !splits_at(at + part.len()))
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

/// A job's own path for a file, as every store can hold it. Nearly all stay as they are.
/// Any other gets a checksum, so that two never become one.
pub fn storable_path(path: &str) -> String {
    let is_storable = |name: &str| {
        // A directory store uses `name#1` for a file that is being written, and NFS uses `.nfs…`.
        let is_reserved =
            name.rsplit_once('#').is_some_and(|(_, end)| end.chars().all(|c| c.is_ascii_digit()))
                || name.starts_with(".nfs");
        !["", ".", ".."].contains(&name)
            && name.len() <= MAX_FILE_NAME_BYTES
            && !name.contains(crate::text::is_unprintable)
            && !is_reserved
    };
    let renamed = |name: &str| {
        let plain = name.replace(|c| crate::text::is_unprintable(c) || c == '#' || c == '/', "_");
        let start = plain.ceil_char_boundary(plain.len().saturating_sub(MAX_STEM_BYTES));
        format!("{:08x}-{}", crc32fast::hash(name.as_bytes()), &plain[start..])
    };
    let storable =
        path.split('/').map(|name| if is_storable(name) { name.to_owned() } else { renamed(name) });
    Some(Vec::from_iter(storable).join("/"))
        .filter(|path| path.len() <= MAX_PATH_BYTES)
        .unwrap_or_else(|| renamed(path))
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
    fn a_path_stays_as_it_is_unless_no_store_could_hold_it() {
        for path in ["训练.txt", "a b/c%20d.txt", ".hidden", "run#1.txt", &"x".repeat(240)] {
            assert_eq!(storable_path(path), path);
        }
        let odd =
            ["../x", "a\nb", "a\tb", "x#1", "x#2", &"y".repeat(250), &"y".repeat(251), &"d/".repeat(999)];
        let stored = std::collections::BTreeSet::from_iter(odd.map(storable_path));
        assert_eq!(stored.len(), odd.len());
        assert!(stored.iter().all(|path| storable_path(path) == *path && !odd.contains(&path.as_str())));
    }

    #[test]
    fn a_stem_is_always_a_valid_id() {
        assert_eq!(stem("../../etc/passwd", "run"), "etc-passwd");
        assert_eq!(stem("my model (v2)", "run"), "my-model--v2");
        assert_eq!(stem("模型", "run"), "run");
        assert_eq!(check_run_id(&stem(&"y".repeat(999), "run")), Ok(()));
    }
}
