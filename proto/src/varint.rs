//! Protobuf's varints, for the values of samples. prost's own go through `Buf` and `BufMut`, which takes several
//! times as long.

#[inline]
pub fn zigzag(value: i64) -> u64 {
    (value << 1 ^ value >> 63) as u64
}

#[inline]
pub fn unzigzag(value: u64) -> i64 {
    (value >> 1) as i64 ^ -((value & 1) as i64)
}

#[inline]
pub fn push(mut value: u64, bytes: &mut Vec<u8>) {
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
}

/// For bytes that we have written, or that [`count`] has checked.
#[inline]
pub fn take(bytes: &mut &[u8]) -> u64 {
    let (mut value, mut shift) = (0, 0);
    while let Some(&byte) = bytes.split_off_first() {
        value |= u64::from(byte & 0x7f).wrapping_shl(shift);
        if byte < 0x80 {
            break;
        }
        shift += 7;
    }
    value
}

/// How many varints there are, unless one is cut short, too long or has needless bytes.
#[inline]
pub fn count(bytes: &[u8]) -> Option<usize> {
    let (mut count, mut length) = (0, 0);
    for &byte in bytes {
        if (byte == 0 && length > 0) || (length == 9 && byte > 1) {
            return None;
        }
        (count, length) = if byte < 0x80 { (count + 1, 0) } else { (count, length + 1) };
    }
    (length == 0).then_some(count)
}

/// Unless it is cut short, too long or has needless bytes.
#[inline(always)]
pub fn take_shortest(bytes: &mut &[u8]) -> Option<u64> {
    let (mut value, mut shift) = (0, 0);
    loop {
        let &byte = bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return (shift == 0 || (byte > 0 && (shift < 63 || byte == 1))).then_some(value);
        }
        shift = Some(shift + 7).filter(|&shift| shift < 64)?;
    }
}
