//! Reads and writes safetensors files by the checkpoint's own names.

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use safetensors::{
    Dtype, SafeTensors,
    tensor::{Metadata, TensorInfo},
};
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

    /// Every tensor's name and shape.
    pub fn listed(&self) -> Parts {
        self.tensors.iter().map(|(name, (_, info))| (name.clone(), shape_of(info))).collect()
    }

    pub fn read(&self, parts: &Parts, kind: Kind, device: Device) -> Result<Tensor> {
        let mut shape = parts[0].1.clone();
        shape[0] = parts.iter().map(|(_, shape)| shape[0]).sum();
        Ok(self.read_range(parts, 0..count(&shape), kind, device)?.view(&shape[..]))
    }

    /// A run of a parameter's values, as a vector.
    pub fn read_range(&self, parts: &Parts, range: Range<usize>, kind: Kind, device: Device) -> Result<Tensor> {
        let mut passed = 0;
        let read = |(name, shape): &(String, Vec<i64>)| {
            let (shard, info) = self.tensors.get(name).with_context(|| format!("the weight `{name}` is missing"))?;
            let stored_shape = shape_of(info);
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
            let [first, end] = [range.start, range.end].map(|at| at.saturating_sub(passed).min(count(shape)));
            passed += count(shape);
            let size = stored_kind.elt_size_in_bytes();
            let bytes = &map[start + info.data_offsets.0..][first * size..end * size];
            Ok(Tensor::f_from_data_size(bytes, &[(end - first) as i64], stored_kind)?.to(device).to_kind(kind))
        };
        let mut parts = parts.iter().map(read).collect::<Result<Vec<_>>>()?;
        Ok(if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(&parts, 0) })
    }
}

/// A file in single precision, which is filled a parameter at a time.
pub struct WeightWriter {
    path: PathBuf,
    file: File,
    offsets: HashMap<String, u64>,
}

impl WeightWriter {
    pub fn create<'a>(path: &Path, parameters: impl Iterator<Item = &'a Parts>) -> Result<Self> {
        let shapes: BTreeMap<_, _> = parameters.flatten().cloned().collect();
        let mut end = 0;
        let place = |(name, shape): (String, Vec<i64>)| {
            let start = end;
            end += count(&shape) * size_of::<f32>();
            let shape = shape.iter().map(|&size| size as usize).collect();
            (name, TensorInfo { dtype: Dtype::F32, shape, data_offsets: (start, end) })
        };
        let tensors: Vec<_> = shapes.into_iter().map(place).collect();
        let format = [("format".to_owned(), "pt".to_owned())].into();
        let mut header = serde_json::to_vec(&Metadata::new(Some(format), tensors.clone())?)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        let header = [&(header.len() as u64).to_le_bytes(), &header[..]].concat();
        let offsets = tensors.into_iter().map(|(name, info)| (name, (header.len() + info.data_offsets.0) as u64));
        let file = File::create(path).with_context(|| format!("can't write {}", path.display()))?;
        let writer = Self { path: path.into(), file, offsets: offsets.collect() };
        writer.write_at(&header, 0)?;
        Ok(writer)
    }

    /// Takes the parameter's values as a vector.
    pub fn write(&self, parts: &Parts, values: &Tensor) -> Result<()> {
        let counts: Vec<i64> = parts.iter().map(|(_, shape)| count(shape) as i64).collect();
        for ((name, _), part) in parts.iter().zip(values.split_with_sizes(counts, 0)) {
            let mut bytes = vec![0; part.numel() * size_of::<f32>()];
            part.copy_data_u8(&mut bytes, part.numel());
            self.write_at(&bytes, self.offsets[name])?;
        }
        Ok(())
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file.write_all_at(bytes, offset).with_context(|| format!("can't write {}", self.path.display()))
    }
}

fn shape_of(info: &TensorInfo) -> Vec<i64> {
    info.shape.iter().map(|&size| size as i64).collect()
}

fn count(shape: &[i64]) -> usize {
    shape.iter().product::<i64>() as usize
}
