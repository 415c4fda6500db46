//! How much of a pod's time and disk the agent may take.

use super::SPOOL_MIB;
use crate::Json;
use serde_json::Value;

/// How long a job that has ended holds its GPUs for a collector that is away: enough for one to be replaced.
pub const FLUSH_TIMEOUT: &str = "60s";
const DEFAULT_GRACE_S: u64 = 30;
const LONGEST_SIDECAR_TIMEOUT_S: u64 = 300;

/// The pod's grace period, less the time to say what is lost before the kubelet kills the sidecar.
pub fn sidecar_timeout_s(spec: &Value) -> u64 {
    let grace_s = spec["terminationGracePeriodSeconds"].as_u64().unwrap_or(DEFAULT_GRACE_S);
    grace_s.saturating_sub(2).clamp(1, LONGEST_SIDECAR_TIMEOUT_S)
}

/// Such as `8`, `1k` or `2Gi`.
pub(super) fn amount(quantity: &Value) -> Option<f64> {
    let text = quantity.as_str().map_or(quantity.to_string(), str::to_owned);
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = &text[number.len()..];
    let power = unit.chars().next().map_or(Some(0), |prefix| {
        "KMGTPE".find(if prefix == 'k' { 'K' } else { prefix }).map(|index| index + 1)
    })?;
    Some(
        number.parse::<f64>().ok()?
            * if unit.ends_with('i') { 1024_f64 } else { 1000_f64 }.powi(power as i32),
    )
}

/// A sidecar adds our volumes to the pod's limit on ephemeral storage. Without one, they come out of the job's.
pub fn spool_mib(spec: &Value, has_sidecar: bool) -> u64 {
    let limits = spec["containers"]
        .items()
        .iter()
        .filter_map(|container| amount(&container["resources"]["limits"]["ephemeral-storage"]));
    match limits.reduce(|sum, limit| sum + limit).filter(|_| !has_sidecar) {
        Some(limit_bytes) => ((limit_bytes as u64 / 10) >> 20).clamp(1, SPOOL_MIB),
        None => SPOOL_MIB,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_spool_takes_a_tenth_of_a_limit_that_it_shares() {
        let spec =
            |limit: Value| json!({"containers": [{"resources": {"limits": {"ephemeral-storage": limit}}}]});
        let limits = [
            json!("500Mi"),
            json!("1G"),
            json!("204800Ki"),
            json!(104_857_600),
            json!("1e9"),
            json!("1Ti"),
            Value::Null,
        ];
        assert_eq!(limits.map(|limit| spool_mib(&spec(limit), false)), [50, 95, 20, 10, 95, 256, 256]);
        assert_eq!(spool_mib(&spec(json!("500Mi")), true), 256);
    }

    #[test]
    fn a_sidecar_uses_the_grace_period_but_not_an_hour_of_it() {
        let graces = [Value::Null, json!(0), json!(120), json!(3600)];
        assert_eq!(
            graces.map(|grace| sidecar_timeout_s(&json!({"terminationGracePeriodSeconds": grace}))),
            [28, 1, 118, 300]
        );
    }
}
