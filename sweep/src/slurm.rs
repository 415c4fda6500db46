//! The nodes of an allocation, and how a trial is started on some of them.

use crate::options::Options;
use std::process::Command;

/// When one task of a trial has ended, srun leaves the others this long, which may be waiting for it.
pub const WAIT_S: u32 = 60;

/// Slurm alone knows all the forms of its lists.
pub fn nodes(nodelist: Option<&str>) -> Result<Vec<String>, String> {
    let list = nodelist.map(str::to_owned).or_else(|| std::env::var("SLURM_JOB_NODELIST").ok());
    let list = list.ok_or("--each needs a Slurm allocation; start the sweep under salloc or sbatch")?;
    let said = Command::new("scontrol").args(["show", "hostnames", &list]).output();
    let said = said.map_err(|error| format!("cannot run Slurm's scontrol: {error}"))?;
    let mut nodes =
        Vec::from_iter(String::from_utf8_lossy(&said.stdout).split_whitespace().map(str::to_owned));
    let mut seen = std::collections::BTreeSet::new();
    nodes.retain(|node| seen.insert(node.clone()));
    match nodes.is_empty() || !said.status.success() {
        true => {
            Err(format!("scontrol names no node in {list}: {}", String::from_utf8_lossy(&said.stderr).trim()))
        }
        false => Ok(nodes),
    }
}

/// It is empty for a trial that runs here.
pub fn launcher(nodes: &[String], options: &Options) -> Result<Vec<String>, String> {
    if nodes.is_empty() {
        return Ok(Vec::new());
    }
    let (count, tasks) = (nodes.len() as u32, options.tasks_per_node);
    let own = format!(
        "srun --nodelist={} --nodes={count} --ntasks={} --ntasks-per-node={tasks} --wait={WAIT_S}",
        nodes.join(","),
        count * tasks
    );
    let more =
        shlex::split(options.srun.as_deref().unwrap_or("")).ok_or("--srun has a quote that is not closed")?;
    Ok(own.split(' ').map(Into::into).chain(more).collect())
}
