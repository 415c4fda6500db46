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
const SHORTEST_ECHO_BYTES: usize = 6;
const LONGEST_VALUE_BYTES: usize = 16 << 10;
/// For the command and for the environment, so that the record fits a batch.
const BUDGET_BYTES: usize = 512 << 10;

const SECRET_WORDS: [&str; 14] = [
    "auth",
    "authorization",
    "bearer",
    "cookie",
    "credential",
    "credentials",
    "creds",
    "jwt",
    "pass",
    "pat",
    "pw",
    "sas",
    "sig",
    "signature",
];
const SECRET_PARTS: [&str; 8] =
    ["secret", "passw", "passphrase", "apikey", "accesskey", "accountkey", "privatekey", "webhook"];
/// Before "token", these make it a unit of text.
const TEXT_TOKEN_WORDS: [&str; 9] = ["per", "eos", "bos", "pad", "unk", "mask", "cls", "sep", "eod"];

/// `NAME=value`, `"name": "value"` and `--name value`, anywhere in a text.
static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
    let name = r#"(?:(--?[A-Za-z][0-9A-Za-z_.-]*) +|([A-Za-z][0-9A-Za-z_.-]*)\\?["']?(?: *= *|: *))"#;
    Regex::new(name).expect("a valid pattern")
});
static VALUE: LazyLock<Regex> = LazyLock::new(|| {
    let value = r#"^(?:\\?"[^"]*"|'[^']*'|(?:Bearer |Basic |[Tt]oken )?[^ \t\n"';&]+)"#;
    Regex::new(value).expect("a valid pattern")
});
/// A URL's user and password, and the prefixes of well-known keys.
static SHAPE: LazyLock<Regex> = LazyLock::new(|| {
    let shapes = concat!(
        r"(://)[^/ \t\n]+(@)|(wandb login (?:--relogin )?)[^ ;&]+|(?s:-----BEGIN [A-Z ]*PRIVATE KEY.*)",
        r"|(?-u:\b)(?:hf_[0-9A-Za-z]{20}|gh[pousr]_[0-9A-Za-z]{20}|github_pat_|glpat-|sk-[0-9A-Za-z_-]{20}",
        r"|nvapi-|wandb_v1_|xox[abprs]-|A[KS]IA[0-9A-Z]{16}|AIza[0-9A-Za-z_-]{20}|eyJ[0-9A-Za-z_-]{8,}\.)[0-9A-Za-z_.-]*",
    );
    Regex::new(shapes).expect("a valid pattern")
});

fn is_secret_name(name: &str) -> bool {
    let mut spaced = String::new();
    for (previous, character) in " ".chars().chain(name.chars()).zip(name.chars()) {
        if previous.is_lowercase() && character.is_uppercase() {
            spaced.push(' ');
        }
        spaced.push(character.to_ascii_lowercase());
    }
    let words = spaced.split(|character: char| !character.is_ascii_alphabetic());
    let words: Vec<&str> = words.filter(|word| !word.is_empty()).collect();
    let joined = words.concat();
    let is_secret_word = |(index, word): (usize, &&str)| {
        let previous = index.checked_sub(1).map(|index| words[index]);
        let is_text = previous.is_some_and(|word| TEXT_TOKEN_WORDS.contains(&word));
        let is_qualified =
            words.get(index + 1).is_some_and(|next| ["id", "ids", "budget", "count", "limit"].contains(next));
        match *word {
            "key" | "keys" | "dsn" => true,
            // Alone it is the working directory.
            "pwd" => previous.is_some(),
            _ if word.ends_with("token") => !is_text && !is_qualified,
            _ => SECRET_WORDS.contains(word),
        }
    };
    SECRET_PARTS.iter().any(|part| joined.contains(part))
        || joined.ends_with("connectionstring")
        || words.iter().enumerate().any(is_secret_word)
}

fn scrub(text: &str, known_secrets: &[&String]) -> String {
    let mut text = text.to_owned();
    for secret in known_secrets {
        text = text.replace(*secret, REDACTED);
    }
    let text = SHAPE.replace_all(&text, |found: &Captures<'_>| {
        let part = |index| found.get(index).map_or("", |part| part.as_str());
        format!("{}{}{REDACTED}{}", part(1), part(3), part(2))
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
            copied_to = whole.end() + value.end();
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
    let follows_shell_flag = |index: usize| index > 0 && ["-c", "-lc", "-ec"].contains(&&*command[index - 1]);
    let secret_variables = environment.iter().filter(|(name, _)| is_secret_name(name));
    let secret_arguments = (0..command.len()).filter(|&index| follows_secret_flag(index));
    let mut known: Vec<&String> = secret_variables.map(|(_, value)| value).collect();
    known.extend(secret_arguments.map(|index| &command[index]));
    known.retain(|value| value.len() >= SHORTEST_ECHO_BYTES);
    known.sort_by_key(|value| std::cmp::Reverse(value.len()));

    let mut budget = BUDGET_BYTES;
    let words = command.iter().enumerate().map_while(|(index, word)| {
        let word = match word.split_once('=') {
            _ if follows_secret_flag(index) => REDACTED.to_owned(),
            _ if follows_shell_flag(index) => scrub(word, &known),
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
        let value = match is_secret_name(name) && !value.is_empty() {
            true => REDACTED.to_owned(),
            false => scrub(value, &known),
        };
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
        ];
        assert!(secret.into_iter().all(is_secret_name));
        let plain = ["PWD", "PATH", "NCCL_DEBUG", "TOKENIZERS_PARALLELISM", "TRAINMETER_TOKENS_PER_STEP"];
        assert!(!plain.into_iter().any(is_secret_name));
        let environment = [("DATABASE_URL".into(), "postgres://u:pw@db/x".into())].into();
        assert_eq!(redact(&[], &environment).1["DATABASE_URL"], "postgres://[redacted]@db/x");
    }
}
