//! What one listing shows of an open run: its newer segments, its result, and whose turn it is to write its files.
//!
//! A turn only saves work. Two workers that both think it theirs lose no record, and the manifest shows if their
//! files have got mixed.

use crate::backend::{Store, layout};
use crate::records::{self, Listing};
use anyhow::Result;

/// A turn's number comes again after the turn was given back, and its time then tells the two apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Turn {
    pub number: u64,
    pub taken_unix_s: f64,
}

/// Which segments to list.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Since {
    /// Those written from this Unix time on.
    Time(f64),
    /// None.
    End,
}

impl Since {
    pub const START: Self = Self::Time(0.0);

    /// What must be listed to find the segments that follow these.
    pub fn after(known: &Listing, margin_s: f64) -> Self {
        Self::Time((known.settled_unix_s() - margin_s).max(0.0))
    }

    pub fn covers(self, name: &str) -> bool {
        matches!(self, Self::Time(unix_s) if records::written_unix_s(name) >= unix_s)
    }
}

#[derive(Clone)]
pub struct Survey {
    pub since: Since,
    pub segments: Listing,
    pub turn: Option<Turn>,
    /// When a worker last took a turn, or wrote a result or a checkpoint.
    pub worked_unix_s: f64,
    /// It changes whenever `result.json` does.
    pub result_tag: Option<String>,
}

fn turn_path(id: &str, number: u64) -> String {
    format!("{id}/{}{number}", layout::TURN)
}

impl Survey {
    pub async fn of(store: &Store, id: &str, since: Since) -> Result<Self> {
        let after = match since {
            Since::Time(unix_s) if unix_s >= 1.0 => {
                records::path_of(&format!("{:016}", (unix_s - 1.0) as u64 * 1_000_000))
            }
            Since::Time(_) => layout::RECORDS.into(),
            Since::End => layout::RECOVERY.into(),
        };
        let own_result = layout::beside_foreign(layout::RESULT);
        let found = store.between(id, &after, &own_result).await?;
        let segments = found.iter().filter_map(|(path, file)| {
            Some((path.strip_prefix(layout::RECORDS)?.strip_prefix('/')?.to_owned(), file.size_bytes))
        });
        let turns = found.iter().filter_map(|(path, file)| {
            Some(Turn {
                number: path.strip_prefix(layout::TURN)?.parse().ok()?,
                taken_unix_s: file.modified_unix_s,
            })
        });
        let work = found.iter().filter(|(path, _)| {
            layout::is_recovery(path) || [layout::RESULT, &own_result].contains(&path.as_str())
        });
        Ok(Self {
            since,
            segments: Listing::from_sizes(segments.collect())?,
            turn: turns.max_by_key(|turn| turn.number),
            worked_unix_s: work.map(|(_, file)| file.modified_unix_s).fold(0.0, f64::max),
            result_tag: found.get(layout::RESULT).and_then(|file| file.tag.clone()),
        })
    }

    /// Takes the turn after the one that this survey shows, unless another worker has just done so.
    pub async fn take_turn(&self, store: &Store, id: &str) -> Result<Option<Turn>> {
        let number = self.turn.map_or(1, |turn| turn.number.saturating_add(1));
        if !store.create(&turn_path(id, number), Default::default()).await? {
            return Ok(None);
        }
        if let Some(earlier) = self.turn {
            store.delete(&turn_path(id, earlier.number)).await?;
        }
        Ok(Self::of(store, id, Since::End).await?.turn.filter(|turn| turn.number == number))
    }
}

impl Turn {
    pub async fn is_held(self, store: &Store, id: &str) -> Result<bool> {
        Ok(Survey::of(store, id, Since::End).await?.turn == Some(self))
    }

    pub async fn give_back(self, store: &Store, id: &str) -> Result<()> {
        // With any that a killed worker has left below it.
        let found = store.between(id, layout::TURN, &format!("{}~", layout::TURN)).await?.into_keys();
        let numbers = found.filter_map(|path| path.strip_prefix(layout::TURN)?.parse().ok());
        store
            .delete_all(
                numbers.filter(|number| *number <= self.number).map(|number| turn_path(id, number)).collect(),
            )
            .await?;
        store.remove_if_empty(&format!("{id}/{}", layout::RECOVERY)).await
    }
}
