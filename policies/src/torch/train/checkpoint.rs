//! Writes sharded tensors as ordinary safetensors files. Each rank gathers its own file's values a few at a time, and
//! all write at once.

use std::{
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::Result;
use rubrium_actors::Digests;
use tch::Tensor;

use crate::torch::{
    distributed::{ParameterSlice, ProcessGroup, balance},
    model::{TensorSpecs, Transformer, WeightWriter},
};

/// How many values a rank gathers and writes at a time.
const CHUNK: usize = 1 << 22;

/// A file's tensors in order of name, and where each is among the model's parameters.
#[derive(Clone, Default)]
struct File {
    tensors: TensorSpecs,
    slices: Vec<ParameterSlice>,
}

impl File {
    fn len(&self) -> usize {
        self.slices.iter().map(|(_, slice)| slice.len()).sum()
    }

    /// Where some of the file's values are.
    fn slices_of(&self, values: Range<usize>) -> Vec<ParameterSlice> {
        let mut passed = 0;
        let overlap = |(parameter, slice): &ParameterSlice| {
            let [start, end] = [values.start, values.end].map(|at| at.saturating_sub(passed).min(slice.len()));
            passed += slice.len();
            (start < end).then_some((*parameter, slice.start + start..slice.start + end))
        };
        self.slices.iter().filter_map(overlap).collect()
    }
}

/// The file that each rank writes. The last ranks may have none.
pub struct CheckpointLayout<'a> {
    ranks: &'a ProcessGroup,
    parameters: Vec<&'a Tensor>,
    files: Vec<File>,
}

impl<'a> CheckpointLayout<'a> {
    /// Assigns whole tensors to at most `max_files`, evenly by their sizes.
    pub fn new(model: &'a Transformer, ranks: &'a ProcessGroup, max_files: usize) -> Self {
        let mut stored = Vec::new();
        for (parameter, (specs, _)) in model.parameters.iter().enumerate() {
            let mut end = 0;
            for spec in specs {
                let start = end;
                end += spec.1.iter().product::<i64>() as usize;
                stored.push((spec, (parameter, start..end)));
            }
        }
        stored.sort_by_key(|(spec, _)| *spec);
        let sizes: Vec<usize> = stored.iter().map(|(_, (_, slice))| slice.len()).collect();
        let mut files = vec![File::default(); max_files.min(stored.len())];
        for (file, (spec, slice)) in balance(&sizes, files.len()).into_iter().zip(stored) {
            files[file].tensors.push(spec.clone());
            files[file].slices.push(slice);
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
        let ProcessGroup { rank, world_size, .. } = *self.ranks;
        let path = WeightWriter::shard_path(path, rank, self.files.len());
        let mut writer = self.files.get(rank).map(|file| WeightWriter::create(&path, &file.tensors));
        for start in (0..self.files.iter().map(File::len).max().unwrap_or(0)).step_by(CHUNK) {
            let mut wanted: Vec<_> = self.files.iter().map(|file| file.slices_of(start..start + CHUNK)).collect();
            wanted.resize(world_size, Vec::new());
            let pieces = self.ranks.gather_slices(&self.parameters, shards, &wanted)?;
            writer = writer.map(|writer| pieces.iter().try_fold(writer?, WeightWriter::append));
        }
        Ok(writer.map(|writer| writer?.finish()))
    }
}
