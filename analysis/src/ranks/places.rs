//! Ties a rank to its member, its node and its GPU.

use super::times::{RankState, RankTable};
use crate::attempt::Attempt;
use crate::hardware::Gpus;
use std::collections::BTreeMap;
use trainmeter_model::RankPlace;

pub struct Places<'a> {
    pub ranks: BTreeMap<u32, &'a RankState>,
    /// By attempt.
    rosters: BTreeMap<usize, Vec<u32>>,
    pub attempts: &'a [Attempt],
    pub gpus: &'a Gpus,
}

impl<'a> Places<'a> {
    pub fn new(table: &'a RankTable, attempts: &'a [Attempt], gpus: &'a Gpus) -> Self {
        let (ranks, mut rosters) = (table.current(attempts), BTreeMap::<_, Vec<_>>::new());
        ranks.iter().for_each(|(rank, state)| rosters.entry(state.attempt).or_default().push(*rank));
        Self { ranks, rosters, attempts, gpus }
    }

    /// How many ranks the job has, if all have been seen. Under a launcher, the rest may be on other nodes.
    pub fn world_size(&self) -> Option<u32> {
        let told = self.ranks.values().filter_map(|rank| rank.described.ranks).max();
        let is_whole =
            self.ranks.keys().next_back().is_some_and(|last| *last as usize + 1 == self.ranks.len());
        let has_all = !self.attempts.iter().all(|attempt| attempt.member.is_launcher());
        told.or((is_whole && has_all).then_some(self.ranks.len() as u32))
    }

    /// The ranks that an attempt is known to run.
    pub fn roster(&self, attempt: usize) -> &[u32] {
        self.rosters.get(&attempt).map_or(&[], |ranks| ranks)
    }

    /// The rank of an attempt that is one rank, and not a launcher of several.
    pub fn only_rank(&self, index: usize) -> Option<u32> {
        let attempt = &self.attempts[index];
        match self.roster(index) {
            [only] => Some(*only),
            [] if attempt.source.role != "launcher" => attempt.source.rank,
            _ => None,
        }
    }

    /// `seen_by` is the attempt that has told of it, which may be its launcher's on another node.
    pub fn of(&self, rank: Option<u32>, seen_by: usize) -> RankPlace {
        let state = rank.and_then(|rank| self.ranks.get(&rank));
        let index = state.map_or(seen_by, |state| state.attempt);
        let attempt = &self.attempts[index];
        let is_here = state.is_some() || rank.is_none() || attempt.source.role != "launcher";
        let gpu = self.gpu(state.copied(), index).filter(|_| is_here);
        RankPlace {
            rank,
            member: attempt.member.clone(),
            node: Some(attempt.source.node.clone()).filter(|node| is_here && !node.is_empty()),
            gpu_index: gpu.and_then(|uuid| self.gpus.get(uuid)?.described.index),
            gpu: gpu.cloned(),
        }
    }

    fn gpu(&self, state: Option<&'a RankState>, index: usize) -> Option<&'a String> {
        let visible = &self.attempts[index].gpu_uuids;
        if let [only] = &visible[..] {
            return Some(only);
        }
        let rank = &state?.described;
        let computes_on =
            |uuid: &&String| self.gpus.get(uuid).zip(rank.pid).is_some_and(|(gpu, pid)| gpu.is_used_by(pid));
        let by_process = match Vec::from_iter(visible.iter().filter(computes_on))[..] {
            [only] => Some(only),
            _ => None,
        };
        // With a GPU for each rank of the node, launchers' users pick it by the local rank.
        let local_ranks = rank.local_ranks.map_or(self.roster(index).len(), |count| count as usize);
        let by_custom = || visible.get(rank.local_rank? as usize).filter(|_| local_ranks == visible.len());
        rank.gpu_uuid.as_ref().or(by_process).or_else(by_custom)
    }
}
