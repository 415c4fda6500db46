//! Applies what `edit` has said of a run.

use trainmeter_model::{Edit, RunResult};
use trainmeter_proto::Declared;

pub fn as_declared(edit: &Edit) -> Declared {
    let Edit { samples_per_step, tokens_per_step, flops_per_token, parameters, peak_tflops, gpus, .. } =
        *edit;
    let precision = edit.precision.clone().unwrap_or_default();
    Declared {
        samples_per_step,
        tokens_per_step,
        flops_per_token,
        parameters,
        peak_tflops,
        gpus,
        precision,
        ..Declared::default()
    }
}

pub fn apply(edit: &Edit, result: &mut RunResult) {
    if let Some(name) = &edit.name {
        result.name.clone_from(name);
    }
    for (key, value) in &edit.labels {
        match value {
            Some(value) => result.labels.insert(key.clone(), value.clone()),
            None => result.labels.remove(key),
        };
    }
    result.note = edit.note.clone().or(result.note.take()).filter(|note| !note.is_empty());
    result.excluded = edit.excluded.unwrap_or(result.excluded);
}
