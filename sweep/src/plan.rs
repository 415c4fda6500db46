//! From the options to the trials that they ask for.

use crate::options::{Each, Options};
use crate::{run_flags, slurm};
use regex::{Captures, Regex};
use std::collections::BTreeSet;
use std::sync::LazyLock;
use trainmeter_model::matrix::{self, CASE_LABEL, Case, Cell, Matrix};

/// `${{ name }}` as in a benchmark file, or `{name}`. The shell's `${name}` is matched only to be left alone.
static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\$\{\{ *([\w.-]+) *\}\}|\$\{[\w.-]+\}|\{([\w.-]+)\}").expect("a valid pattern")
});

pub struct Plan {
    pub name: String,
    /// Those that each get a verdict.
    pub nodes: Vec<String>,
    pub trials: Vec<PlannedTrial>,
}

pub struct PlannedTrial {
    pub case: Case,
    /// The same for the same work, so that a series can be resumed.
    pub key: String,
    /// Such as `bs=64 repeat=2`.
    pub title: String,
    /// What starts its agents, if that is not this process.
    pub launcher: Vec<String>,
    /// Those of `run`.
    pub flags: Vec<String>,
    pub command: Vec<String>,
}

fn name_in<'a>(found: &Captures<'a>) -> Option<&'a str> {
    found.get(1).or(found.get(2)).map(|name| name.as_str())
}

/// Braces around any other word are the job's own.
fn fill(words: &[String], values: &Cell) -> Vec<String> {
    let value = |found: &Captures<'_>| {
        let known = values.iter().find(|(name, _)| Some(name.as_str()) == name_in(found));
        known.map_or(&found[0], |(_, value)| value).to_owned()
    };
    words.iter().map(|word| PLACEHOLDER.replace_all(word, value).into()).collect()
}

fn checked_matrix(options: &Options) -> Result<Matrix, String> {
    let words = options.command.iter().chain(&options.run_flags.0).chain(&options.srun);
    let used = BTreeSet::from_iter(
        words.flat_map(|word| PLACEHOLDER.captures_iter(word)).filter_map(|found| name_in(&found)),
    );
    let mut matrix = Matrix::new();
    for (name, values) in &options.matrix {
        matrix::check_parameter(name, values, options.each.is_some())?;
        if !used.contains(name.as_str()) {
            return Err(format!("the command does not use {{{name}}}, so its trials would all be the same"));
        }
        if matrix.insert(name.clone(), values.clone()).is_some() {
            return Err(format!("`{name}` is given twice; put all its values in one -p"));
        }
    }
    matrix::check_size(&matrix, options.repeats.unwrap_or(1)).map(|()| matrix)
}

impl PlannedTrial {
    /// Without the agent.
    pub fn shell_line(&self) -> String {
        let words = self.launcher.iter().chain(&self.command);
        Vec::from_iter(words.map(|word| shlex::try_quote(word).unwrap_or(word.into()))).join(" ")
    }

    fn of(case: Case, options: &Options) -> Result<Self, String> {
        let labels = case.labels(options.repeats.unwrap_or(1));
        let mut values = case.cell.clone();
        values.push(("repeat".into(), case.repeat.to_string()));
        if let Some(first) = case.nodes.first() {
            values.extend([("nodes".into(), case.nodes.join(",")), ("first_node".into(), first.clone())]);
        }
        let (command, mut flags) = (fill(&options.command, &values), fill(&options.run_flags.0, &values));
        let launcher = fill(&slurm::launcher(&case.nodes, options)?, &values);
        let described = format!("{launcher:?} {flags:?} {command:?} {values:?}");
        let key = format!("{:.8}", trainmeter_store::sha256_of(described.as_bytes()));
        flags.extend(labels.iter().map(|(key, value)| format!("--label={key}={value}")));
        flags.push(format!("--label={CASE_LABEL}={key}"));
        // Agents inside the job are then not waited for.
        flags.extend(launcher.is_empty().then(|| "--lead".into()));
        let title = Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}"))).join(" ");
        if case.repeat == 1 {
            run_flags::check(&flags)?;
        }
        Ok(Self { case, key, title, launcher, flags, command })
    }
}

impl Plan {
    /// An error is a mistake in the options.
    pub fn of(options: &Options) -> Result<Self, String> {
        if options.command.is_empty() {
            return Err("give the job's command after --, or as `command` in the file".into());
        }
        if options.each.is_none()
            && (options.nodelist.is_some() || options.srun.is_some() || options.tasks_per_node > 1)
        {
            return Err(
                "--nodelist, --tasks-per-node and --srun need --each; or put srun in the command".into()
            );
        }
        let matrix = checked_matrix(options)?;
        let nodes =
            if options.each.is_some() { slurm::nodes(options.nodelist.as_deref())? } else { Vec::new() };
        let groups = match options.each {
            None => vec![Vec::new()],
            Some(Each::Node) => nodes.iter().map(|node| vec![node.clone()]).collect(),
            Some(Each::Pair) if nodes.len() < 2 => return Err("--each pair needs two nodes or more".into()),
            Some(Each::Pair) => matrix::pairs(&nodes),
        };
        let cases = matrix::cases(&matrix, &groups, options.repeats.unwrap_or(1));
        let trials =
            cases.into_iter().map(|case| PlannedTrial::of(case, options)).collect::<Result<_, _>>()?;
        let name =
            options.name.clone().unwrap_or_else(|| trainmeter_agent::job::script_name(&options.command));
        Ok(Self { name, nodes, trials })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_names_are_filled_in_and_only_once() {
        let values = vec![("a".into(), "{b}".into()), ("b".into(), "2".into())];
        let words = ["--x={a},${{ b }}", "${b} {c} {print $1} {{b}}"].map(Into::into);
        assert_eq!(fill(&words, &values), ["--x={b},2", "${b} {c} {print $1} {2}"]);
    }
}
