//! Decides which run an agent belongs to, and as which member.

use super::RunOptions;
use super::launchers::{self, Ancestry, Environment, Placement, checksum};
use crate::redact;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::path::Path;

/// Holds the role of the agent whose job we are part of.
const PARENT_VARIABLE: &str = "TRAINMETER_PARENT";
const LAUNCHERS: [&str; 6] = ["mpirun", "mpiexec", "srun", "horovodrun", "prterun", "orterun"];

#[derive(Debug, Serialize, Deserialize)]
pub struct Identity {
    pub run_key: String,
    pub launch: Option<Launch>,
    pub name: String,
    pub role: String,
    pub rank: Option<u32>,
    pub agents: Option<u32>,
    pub nested: bool,
    pub warning: Option<String>,
}

/// The fields of the proto's message of this name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    seat: String,
    holder: String,
    size: u32,
    is_restart: bool,
    allocation: String,
    requeues: u32,
    task: String,
}

impl From<Launch> for trainmeter_proto::Launch {
    fn from(Launch { seat, holder, size, is_restart, allocation, requeues, task }: Launch) -> Self {
        Self { seat, holder, size, is_restart, allocation, requeues, task }
    }
}

impl Launch {
    /// `is_shared` if other agents may have the same run key.
    fn of(
        placement: &Placement,
        is_shared: bool,
        env: &Environment,
        task: String,
        random: u64,
    ) -> Option<Self> {
        let allocation = launchers::allocation(env);
        let seat = format!("{}.{}", placement.rank.unwrap_or(0), placement.restarts);
        (is_shared || allocation.is_some()).then(|| {
            let (allocation, requeues) = allocation.unwrap_or_default();
            Self {
                seat: if is_shared { seat } else { String::new() },
                holder: placement.lineage.clone().unwrap_or_else(|| format!("{random:016x}")),
                size: placement.agents.filter(|_| is_shared).unwrap_or(1),
                is_restart: placement.restarts > 0,
                allocation,
                requeues,
                task,
            }
        })
    }

    /// Within the run id that a job inherits, so that an agent inside the job is bound just as we are.
    fn suffix(&self) -> String {
        let Self { seat, holder, size, is_restart, allocation, requeues, task } = self;
        format!("+{seat},{holder},{size},{is_restart},{allocation},{requeues},{task}")
    }

    fn split_off(run_id: &str) -> Option<(String, Self)> {
        let (key, suffix) = run_id.rsplit_once('+')?;
        let [seat, holder, size, is_restart, allocation, requeues, task] =
            Vec::from_iter(suffix.split(',').map(str::to_owned)).try_into().ok()?;
        let (size, is_restart, requeues) =
            (size.parse().ok()?, is_restart.parse().ok()?, requeues.parse().ok()?);
        Some((key.into(), Self { seat, holder, size, is_restart, allocation, requeues, task }))
    }
}

/// The same for a command that is run again, also if it is now told to resume.
fn task(options: &RunOptions, command: &[String]) -> String {
    let resumes = |word: &str| {
        let mut parts =
            word.split('=').next().unwrap_or("").split(|character: char| !character.is_alphanumeric());
        parts.any(|part| ["resume", "restore", "checkpoint", "ckpt", "load"].contains(&part))
    };
    let is_of_resuming = |index: usize| {
        let (word, before) = (&command[index], index.checked_sub(1).map(|before| &command[before]));
        let is_its_value = !word.starts_with('-')
            && before.is_some_and(|flag| flag.starts_with('-') && !flag.contains('=') && resumes(flag));
        is_its_value
            || ((word.starts_with('-') || word.contains('=')) && !word.contains(' ') && resumes(word))
    };
    let words = Vec::from_iter(
        (0..command.len()).filter(|&index| !is_of_resuming(index)).map(|index| &command[index]),
    );
    format!(
        "{}.{}",
        checksum(&format!("{:?}", options.description.labels())),
        checksum(&format!("{words:?}"))
    )
}

impl Identity {
    pub fn decide(
        options: &RunOptions,
        command: &[String],
        env: &Environment,
        random: u64,
        ancestry: &impl Ancestry,
    ) -> Self {
        let parent_role = env.get(PARENT_VARIABLE);
        let mut placement = launchers::placement(env, ancestry);
        // The launcher that started our parent speaks of it, not of us.
        if parent_role.is_some() && env.get("TRAINMETER_PARENT_LAUNCH") == Some(&fingerprint(&placement)) {
            placement = Placement::default();
        }
        let by_process = || Some(format!("process:{}", ancestry.local_launcher(placement.all_here_by?)?));
        let name = options.description.name.clone();
        let named = |key: String| format!("{key}/{}", checksum(name.as_deref().unwrap_or("")));
        let (key, launch) = match &options.description.run_id {
            Some(id) => Launch::split_off(id)
                .map_or((Some(id.clone()), None), |(key, launch)| (Some(key), Some(launch))),
            None => {
                let key = placement.key.clone().or_else(by_process).map(named);
                (key.clone(), Launch::of(&placement, key.is_some(), env, task(options, command), random))
            }
        };
        let on_its_own = key.is_none() && placement.agents.is_some_and(|agents| agents > 1);
        let warning = (on_its_own && placement.rank == Some(0)).then(|| {
            "the launcher gives this job no id, so each rank is a run of its own; pass one --run-id to all of them".into()
        });
        let is_launcher = LAUNCHERS.contains(&file_name(&command[0]));
        let default_role = match parent_role.map(String::as_str) {
            _ if is_launcher => "launcher",
            Some("worker") => "task",
            _ => "worker",
        };
        Self {
            launch,
            run_key: key.unwrap_or_else(|| format!("random:{random:016x}")),
            name: name.unwrap_or_else(|| script_name(command)),
            role: options.role.clone().unwrap_or_else(|| default_role.into()),
            rank: options.rank.or(placement.rank),
            agents: options.agents.or(placement.agents.filter(|_| !on_its_own)),
            nested: parent_role.is_some(),
            warning,
        }
    }

