//! Takes secrets out of the command and the environment before they are recorded.
//!
//! A value is secret by its name, by its shape, or by being the value of a
//! secret variable. Names are judged word by word, since in this field
//! `--max-tokens` and `--tokenizer` are ordinary settings.

use regex::{Captures, Regex};
use std::collections::BTreeMap;
use std::sync::LazyLock;

const REDACTED: &str = "[redacted]";
/// Shorter values, such as `1`, would match all over.
const SHORTEST_ECHO_BYTES: usize = 8;
const LONGEST_VALUE_BYTES: usize = 16 << 10;
/// For the command and for the environment, so that the record fits a batch.
const BUDGET_BYTES: usize = 512 << 10;

/// Anywhere in a name, once its separators are gone.
const SECRET_PARTS: &str =
    "secret passw passphrase apikey accesskey accountkey privatekey webhook connectionstring";
/// As a name's last word.
const SECRET_WORDS: &str =
    "auth authorization bearer cookie credential credentials creds dsn jwt pass pat pw sas sig signature";
/// Before "key" or "token", these make it a secret, whatever follows.
const ISSUERS: &str = "access api auth bearer client gh github gitlab hf hub license refresh session wandb";
/// Before "key" or "token", these make it a field of a data set or a unit of text.
const DATA_WORDS: &str = "answer audio bos cache cls end eod eos group image input json label mask max metric min mon output pad per prompt question response reward sep sort start target text unk video";
/// As a name's last word, these make its value a place where a secret is kept.
const PLACES: &str = "dir file path";

fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

/// `NAME=value`, `"name": "value"` and `--name value`, anywhere in a text.
static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
    let name =
        r#"(?:(--?[A-Za-z][0-9A-Za-z_.-]*)(?:[ \t]|\\\n)+|([A-Za-z][0-9A-Za-z_.-]*)\\?["']?(?: *= *|: *))"#;
    Regex::new(name).expect("a valid pattern")
});
static VALUE: LazyLock<Regex> = LazyLock::new(|| {
    let value = r#"^(?:"(?:[^"\\]|\\.)*"|\\"[^"]*"|'[^']*'|(?:Bearer |Basic |[Tt]oken )?[^ \t\n"';&]+)"#;
    Regex::new(value).expect("a valid pattern")
});
/// A URL's user and password, and the prefixes of well-known keys.
static SHAPE: LazyLock<Regex> = LazyLock::new(|| {
    let shapes = concat!(
        r"(://)(?:[^/ \t\n]+|[^/: \t\n]*:[^0-9@ \t\n][^@ \t\n]*)(@)|(wandb login )[^;&|\n]+",
        r"|( (?:-u|--user) )[^ :/]+:[^ ]+|^[0-9A-Za-z_.-]+:[^@/ \n]+(@[0-9A-Za-z.-]+:[0-9]{2,5}/?)$|(?s:-----BEGIN [A-Z ]*PRIVATE KEY.*)",
        r"|(?-u:\b)(?:hf_[0-9A-Za-z]{20}|gh[pousr]_[0-9A-Za-z]{20}|github_pat_|glpat-|sk-[0-9A-Za-z_-]{20}",
        r"|nvapi-|wandb_v1_|xox[abprs]-|A[KS]IA[0-9A-Z]{16}|AIza[0-9A-Za-z_-]{20}|eyJ[0-9A-Za-z_-]{8,}\.)[0-9A-Za-z_.-]*",
    );
    Regex::new(shapes).expect("a valid pattern")
});

pub fn is_secret_name(name: &str) -> bool {
    let mut spaced = String::new();
    for (previous, character) in " ".chars().chain(name.chars()).zip(name.chars()) {
        if previous.is_lowercase() && character.is_uppercase() {
            spaced.push(' ');
        }
        spaced.push(character.to_ascii_lowercase());
    }
    let words = spaced.split(|character: char| !character.is_ascii_alphabetic());
    let words: Vec<&str> = words.filter(|word| !word.is_empty()).collect();
    let (joined, last) = (words.concat(), words.last().copied().unwrap_or(""));
    let before_last = words.len().checked_sub(2).map(|index| words[index]);
    let is_issued = |pair: &[&str]| is_in(ISSUERS, pair[0]) && is_in("key keys token tokens", pair[1]);
    // What qualifies it may be the word before, or be glued on, as in WANDBKEY.
    let qualifier = ["key", "token"].iter().find_map(|end| last.strip_suffix(end));
    let qualifier = qualifier.map(|glued| if glued.is_empty() { before_last.unwrap_or("") } else { glued });
    let is_secret = SECRET_PARTS.split(' ').any(|part| joined.contains(part))
        || is_in(SECRET_WORDS, last)
        || words.windows(2).any(is_issued)
        || qualifier.is_some_and(|word| !is_in(DATA_WORDS, word))
        || (last.ends_with("pass") && last != "bypass")
        // Alone it is the working directory.
        || (last == "pwd" && before_last.is_some());
    is_secret && !is_in(PLACES, last)
}

