//! `500/500 ━━━━━━━━━━━━━━━━━━━━ 21s 42ms/step - accuracy: 0.8200 - loss: 0.5100`
//!
//! `evaluate` and `predict` draw the same bar, but not after an `Epoch n/m`
//! line. A fit of one epoch has no such line, so the first bar with a loss
//! counts too.

use super::prelude::*;
use regex::Regex;
use std::sync::LazyLock;

pub const ENTRY: Entry = Entry {
    name: "keras",
    hints: &["s/step", "s/sample", "- ETA: ", "s - loss: ", "Epoch "],
    new: || Box::new(Keras::default()),
};

static BAR: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"([0-9]+)/([0-9]+|Unknown) +(?:\[[=>.]+\] - |━+ |- )?(?:ETA: |([0-9]+)s[ -])";
    Regex::new(pattern).expect("a valid pattern")
});

#[derive(Default)]
struct Keras {
    epoch: i64,
    /// This epoch's bar has reached its end.
    closed: bool,
    /// The time is for each sample, as is the count.
    counts_samples: bool,
}

fn time_per(line: &str, what: &str) -> Option<Number> {
    let scales = [("us", 1e-6), ("ms", 1e-3), ("s", 1.0)];
    scales.iter().find_map(|(unit, scale)| Some(before(line, &format!("{unit}/{what}"))?.times(*scale)))
}

impl Format for Keras {
    fn read(&mut self, line: &str, found: &mut Found<'_>) {
        if let Some((_, _, "")) = line.trim().strip_prefix("Epoch ").and_then(fraction) {
            (self.epoch, self.closed) = (self.epoch + 1, false);
            return;
        }
        let Some(loss) = after(line, "- loss") else {
            return;
        };
        let Some(bar) = BAR.captures_iter(line).last() else {
            return;
        };
        let line = &line[bar.get_match().start()..];
        let validated = after(line, "val_loss").inspect(|loss| found.metric("val_loss", loss.value));
        let (Ok(done), false) = (bar[1].parse::<i64>(), self.closed) else {
            return;
        };
        let total = bar[2].parse().ok();
        self.closed = total == Some(done) || validated.is_some();
        self.counts_samples |= line.contains("s/sample");

        // Only the last draw shows the time taken; the others show the time left.
        let taken = bar.get(3).filter(|_| self.closed).and_then(|taken| leading(taken.as_str()));
        let from_total = taken.map(|(taken, _)| taken.times(1.0 / done as f64));
        let times = [time_per(line, "step"), time_per(line, "sample"), from_total];
        let time = times.into_iter().flatten().filter(|time| time.value > 0.0);
        let time = time.min_by(|a, b| a.resolution.total_cmp(&b.resolution));
        let figure = time.map(|time| match self.counts_samples {
            true => time.times(time.value.powi(-2)).figure(SamplesPerS, Job),
            false => time.step_time(),
        });
        found.step(Step {
            epoch: Some(self.epoch),
            total,
            averaging: Averaging::Running.into(),
            // The mean leaves out the first step, which compiles.
            mean_steps: Some(done - 1),
            after_pause: validated.is_some(),
            counts_work: self.counts_samples,
            ..step(done, [figure], Some(loss))
        });
    }
}
