//! Batches as columns of integers, in which samples take a fifth of the room. `Packed` in the proto has the format.
//!
//! Nothing is lost: a payload is taken apart only if putting it together again gives the same bytes.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use prost::encoding::{encode_varint, encoded_len_varint};
use std::collections::HashMap;
use trainmeter_proto::samples::{VALUES, take_apart};
use trainmeter_proto::varint::{self, unzigzag, zigzag};
use trainmeter_proto::{Batch, Column, Observed, Packed, Record, Series, Source, StoredBatch};

/// A frame is held whole while it is written or read.
const MOST_NUMBERS: usize = 8 << 20;
const MOST_VERBATIM_BYTES: usize = 8 << 20;
/// An instance's batches have a few heads at most. Were there more, some would only be kept twice.
const HEADS_TRIED: usize = 4;
/// A few rows, so that a series does not grow a byte at a time.
const FIRST_VALUES_BYTES: usize = 256;

// The columns: for each batch, for each record, for each series and place in it, and then its values.
const HEAD: usize = 0;
const RECORDS: usize = 1;
const RECEIVED: usize = 2;
const SENT: usize = 3;
const OF_A_RECORD: usize = 4;
const VERBATIM_BYTES: usize = 8;
const BASE: usize = 9;
const IS_CHAINED: usize = 10;
const FIRST_VALUE: usize = 11;

/// How many whole bytes of a number have a plane each, and how many bits the rest take.
fn planes(bits: u32) -> (usize, usize) {
    match bits as usize % 8 {
        0 => (bits as usize / 8, 0),
        rest => (bits as usize / 8, rest.next_power_of_two()),
    }
}

/// A column that is being written. A plane gets its zeros only when something else follows them.
#[derive(Clone, Default)]
struct Planes {
    count: usize,
    /// The bits that any number has.
    bits: u64,
    planes: [Vec<u8>; 8],
}

impl Planes {
    fn extend(&mut self, numbers: &[u64]) {
        let bits = numbers.iter().fold(0, |all, number| all | number);
        for (index, plane) in self.planes.iter_mut().enumerate().filter(|(index, _)| bits >> (8 * index) > 0)
        {
            plane.resize(self.count, 0);
            plane.extend(numbers.iter().map(|number| (number >> (8 * index)) as u8));
        }
        (self.count, self.bits) = (self.count + numbers.len(), self.bits | bits);
    }

    fn into_column(mut self) -> Column {
        let bits = 64 - self.bits.leading_zeros();
        let (whole, rest) = planes(bits);
        self.planes[..bits.div_ceil(8) as usize].iter_mut().for_each(|plane| plane.resize(self.count, 0));
        let mut bytes = self.planes[..whole].concat();
        if let Some(in_a_byte) = 8_usize.checked_div(rest) {
            let joined =
                |parts: &[u8]| parts.iter().rev().fold(0, |byte, &part| byte << rest | u32::from(part)) as u8;
            bytes.extend(self.planes[whole].chunks(in_a_byte).map(joined));
        }
        Column { count: self.count as u64, bits, planes: bytes }
    }
}

fn write_column(numbers: &[u64]) -> Column {
    let mut planes = Planes::default();
    planes.extend(numbers);
    planes.into_column()
}

fn read_column(column: &Column) -> Result<std::vec::IntoIter<u64>> {
    let (count, (whole, rest)) = (column.count as usize, planes(column.bits));
    ensure!(
        column.bits <= 64
            && count <= 4 * MOST_NUMBERS
            && column.planes.len() == count * whole + (count * rest).div_ceil(8),
        "a column has the wrong size"
    );
    let mut numbers = vec![0; count];
    for plane in 0..whole {
        numbers
            .iter_mut()
            .zip(&column.planes[plane * count..])
            .for_each(|(number, &byte)| *number |= u64::from(byte) << (8 * plane));
    }
    if let Some(in_a_byte) = 8_usize.checked_div(rest) {
        for (numbers, &byte) in numbers.chunks_mut(in_a_byte).zip(&column.planes[whole * count..]) {
            for (place, number) in numbers.iter_mut().enumerate() {
                *number |= (u64::from(byte) >> (place * rest) & ((1 << rest) - 1)) << (8 * whole);
            }
        }
    }
    Ok(numbers.into_iter())
}

#[derive(Default)]
struct Head {
    /// Of its last record: the sequence, the monotonic time, the wall clock's lead, and the series.
    last: [i64; 4],
    /// By key, count and opening.
    series: HashMap<Vec<u8>, usize>,
    last_series: Option<usize>,
}

/// Of one series.
struct Values {
    /// Row after row as they came, which is a sixth of their size as numbers.
    bytes: Vec<u8>,
    /// The series that came next last time. An agent samples its GPUs in turn.
    successor: Option<usize>,
}

