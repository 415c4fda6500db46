//! Limits that the job ran into, and errors of its network.

use super::{Facts, percent};
use crate::result::{Finding, HostResult};
use serde_json::{Value, json};

/// Starting up uses every core for a while, even in a healthy job.
const THROTTLED_SHARE: f64 = 0.25;
const LEAST_PERIODS: f64 = 50.0;
const FULL_SHARE: f64 = 0.92;
/// Healthy fabrics count a few.
const ERRORS_A_MINUTE: f64 = 1.0;
const LEAST_ERRORS: f64 = 10.0;

struct Host<'a>(&'a HostResult);

impl Host<'_> {
    fn figure(&self, key: &str) -> Option<f64> {
        self.0.figures.get(key)?.as_f64()
    }

    fn share(&self, part: &str, whole: &str) -> Option<f64> {
        Some(self.figure(part)? / self.figure(whole)?).filter(|share| share.is_finite())
    }

    fn finding(&self, kind: &str, what: &str, keys: &[&str]) -> Finding {
        let HostResult { member, node, figures } = self.0;
        let evidence: Value =
            keys.iter().filter_map(|key| Some((*key, figures.get(*key)?.clone()))).collect();
        Finding::new(kind, member, format!("{member} on {node} {what}"), evidence).on(node)
    }

    fn throttled(&self) -> Option<Finding> {
        let share =
            self.share("cpu_throttled_periods", "cpu_periods").filter(|&share| share > THROTTLED_SHARE)?;
        let what = format!(
            "ran into its limit of {} CPUs {} of the time",
            self.figure("cpu_limit_cores")?,
            percent(share)
        );
        let keys = ["cpu_limit_cores", "cpu_periods", "cpu_throttled_periods", "cpu_throttled_s"];
        (self.figure("cpu_periods") >= Some(LEAST_PERIODS))
            .then(|| self.finding("cpu_throttled", &what, &keys))
    }

    fn killed(&self) -> Option<Finding> {
        let what = "had a process killed for want of memory";
        (self.figure("oom_kills") > Some(0.0)).then(|| {
            self.finding("oom_kill", what, &["oom_kills", "memory_limit_bytes", "memory_used_bytes_max"])
        })
    }

    fn pressed(&self) -> Option<Finding> {
        // A job that only reads much fills its limit with cache, which the kernel gives back.
        let own = ["rss_bytes_max", "shm_used_bytes_max"]
            .iter()
            .filter_map(|key| self.share(key, "memory_limit_bytes"))
            .sum::<f64>();
        let memory = self.share("memory_used_bytes_max", "memory_limit_bytes").filter(|_| own > 0.5);
        let shares =
            [("its memory", memory), ("/dev/shm", self.share("shm_used_bytes_max", "shm_size_bytes"))];
        let (place, share) = shares
            .into_iter()
            .find_map(|(place, share)| Some((place, share.filter(|&share| share > FULL_SHARE)?)))?;
        let keys = ["memory_used_bytes_max", "memory_limit_bytes", "shm_used_bytes_max", "shm_size_bytes"];
        Some(self.finding("memory_pressure", &format!("filled {} of {place}", percent(share)), &keys))
    }

    fn faulty_link(&self, duration_s: f64) -> Option<Finding> {
        let least = LEAST_ERRORS.max(ERRORS_A_MINUTE * duration_s / 60.0);
        let signs = [
            ("rdma_link_downs", 1.0, "drops of an RDMA link"),
            ("rdma_errors", least, "RDMA errors"),
            ("network_errors", least, "network errors"),
        ];
        let told = signs.iter().filter_map(|(key, least, what)| {
            Some(format!("{} {what}", self.figure(key).filter(|count| count >= least)?))
        });
        let told = Vec::from_iter(told);
        (!told.is_empty()).then(|| {
            self.finding(
                "network_errors",
                &format!("counted {}", told.join(" and ")),
                &signs.map(|(key, ..)| key),
            )
        })
    }
}

pub fn find(facts: &Facts<'_>) -> Vec<Finding> {
    let mut findings = Vec::new();
    for host in facts.result.hosts.iter().map(Host) {
        let of_memory = host.killed().or_else(|| host.pressed());
        findings.extend(
            [host.throttled(), of_memory, host.faulty_link(facts.result.duration_s.unwrap_or(0.0))]
                .into_iter()
                .flatten(),
        );
    }
    // Where the agent died too, only the cluster knows.
    for attempt in
        facts.result.attempts.iter().filter(|attempt| attempt.end_reason.as_deref() == Some("oom_killed"))
    {
        let message = format!("{} on {} was killed for want of memory", attempt.member, attempt.node);
        findings.push(
            Finding::new("oom_kill", &attempt.member, message, json!({"ended_at": attempt.ended_at}))
                .on(&attempt.node),
        );
    }
    // A node's ranks and attempts share its cgroups and ports.
    let mut seen = std::collections::BTreeSet::new();
    findings.retain(|finding| seen.insert((finding.kind.clone(), finding.node.clone())));
    findings
}
