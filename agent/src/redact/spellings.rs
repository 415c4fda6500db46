//! The ways in which a job may write a secret: as it is, in a quoted string, or in a URL.

use url::form_urlencoded::byte_serialize;

fn with_escapes(text: &str, needs_one: impl Fn(char) -> bool, escape: impl Fn(char) -> String) -> String {
    text.chars().map(|c| if needs_one(c) { escape(c) } else { c.into() }).collect()
}

fn as_utf16(character: char) -> String {
    character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
}

fn as_bytes(character: char) -> String {
    character.to_string().bytes().map(|byte| format!("\\x{byte:02x}")).collect()
}

/// Most secrets have only one, so these are then all the same.
pub fn of(secret: &str) -> [String; 10] {
    let escaped = secret.replace('\\', "\\\\");
    let (in_json, in_python) = (escaped.replace('"', "\\\""), escaped.replace('\'', "\\'"));
    let in_a_query = String::from_iter(byte_serialize(secret.as_bytes()));
    let in_a_path = in_a_query.replace('+', "%20").replace("%7E", "~").replace('*', "%2A");
    [
        secret.into(),
        // As Python's JSON, Go's JSON and Python's bytes have it.
        with_escapes(&in_json, |c| !c.is_ascii(), as_utf16),
        with_escapes(&in_json, |c| "&<>".contains(c), as_utf16),
        with_escapes(&escaped, |c| !c.is_ascii(), as_bytes),
        in_json,
        in_python,
        in_a_path.replace("%20", "+"),
        in_a_path.replace("%2F", "/"),
        in_a_path,
        in_a_query,
    ]
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_secret_is_known_as_libraries_write_it() {
        let known = super::of("ä😀 a&b/~");
        for written in [
            r"\u00e4\ud83d\ude00 a&b/~",
            r"ä😀 a\u0026b/~",
            r"\xc3\xa4\xf0\x9f\x98\x80 a&b/~",
            "%C3%A4%F0%9F%98%80%20a%26b/~",
            "%C3%A4%F0%9F%98%80+a%26b%2F~",
        ] {
            assert!(known.contains(&written.into()), "{written}");
        }
    }
}