/// The value to store under this name.
pub fn by_name(name: &str, value: &str, known_secrets: &[&String]) -> String {
    if is_secret_name(name) && !value.is_empty() { REDACTED.to_owned() } else { scrub(value, known_secrets) }
}

/// A value less what belongs to the list or the mapping around it.
fn own_part(value: &str) -> &str {
    if value.starts_with(['"', '\'', '\\']) {
        return value;
    }
    let value = value.split_once(",--").map_or(value, |(own, _)| own);
    value.trim_end_matches(if value.contains(['{', '[']) { &[','][..] } else { &[',', '}', ']'] })
}

fn scrub(text: &str, known_secrets: &[&String]) -> String {
    let mut text = text.to_owned();
    for secret in known_secrets {
        text = text.replace(*secret, REDACTED);
    }
    let text = SHAPE.replace_all(&text, |found: &Captures<'_>| {
        let part = |index| found.get(index).map_or("", |part| part.as_str());
        format!("{}{}{}{REDACTED}{}{}", part(1), part(3), part(4), part(2), part(5))
    });
    let (mut scrubbed, mut copied_to) = (String::new(), 0);
    for found in ASSIGNMENT.captures_iter(&text) {
        let (whole, [name]) = (found.get_match(), found.extract().1);
        let rest = &text[whole.end()..];
        if whole.start() >= copied_to
            && is_secret_name(name)
            && !rest.starts_with("--")
            && let Some(value) = VALUE.find(rest)
        {
            scrubbed.extend([&text[copied_to..whole.end()], REDACTED]);
            copied_to = whole.end() + own_part(value.as_str()).len();
        }
    }
    scrubbed + &text[copied_to..]
}

/// Cuts a text down to what is left of `budget`.
fn fit(mut text: String, budget: &mut usize) -> String {
    let allowed = LONGEST_VALUE_BYTES.min(*budget);
    if text.len() > allowed {
        text.truncate(text.floor_char_boundary(allowed));
        text.push('…');
    }
    *budget = budget.saturating_sub(text.len() + 4);
    text
}

