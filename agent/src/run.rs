//! The `run` command: from flags and environment to the supervisor's plan.

use crate::delivery::{AttemptFolder, CollectorCredentials, CollectorUrl};
use crate::host::Supervisor;
use crate::job::{Identity, KEPT_FOR_THE_JOB, RunOptions, launchers, sshd};
use crate::process::{environment, lossy, random_id};
use crate::recorder::{RecorderConfig, collect, follow, result_file};
use crate::user::{self, Topic};
use std::ffi::OsString;
use std::process::{self, ExitCode};
use std::{env, fs};
use trainmeter_supervisor::{JobSpec, run_unmeasured, supervise};

/// Injection names a folder that has the same path in every pod of a job.
const LINKS_VARIABLE: &str = "TRAINMETER_LINKS";

/// An agent inside the job must not inherit these.
const OURS_ALONE: [&str; 5] = [
    LINKS_VARIABLE,
    "TRAINMETER_COLLECT",
    "TRAINMETER_POD_RESTART_POLICY",
    "TRAINMETER_REQUIRE_STORED",
    "TRAINMETER_TERMINATION_LOG",
];

/// Where records go: flags of the `record` command, and their twin variables for nested agents.
#[derive(Default)]
pub struct Destination {
    pub recorder_args: Vec<OsString>,
    pub variables: Vec<(&'static str, Option<OsString>)>,
}

impl Destination {
    pub fn collector(url: &CollectorUrl, pass: &CollectorCredentials) -> Self {
        let mut variables = vec![("TRAINMETER_COLLECTOR", Some(url.to_string().into()))];
        variables.extend(pass.variables());
        let flags = ["--collector", "--token-file", "--ca-file"].into_iter().zip(&variables);
        let recorder_args =
            flags.filter_map(|(flag, (_, value))| Some([flag.into(), value.clone()?])).flatten().collect();
        variables.push(("TRAINMETER_STORE", None));
        Self { recorder_args, variables }
    }
}

/// Runs the job and returns its exit code.
pub fn run(mut options: RunOptions, destination: Destination) -> ExitCode {
    options.description.check();
    if options.check_only {
        return ExitCode::SUCCESS;
    }
    let collect_before =
        options.collect.as_ref().map(|root| collect::prepare(root.as_ref())).unwrap_or_default();
    let job = std::mem::take(&mut options.command);
    let command: Vec<String> = job.iter().map(lossy).collect();
    let mut environment = environment();
    let mut variables = destination.variables;
    for (name, kept_as) in KEPT_FOR_THE_JOB {
        if let Some(value) = environment.remove(kept_as) {
            environment.insert(name.into(), value);
            variables.extend([(name, env::var_os(kept_as)), (kept_as, None)]);
        }
    }
    let identity = Identity::decide(&options, &command, &environment, random_id(), &ThisProcess);
    if let Some(warning) = &identity.warning {
        user::warn_once(Topic::Identity, warning);
    }

    variables.extend(OURS_ALONE.map(|name| (name, None)));
    variables.extend(identity.job_variables(&environment, &ThisProcess));
    if env::var_os("PYTHONUNBUFFERED").is_none() {
        variables.push(("PYTHONUNBUFFERED", Some("1".into())));
    }
    // Agents inside the job may be the only ones that see its steps.
    variables
        .extend(options.until.map(|share| ("TRAINMETER_UNTIL", Some(format!("{}%", 100.0 * share).into()))));
    variables.extend(options.max_steps.map(|steps| ("TRAINMETER_MAX_STEPS", Some(steps.to_string().into()))));
    if options.sidecar {
        let spool = options.spool().and_then(|root| std::path::absolute(root).ok());
        variables
            .extend([("TRAINMETER_SIDECAR", Some("1".into())), ("TRAINMETER_SPOOL", spool.map(Into::into))]);
    }
    let helper = helper_argv(options.helper.as_deref());
    let job = sshd::with_our_variables(job, &helper);
    let mut recorder = helper.clone();
    recorder.push("record".into());
    recorder.extend(destination.recorder_args);

    let (flush_timeout, require_stored, attempt) =
        (options.flush_timeout, options.require_stored, random_id());
    let python_files = if options.inside { crate::inside::PYTHON_FILES } else { &[] };
    // A batch script may call srun.
    let is_launcher =
        identity.role == "launcher" || (identity.rank.is_none() && environment.contains_key("SLURM_JOB_ID"));
    let lifeline = options.spool().map(|root| AttemptFolder::of(&root, attempt).0);
    let recorder_config = RecorderConfig {
        result_file_before: options.result_file.as_deref().and_then(result_file::current_version),
        collect_before,
        leftovers: follow::leftovers(&options.follow),
        options,
        identity,
        attempt,
        supervisor: Supervisor::this_process(),
        helper,
        command,
        environment,
    };
    let recorder_config = serde_json::to_vec(&recorder_config).unwrap_or_default();
    let plan = JobSpec {
        command: job,
        variables,
        python_files,
        is_launcher,
        links: env::var_os(LINKS_VARIABLE).filter(|folder| !folder.is_empty()).map(Into::into),
        helper: recorder,
        recorder_config,
        flush_timeout,
        lifeline,
        require_stored,
    };
    ExitCode::from(match crate::host::scarcity() {
        Some(reason) => run_unmeasured(&plan, &reason),
        None => supervise(plan),
    })
}

struct ThisProcess;

/// The fields of `/proc/PID/stat` from the third on.
fn stat(pid: &str) -> Option<Vec<String>> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(") ")?.1.split(' ').map(str::to_owned).collect())
}

impl launchers::Ancestry for ThisProcess {
    fn local_launcher(&self, rank_variable: &str) -> Option<String> {
        let entry = format!("{rank_variable}=");
        let mut pid = std::os::unix::process::parent_id().to_string();
        loop {
            let (fields, environment) = (stat(&pid)?, fs::read(format!("/proc/{pid}/environ")).ok()?);
            if !environment.split(|&byte| byte == 0).any(|found| found.starts_with(entry.as_bytes())) {
                let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
                return Some(format!("{}/{pid}/{}", boot.trim(), fields.get(19)?));
            }
            pid = fields.get(1)?.clone();
        }
    }

    fn is_a_shell_on_a_terminal(&self, pid: u32) -> bool {
        pid != process::id()
            && stat(&pid.to_string())
                .is_none_or(|fields| fields.get(4).is_some_and(|terminal| terminal != "0"))
    }
}

pub(crate) fn helper_argv(configured: Option<&str>) -> Vec<OsString> {
    let configured = configured.iter().flat_map(|argv| argv.split_whitespace());
    let configured: Vec<OsString> = configured.map(OsString::from).collect();
    if !configured.is_empty() {
        return configured;
    }
    let own_path = env::current_exe().map(OsString::from);
    Vec::from_iter(own_path.ok().or_else(|| env::args_os().next()))
}
