//! Tells whether training has gone NaN, also where the log does not say `loss: nan`.
//!
//! Hugging Face's Trainer then logs a loss of 0, Megatron-LM logs none, and many JSON writers log null.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use trainmeter_proto::metrics::{has_room_for, is_gradient_norm, is_training_loss, is_validation_loss};

/// fp16 overflows now and then by design, and skips that step.
const LEAST_BAD_NORMS: u64 = 3;
/// At the start, the loss scale may need this many steps to come down.
const MOST_STEPS_TO_SCALE: i64 = 64;
/// A loss that falls from above this to exactly zero was not learnt away.
const LEAST_LIVE_LOSS: f64 = 0.01;

#[derive(Debug, Clone, PartialEq)]
pub struct Divergence {
    pub since_step: Option<i64>,
    /// The loss that it makes meaningless.
    pub loss: String,
    /// What the log shows, up to "since step …".
    pub sign: String,
}

/// The reports of one metric since it last had a sound value.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Streak {
    reports: u64,
    since_step: Option<i64>,
    /// The last sound value.
    sound: Option<f64>,
    /// The latest value; `None` is null.
    latest: Option<f64>,
    longest_before: u64,
    /// Counts the reports of all metrics.
    began_at: u64,
    reported_at: u64,
}

/// Watches what one rank reports.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LossWatcher {
    losses: BTreeMap<String, Streak>,
    validation_losses: BTreeMap<String, Streak>,
    norm: Streak,
    reports: u64,
    last_step: Option<i64>,
}

impl Streak {
    fn push(&mut self, value: Option<f64>, is_sound: bool, step: Option<i64>, at: u64) {
        if is_sound {
            (self.longest_before, self.reports, self.sound) =
                (self.longest_before.max(self.reports), 0, value);
        } else {
            if self.reports == 0 {
                (self.since_step, self.began_at) = (step, at);
            }
            self.reports += 1;
        }
        (self.latest, self.reported_at) = (value, at);
    }
}

impl LossWatcher {
    /// `None` is a null. With `zero_hides_nan`, the framework logs 0 for steps whose loss was NaN.
    /// Metrics other than losses and the gradient norm are ignored.
    pub fn push(&mut self, name: &str, value: Option<f64>, step: Option<i64>, zero_hides_nan: bool) {
        let (is_training, is_norm) = (is_training_loss(name), is_gradient_norm(name));
        if !(is_training || is_norm || is_validation_loss(name)) {
            return;
        }
        (self.reports, self.last_step) = (self.reports + 1, step);
        let is_sound = value.is_some_and(f64::is_finite);
        if is_norm {
            return self.norm.push(value, is_sound, step, self.reports);
        }
        let losses = if is_training { &mut self.losses } else { &mut self.validation_losses };
        if !losses.contains_key(name) && has_room_for(name, losses.len()) {
            losses.insert(name.into(), Streak::default());
        }
        if let Some(streak) = losses.get_mut(name) {
            let hides_nan = zero_hides_nan && is_training && value == Some(0.0);
            streak.push(value, is_sound && !hides_nan, step, self.reports);
        }
    }

    pub fn has_a_training_loss(&self) -> bool {
        !self.losses.is_empty()
    }

    /// For a job that reports no training loss. One set may be empty, and a job may write NaN before and between
    /// evaluations.
    pub fn divergence_in_validation(&self) -> Option<Divergence> {
        let has_diverged = |streak: &Streak| {
            streak.sound.is_some() && streak.latest.is_some() && streak.reports > 2 * streak.longest_before
        };
        let (name, streak) = self.validation_losses.first_key_value()?;
        self.validation_losses.values().all(has_diverged).then(|| Divergence {
            since_step: streak.since_step,
            loss: name.clone(),
            sign: format!("the {name} has not been a finite number"),
        })
    }

    pub fn divergence(&self) -> Option<Divergence> {
        // Beside the whole loss, a part of it may be NaN for a batch that lacks that task.
        let is_judged = |name: &str| name == "loss" || !self.losses.contains_key("loss");
        let losses = || self.losses.iter().filter(|(name, _)| is_judged(name));
        let found = |loss: &str, streak: &Streak, sign: String| Divergence {
            since_step: streak.since_step,
            loss: loss.into(),
            sign,
        };
        let by_loss = losses().filter(|(_, streak)| streak.reports > 0).find_map(|(name, streak)| {
            let sign = match streak.latest {
                Some(value) if !value.is_finite() => "has not been a finite number",
                Some(_) if self.norm.reports > 0 => {
                    "has been logged as 0, with a gradient norm that is not finite,"
                }
                Some(_) if self.norm.sound.is_none() && streak.sound > Some(LEAST_LIVE_LOSS) => {
                    "has been exactly 0, as the Trainer logs NaN,"
                }
                // A job may give its loss only every few steps, and null between.
                None if streak.reports > 1
                    && streak.reports > 2 * streak.longest_before
                    && self.outlasts_a_first_value(streak) =>
                {
                    "has been null, as many JSON writers log NaN,"
                }
                _ => return None,
            };
            Some(found(name, streak, format!("the {name} {sign}")))
        });
        let norm = &self.norm;
        let steps = self.last_step.zip(norm.since_step).map_or(0, |(last, since)| last.saturating_sub(since));
        let loss_has_stopped =
            losses().next().is_some() && losses().all(|(_, loss)| loss.reported_at < norm.began_at);
        let lasts = norm.reports >= LEAST_BAD_NORMS && (norm.sound.is_some() || steps > MOST_STEPS_TO_SCALE);
        by_loss.or_else(|| {
            (lasts || (loss_has_stopped && norm.reports > 1))
                .then(|| found("loss", norm, "the gradient norm has not been a finite number".into()))
        })
    }

    /// A loss that has never had a value may be one that is not yet due.
    fn outlasts_a_first_value(&self, streak: &Streak) -> bool {
        const MOST_REPORTS_BEFORE_A_VALUE: u64 = 10;
        streak.sound.is_some() || streak.reports > MOST_REPORTS_BEFORE_A_VALUE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a step, as `LOSS/NORM`; `-` is not reported.
    fn since(steps: &str, zero_hides_nan: bool) -> Option<i64> {
        let mut watcher = LossWatcher::default();
        for (word, step) in steps.split(' ').zip(1..) {
            for (name, text) in
                ["loss", "grad_norm"].into_iter().zip(word.split('/')).filter(|(_, text)| *text != "-")
            {
                watcher.push(name, text.parse().ok(), Some(step), zero_hides_nan);
            }
        }
        watcher.divergence().map(|found| found.since_step.unwrap())
    }

    #[test]
    fn nan_is_seen_however_it_is_logged() {
        assert_eq!(since("2 2 nan inf", false), Some(3));
        assert_eq!(since("2 2 null null", false), Some(3));
        assert_eq!(since("2/1 2/1 -/nan -/nan", false), Some(3));
        assert_eq!(since("2/1 2/1 2/nan 2/nan 2/nan", false), Some(3));
        assert_eq!(since("2/1 2/1 0/nan", true), Some(3));
        assert_eq!(since("2 2 0", true), Some(3));
    }

    #[test]
    fn healthy_training_is_not_accused() {
        for steps in [
            "2 nan 2",
            "2/inf 2/inf 2/inf 2/inf",
            "2/1 2/inf",
            "null null 2 null null 2 null null",
            "2 2 null",
            "2 0",
        ] {
            assert_eq!(since(steps, false), None, "{steps}");
        }
        assert_eq!([since("0.0001 0", true), since("2/1 0/0", true)], [None; 2]);
    }
}
