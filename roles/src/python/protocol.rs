//! What the child says: a JSON line for each event, with the number of the call that it belongs to.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value as Json;

pub const MOST_BYTES: usize = 16 << 20;

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Returned {
        value: Json,
        /// A name, a part and a whole.
        #[serde(default)]
        figures: Vec<(String, f64, f64)>,
    },
    Skipped(String),
    /// A traceback.
    Raised(String),
    /// A question for a model, whose answer carries the same number.
    Asked {
        number: u64,
        question: Json,
    },
}

/// `None` once the child has gone, even if that was within a line.
pub fn read(from: &mut impl BufRead, most_bytes: usize) -> Result<Option<(u64, Event)>> {
    let mut line = Vec::new();
    // A socket whose peer left something unread ends with an error.
    _ = from.take(most_bytes as u64 + 1).read_until(b'\n', &mut line);
    if line.ends_with(b"\n") {
        return serde_json::from_slice(&line).map(Some).context("its reply can't be read");
    }
    ensure!(line.len() <= most_bytes, "its reply is over the limit of {} MiB", most_bytes >> 20);
    Ok(None)
}

#[cfg(test)]
mod tests {
    use std::io::{self, BufReader};

    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    #[test]
    fn an_endless_line_and_a_bottomless_value_are_refused() {
        assert!(read(&mut BufReader::new(io::repeat(b' ')), 1000).is_err());
        let deep = format!("[1, {{\"returned\": {{\"value\": {}\n", "[".repeat(100_000));
        assert!(read(&mut deep.as_bytes(), MOST_BYTES).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn whole_lines_come_back_however_the_stream_is_split_or_cut(
            events in vec((any::<u64>(), "(?s).{0,40}"), 0..8), buffer in 1..64usize, cut in 0..900usize,
        ) {
            let line = |(call, text): &(u64, String)| format!("{}\n", json!([call, { "raised": text }]));
            let stream = events.iter().map(line).collect::<String>().into_bytes();
            let stream = &stream[..cut.min(stream.len())];
            let mut reader = BufReader::with_capacity(buffer, stream);
            for (call, text) in events.into_iter().take(stream.iter().filter(|&&byte| byte == b'\n').count()) {
                prop_assert_eq!(read(&mut reader, 1000).unwrap(), Some((call, Event::Raised(text))));
            }
            prop_assert_eq!(read(&mut reader, 1000).unwrap(), None);
        }

        #[test]
        fn a_damaged_line_is_never_taken_for_the_end_or_read_past_the_limit(
            damage in vec((0..48usize, any::<u8>()), 0..4), limit in 30..70usize,
        ) {
            let mut line = br#"[7,{"returned":{"value":[1,0.5],"figures":[]}}] "#.to_vec();
            damage.iter().for_each(|&(place, byte)| line[place] = byte);
            line.push(b'\n');
            let mut rest = line.as_slice();
            let found = read(&mut rest, limit);
            prop_assert!(line.len() - rest.len() <= limit + 1 && !matches!(found, Ok(None)));
            prop_assert!(!damage.is_empty() || found.is_ok() == (limit >= 48));
        }
    }
}
