//! MFU and energy for each unit of work, over the steady window.

mod peaks;

use crate::attempt::Attempt;
use crate::hardware::{GpuState, Gpus};
use crate::progress::{Declarations, ProgressSummary};
use trainmeter_model::text::tidy;
use trainmeter_model::{Efficiency, Missing, RateScope, RateUnit};

/// A GPU that ran kernels for less of the steady window did not do the work.
const LEAST_BUSY: f64 = 0.01;
const FLOPS_PER_PARAMETER: f64 = 6.0;

/// A figure, or why there is none.
type Reasoned<T> = Result<T, String>;

pub fn derive(
    report: &ProgressSummary<'_>,
    declared: &Declarations,
    gpus: &Gpus,
    attempts: &[Attempt],
    all_came: bool,
    missing: &mut Missing,
) -> Efficiency {
    let crews =
        Vec::from_iter(crews(&report.windows, gpus, attempts).into_iter().map(|(windows, seen)| {
            Ok((workers(&windows, seen, report, declared, gpus, all_came)?, windows))
        }));
    let crews: Reasoned<Vec<_>> = crews.into_iter().collect();
    let crews =
        crews.and_then(|crews| match crews.iter().all(|(workers, _)| workers.len() == crews[0].0.len()) {
            true => Ok(crews),
            false => Err("the number of GPUs changed between attempts".into()),
        });
    let workers =
        crews.clone().map(|crews| Vec::from_iter(crews.into_iter().flat_map(|(workers, _)| workers)));
    let count = declared.gpus.ok_or(()).or_else(|()| match (&crews, report.world_size) {
        (Ok(crews), _) => Ok(crews[0].0.len() as u32),
        // A saved log has no GPUs to contradict its own count.
        (Err(_), Some(world_size)) if gpus.all().is_empty() => Ok(world_size as u32),
        (Err(reason), _) => Err(reason.clone()),
    });
    let peak = peak(report, declared, gpus, &workers);
    let achieved = device_tflops(report, declared, &count);
    let is_shared = workers.as_ref().is_ok_and(|workers| workers.iter().any(|gpu| gpu.is_shared));
    let alone = if is_shared { Err("another job computed on the same GPU".to_owned()) } else { Ok(()) };
    let mfu = alone.clone().and(achieved.clone()).and_then(|(tflops, _)| match tflops / peak.clone()?.0 {
        mfu if mfu <= 1.0 => Ok(mfu),
        mfu => Err(format!(
            "it would be {:.0}%, so the count of operations, the precision or the number of GPUs is wrong",
            mfu * 100.0
        )),
    });
    let power_w = alone.and(crews).and_then(|crews| mean_power_w(&crews));
    let joules_per = |unit: RateUnit, flag: &str| {
        let power_w = power_w.clone()?;
        let rate = report
            .steady(&unit, RateScope::Job)
            .ok_or(format!("the job's {unit} is not known: pass {flag}"))?;
        Ok(power_w / rate)
    };

    let mut publish = |key: &str, figure: Reasoned<f64>| {
        let explain = |reason| missing.insert(format!("efficiency.{key}"), reason);
        figure.map(tidy).map_err(explain).ok()
    };
    Efficiency {
        mfu: publish("mfu", mfu),
        joules_per_token: publish("joules_per_token", joules_per(RateUnit::Tokens, "--tokens-per-step")),
        joules_per_sample: publish("joules_per_sample", joules_per(RateUnit::Samples, "--samples-per-step")),
        precision: peak.clone().ok().and_then(|(_, precision)| precision),
        peak_tflops: publish("peak_tflops", peak.map(|(tflops, _)| tflops)),
        flops_source: achieved.ok().map(|(_, source)| source),
        gpus: publish("gpus", count.map(f64::from)).map(|count| count as u32),
    }
}

type Windows = Vec<(f64, f64)>;

/// Splits the steady window where the job moved to other GPUs, and gives the GPUs that it had in each part.
fn crews<'a>(
    windows: &[(f64, f64)],
    gpus: &'a Gpus,
    attempts: &[Attempt],
) -> Vec<(Windows, Vec<&'a GpuState>)> {
    // Each attempt holds its GPUs until its member's next attempt starts.
    let mut order = Vec::from_iter(0..attempts.len());
    order.sort_by(|&a, &b| {
        attempts[a]
            .member
            .cmp(&attempts[b].member)
            .then(attempts[a].started_s.total_cmp(&attempts[b].started_s))
    });
    let (mut held, mut moves_s) = (vec![f64::MIN..f64::MAX; attempts.len()], Vec::new());
    for pair in order.windows(2).filter(|pair| attempts[pair[0]].member == attempts[pair[1]].member) {
        let at_s = attempts[pair[1]].started_s;
        (held[pair[0]].end, held[pair[1]].start) = (at_s, at_s);
        moves_s.push(at_s);
    }
    moves_s.sort_by(f64::total_cmp);
    let at = |at_s: f64| {
        Vec::from_iter(gpus.all().into_iter().filter(|gpu| {
            gpu.attempts().next().is_none() || gpu.attempts().any(|index| held[index].contains(&at_s))
        }))
    };
    let moves_before = |window: &(f64, f64)| moves_s.partition_point(|move_s| *move_s <= window.1);
    let parts = windows.chunk_by(|a, b| moves_before(a) == moves_before(b));
    let crews = Vec::from_iter(parts.map(|part| (part.to_vec(), at(part[0].1))));
    if crews.is_empty() { vec![(Vec::new(), at(moves_s.last().copied().unwrap_or(0.0)))] } else { crews }
}

