//! Decides which run an agent belongs to, and as which member.

use super::RunOptions;
use crate::recorder::redact;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

type Environment = BTreeMap<String, String>;

/// Holds the role of the agent whose job we are part of.
const PARENT_VARIABLE: &str = "TRAINMETER_PARENT";
const LAUNCHERS: [&str; 6] = ["mpirun", "mpiexec", "srun", "horovodrun", "prterun", "orterun"];

#[derive(Debug, Serialize, Deserialize)]
pub struct Identity {
    pub run_key: String,
    pub name: String,
    pub role: String,
    pub rank: Option<u32>,
    pub agents: Option<u32>,
    pub nested: bool,
    pub warning: Option<String>,
}

/// What a launcher's variables say.
#[derive(Default)]
struct Launch {
    /// Absent when nothing tells this launch from others.
    key: Option<String>,
    rank: Option<u32>,
    agents: Option<u32>,
    /// If all ranks are on this node, the variable that numbers them.
    all_here_by: Option<&'static str>,
}

impl Identity {
    /// `local_launcher` tells the launcher's process from every other, given a variable that only its ranks have.
    pub fn decide(
        options: &RunOptions,
        command: &[String],
        env: &Environment,
        random: u64,
        local_launcher: impl FnOnce(&str) -> Option<String>,
    ) -> Self {
        let parent_role = env.get(PARENT_VARIABLE);
        let mut launch = launch(env, command);
        // The launcher that started our parent speaks of it, not of us.
        if parent_role.is_some() && env.get("TRAINMETER_PARENT_LAUNCH") == Some(&fingerprint(env)) {
            launch = Launch::default();
        }
        let by_process = || Some(format!("process:{}", local_launcher(launch.all_here_by?)?));
        let key = options.description.run_id.clone().or(launch.key).or_else(by_process);
        let on_its_own = key.is_none() && launch.agents.is_some_and(|agents| agents > 1);
        let warning = (on_its_own && launch.rank == Some(0)).then(|| {
            "the launcher gives this job no id, so each rank is a run of its own; pass one --run-id to all of them".into()
        });
        let is_launcher = LAUNCHERS.contains(&file_name(&command[0]));
        let default_role = match parent_role.map(String::as_str) {
            _ if is_launcher => "launcher",
            Some("worker") => "task",
            _ => "worker",
        };
        let name = options.description.name.clone();
        Self {
            run_key: key.unwrap_or_else(|| format!("random:{random:016x}")),
            name: name.unwrap_or_else(|| script_name(command)),
            role: options.role.clone().unwrap_or_else(|| default_role.into()),
            rank: options.rank.or(launch.rank),
            agents: options.agents.or(launch.agents.filter(|_| !on_its_own)),
            nested: parent_role.is_some(),
            warning,
        }
    }

