//! `trainmeter logs`

use crate::results::RunArgument;
use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;
use trainmeter_agent::logs::RankLines;
use trainmeter_collector::reader::no_run;
use trainmeter_model::{AttemptOutput, Member};
use trainmeter_proto::text::is_unprintable;
use trainmeter_render::list::some_names;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MOST_NAMED: usize = 8;

#[derive(clap::Args)]
pub struct Logs {
    /// Go on printing until the run ends
    #[arg(long, short)]
    follow: bool,
    /// Only this member's output, such as worker-3
    #[arg(long)]
    member: Option<String>,
    /// Only this rank's
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    /// Only that of this start of each member, from 1
    #[arg(long, value_name = "N")]
    attempt: Option<usize>,
    #[command(flatten)]
    run: RunArgument,
}

/// How far one attempt's output has been printed.
#[derive(Default)]
struct Position {
    offset: u64,
    escapes: anstream::adapter::StripStr,
    lines: RankLines,
    /// Some line has named its rank.
    has_ranks: bool,
}

impl Position {
    /// Without colours, and without anything else that could steer a terminal. Progress bars still redraw.
    fn plain(&mut self, text: &str) -> String {
        let plain = String::from_iter(self.escapes.strip_next(text));
        plain.replace(|character| is_unprintable(character) && !"\n\r\t".contains(character), " ")
    }

    fn of_rank(&mut self, text: &str, rank: u32, ranks_here: &[u32]) -> String {
        let mut own = String::new();
        self.lines.push(text.as_bytes(), ranks_here, |whose, line| {
            self.has_ranks = true;
            own.extend([line, "\n"].into_iter().filter(|_| whose == rank));
        });
        own
    }
}

impl Logs {
    /// A rank's own agent has its output alone. Otherwise it is among that of an agent around several.
    fn choose<'a>(&self, all: &'a [AttemptOutput]) -> Vec<&'a AttemptOutput> {
        let is_asked = |one: &&AttemptOutput| {
            self.member.as_ref().is_none_or(|member| one.member.as_str() == member)
                && self.attempt.is_none_or(|number| one.attempt == number)
        };
        let mut chosen = Vec::from_iter(all.iter().filter(is_asked));
        if let Some(rank) = self.rank {
            let fit = |one: &AttemptOutput| {
                (
                    one.ranks == [rank],
                    one.ranks.contains(&rank),
                    one.ranks.is_empty() || one.member.is_launcher(),
                )
            };
            let best = chosen.iter().map(|one| fit(one)).max();
            chosen.retain(|one| Some(fit(one)) == best && fit(one) != (false, false, false));
        }
        chosen
    }

    pub async fn run(self) -> Result<()> {
        let (results, id) = &self.run.for_reading().await?;
        let (mut positions, mut last) = (BTreeMap::<(Member, usize), Position>::new(), None);
        loop {
            let output = results.output(id).await?.with_context(|| no_run(&**results, id))?;
            let chosen = self.choose(&output.attempts);
            for one in chosen.iter().filter(|one| one.is_kept) {
                let key = (one.member.clone(), one.attempt);
                let position = positions.entry(key.clone()).or_default();
                if position.offset >= one.end {
                    continue;
                }
                let Some(more) =
                    results.output_text(id, one.member.as_str(), one.attempt, position.offset).await?
                else {
                    continue;
                };
                let mut text = position.plain(&more.text);
                position.offset = more.end;
                if let Some(rank) = self.rank.filter(|rank| one.ranks != [*rank]) {
                    let own = position.of_rank(&text, rank, &one.ranks);
                    // The only process of a job is its rank 0.
                    let is_alone =
                        rank == 0 && one.ranks.is_empty() && !one.member.is_launcher() && !position.has_ranks;
                    text = if is_alone { text } else { own };
                }
                if !text.is_empty() && last.replace(key.clone()) != Some(key) && chosen.len() > 1 {
                    let title = format!("==> {}, attempt {}, on {} <==", one.member, one.attempt, one.node);
                    text = format!("\n{}\n{text}", trainmeter_proto::text::printable(&title));
                }
                // This ends when the reader has gone.
                if std::io::stdout()
                    .write_all(text.as_bytes())
                    .and_then(|()| std::io::stdout().flush())
                    .is_err()
                {
                    return Ok(());
                }
            }
            if !self.follow || !output.is_running {
                return self.explain(id, &output.attempts, &chosen, last.is_some());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Fails if nothing was printed for another reason than that the job was silent.
    fn explain(
        &self,
        id: &str,
        all: &[AttemptOutput],
        chosen: &[&AttemptOutput],
        has_printed: bool,
    ) -> Result<()> {
        let known = Vec::from_iter(all.iter().map(|one| format!(" {} attempt {}", one.member, one.attempt)));
        ensure!(
            !chosen.is_empty(),
            "{id} has no such member, rank or attempt; it has{}",
            some_names(&known, MOST_NAMED)
        );
        ensure!(chosen.iter().any(|one| one.is_kept), "{id} ran with --no-output");
        let is_mixed = chosen.iter().any(|one| one.end > 0 && one.ranks.len() != 1);
        ensure!(
            has_printed || self.rank.is_none() || !is_mixed,
            "no line of {id} says that it is this rank's; torchrun --tee 3, mpirun --tag-output and srun --label mark them"
        );
        Ok(())
    }
}
