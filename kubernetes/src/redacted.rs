//! A manifest as it may be kept with a run.

use crate::Json;
use serde_json::Value;
use trainmeter_agent::recorder::redact;

/// Without secrets, and without what the cluster has added.
pub fn redacted(mut manifest: Value) -> Value {
    fn clean(key: &str, value: &mut Value) {
        let is_command = ["command", "args"].contains(&key) && value.items().iter().all(Value::is_string);
        match value {
            Value::Array(words) if is_command => {
                let command = Vec::from_iter(words.iter().map(|word| word.text().to_owned()));
                *words =
                    redact::redact(&command, &Default::default()).0.into_iter().map(Value::from).collect();
            }
            Value::Array(items) => items.iter_mut().for_each(|item| clean("", item)),
            Value::Object(object) => {
                object.retain(|key, _| {
                    !["managedFields", "kubectl.kubernetes.io/last-applied-configuration"]
                        .contains(&key.as_str())
                });
                // Kubernetes' own fields, such as `key` and `secretName`, only point at secrets.
                let name = object.get("name").map_or("", Json::text).to_owned();
                for (field, value) in object {
                    match value {
                        Value::String(text) if field == "value" => *text = redact::by_name(&name, text, &[]),
                        Value::String(text) if key == "annotations" => {
                            *text = redact::by_name(field, text, &[])
                        }
                        _ => clean(field, value),
                    }
                }
            }
            Value::String(text) => *text = redact::by_name("", text, &[]),
            _ => {}
        }
    }
    manifest.as_object_mut().map(|object| object.shift_remove("status"));
    clean("", &mut manifest);
    manifest
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_kept_manifest_has_no_secret() {
        let container = json!({
            "image": "a.test/b:1",
            "args": ["--api-key", "s3cret"],
            "env": [{"name": "HF_TOKEN", "value": "s3cret"}, {"name": "A", "valueFrom": {"secretKeyRef": {"name": "n", "key": "k"}}}],
        });
        let annotations = json!({"kubectl.kubernetes.io/last-applied-configuration": container.to_string()});
        let kept = redacted(
            json!({"metadata": {"annotations": annotations}, "spec": {"containers": [container]}, "status": {}}),
        );
        assert_eq!(
            kept["spec"]["containers"][0].to_string(),
            container.to_string().replace("s3cret", "[redacted]")
        );
        assert!(!kept.to_string().contains("s3cret") && kept.get("status").is_none());
    }
}
