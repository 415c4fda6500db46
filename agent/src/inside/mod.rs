//! `run --inside`: the Python files that are loaded into the job. [`crate::logs::events`] reads what they write.

pub const METER_FILE: &str = "trainmeter_meter.py";

pub const PYTHON_FILES: &[(&str, &str)] = &[
    ("sitecustomize.py", include_str!("python/sitecustomize.py")),
    ("trainmeter_batches.py", include_str!("python/trainmeter_batches.py")),
    ("trainmeter_clocks.py", include_str!("python/trainmeter_clocks.py")),
    (METER_FILE, include_str!("python/trainmeter_meter.py")),
    ("trainmeter_patches.py", include_str!("python/trainmeter_patches.py")),
];
