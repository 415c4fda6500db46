//! Gets our variables to ranks that sshd starts, which gives each session a fresh environment.
//!
//! Where the job's command starts sshd, our own `sshd` command goes in front. That adds a `SetEnv` and becomes sshd.

use crate::inside::METER_FILE;
use crate::process::lossy;
use crate::user;
use anyhow::{Context, Result, ensure};
use regex::Regex;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs};
use trainmeter_supervisor::EVENTS_VARIABLE;

const SHELLS: [&str; 5] = ["sh", "bash", "dash", "ash", "zsh"];

/// The job's argv, with `helper sshd` before each start of sshd: as a program, or in the script of `sh -c`.
pub fn with_our_variables(mut job: Vec<OsString>, helper: &[OsString]) -> Vec<OsString> {
    let words = Vec::from_iter(job.iter().map(lossy));
    let ours = Vec::from_iter(helper.iter().cloned().chain(["sshd".into()]));
    let is_sshd = |at: &usize| {
        // Behind `tini` or an entry point, only a flag tells a start from a mention.
        let stays = || words.get(at + 1).is_some_and(|flags| flags.starts_with("-D"));
        words[*at].ends_with("bin/sshd") && (*at == 0 || (stays() && words[at - 1] != "sshd"))
    };
    let is_script = |at: &usize| {
        let is_shell = |word: &String| word.rsplit('/').next().is_some_and(|name| SHELLS.contains(&name));
        let flags = &words[at - 1];
        words[*at].contains("/sshd")
            && flags.starts_with('-')
            && flags.ends_with('c')
            && words[..*at].iter().any(is_shell)
    };
    if let Some(at) = (1..words.len()).find(is_script) {
        let ours = Vec::from_iter(ours.iter().map(lossy));
        let ours = shlex::try_join(ours.iter().map(String::as_str)).ok();
        if let Some((script, ours)) = job[at].to_str().zip(ours) {
            let mut script = script.to_owned();
            starts_in(&script)
                .into_iter()
                .rev()
                .for_each(|start| script.insert_str(start, &format!("{ours} ")));
            job[at] = script.into();
        }
    } else if let Some(at) = (0..words.len()).find(is_sshd) {
        job.splice(at..at, ours);
    }
    job
}

/// Where a script surely starts sshd. A word in quotes or after a here-document may be meant for another shell.
fn starts_in(script: &str) -> Vec<usize> {
    let command = r"(?:^|[;&|]|(?:^|[^\\])\n|\bthen )\s*(?:exec\s+)?(/[\w/]*bin/sshd)(?:$|[\s;&|])";
    let is_ours_to_read = |start: &usize| {
        let before = &script[..*start];
        !before.contains("<<")
            && ['"', '\''].iter().all(|quote| before.matches(*quote).count().is_multiple_of(2))
            && before.matches('(').count() <= before.matches(')').count()
    };
    let command = Regex::new(command).expect("a valid pattern");
    command
        .captures_iter(script)
        .filter_map(|found| Some(found.get(1)?.start()))
        .filter(is_ours_to_read)
        .collect()
}

/// The `sshd` command. Whatever goes wrong, sshd starts as it would have.
pub fn become_it(command: &[OsString]) -> ExitCode {
    let option = option(command).inspect_err(|error| {
        user::say(&format!(
            "warning: {error:#}, so sshd's sessions lack ${EVENTS_VARIABLE}; `mpirun -x` can pass it"
        ));
    });
    let error = sshd(command, option.ok().as_deref()).exec();
    user::say(&format!("cannot run {}: {error}", command[0].display()));
    ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
}

fn sshd(command: &[OsString], option: Option<&str>) -> Command {
    let mut sshd = Command::new(&command[0]);
    sshd.args(option.into_iter().flat_map(|option| ["-o", option])).args(&command[1..]);
    for (name, kept_as) in super::KEPT_FOR_THE_JOB {
        if let Some(value) = env::var_os(kept_as) {
            sshd.env(name, value).env_remove(kept_as);
        }
    }
    sshd
}