    /// What lets an agent inside the job join this run as another member.
    pub fn job_variables(
        &self,
        env: &Environment,
        ancestry: &impl Ancestry,
    ) -> [(&'static str, Option<OsString>); 9] {
        let run_id = self.run_key.clone() + &self.launch.as_ref().map_or(String::new(), Launch::suffix);
        [
            ("TRAINMETER_RUN_ID", Some(run_id.into())),
            ("TRAINMETER_NAME", Some(self.name.clone().into())),
            (PARENT_VARIABLE, Some(self.role.clone().into())),
            ("TRAINMETER_PARENT_LAUNCH", Some(fingerprint(&launchers::placement(env, ancestry)).into())),
            ("TRAINMETER_LEAD", None),
            ("TRAINMETER_LEAD_RANK", None),
            ("TRAINMETER_ENOUGH", None),
            ("TRAINMETER_ROLE", None),
            ("TRAINMETER_RANK", None),
        ]
    }
}

/// Changes when another launcher has come between two agents.
fn fingerprint(placement: &Placement) -> String {
    checksum(&format!("{:?}", (placement.rank, placement.agents, &placement.key)))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `train` for `torchrun --nproc-per-node 8 src/train.py`, else the program's name.
pub fn script_name(command: &[String]) -> String {
    let is_script =
        |word: &&String| (word.ends_with(".py") || word.ends_with(".sh")) && !word.contains([' ', '=']);
    let module = command.windows(2).find(|pair| pair[0].contains("python") && pair[1] == "-m");
    let module = module.and_then(|_| command.iter().skip_while(|word| *word != "-m").nth(1));
    let is_secret_flag = |word: &String| word.starts_with('-') && redact::is_secret_name(word);
    match command.iter().take_while(|word| !is_secret_flag(word)).find(is_script) {
        Some(script) => crate::process::lossy(Path::new(script).file_stem().unwrap_or_default()),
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

    /// Process 1 is a shell.
    struct Nobody;

    impl Ancestry for Nobody {
        fn local_launcher(&self, _: &str) -> Option<String> {
            None
        }

        fn is_a_shell_on_a_terminal(&self, pid: u32) -> bool {
            pid == 1
        }
    }

    fn decide(variables: &str, line: &str) -> Identity {
        let options = Flags::parse_from(["run"].into_iter().chain(line.split(' '))).options;
        let command = Vec::from_iter(options.command.iter().map(crate::process::lossy));
        Identity::decide(&options, &command, &environment(variables), 1, &Nobody)
    }

    fn place(variables: &str) -> (String, Option<u32>, Option<u32>) {
        let identity = decide(variables, "job");
        (identity.run_key, identity.rank, identity.agents)
    }

    const SRUN: &str = "SLURM_JOB_ID=77 SLURM_STEP_ID=2 SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=16";

    #[test]
    fn launchers_give_key_rank_and_count() {
        let (key, rank, agents) = place(SRUN);
        assert_eq!((rank, agents), (Some(3), Some(16)));
        let (_, rank, agents) =
            place("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=prterun-a-9@1");
        assert_eq!((rank, agents), (Some(1), Some(4)));
        assert_eq!(
            place(&format!("{SRUN} RANK=25 LOCAL_RANK=1 WORLD_SIZE=128 TORCHELASTIC_RUN_ID=none")),
            (key, Some(25), Some(128))
        );
    }

    #[test]
    fn a_batch_script_or_an_interactive_shell_is_one_agent() {
        let first =
            decide("SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_NTASKS=16 SLURM_SUBMIT_DIR=/home/a", "srun a.py");
        assert_eq!((first.agents, first.role.as_str(), &first.run_key[..7]), (None, "launcher", "random:"));
        let in_pty =
            |task: u32| place(&format!("{SRUN} SLURM_PROCID=0 SLURM_PTY_PORT=9 SLURM_TASK_PID={task}")).2;
        assert_eq!([in_pty(1), in_pty(2)], [None, Some(16)]);
    }

    #[test]
    fn a_command_that_is_told_to_resume_is_the_same_task() {
        let task = |line| decide(SRUN, line).launch.unwrap().task;
        assert_eq!(task("t.py --lr 1"), task("t.py --resume-from ck1 --lr 1 ckpt_path=x"));
        assert!(
            task("t.py --workload=a") != task("t.py --workload=b")
                && task("t.py") != task("--label a=1 t.py")
        );
    }

    #[test]
    fn an_agent_inside_a_job_is_bound_as_its_parent_is() {
        let parent = decide(SRUN, "job");
        let [(_, Some(run_id)), ..] = parent.job_variables(&environment(SRUN), &Nobody) else {
            panic!("no run id")
        };
        let child = decide("", &format!("--run-id {} job", run_id.display()));
        assert_eq!((child.run_key, child.launch), (parent.run_key, parent.launch));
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
        let seen_by_parent = fingerprint(&launchers::placement(&environment(SRUN), &Nobody));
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
