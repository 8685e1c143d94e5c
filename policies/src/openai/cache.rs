//! Verdicts on disk: a line for each, in a file for each model, which several runs may add to at once.

use std::{
    collections::HashMap,
    fs::{DirBuilder, File},
    io::{BufRead, BufReader, Seek, Write},
    ops::Range,
    os::unix::fs::{DirBuilderExt, FileExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rubrium_actors::Verdict;
use xxhash_rust::xxh3::xxh3_128;

const KEY_DIGITS: usize = 32;

pub struct Cache {
    path: PathBuf,
    file: File,
    /// Where each verdict lies. Only this is held, since the judge's reasons may come to gigabytes.
    places: HashMap<u128, Range<u64>>,
}

impl Cache {
    /// `afresh` leaves what is already there unread.
    pub fn open(folder: &Path, model: &str, afresh: bool) -> Result<Self> {
        let path = folder.join(format!("{:032x}.log", xxh3_128(model.as_bytes())));
        let open = || {
            // Reasons quote the user's tasks.
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            let file = File::options().create(true).read(true).append(true).open(&path)?;
            let (mut places, mut start) = (HashMap::new(), 0);
            for line in BufReader::new(&file).split(b'\n').take_while(|_| !afresh) {
                let line = line?;
                let key =
                    line.get(..KEY_DIGITS).and_then(|key| u128::from_str_radix(str::from_utf8(key).ok()?, 16).ok());
                places.extend(key.map(|key| (key, start + KEY_DIGITS as u64..start + line.len() as u64)));
                start += line.len() as u64 + 1;
            }
            anyhow::Ok((file, places))
        };
        let (file, places) = open().with_context(|| format!("can't open the verdict cache {}", path.display()))?;
        Ok(Self { path, file, places })
    }

    /// A line that a crash cut short is as good as none.
    pub fn get(&self, key: u128) -> Option<Verdict> {
        let place = self.places.get(&key)?;
        let mut json = vec![0; (place.end - place.start) as usize];
        self.file.read_exact_at(&mut json, place.start).ok()?;
        serde_json::from_slice(&json).ok()
    }

    pub fn insert(&mut self, key: u128, verdict: &Verdict) -> Result<()> {
        let json = serde_json::to_string(verdict)?;
        // The newline goes first, so that it also ends any line that was cut short.
        let written = self.file.write_all(format!("\n{key:032x}{json}").as_bytes());
        let end = written.and_then(|()| self.file.stream_position());
        let end = end.with_context(|| format!("can't write the verdict cache {}", self.path.display()))?;
        self.places.insert(key, end - json.len() as u64..end);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_writers_share_a_file_and_a_torn_line_loses_only_itself() {
        let folder = tempfile::tempdir().unwrap();
        let open = |model| Cache::open(folder.path(), model, false).unwrap();
        let verdict =
            |n: u128| Verdict { values: vec![n as f64 / 10.0], p: vec![0.25], reason: "é\n".repeat(n as usize) };
        let mut caches = [open("judge"), open("judge")];
        for n in 0..6 {
            caches[n as usize % 2].insert(n, &verdict(n)).unwrap();
            assert_eq!(caches[n as usize % 2].get(n), Some(verdict(n)));
        }
        caches[0].file.set_len(caches[0].file.metadata().unwrap().len() - 3).unwrap();
        open("judge").insert(6, &verdict(6)).unwrap();

        let cache = open("judge");
        (0..7).for_each(|n| assert_eq!(cache.get(n), (n != 5).then(|| verdict(n))));
        assert_eq!(open("another").get(0), None);
    }
}