/// The values that sshd says it would use for a key.
fn setting(key: &str, command: &[OsString], option: Option<&str>) -> Result<Vec<String>> {
    let told =
        sshd(command, option).arg("-T").stdin(Stdio::null()).output().context("sshd cannot be asked")?;
    ensure!(told.status.success(), "sshd says: {}", String::from_utf8_lossy(&told.stderr).trim());
    let settings = String::from_utf8(told.stdout)?;
    let settings = settings.lines().filter_map(|line| line.split_once(' '));
    Ok(settings.filter(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value.into()).collect())
}

/// Only the first `SetEnv` counts, so ours must repeat what the job's own has.
fn option(command: &[OsString]) -> Result<String> {
    let mut variables = setting("SetEnv", command, None)?;
    for name in [EVENTS_VARIABLE, "PYTHONUNBUFFERED"] {
        if let Ok(value) = env::var(name)
            && !variables.iter().any(|pair| pair.split('=').next() == Some(name))
        {
            variables.push(format!("{name}={value}"));
        }
    }
    let path = env::var("PYTHONPATH").unwrap_or_default();
    if let Some(meter) = path.split(':').find(|folder| Path::new(folder).join(METER_FILE).exists()) {
        match variables.iter_mut().find(|pair| pair.starts_with("PYTHONPATH=")) {
            Some(own) => own.insert_str("PYTHONPATH=".len(), &format!("{meter}:")),
            None if sessions_have_a_python_path(&setting("AcceptEnv", command, None)?) => {}
            None => variables.push(format!("PYTHONPATH={meter}")),
        }
    }
    let option =
        format!("SetEnv {}", Vec::from_iter(variables.iter().map(|pair| format!("\"{pair}\""))).join(" "));
    ensure!(setting("SetEnv", command, Some(&option))? == variables, "sshd's own SetEnv cannot be kept");
    Ok(option)
}

/// `SetEnv` would replace it.
fn sessions_have_a_python_path(accepted: &[String]) -> bool {
    let may_be_sent =
        |names: &String| glob::Pattern::new(names).is_ok_and(|names| names.matches("PYTHONPATH"));
    let own = env::home_dir().unwrap_or_default().join(".ssh/environment");
    let files = [Path::new("/etc/environment"), Path::new("/etc/security/pam_env.conf"), &own];
    accepted.iter().any(may_be_sent)
        || files.iter().any(|file| fs::read_to_string(file).is_ok_and(|text| text.contains("PYTHONPATH")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wrapped(words: &[&str]) -> String {
        let job = with_our_variables(words.iter().map(Into::into).collect(), &["/our agent".into()]);
        Vec::from_iter(job.iter().map(lossy)).join(",")
    }

    #[test]
    fn a_start_of_sshd_is_wrapped() {
        assert_eq!(wrapped(&["/usr/sbin/sshd", "-De"]), "/our agent,sshd,/usr/sbin/sshd,-De");
        assert_eq!(wrapped(&["tini", "--", "/sbin/sshd", "-D"]), "tini,--,/our agent,sshd,/sbin/sshd,-D");
        assert_eq!(
            wrapped(&["/bin/bash", "-ec", "mkdir -p /var/run/sshd; exec /usr/sbin/sshd -D"]),
            "/bin/bash,-ec,mkdir -p /var/run/sshd; exec '/our agent' sshd /usr/sbin/sshd -D"
        );
        assert_eq!(
            wrapped(&["sh", "-c", "/usr/sbin/sshd&&sleep 9"]),
            "sh,-c,'/our agent' sshd /usr/sbin/sshd&&sleep 9"
        );
    }

    #[test]
    fn a_mention_of_sshd_is_not() {
        let mentions: [&[&str]; 7] = [
            &["sh", "-c", "mkdir -p \\\n /run/sshd; ldd \\\n /usr/sbin/sshd"],
            &["sh", "-c", "ssh other 'true; /usr/sbin/sshd -D'"],
            &["bash", "-c", "programs=(\n/usr/sbin/sshd\n)"],
            &["ls", "/usr/sbin/sshd", "-l"],
            &["sh", "-c", "chmod 755 /run/sshd; /opt/sshd_setup"],
            &["python", "-c", "/usr/sbin/sshd"],
            &["trainmeter", "sshd", "/usr/sbin/sshd", "-D"],
        ];
        for words in mentions {
            assert_eq!(wrapped(words), words.join(","));
        }
    }
}
