//! What the supervisor tells its helper: a `Hello`, any `Output`, an `Exit`.
//!
//! A frame is a tag byte, six little-endian `i64`s, a length and that many
//! bytes. Both ends come from one build, so the format has no version.

use std::io::{self, Read};

#[derive(Debug, Clone, PartialEq)]
pub enum Frame {
    Hello {
        /// When the job started.
        monotonic_ns: i64,
        /// After a restart, when the previous helper died.
        unheard_since_ns: Option<i64>,
        recorder_config: Vec<u8>,
    },
    Output(Chunk),
    Exit {
        monotonic_ns: i64,
        /// When the helper will be killed. It may read this long after it was sent.
        deadline_ns: i64,
        output_bytes: u64,
        ending: Ending,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub struct Chunk {
    pub monotonic_ns: i64,
    /// Counts the bytes of both streams, so a jump shows what was dropped.
    pub offset: u64,
    pub stderr: bool,
    pub data: Vec<u8>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Ending {
    /// The exit code as a shell reports it: 128 plus the signal, if one killed the job.
    pub code: u8,
    /// The signal that killed the job.
    pub signal: Option<i32>,
    /// The last request to stop that came from outside.
    pub stop_signal: Option<i32>,
    /// Why the command could not be started, or empty.
    pub start_error: String,
    /// Why some of its output could not be passed on, or empty.
    pub output_error: String,
}

const FIELDS: usize = 6;

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let errors;
        let (tag, fields, data): (u8, [i64; FIELDS], &[u8]) = match self {
            Self::Hello { monotonic_ns, unheard_since_ns, recorder_config } => {
                let unheard = unheard_since_ns.unwrap_or(0);
                (b'H', [*monotonic_ns, unheard, 0, 0, 0, 0], recorder_config)
            }
            Self::Output(chunk) => {
                let (offset, stderr) = (chunk.offset as i64, chunk.stderr.into());
                (b'O', [chunk.monotonic_ns, offset, stderr, 0, 0, 0], &chunk.data)
            }
            Self::Exit { monotonic_ns, deadline_ns, output_bytes, ending } => {
                let fields = [
                    *monotonic_ns,
                    *output_bytes as i64,
                    ending.code.into(),
                    ending.signal.unwrap_or(0).into(),
                    ending.stop_signal.unwrap_or(0).into(),
                    *deadline_ns,
                ];
                errors = format!("{}\0{}", ending.start_error, ending.output_error);
                (b'X', fields, errors.as_bytes())
            }
        };
        let mut bytes = vec![tag];
        for number in fields.into_iter().chain([data.len() as i64]) {
            bytes.extend(number.to_le_bytes());
        }
        bytes.extend(data);
        bytes
    }

    pub fn read(input: &mut impl Read) -> io::Result<Self> {
        let mut header = [0; 1 + 8 * (FIELDS + 1)];
        input.read_exact(&mut header)?;
        let (words, _) = header[1..].as_chunks();
        let [monotonic_ns, a, b, c, d, e, length] =
            std::array::from_fn(|index| i64::from_le_bytes(words[index]));
        let mut data = vec![0; length as usize];
        input.read_exact(&mut data)?;
        let unless_zero = |number: i64| (number != 0).then_some(number);
        let error = |index| {
            String::from_utf8_lossy(data.split(|&byte| byte == 0).nth(index).unwrap_or_default()).into_owned()
        };
        match header[0] {
            b'H' => Ok(Self::Hello { monotonic_ns, unheard_since_ns: unless_zero(a), recorder_config: data }),
            b'O' => Ok(Self::Output(Chunk { monotonic_ns, offset: a as u64, stderr: b != 0, data })),
            b'X' => Ok(Self::Exit {
                monotonic_ns,
                deadline_ns: e,
                output_bytes: a as u64,
                ending: Ending {
                    code: b as u8,
                    signal: unless_zero(c).map(|signal| signal as i32),
                    stop_signal: unless_zero(d).map(|signal| signal as i32),
                    start_error: error(0),
                    output_error: error(1),
                },
            }),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}
