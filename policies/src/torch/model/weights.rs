//! Reads and writes safetensors files by the checkpoint's own names.

use std::{
    borrow::Cow,
    collections::HashMap,
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors, View, tensor::TensorInfo};
use tch::{Device, Kind, Tensor};

/// The stored tensors, each a name and a shape, whose rows are stacked to make one parameter.
pub type Parts = Vec<(String, Vec<i64>)>;

pub struct WeightFiles {
    /// Each with the offset at which its tensors start.
    shards: Vec<(Mmap, usize)>,
    tensors: HashMap<String, (usize, TensorInfo)>,
}

impl WeightFiles {
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let mut files = Self { shards: Vec::new(), tensors: HashMap::new() };
        for path in paths {
            files.add(path).with_context(|| format!("can't read {}", path.display()))?;
        }
        Ok(files)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        // SAFETY: the map is only read, and only while the model loads.
        let map = unsafe { Mmap::map(&File::open(path)?) }?;
        let (header_length, header) = SafeTensors::read_metadata(&map)?;
        self.tensors.extend(header.tensors().into_iter().map(|(name, info)| (name, (self.shards.len(), info.clone()))));
        self.shards.push((map, size_of::<u64>() + header_length));
        Ok(())
    }

    pub fn read(&self, parts: &Parts, kind: Kind, device: Device) -> Result<Tensor> {
        let read = |(name, shape): &(String, Vec<i64>)| {
            let (shard, info) = self.tensors.get(name).with_context(|| format!("the weight `{name}` is missing"))?;
            let stored_shape: Vec<i64> = info.shape.iter().map(|&size| size as i64).collect();
            ensure!(
                stored_shape == *shape,
                "the weight `{name}` has the shape {stored_shape:?}, but config.json implies {shape:?}"
            );
            let stored_kind = match info.dtype {
                Dtype::F32 => Kind::Float,
                Dtype::BF16 => Kind::BFloat16,
                Dtype::F16 => Kind::Half,
                other => bail!("the weight `{name}` has the type {other}, which is not supported"),
            };
            let (map, start) = &self.shards[*shard];
            let bytes = &map[start + info.data_offsets.0..start + info.data_offsets.1];
            Ok(Tensor::f_from_data_size(bytes, shape, stored_kind)?.to(device).to_kind(kind))
        };
        let mut parts = parts.iter().map(read).collect::<Result<Vec<_>>>()?;
        Ok(if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(&parts, 0) })
    }
}

/// A tensor in single precision, which is copied out only when its turn to be written comes.
struct Stored(Tensor, Vec<usize>);

impl View for Stored {
    fn dtype(&self) -> Dtype {
        Dtype::F32
    }

    fn shape(&self) -> &[usize] {
        &self.1
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let mut bytes = vec![0; self.data_len()];
        self.0.copy_data_u8(&mut bytes, self.0.numel());
        bytes.into()
    }

    fn data_len(&self) -> usize {
        self.0.numel() * size_of::<f32>()
    }
}

pub fn write_weights<'a>(path: &Path, parameters: impl Iterator<Item = (&'a Parts, &'a Tensor)>) -> Result<()> {
    let stored = parameters.flat_map(|(parts, tensor)| {
        let rows: Vec<i64> = parts.iter().map(|(_, shape)| shape[0]).collect();
        let pieces = parts.iter().zip(tensor.split_with_sizes(rows, 0));
        pieces.map(|((name, shape), piece)| (name, Stored(piece, shape.iter().map(|&size| size as usize).collect())))
    });
    let metadata = [("format".to_owned(), "pt".to_owned())].into();
    safetensors::serialize_to_file(stored, Some(metadata), path)
        .with_context(|| format!("can't write {}", path.display()))
}
