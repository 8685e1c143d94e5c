//! Writes sharded tensors as ordinary safetensors files. Each rank gathers its own file's values a few at a time, and
//! all write at once.

use std::{
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::Result;
use rubrium_actors::checkpoint::Digests;
use tch::Tensor;

use crate::torch::{
    model::{Parts, Transformer, WeightWriter},
    ranks::{Ranks, Run, balance},
};

/// How many values a rank gathers and writes at a time.
const CHUNK: usize = 1 << 22;

/// A file's tensors in order of name, and where each is among the model's parameters.
#[derive(Clone, Default)]
struct File {
    tensors: Parts,
    runs: Vec<Run>,
}

impl File {
    fn len(&self) -> usize {
        self.runs.iter().map(|(_, run)| run.len()).sum()
    }

    /// Where some of the file's values are.
    fn runs_of(&self, values: Range<usize>) -> Vec<Run> {
        let mut passed = 0;
        let part = |(parameter, run): &Run| {
            let [start, end] = [values.start, values.end].map(|at| at.saturating_sub(passed).min(run.len()));
            passed += run.len();
            (start < end).then_some((*parameter, run.start + start..run.start + end))
        };
        self.runs.iter().filter_map(part).collect()
    }
}

/// The file that each rank writes. The last ranks may have none.
pub struct Layout<'a> {
    ranks: &'a Ranks,
    parameters: Vec<&'a Tensor>,
    files: Vec<File>,
}

impl<'a> Layout<'a> {
    /// Deals whole tensors to at most `most_files`, evenly by their sizes.
    pub fn new(model: &'a Transformer, ranks: &'a Ranks, most_files: usize) -> Self {
        let mut stored = Vec::new();
        for (parameter, (parts, _)) in model.parameters.iter().enumerate() {
            let mut end = 0;
            for part in parts {
                let start = end;
                end += part.1.iter().product::<i64>() as usize;
                stored.push((part, (parameter, start..end)));
            }
        }
        stored.sort_by_key(|(part, _)| *part);
        let sizes: Vec<usize> = stored.iter().map(|(_, (_, run))| run.len()).collect();
        let mut files = vec![File::default(); most_files.min(stored.len())];
        for (file, (part, run)) in balance(&sizes, files.len()).into_iter().zip(stored) {
            files[file].tensors.push(part.clone());
            files[file].runs.push(run);
        }
        Self { ranks, parameters: model.tensors().collect(), files }
    }

    /// Writes sets of shards, each under the path that it would have as one file.
    pub fn write(&self, sets: &[(PathBuf, &[Tensor])]) -> Result<Digests> {
        let written = sets.iter().map(|(path, shards)| self.write_set(path, shards)).collect::<Result<Vec<_>>>()?;
        let digests = written.into_iter().flatten().collect::<Result<_>>()?;
        if self.ranks.rank == 0 {
            let files = Vec::from_iter(self.files.iter().map(|file| &file.tensors));
            sets.iter().try_for_each(|(path, _)| WeightWriter::write_index(path, &files))?;
        }
        Ok(digests)
    }

    /// The inner result is that of this rank's file. One that can't write goes on sending what the others wait for.
    fn write_set(&self, path: &Path, shards: &[Tensor]) -> Result<Option<Result<(PathBuf, String)>>> {
        let Ranks { rank, size, .. } = *self.ranks;
        let path = WeightWriter::shard_path(path, rank, self.files.len());
        let mut writer = self.files.get(rank).map(|file| WeightWriter::create(&path, &file.tensors));
        for start in (0..self.files.iter().map(File::len).max().unwrap_or(0)).step_by(CHUNK) {
            let mut wanted: Vec<_> = self.files.iter().map(|file| file.runs_of(start..start + CHUNK)).collect();
            wanted.resize(size, Vec::new());
            let pieces = self.ranks.gather_runs(&self.parameters, shards, &wanted)?;
            writer = writer.map(|writer| pieces.iter().try_fold(writer?, WeightWriter::append));
        }
        Ok(writer.map(|writer| writer?.finish()))
    }
}
