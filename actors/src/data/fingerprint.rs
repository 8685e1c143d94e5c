//! Enough about a run's tasks to tell, when it resumes, whether and where they have changed.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Dataset, Tasks};

const MOST_BLOCKS: usize = 1024;

/// Of the tasks to train on, and of those held out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint([Print; 2]);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Print {
    count: usize,
    /// A hash of each run of tasks, in order.
    blocks: Vec<u64>,
}

fn block_length(count: usize) -> usize {
    count.div_ceil(MOST_BLOCKS).max(1)
}

impl Print {
    fn of(tasks: &Tasks) -> Self {
        let hash = |block: &[u32]| block.iter().fold(0, |seed, task| xxh3_64_with_seed(&task.to_le_bytes(), seed));
        Self { count: tasks.len(), blocks: tasks.digests().chunks(block_length(tasks.len())).map(hash).collect() }
    }
}

impl Dataset {
    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint([&self.train, &self.held_out].map(Print::of))
    }

    pub fn compare(&self, earlier: &Fingerprint) -> Result<()> {
        for ((sort, tasks), then) in
            [("tasks", &self.train), ("held-out tasks", &self.held_out)].into_iter().zip(&earlier.0)
        {
            let now = Print::of(tasks);
            if now.count != then.count {
                bail!("the {sort} differ from the run's: it had {}, and now there are {}", then.count, now.count);
            }
            if let Some(block) = now.blocks.iter().zip(&then.blocks).position(|(now, then)| now != then) {
                let length = block_length(now.count);
                let near = if length == 1 { "at".into() } else { format!("among the {length} from") };
                bail!("the {sort} differ from the run's, first {near} {}", tasks.get(block * length)?.place);
            }
        }
        Ok(())
    }
}