pub fn redact(
    command: &[String],
    environment: &BTreeMap<String, String>,
) -> (Vec<String>, BTreeMap<String, String>) {
    let is_secret_flag =
        |word: &String| word.starts_with('-') && !word.contains(['=', ' ']) && is_secret_name(word);
    let follows_secret_flag =
        |index: usize| index > 0 && is_secret_flag(&command[index - 1]) && !command[index].starts_with("--");
    let follows = |index: usize, is_it: fn(&str) -> bool| index > 0 && is_it(&command[index - 1]);
    let is_shell_flag = |word: &str| word.starts_with('-') && word.len() <= 6 && word.ends_with('c');
    let secret_variables = environment.iter().filter(|(name, _)| is_secret_name(name));
    let secret_arguments = (0..command.len()).filter(|&index| follows_secret_flag(index));
    let mut known: Vec<&String> = secret_variables.map(|(_, value)| value).collect();
    known.extend(secret_arguments.map(|index| &command[index]));
    known.retain(|value| value.len() >= SHORTEST_ECHO_BYTES && !value.starts_with('/'));
    known.sort_by_key(|value| std::cmp::Reverse(value.len()));

    let mut budget = BUDGET_BYTES;
    let words = command.iter().enumerate().map_while(|(index, word)| {
        let word = match word.split_once('=') {
            _ if follows_secret_flag(index) => REDACTED.to_owned(),
            _ if follows(index, |flag| flag == "-u" || flag == "--user")
                && word.contains(':')
                && !word.contains('/') =>
            {
                REDACTED.to_owned()
            }
            _ if follows(index, is_shell_flag) => scrub(word, &known),
            // As a whole argument, the value may hold spaces and quotes.
            Some((name, _)) if !name.contains([' ', '/', '{']) && is_secret_name(name) => {
                format!("{name}={REDACTED}")
            }
            _ => scrub(word, &known),
        };
        (budget > 0).then(|| fit(word, &mut budget))
    });
    let words = words.collect();

    let mut budget = BUDGET_BYTES;
    let variables = environment.iter().map_while(|(name, value)| {
        let value = by_name(name, value, &known);
        (budget > 0).then(|| (fit(name.clone(), &mut budget), fit(value, &mut budget)))
    });
    (words, variables.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command(words: &[&str]) -> String {
        let words: Vec<String> = words.iter().map(|&word| word.into()).collect();
        let environment = [("WANDB_API_KEY".into(), "0a1b2c3d4e".into())].into();
        redact(&words, &environment).0.join(" ").replace(REDACTED, "*")
    }

    #[test]
    fn secrets_leave_the_command() {
        assert_eq!(command(&["--hf-token", "abc", "--lr", "1"]), "--hf-token * --lr 1");
        assert_eq!(command(&["--password=a b", "db.apiKey=x"]), "--password=* db.apiKey=*");
        assert_eq!(command(&["--note", "0a1b2c3d4e"]), "--note *");
        assert_eq!(command(&["https://me:p@ss@host/x?a=1&sig=zz&b=2"]), "https://*@host/x?a=1&sig=*&b=2");
        assert_eq!(command(&[&format!("hf_{}", "a".repeat(34))]), "*");
        assert_eq!(command(&[r#"{"api_key": "a b", "lr": 1}"#]), r#"{"api_key": *, "lr": 1}"#);
        assert_eq!(command(&["-H", "Authorization: Bearer abc"]), "-H Authorization: *");
        assert_eq!(
            command(&["sh", "-c", "HF_TOKEN=abc python t.py --api-key 'x y' --lr 1; wandb login zz"]),
            "sh -c HF_TOKEN=* python t.py --api-key * --lr 1; wandb login *"
        );
    }

    #[test]
    fn secrets_leave_shell_scripts_and_urls() {
        assert_eq!(
            command(&["-euc", "HF_TOKEN=abc t --api-key \\\n  x --token\ty --lr 1"]),
            "-euc HF_TOKEN=* t --api-key \\\n  * --token\t* --lr 1"
        );
        assert_eq!(
            command(&["wandb login --host https://x zz; curl -u bob:x h", "-u", "bob:x"]),
            "wandb login *; curl -u * h -u *"
        );
        assert_eq!(command(&["postgres://u:a/b@db/x", "bob:x@proxy:3128"]), "postgres://*@db/x *@proxy:3128");
        assert_eq!(command(&[r#"{"password": "a\"b"}"#]), r#"{"password": *}"#);
    }

    #[test]
    fn what_follows_a_secret_in_a_list_or_a_mapping_stays() {
        let text = "args: --hf_token=a,b,--x=1\nusers: [{token: abc}, {password: d, lr: 1}]\napi_key=${KEY}";
        assert_eq!(
            scrub(text, &[]).replace(REDACTED, "*"),
            "args: --hf_token=*,--x=1\nusers: [{token: *}, {password: *, lr: 1}]\napi_key=*"
        );
    }

    #[test]
    fn training_settings_stay() {
        let words = [
            "--max-tokens",
            "4096",
            "--tokenizer=gpt2",
            "--flops-per-token",
            "6e9",
            "--eos_token_id=2",
            "--use-auth-token",
            "--monkey",
            "1",
            "s3://bucket/data",
            "--num_key_value_heads",
            "8",
            "--moe-token-dispatcher-type",
            "alltoall",
            "--json-keys",
            "content",
            "data.prompt_key=q",
            "--pass-at-k",
            "5",
            "image:1.0@sha256:12ab",
        ];
        assert_eq!(command(&words), words.join(" "));
    }

    #[test]
    fn variables_are_judged_by_name_and_by_value() {
        let secret = [
            "AWS_SECRET_ACCESS_KEY",
            "AWS_SESSION_TOKEN",
            "PGPASSWORD",
            "MYSQL_PWD",
            "GH_PAT",
            "OPENAI_APIKEY",
            "AZURE_STORAGE_CONNECTION_STRING",
            "SLURM_JWT",
            "SSHPASS",
            "WANDBKEY",
            "HF_TOKENS",
            "MY_TOKEN",
            "AWS_ACCESS_KEY_ID",
        ];
        assert!(secret.into_iter().all(is_secret_name));
        let plain = [
            "PWD",
            "PATH",
            "HF_TOKEN_PATH",
            "NCCL_DEBUG",
            "TOKENIZERS_PARALLELISM",
            "TRAINMETER_TOKENS_PER_STEP",
        ];
        assert!(!plain.into_iter().any(is_secret_name));
        let environment = [("DATABASE_URL".into(), "postgres://u:pw@db/x".into())].into();
        assert_eq!(redact(&[], &environment).1["DATABASE_URL"], "postgres://[redacted]@db/x");
    }
}
