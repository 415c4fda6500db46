//! `trainmeter parse`

use crate::destination::{Credentials, StoreFlags};
use crate::read::print_result;
use anyhow::{Context, Result};
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use trainmeter_agent::job::Description;
use trainmeter_agent::recorder::SavedLog;
use trainmeter_agent::recorder::exports;
use trainmeter_agent::redact::Secrets;
use trainmeter_agent::user::{self, Topic};
use trainmeter_analysis::Run;
use trainmeter_analysis::{Fold, Now};
use trainmeter_collector::Settings;
use trainmeter_collector::ingest::Collector;
use trainmeter_model::{Lease, RunResult};
use trainmeter_proto::{Batch, StoredBatch, names};
use trainmeter_store::DEFAULT_LEASE;
use trainmeter_store::backend::{Location, Store};

#[derive(clap::Args)]
pub struct Parse {
    /// A job's saved output, an events file, a TensorBoard event file or trainer_state.json; - for standard input
    log: PathBuf,
    /// Print the whole result
    #[arg(long)]
    json: bool,
    /// Also say which lines were read, as what, and what was left out; with --json, on standard error
    #[arg(long, conflicts_with = "store")]
    explain: bool,
    /// Also keep it as a run in this store
    #[arg(long)]
    store: Option<Location>,
    #[command(flatten)]
    credentials: Credentials,
    #[command(flatten)]
    description: Description,
}

impl Parse {
    pub async fn run(mut self, team_labels: Vec<(String, String)>) -> Result<()> {
        self.description.team_labels = team_labels;
        self.description.check();
        let cannot_read = || format!("cannot read {}", self.log.display());
        let (mut input, stem): (Box<dyn Read>, _) = match self.log.to_str() {
            Some("-") => (Box::new(io::stdin()), "stdin".into()),
            _ => (
                Box::new(File::open(&self.log).with_context(cannot_read)?),
                self.log.file_stem().unwrap_or_default().to_string_lossy(),
            ),
        };
        let mut text = Vec::new();
        if self.explain {
            exports::plain(input)
                .and_then(|mut plain| plain.read_to_end(&mut text))
                .with_context(cannot_read)?;
            input = Box::new(io::Cursor::new(text.clone()));
        }
        let log =
            SavedLog::open(input, &self.description, &stem, self.store.is_some(), Secrets::of_this_process())
                .with_context(cannot_read)?;
        let batches = log.map(|batch| batch.with_context(cannot_read));
        let (result, location) = match self.store {
            Some(store) => {
                let credentials = self.credentials;
                let store = StoreFlags { store, credentials }.for_writing().await?;
                let result = keep(batches, store.clone()).await?;
                let location = store.locate(&result.id);
                (result, Some(location))
            }
            None => {
                let id = self.description.run_id.as_ref().or(self.description.name.as_ref());
                let run = fold(batches, &names::stem(id.map_or(&stem, |id| id), "log"))?;
                if self.explain {
                    let secrets = Secrets::of_this_process();
                    let clean = |line: &[u8]| secrets.by_name("", &String::from_utf8_lossy(line));
                    let explained = trainmeter_render::lines_read::text(&run.lines_read, &text, clean) + "\n";
                    if self.json { eprint!("{explained}") } else { crate::print(&explained)? }
                }
                (run.result, None)
            }
        };
        print_result(&result, location.as_deref(), self.json)
    }
}

fn fold(batches: impl Iterator<Item = Result<Batch>>, id: &str) -> Result<Run> {
    // A second thread folds while this one reads.
    let (sender, read) = std::sync::mpsc::sync_channel(1);
    let folding = std::thread::spawn(move || {
        let mut fold = Fold::default();
        for batch in read {
            fold.push(StoredBatch { batch: Some(batch), ..StoredBatch::default() }, &mut |_| {});
        }
        fold
    });
    for batch in batches {
        if sender.send(batch?).is_err() {
            break;
        }
    }
    drop(sender);
    let fold = folding.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    let now = Now { unix_s: 0.0, lease: Lease::Of(DEFAULT_LEASE) };
    Ok(fold.finish(id, now, &mut |_| {}))
}

async fn keep(batches: impl Iterator<Item = Result<Batch>>, store: Store) -> Result<RunResult> {
    let collector = Collector::new(store, Settings::EMBEDDED);
    let mut id = String::new();
    for batch in batches {
        let ack = collector.submit(StoredBatch::of(batch?), &Default::default()).await?.await?;
        if !ack.warning.is_empty() {
            user::warn_once(Topic::Identity, &ack.warning);
        }
        id = ack.run_id;
    }
    collector.derive(&id).await?;
    collector.written(&id).await
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The simulations do the same for GPUs and faults. This covers what the log formats leave in a fold.
    #[test]
    fn a_fold_of_any_log_can_be_saved_after_each_record() {
        let logs = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/logs")).unwrap();
        let logs = Vec::from_iter(
            logs.map(|entry| entry.unwrap().path()).filter(|path| path.extension() == Some("log".as_ref())),
        );
        assert!(logs.len() > 40);
        for path in logs {
            let log = Box::new(std::fs::File::open(&path).unwrap());
            let log = SavedLog::open(log, &Default::default(), "it", false, Secrets::default()).unwrap();
            let (mut plain, mut resumed) = (Fold::default(), Fold::default());
            for batch in log.map(Result::unwrap) {
                for record in &batch.records {
                    let one = Batch {
                        source: batch.source.clone(),
                        records: vec![record.clone()],
                        ..Batch::default()
                    };
                    let one = StoredBatch { batch: Some(one), ..StoredBatch::default() };
                    plain.push(one.clone(), &mut |_| {});
                    resumed.push(one, &mut |_| {});
                    resumed = rmp_serde::from_slice(&rmp_serde::to_vec(&resumed).unwrap()).unwrap();
                }
            }
            let [plain, resumed] = [plain, resumed].map(|fold| {
                let run = fold.finish("it", Now { unix_s: 0.0, lease: Lease::Expired }, &mut |_| {});
                serde_json::to_value((run.result, run.details)).unwrap()
            });
            assert_eq!(plain, resumed, "{}", path.display());
        }
    }
}
