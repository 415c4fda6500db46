//! What is still to be sent somewhere. It is in the store, so it outlasts a replica and an outage of the receiver.
//!
//! A letter is a file named `<run>@<time>-<unique>.<tries>`. Whoever makes the file with the next number has the
//! next try, so no two replicas send one letter at once.

use crate::backend::{Store, layout};
use anyhow::Result;
use bytes::Bytes;

#[derive(Clone)]
pub struct Outbox {
    store: Store,
    destination: String,
}

#[derive(Clone)]
pub struct Letter {
    pub run: String,
    /// It is the same for each try.
    pub name: String,
    pub written_unix_s: f64,
    pub tries: u32,
    pub tried_unix_s: f64,
}

impl Outbox {
    pub fn new(store: Store, destination: String) -> Self {
        Self { store, destination }
    }

    fn folder(&self) -> String {
        format!("{}/{}", layout::OUTBOX, self.destination)
    }

    fn path(&self, name: &str, tries: u32) -> String {
        format!("{}/{name}.{tries}", self.folder())
    }

    /// Returns true to one caller only, for each event of a run.
    pub async fn is_news(&self, run: &str, event: &str) -> Result<bool> {
        let key = crate::sha256_of(format!("{} {event}", self.destination).as_bytes());
        self.store.create(&format!("{}/{run}/{key:.24}", layout::TOLD), Bytes::new()).await
    }

    pub fn new_name(run: &str) -> String {
        format!("{run}@{}-{}", crate::now_unix_s() as u64, crate::random_word(8))
    }

    pub async fn put(&self, run: &str, name: &str, content: Bytes) -> Result<()> {
        self.store.only_for(self.store.readers_of_run(run).await?).put(&self.path(name, 0), content).await
    }

    /// The oldest first.
    pub async fn letters(&self) -> Result<Vec<Letter>> {
        let letter = |(file, tried_unix_s): (String, f64)| {
            let (name, tries) = file.rsplit_once('.')?;
            let (run, mark) = name.split_once('@')?;
            let (written_unix_s, tries) = (mark.split_once('-')?.0.parse().ok()?, tries.parse().ok()?);
            Some(Letter { run: run.into(), name: name.into(), written_unix_s, tries, tried_unix_s })
        };
        let mut letters =
            Vec::from_iter(self.store.modified_unix_s(&self.folder()).await?.into_iter().filter_map(letter));
        letters.sort_by(|a, b| {
            a.written_unix_s.total_cmp(&b.written_unix_s).then((&a.name, b.tries).cmp(&(&b.name, a.tries)))
        });
        letters.dedup_by(|later, first| later.name == first.name);
        Ok(letters)
    }

    /// Takes the next try, and returns the content, unless somebody else has been faster or it is closed to us.
    pub async fn take(&self, letter: &Letter) -> Result<Option<Bytes>> {
        let (last, next) = (self.path(&letter.name, letter.tries), self.path(&letter.name, letter.tries + 1));
        let readers = self.store.readers(&last).await?;
        let Some(content) = self.store.get_if_open(&last).await? else { return Ok(None) };
        if !self.store.only_for(readers).create(&next, content.clone()).await? {
            return Ok(None);
        }
        // Another may have taken it, sent it and removed it since we read it.
        let is_ours = self.store.exists(&last).await?;
        if let Some(tries) = letter.tries.checked_sub(1).filter(|_| is_ours) {
            // It is still there if the last taker died.
            self.store.delete(&self.path(&letter.name, tries)).await?;
        }
        self.store.delete(if is_ours { &last } else { &next }).await?;
        Ok(is_ours.then_some(content))
    }

    /// Of a letter that we have taken.
    pub async fn remove(&self, letter: &Letter) -> Result<()> {
        self.store.delete(&self.path(&letter.name, letter.tries + 1)).await
    }
}

/// A new run with this id then has events of its own.
pub async fn forget(store: &Store, run: &str) -> Result<()> {
    let folder = format!("{}/{run}", layout::TOLD);
    let paths = Vec::from_iter(store.files(&folder).await?.iter().map(|name| format!("{folder}/{name}")));
    store.delete_all(paths).await?;
    store.remove_if_empty(&folder).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{Access, Location};

    #[tokio::test]
    async fn a_try_is_taken_once_also_by_one_whose_listing_is_old() {
        let folder = tempfile::tempdir().unwrap();
        let store =
            Store::open(&Location::Directory(folder.path().into()), false, Access::Write).await.unwrap();
        let outbox = Outbox::new(store.clone(), "there".into());
        assert!(outbox.letters().await.unwrap().is_empty());
        outbox.put("a.1", &Outbox::new_name("a.1"), "words".into()).await.unwrap();
        let first = outbox.letters().await.unwrap().remove(0);
        assert_eq!((&*first.run, outbox.take(&first).await.unwrap()), ("a.1", Some("words".into())));
        assert_eq!(outbox.take(&first).await.unwrap(), None);
        let second = outbox.letters().await.unwrap().remove(0);
        assert!(second.tries == 1 && outbox.take(&second).await.unwrap().is_some());
        outbox.remove(&second).await.unwrap();
        assert!(outbox.take(&second).await.unwrap().is_none() && outbox.letters().await.unwrap().is_empty());

        let is_news = async || outbox.is_news("a.1", "failed").await.unwrap();
        assert_eq!([is_news().await, is_news().await], [true, false]);
        forget(&store, "a.1").await.unwrap();
        assert!(is_news().await);
    }
}