#[derive(Default)]
pub struct Packer {
    packed: Packed,
    heads: Vec<Head>,
    /// By instance.
    head_indexes: HashMap<u64, Vec<usize>>,
    columns: [Vec<u64>; FIRST_VALUE],
    values: Vec<Values>,
    last_received_ns: i64,
    numbers: usize,
}

impl Packer {
    pub fn is_empty(&self) -> bool {
        self.heads.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.numbers >= MOST_NUMBERS || self.packed.verbatim.len() >= MOST_VERBATIM_BYTES
    }

    fn head_of(&mut self, stored: &StoredBatch) -> usize {
        fn head(stored: &StoredBatch) -> (Option<(&Option<Source>, bool)>, &Option<Observed>) {
            (stored.batch.as_ref().map(|batch| (&batch.source, batch.urgent)), &stored.observed)
        }
        let (batch, observed) = head(stored);
        let instance = batch.and_then(|(source, _)| source.as_ref()).map_or(0, |source| source.instance);
        let indexes = self.head_indexes.entry(instance).or_default();
        let mut latest = indexes.iter().rev().take(HEADS_TRIED).copied();
        latest.find(|&index| head(&self.packed.heads[index]) == (batch, observed)).unwrap_or_else(|| {
            let batch =
                batch.map(|(source, urgent)| Batch { source: source.clone(), urgent, ..Batch::default() });
            self.packed.heads.push(StoredBatch { batch, received_unix_ns: 0, observed: observed.clone() });
            indexes.push(self.heads.len());
            self.heads.push(Head::default());
            self.heads.len() - 1
        })
    }

    /// Its number, from 1.
    fn series_of(&mut self, head: usize, key: u8, width: usize, opening: &[u8]) -> usize {
        let (Head { last_series, series: named, .. }, all) = (&mut self.heads[head], &mut self.packed.series);
        let is_like = |known: &Series| {
            (known.key, known.width as usize, &known.opening[..]) == (key.into(), width, opening)
        };
        let guess =
            last_series.and_then(|last| self.values[last].successor).filter(|&next| is_like(&all[next]));
        let index = guess.unwrap_or_else(|| {
            *named.entry([&[key, width as u8], opening].concat()).or_insert_with(|| {
                all.push(Series { key: key.into(), opening: opening.into(), width: width as u32, rows: 0 });
                self.values.push(Values { bytes: Vec::with_capacity(FIRST_VALUES_BYTES), successor: None });
                all.len() - 1
            })
        });
        last_series.replace(index).into_iter().for_each(|last| self.values[last].successor = Some(index));
        index + 1
    }

    pub fn push(&mut self, stored: &StoredBatch) {
        let received_ns = stored.received_unix_ns;
        let (records, sent_ns) =
            stored.batch.as_ref().map_or((&[][..], 0), |batch| (&batch.records, batch.sent_unix_ns));
        let index = self.head_of(stored);
        let since_ns = received_ns.wrapping_sub(std::mem::replace(&mut self.last_received_ns, received_ns));
        let of_batch = [
            (HEAD, index as u64),
            (RECORDS, records.len() as u64),
            (RECEIVED, zigzag(since_ns)),
            (SENT, zigzag(received_ns.wrapping_sub(sent_ns))),
        ];
        of_batch.into_iter().for_each(|(column, number)| self.columns[column].push(number));

        for &Record { sequence, monotonic_ns, unix_ns, ref payload } in records {
            let mut series = 0;
            if let Some((opening, values)) = take_apart(payload)
                && let Some(width @ 1..256) = varint::count(values)
            {
                series = self.series_of(index, payload[0], width, opening);
                self.packed.series[series - 1].rows += 1;
                self.values[series - 1].bytes.extend(values);
                self.numbers += width;
            } else {
                self.columns[VERBATIM_BYTES].push(payload.len() as u64);
                self.packed.verbatim.extend(&payload[..]);
            }
            for (place, now) in
                [sequence as i64, monotonic_ns, unix_ns.wrapping_sub(monotonic_ns), series as i64]
                    .into_iter()
                    .enumerate()
            {
                self.columns[OF_A_RECORD + place].push(zigzag(
                    now.wrapping_sub(std::mem::replace(&mut self.heads[index].last[place], now)),
                ));
            }
            self.numbers += 4;
        }
    }

