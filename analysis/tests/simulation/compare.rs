//! The gate's rates of error, on runs that differ by chance.

use crate::throughput::{noisy, timed};
use crate::{gaussian, runs};
use fastrand::Rng;
use trainmeter_analysis::compare::{Rules, Side, Verdict, compare};

#[test]
fn a_slowdown_is_caught_and_equal_runs_pass() {
    let trials = runs(100);
    for (repeats, spread) in [(1, 0.01), (2, 0.01), (3, 0.01), (5, 0.02)] {
        let rng = &mut Rng::with_seed(repeats);
        let mut group = |speed: f64| {
            let run = |_| {
                let own_speed = speed * (1.0 + spread * gaussian(rng));
                Side {
                    result: timed(noisy(rng, 0.5, 0.03).take(200).map(|time| time / own_speed)),
                    setup: Default::default(),
                }
            };
            Vec::from_iter((0..repeats).map(run))
        };
        let mut verdicts = Vec::new();
        for _ in 0..trials {
            let baseline = group(1.0);
            verdicts.push(
                [1.0, 0.9].map(|speed| compare(&baseline, &group(speed), &Rules::default()).unwrap().verdict),
            );
        }
        let share = |index: usize, verdict| {
            100.0 * verdicts.iter().filter(|pair| pair[index] == verdict).count() as f64 / trials as f64
        };
        let (caught, passed, accused) =
            (share(1, Verdict::Regression), share(0, Verdict::Pass), share(0, Verdict::Regression));
        println!(
            "{repeats} runs a side that differ by {spread}: caught {caught:.1}%, equal pass {passed:.1}%, accused {accused:.1}%, slow pass {:.1}%",
            share(1, Verdict::Pass)
        );
        assert!(caught >= 90.0 && passed >= 90.0 && accused <= 5.0);
    }
}
