//! Writes a batch as prost would, in one pass. prost goes over each record four times, once for each length around it.

use prost::encoding::{bool, int64, message};
use trainmeter_proto::varint::push;
use trainmeter_proto::{Batch, Record, StoredBatch};

/// A field with a length, which is filled in afterwards.
#[inline]
fn delimited(field: u8, bytes: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    bytes.extend([field << 3 | 2, 0]);
    let start = bytes.len();
    write(bytes);
    let mut length = bytes.len() - start;
    bytes[start - 1] = length as u8 & 0x7f;
    for at in start.. {
        length >>= 7;
        if length == 0 {
            break;
        }
        bytes[at - 1] |= 0x80;
        bytes.insert(at, length as u8 & 0x7f);
    }
}

#[inline]
fn write_record(Record { sequence, monotonic_ns, unix_ns, payload }: &Record, bytes: &mut Vec<u8>) {
    for (field, number) in [(1, *sequence), (2, *monotonic_ns as u64), (3, *unix_ns as u64)] {
        if number != 0 {
            bytes.push(field << 3);
            push(number, bytes);
        }
    }
    if !payload.is_empty() {
        bytes.push(4 << 3 | 2);
        push(payload.len() as u64, bytes);
        bytes.extend_from_slice(payload);
    }
}

fn write_batch(Batch { source, records, sent_unix_ns, urgent }: &Batch, bytes: &mut Vec<u8>) {
    source.iter().for_each(|source| message::encode(1, source, bytes));
    records.iter().for_each(|record| delimited(2, bytes, |bytes| write_record(record, bytes)));
    if *sent_unix_ns != 0 {
        int64::encode(3, sent_unix_ns, bytes);
    }
    if *urgent {
        bool::encode(4, urgent, bytes);
    }
}

/// As a `Segment` of this one batch. Two such, one after the other, are one with both batches.
pub fn write(StoredBatch { batch, received_unix_ns, observed }: &StoredBatch, bytes: &mut Vec<u8>) {
    delimited(1, bytes, |bytes| {
        batch.iter().for_each(|batch| delimited(1, bytes, |bytes| write_batch(batch, bytes)));
        if *received_unix_ns != 0 {
            int64::encode(2, received_unix_ns, bytes);
        }
        observed.iter().for_each(|observed| message::encode(3, observed, bytes));
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use prost::Message;
    use trainmeter_proto::{Observed, Segment, Source};

    #[test]
    fn it_writes_the_same_bytes_as_prost() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut number = |bits: u32| rng.i64(..) >> (64 - bits) >> rng.u32(..bits);
        for _ in 0..2000 {
            let count = number(4).abs();
            let records = Vec::from_iter((0..count).map(|_| Record {
                sequence: number(64) as u64,
                monotonic_ns: number(64),
                unix_ns: number(3),
                payload: vec![7; number(17).unsigned_abs() as usize].into(),
            }));
            let source = (number(3) != 0).then(|| Source { node: "n".into(), ..Source::default() });
            let batch = Batch { source, records, sent_unix_ns: number(3), urgent: number(3) == 0 };
            let observed = (number(3) == 0).then(|| Observed { exit_code: Some(1), ..Observed::default() });
            let stored =
                StoredBatch { batch: (count != 3).then_some(batch), received_unix_ns: number(3), observed };
            let mut bytes = Vec::new();
            write(&stored, &mut bytes);
            assert!(bytes == Segment { batches: vec![stored], packed: None }.encode_to_vec());
        }
    }
}