    pub fn finish(mut self) -> Packed {
        let width = self.packed.series.iter().map(|series| series.width as usize).max().unwrap_or(0);
        let (mut places, mut by_place, mut room) = (vec![Place::default(); width], Vec::new(), Vec::new());
        for (series, values) in self.packed.series.iter().zip(std::mem::take(&mut self.values)) {
            let (mut values, width, rows) = (&values.bytes[..], series.width as usize, series.rows as usize);
            by_place.resize(width * rows, 0);
            for row in 0..rows {
                (0..width).for_each(|at| by_place[at * rows + row] = unzigzag(varint::take(&mut values)));
            }
            places
                .iter_mut()
                .zip(by_place.chunks(rows))
                .for_each(|(place, values)| place.push(values, &mut room));
        }
        for place in &places {
            self.columns[BASE].extend(&place.bases);
            self.columns[IS_CHAINED]
                .extend(place.are_chained.iter().map(|&is_chained| u64::from(is_chained)));
        }
        let own = self.columns.into_iter().map(|numbers| write_column(&numbers));
        self.packed.columns =
            own.chain(places.into_iter().map(|place| place.numbers.into_column())).collect();
        self.packed
    }
}

/// The values at one place of the samples, one series after another.
#[derive(Clone, Default)]
struct Place {
    bases: Vec<u64>,
    are_chained: Vec<bool>,
    numbers: Planes,
}

impl Place {
    fn push(&mut self, values: &[i64], room: &mut Vec<u64>) {
        let (mut base, mut is_chained) = (values[0], false);
        if values.iter().fold(0, |differences, value| differences | value ^ base) == 0 {
            self.numbers.count += values.len();
        } else {
            let least = values.iter().copied().fold(base, i64::min);
            let steps = || values.windows(2).map(|pair| zigzag(pair[1].wrapping_sub(pair[0])));
            let offsets = || values.iter().map(|value| value.wrapping_sub(least) as u64);
            // A counter is smaller as its steps, and noise as its distance from the least.
            is_chained = steps().fold(0, u64::saturating_add) < offsets().fold(0, u64::saturating_add);
            room.clear();
            if is_chained {
                room.extend([0].into_iter().chain(steps()));
            } else {
                room.extend(offsets());
                base = least;
            }
            self.numbers.extend(room);
        }
        self.bases.push(zigzag(base));
        self.are_chained.push(is_chained);
    }
}

/// Gives the batches back one at a time, so that their records are never all in memory.
pub struct Unpacker {
    heads: Vec<(StoredBatch, [i64; 4])>,
    columns: Vec<std::vec::IntoIter<u64>>,
    /// Each with its values, row after row, and how many of those have been given.
    series: Vec<(Series, Vec<i64>, usize)>,
    verbatim: Bytes,
    last_received_ns: i64,
}

const SHORT: &str = "a column is too short";

impl Unpacker {
    pub fn new(packed: Packed) -> Result<Self> {
        let (fixed, of_values) =
            packed.columns.split_at_checked(FIRST_VALUE).context("columns are missing")?;
        let mut columns = fixed.iter().map(read_column).collect::<Result<Vec<_>>>()?;
        let sizes = || packed.series.iter().map(|series| series.width as usize * series.rows as usize);
        let is_sound =
            packed.series.iter().all(|series| (1..=of_values.len()).contains(&(series.width as usize)));
        ensure!(
            is_sound && sizes().fold(0, usize::saturating_add) <= 4 * MOST_NUMBERS,
            "a series has the wrong size"
        );
        let mut values = Vec::from_iter(sizes().map(|size| vec![0; size]));
        for (place, column) in of_values.iter().enumerate() {
            let mut numbers = read_column(column)?;
            for (series, values) in
                packed.series.iter().zip(&mut values).filter(|(series, _)| series.width as usize > place)
            {
                let (mut base, is_chained) =
                    (unzigzag(columns[BASE].next().context(SHORT)?), columns[IS_CHAINED].next() == Some(1));
                ensure!(numbers.len() >= series.rows as usize, SHORT);
                for (row, number) in values.chunks_exact_mut(series.width as usize).zip(&mut numbers) {
                    row[place] = base.wrapping_add(if is_chained { unzigzag(number) } else { number as i64 });
                    base = if is_chained { row[place] } else { base };
                }
            }
        }
        Ok(Self {
            heads: packed.heads.into_iter().map(|head| (head, [0; 4])).collect(),
            columns,
            series: packed
                .series
                .into_iter()
                .zip(values)
                .map(|(series, values)| (series, values, 0))
                .collect(),
            verbatim: packed.verbatim.into(),
            last_received_ns: 0,
        })
    }