    /// What lets an agent inside the job join this run as another member.
    pub fn job_variables(&self) -> [(&'static str, Option<OsString>); 7] {
        let env = std::env::vars_os().map(|(name, value)| (super::lossy(name), super::lossy(value)));
        [
            ("TRAINMETER_RUN_ID", Some(self.run_key.clone().into())),
            ("TRAINMETER_NAME", Some(self.name.clone().into())),
            (PARENT_VARIABLE, Some(self.role.clone().into())),
            ("TRAINMETER_PARENT_LAUNCH", Some(fingerprint(&env.collect()).into())),
            ("TRAINMETER_LEAD", None),
            ("TRAINMETER_ROLE", None),
            ("TRAINMETER_RANK", None),
        ]
    }
}

/// Changes when another launcher has come between two agents.
fn fingerprint(env: &Environment) -> String {
    let Launch { key, rank, agents, .. } = launch(env, &[]);
    checksum(&format!("{key:?} {rank:?} {agents:?}"))
}

fn checksum(text: &str) -> String {
    format!("{:08x}", crc32fast::hash(text.as_bytes()))
}

/// Launchers nest, and the innermost one numbers the ranks.
fn launch(env: &Environment, command: &[String]) -> Launch {
    let text = |name: &str| env.get(name).map(String::as_str).filter(|text| !text.is_empty());
    let number = |name: &str| text(name)?.parse::<u32>().ok();
    let slurm = slurm(env, command);
    let in_allocation = |launch: Launch| Launch {
        key: launch.key.or(slurm.key.clone().filter(|_| slurm.rank.is_some())),
        ..launch
    };

    if let (Some(rank), Some(_)) = (number("RANK"), number("LOCAL_RANK")) {
        let agents = number("WORLD_SIZE");
        // torchrun's folder for this launch is unique, but each node has its own.
        let folder = text("TORCHELASTIC_ERROR_FILE").and_then(|path| path.split_once("/attempt_"));
        let one_node = agents.is_some() && agents == number("LOCAL_WORLD_SIZE").or(number("LOCAL_SIZE"));
        let local_id = folder.filter(|_| one_node).map(|(folder, _)| folder);
        let id = local_id.or(text("TORCHELASTIC_RUN_ID").filter(|&id| id != "none"));
        return in_allocation(Launch {
            key: id.map(|id| format!("torchrun:{id:.400}")),
            rank: Some(rank),
            agents,
            all_here_by: one_node.then_some("LOCAL_RANK"),
        });
    }
    if let Some(rank) = number("OMPI_COMM_WORLD_RANK") {
        // Open MPI 4's namespace has few bits; the transport key is random.
        let ids = ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"];
        let id = Vec::from_iter(ids.into_iter().filter_map(text)).join("/");
        return in_allocation(Launch {
            key: (!id.is_empty()).then(|| format!("mpi:{id:.400}")),
            rank: Some(rank),
            agents: number("OMPI_COMM_WORLD_SIZE"),
            all_here_by: None,
        });
    }
    if let Some(rank) = number("PMI_RANK") {
        let agents = number("PMI_SIZE");
        let all_here_by = (agents.is_some() && agents == number("MPI_LOCALNRANKS")).then_some("PMI_RANK");
        return in_allocation(Launch { key: None, rank: Some(rank), agents, all_here_by });
    }
    Launch {
        // An operator's RANK numbers pods, while its WORLD_SIZE may count processes.
        rank: slurm.rank.or(number("RANK")),
        ..slurm
    }
}

fn slurm(env: &Environment, command: &[String]) -> Launch {
    let number = |name: &str| env.get(name)?.parse::<u32>().ok();
    let Some(job) = number("SLURM_JOB_ID") else {
        return Launch::default();
    };
    let cluster = env.get("SLURM_CLUSTER_NAME").map_or("", String::as_str);
    // The batch script and salloc's shell get the job's task count, but are one process.
    let first_special_step = 0xffff_fff0;
    let step = number("SLURM_STEP_ID");
    let in_script = match step {
        Some(step) => step >= first_special_step,
        None => env.contains_key("SLURM_SUBMIT_DIR") || !env.contains_key("SLURM_PROCID"),
    };
    let agents = number("SLURM_STEP_NUM_TASKS").or(number("SLURM_NTASKS"));
    if in_script || agents == Some(1) {
        // Several commands of one allocation are several runs; a requeued one is the same run.
        let command = checksum(&command.join("\0"));
        return Launch { key: Some(format!("slurm:{cluster:.100}/{job}/{command}")), ..Launch::default() };
    }
    Launch {
        key: Some(format!("slurm:{cluster:.100}/{job}.{}", step.unwrap_or(0))),
        rank: number("SLURM_PROCID"),
        agents,
        all_here_by: None,
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `train` for `torchrun --nproc-per-node 8 src/train.py`, else the program's name.
fn script_name(command: &[String]) -> String {
    let is_script =
        |word: &&String| (word.ends_with(".py") || word.ends_with(".sh")) && !word.contains([' ', '=']);
    let module = command.windows(2).find(|pair| pair[0].contains("python") && pair[1] == "-m");
    let module = module.and_then(|_| command.iter().skip_while(|word| *word != "-m").nth(1));
    let is_secret_flag = |word: &String| word.starts_with('-') && redact::is_secret_name(word);
    match command.iter().take_while(|word| !is_secret_flag(word)).find(is_script) {
        Some(script) => super::lossy(Path::new(script).file_stem().unwrap_or_default()),
        // A slip in quoting can put a whole command line here, secrets and all.
        None if command[0].contains([' ', '=']) => "job".into(),
        None => file_name(module.unwrap_or(&command[0])).to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::Parser;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        options: RunOptions,
    }

    fn environment(variables: &str) -> Environment {
        let pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    fn decide(variables: &str, line: &str) -> Identity {
        let options = Flags::parse_from(["run"].into_iter().chain(line.split(' '))).options;
        let command = Vec::from_iter(options.command.iter().map(super::super::lossy));
        Identity::decide(&options, &command, &environment(variables), 1, |_| None)
    }

    fn place(variables: &str) -> (String, Option<u32>, Option<u32>) {
        let identity = decide(variables, "job");
        (identity.run_key, identity.rank, identity.agents)
    }

    const SRUN: &str = "SLURM_JOB_ID=77 SLURM_STEP_ID=2 SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=16";

    #[test]
    fn launchers_give_key_rank_and_count() {
        assert_eq!(place(SRUN), ("slurm:/77.2".into(), Some(3), Some(16)));
        assert_eq!(
            place("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=prterun-a-9@1"),
            ("mpi:prterun-a-9@1".into(), Some(1), Some(4))
        );
        assert_eq!(
            place(&format!("{SRUN} RANK=25 LOCAL_RANK=1 WORLD_SIZE=128 TORCHELASTIC_RUN_ID=none")),
            ("slurm:/77.2".into(), Some(25), Some(128))
        );
    }

    #[test]
    fn a_batch_script_is_one_agent_and_each_of_its_commands_a_run() {
        let script = "SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_NTASKS=16 SLURM_SUBMIT_DIR=/home/a";
        let first = decide(script, "srun a.py");
        assert_eq!((first.agents, first.role.as_str()), (None, "launcher"));
        assert_eq!(first.run_key, decide(script, "srun a.py").run_key);
        assert_ne!(first.run_key, decide(script, "srun b.py").run_key);
    }

    #[test]
    fn ranks_with_no_common_id_do_not_wait_for_each_other() {
        let alone = decide("PMI_RANK=0 PMI_SIZE=4", "job");
        assert!(alone.warning.is_some() && alone.agents.is_none());
        let joined = decide("PMI_RANK=0 PMI_SIZE=4", "--run-id x job");
        assert!(joined.warning.is_none() && joined.agents == Some(4));
    }

    #[test]
    fn a_nested_agent_ignores_its_parents_launcher() {
        let seen_by_parent = fingerprint(&environment(SRUN));
        let nested = format!("{SRUN} TRAINMETER_PARENT=worker TRAINMETER_PARENT_LAUNCH={seen_by_parent}");
        let identity = decide(&nested, "job");
        assert_eq!((identity.role.as_str(), identity.rank), ("task", None));
        assert_eq!(place(&format!("{nested} RANK=9 LOCAL_RANK=1")).1, Some(9));
    }

    #[test]
    fn the_name_comes_from_the_script() {
        let name = |line| decide("", line).name;
        assert_eq!(name("torchrun --nproc-per-node 8 src/train.py --lr 1"), "train");
        assert_eq!(name("python3 -m llama.pretrain"), "llama.pretrain");
        assert_eq!(name("./build/all_reduce_perf -m 5"), "all_reduce_perf");
        assert_eq!([name("job --token secret.py"), name("TOKEN=secret python3")], ["job", "job"]);
    }
}
