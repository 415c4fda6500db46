//! What a run ran on and with: the things that can make two runs differ.

use crate::attempt::Attempt;
use crate::holdings;
use trainmeter_model::{GpuFigure, RunResult, Setup};

const MOST_THINGS: usize = 200;
const MOST_VALUES: usize = 8;
const LONGEST_VALUE: usize = 2000;
const TUNING: [&str; 10] = [
    "NCCL_",
    "TORCH_NCCL_",
    "PYTORCH_",
    "UCX_",
    "FI_",
    "NVTE_",
    "HOROVOD_",
    "XLA_FLAGS",
    "OMP_NUM_THREADS",
    "CUDA_DEVICE_MAX_CONNECTIONS",
];

pub(crate) fn of(result: &RunResult, attempts: &[Attempt]) -> Setup {
    let mut setup = Setup::new();
    let mut add = |thing: &str, value: Option<String>| {
        let has_room = setup.len() < MOST_THINGS || setup.contains_key(thing);
        if let Some(value) = value.filter(|value| has_room && !value.is_empty()) {
            let values = setup.entry(format!("{thing:.100}")).or_default();
            values.insert(format!("{value:.LONGEST_VALUE$}"));
            // Dropping the last in sort order keeps the same values, whatever order they came in.
            if values.len() > MOST_VALUES {
                values.pop_last();
            }
        }
    };
    for gpu in &result.gpus {
        add("GPU", gpu.name.clone());
        for (thing, key) in [
            ("driver", GpuFigure::DriverVersion),
            ("CUDA", GpuFigure::CudaVersion),
            ("power limit, W", GpuFigure::PowerLimitW),
        ] {
            let value = gpu.figures.get(key);
            add(thing, value.as_str().map(str::to_owned).or(value.as_f64().map(|figure| figure.to_string())));
        }
    }
    let nodes = holdings::last_nodes(attempts).iter().filter(|node| !node.is_empty()).count();
    for (thing, count) in [("GPUs", holdings::last_gpu_count(result, attempts)), ("nodes", nodes)] {
        add(thing, (count > 0).then(|| count.to_string()));
    }
    result.attempts.iter().for_each(|attempt| add("image", attempt.image.clone()));
    for attempt in attempts {
        add("command", Some(attempt.start.command.join(" ")));
        add("CPU", attempt.machine.as_ref().map(|machine| machine.cpu.clone()));
        add("kernel", attempt.machine.as_ref().map(|machine| machine.kernel.clone()));
    }
    let variables = attempts.iter().flat_map(|attempt| &attempt.start.environment);
    for (name, value) in variables.filter(|(name, _)| TUNING.iter().any(|start| name.starts_with(start))) {
        add(name, Some(value.clone()));
    }
    setup
}