    fn batch(&mut self, head: u64) -> Option<StoredBatch> {
        let (head, last) = self.heads.get_mut(head as usize)?;
        let mut next = |column: usize| self.columns[column].next();
        self.last_received_ns = self.last_received_ns.wrapping_add(unzigzag(next(RECEIVED)?));
        let (sent_unix_ns, mut payloads, mut parts) =
            (self.last_received_ns.wrapping_sub(unzigzag(next(SENT)?)), Vec::new(), Vec::new());
        for _ in 0..next(RECORDS)? {
            for (place, number) in last.iter_mut().enumerate() {
                *number = number.wrapping_add(unzigzag(next(OF_A_RECORD + place)?));
            }
            let start = payloads.len();
            if last[3] == 0 {
                let length =
                    Some(next(VERBATIM_BYTES)? as usize).filter(|&length| length <= self.verbatim.len())?;
                payloads.extend(&self.verbatim.split_to(length)[..]);
            } else {
                let (series, values, given) = self.series.get_mut((last[3] as usize).wrapping_sub(1))?;
                let row = values.get(*given..*given + series.width as usize)?;
                *given += row.len();
                let length = row.iter().map(|&value| encoded_len_varint(zigzag(value))).sum::<usize>();
                payloads.push(series.key as u8);
                encode_varint(
                    (series.opening.len() + 1 + encoded_len_varint(length as u64) + length) as u64,
                    &mut payloads,
                );
                payloads.extend(&series.opening);
                payloads.push(VALUES);
                encode_varint(length as u64, &mut payloads);
                row.iter().for_each(|&value| varint::push(zigzag(value), &mut payloads));
            }
            parts.push((*last, start..payloads.len()));
        }
        let payloads = Bytes::from(payloads);
        let record = |([sequence, monotonic_ns, lead_ns, _], span): ([i64; 4], _)| Record {
            sequence: sequence as u64,
            monotonic_ns,
            unix_ns: monotonic_ns.wrapping_add(lead_ns),
            payload: payloads.slice(span),
        };
        let StoredBatch { batch, observed, .. } = head.clone();
        let batch = batch.map(|batch| Batch {
            records: parts.into_iter().map(record).collect(),
            sent_unix_ns,
            ..batch
        });
        Some(StoredBatch { batch, observed, received_unix_ns: self.last_received_ns })
    }
}

impl Iterator for Unpacker {
    type Item = Result<StoredBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let head = self.columns[HEAD].next()?;
        Some(self.batch(head).context(SHORT))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use trainmeter_proto::{Kind, Sample};

    fn number(rng: &mut fastrand::Rng) -> i64 {
        if rng.u8(..20) == 0 {
            *rng.choice(&[i64::MIN, i64::MAX]).unwrap()
        } else {
            rng.i64(..) >> rng.u32(..64)
        }
    }

    fn batches(rng: &mut fastrand::Rng) -> Vec<StoredBatch> {
        let shift = rng.u32(..64);
        let record = |rng: &mut fastrand::Rng| {
            let values = Vec::from_iter((0..rng.usize(..4)).map(|_| number(rng) >> shift));
            let sample =
                Sample { subject: "x".repeat(100 * rng.usize(..3)), metrics: vec![1; values.len()], values };
            let mut payload =
                rng.choice([Kind::GpuSample, Kind::HostSample]).unwrap()(sample).into_payload_bytes();
            // As a newer agent, or a broken one, might send it.
            if rng.u8(..4) == 0 {
                let at = rng.usize(..payload.len());
                payload[at] = *rng.choice(&[0, 0x80, VALUES, rng.clone().u8(..)]).unwrap();
            }
            Record {
                sequence: number(rng) as u64,
                monotonic_ns: number(rng),
                unix_ns: number(rng),
                payload: payload.into(),
            }
        };
        let batch = |_| {
            let source = Some(Source { instance: rng.u64(..2), ..Source::default() });
            let batch = Batch {
                source,
                records: (0..rng.usize(..30)).map(|_| record(rng)).collect(),
                sent_unix_ns: number(rng),
                urgent: rng.bool(),
            };
            StoredBatch { batch: Some(batch), received_unix_ns: number(rng), observed: None }
        };
        (0..8).map(batch).collect()
    }

    #[test]
    fn any_batches_come_back_byte_for_byte_and_damage_is_no_panic() {
        for seed in 0..500 {
            let (rng, mut packer) = (&mut fastrand::Rng::with_seed(seed), Packer::default());
            let batches = batches(rng);
            batches.iter().for_each(|batch| packer.push(batch));
            let mut packed = packer.finish();
            assert_eq!(
                Unpacker::new(packed.clone()).unwrap().collect::<Result<Vec<_>>>().unwrap(),
                batches,
                "seed {seed}"
            );
            let (first, second) = (rng.usize(..packed.columns.len()), rng.usize(..packed.columns.len()));
            packed.columns.swap(first, second);
            Unpacker::new(packed).into_iter().flatten().for_each(drop);
        }
    }
}
