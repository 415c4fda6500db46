//! Reads JSON objects as training scripts write them.

use serde_json::{Map, Value};
use std::borrow::Cow;

/// Allows a byte order mark, and the bare `NaN` and `Infinity` that Python
/// writes, which become strings.
pub fn object(bytes: &[u8]) -> Result<Map<String, Value>, String> {
    let text = String::from_utf8_lossy(bytes);
    let text = text.trim_start_matches('\u{feff}');
    match serde_json::from_str(&quote_non_finite(text)) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err("it is not a JSON object".into()),
        Err(error) => Err(format!("it is not JSON ({error})")),
    }
}

/// A number, quoted or not.
pub fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

fn quote_non_finite(text: &str) -> Cow<'_, str> {
    const WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
    if !WORDS.iter().any(|word| text.contains(word)) {
        return text.into();
    }
    let (mut quoted, mut rest) = (String::new(), text);
    let (mut in_string, mut escaped) = (false, false);
    while let Some(character) = rest.chars().next() {
        if let Some(word) = WORDS.iter().find(|&word| !in_string && rest.starts_with(word)) {
            quoted.extend(["\"", word, "\""]);
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= character == '"' && !escaped;
        escaped = character == '\\' && !escaped;
        quoted.push(character);
        rest = &rest[character.len_utf8()..];
    }
    quoted.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_python_writes() {
        let read =
            object("\u{feff}{\"a\": NaN, \"b\": -Infinity, \"c\": \"\\\"NaN\"}\r\n".as_bytes()).unwrap();
        assert!(number(&read["a"]).unwrap().is_nan());
        assert_eq!(number(&read["b"]), Some(f64::NEG_INFINITY));
        assert_eq!(read["c"], "\"NaN");
    }
}