/// Of the GPUs that the job had in these windows, those that did the work. A visible GPU is not always a used one.
fn workers<'a>(
    windows: &[(f64, f64)],
    seen: Vec<&'a GpuState>,
    report: &ProgressSummary<'_>,
    declared: &Declarations,
    gpus: &'a Gpus,
    all_came: bool,
) -> Reasoned<Vec<&'a GpuState>> {
    let mut observed: Vec<(&GpuState, Option<f64>)> =
        seen.into_iter().map(|gpu| (gpu, gpu.busy_within(windows))).collect();
    let seen = observed.len();
    if seen == 0 {
        return Err(format!("no GPU was observed: {}", gpus.absence()));
    }
    let worked = observed.iter().filter(|(_, busy)| busy.is_none_or(|busy| busy >= LEAST_BUSY)).count();
    match (declared.gpus.map(|count| count as usize), report.world_size.map(|count| count as usize)) {
        (Some(count), _) if count > seen => {
            return Err(format!("--gpus is {count}, but only {seen} were observed"));
        }
        (Some(count), _) => {
            observed.sort_by(|a, b| b.1.unwrap_or(0.0).total_cmp(&a.1.unwrap_or(0.0)));
            observed.truncate(count);
        }
        _ if !all_came => {
            return Err("some agents never reported, so their GPUs are not known: pass --gpus".into());
        }
        (None, Some(world_size)) if world_size != seen => {
            return Err(format!(
                "the job's world size is {world_size}, but {seen} GPUs were observed: pass --gpus"
            ));
        }
        _ if worked != seen => {
            return Err(format!("{seen} GPUs were observed, but {worked} worked: pass --gpus"));
        }
        _ => {}
    }
    Ok(observed.into_iter().map(|(gpu, _)| gpu).collect())
}

fn mean_power_w(crews: &[(Vec<&GpuState>, Windows)]) -> Reasoned<f64> {
    let (mut joules, mut seconds) = (0.0, 0.0);
    for (workers, windows) in crews {
        let part_s: f64 = windows.iter().map(|(from_s, to_s)| to_s - from_s).sum();
        seconds += part_s;
        for gpu in workers {
            if gpu.is_slice() {
                return Err("a MIG instance shares its board's power with others".into());
            }
            let name = gpu
                .described
                .index
                .map_or(gpu.described.uuid.clone(), |index| format!("GPU {index} on {}", gpu.node));
            let power_w = gpu.power_w_within(windows).or((part_s < 1.0 && crews.len() == 1).then_some(0.0));
            joules += part_s * power_w.ok_or(format!("the energy of {name} was not measured throughout"))?;
        }
    }
    if seconds < 1.0 {
        Err("no steady second of training can be placed in time".into())
    } else {
        Ok(joules / seconds)
    }
}

fn peak(
    report: &ProgressSummary<'_>,
    declared: &Declarations,
    gpus: &Gpus,
    workers: &Reasoned<Vec<&GpuState>>,
) -> Reasoned<(f64, Option<String>)> {
    let precision = Some(&declared.precision).filter(|precision| !precision.is_empty());
    if let Some(peak) = declared.peak_tflops {
        return Ok((peak, precision.cloned()));
    }
    let candidates = workers.clone().unwrap_or_else(|_| gpus.all());
    let name = |gpu: &GpuState| gpu.described.name.clone().unwrap_or_else(|| "an unnamed GPU".into());
    let Some(first) = candidates.first() else {
        return Err("no GPU was observed: pass --peak-tflops".into());
    };
    if candidates.iter().any(|gpu| gpu.is_slice()) {
        return Err("a MIG instance has no published peak: pass --peak-tflops".into());
    }
    if candidates.iter().any(|gpu| name(gpu) != name(first)) {
        return Err("the GPUs are of different models: pass --peak-tflops".into());
    }
    if precision.is_none() && report.precision.as_deref() == Some("fp32") {
        return Err("a job in 32 bits may multiply in TF32: pass --precision fp32 or tf32".into());
    }
    let precision = precision.or(report.precision.as_ref()).map(String::as_str);
    let peak = peaks::peak_tflops(&name(first), precision);
    let unknown = || {
        format!("no {} peak is known for {}: pass --peak-tflops", precision.unwrap_or("dense"), name(first))
    };
    peak.map(|(tflops, precision)| (tflops, Some(precision.into()))).ok_or_else(unknown)
}

/// What one GPU achieved, and who counted the operations.
fn device_tflops(
    report: &ProgressSummary<'_>,
    declared: &Declarations,
    count: &Reasoned<u32>,
) -> Reasoned<(f64, String)> {
    let per_device = |unit: RateUnit| -> Option<Reasoned<f64>> {
        let rate = report.steady(&unit, RateScope::Job).map(|job| Ok(job / f64::from(count.clone()?)));
        match report.steady(&unit, RateScope::Device) {
            // A device's own figure needs no count, but one divided by a doubtful world size does.
            Some(device) if rate.is_none() || report.printed_per_device.contains(&unit) => Some(Ok(device)),
            _ => rate,
        }
    };
    let from_tokens = |flops: f64, source: &str| {
        let tokens =
            per_device(RateUnit::Tokens).ok_or("tokens/s is not known: pass --tokens-per-step")??;
        Ok((tokens * flops / 1e12, source.to_owned()))
    };
    let from_parameters = |count: f64| from_tokens(FLOPS_PER_PARAMETER * count, "6 x parameters");
    match (declared.flops_per_token, declared.parameters, per_device(RateUnit::Tflop), report.parameters) {
        (Some(flops), ..) => from_tokens(flops, "--flops-per-token"),
        (_, Some(parameters), ..) | (_, _, None, Some(parameters)) => from_parameters(parameters),
        (_, _, Some(tflops), _) => Ok((tflops?, "log".into())),
        _ => Err("no FLOP count: pass --flops-per-token".into()),
    }
}
