//! Reads and writes safetensors files by the checkpoint's own names.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::{self, File},
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use rubrium_actors::HashedFile;
use safetensors::{
    Dtype, SafeTensors,
    tensor::{Metadata, TensorInfo},
};
use serde_json::{Value as Json, json};
use tch::{Device, Kind, Tensor};

/// The stored tensors, each a name and a shape, whose rows are stacked to make one parameter.
pub type TensorSpecs = Vec<(String, Vec<i64>)>;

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

    /// The file at `path` or, if an index stands in its place, the files that the index names.
    pub fn paths(path: &Path) -> Result<Vec<PathBuf>> {
        let index = index_path(path);
        if path.exists() || !index.exists() {
            return Ok(vec![path.into()]);
        }
        Ok(read_index(&index)?.iter().map(|name| path.with_file_name(name)).collect())
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        // SAFETY: the map is only read, and only while the model loads. Like every loader of safetensors, this
        // relies on no other process changing the file meanwhile.
        let map = unsafe { Mmap::map(&File::open(path)?) }?;
        let (header_length, header) = SafeTensors::read_metadata(&map)?;
        self.tensors.extend(header.tensors().into_iter().map(|(name, info)| (name, (self.shards.len(), info.clone()))));
        self.shards.push((map, size_of::<u64>() + header_length));
        Ok(())
    }

    pub fn has(&self, specs: &TensorSpecs) -> bool {
        specs.iter().all(|(name, _)| self.tensors.contains_key(name))
    }

    /// Every tensor's name and shape.
    pub fn listed(&self) -> TensorSpecs {
        self.tensors.iter().map(|(name, (_, info))| (name.clone(), shape_of(info))).collect()
    }

    pub fn read(&self, specs: &TensorSpecs, kind: Kind, device: Device) -> Result<Tensor> {
        let mut shape = specs[0].1.clone();
        shape[0] = specs.iter().map(|(_, shape)| shape[0]).sum();
        Ok(self.read_range(specs, 0..count(&shape), kind, device)?.view(&shape[..]))
    }

    /// A run of a parameter's values, as a vector.
    pub fn read_range(&self, specs: &TensorSpecs, range: Range<usize>, kind: Kind, device: Device) -> Result<Tensor> {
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
        let mut tensors = specs.iter().map(read).collect::<Result<Vec<_>>>()?;
        Ok(if tensors.len() == 1 { tensors.remove(0) } else { Tensor::cat(&tensors, 0) })
    }
}

/// A file in single precision, which is written from its start to its end.
pub struct WeightWriter(HashedFile);

impl WeightWriter {
    /// Takes its tensors in the order that their values will come in.
    pub fn create(path: &Path, tensors: &TensorSpecs) -> Result<Self> {
        let mut end = 0;
        let place = |(name, shape): &(String, Vec<i64>)| {
            let start = end;
            end += count(shape) * size_of::<f32>();
            let shape = shape.iter().map(|&size| size as usize).collect();
            (name.clone(), TensorInfo { dtype: Dtype::F32, shape, data_offsets: (start, end) })
        };
        let format = [("format".to_owned(), "pt".to_owned())].into();
        let mut header = serde_json::to_vec(&Metadata::new(Some(format), tensors.iter().map(place).collect())?)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        let mut file = HashedFile::create(path)?;
        file.write(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())?;
        Ok(Self(file))
    }

    /// Takes the next values, in single precision.
    pub fn append(mut self, values: &Tensor) -> Result<Self> {
        let mut bytes = vec![0; values.numel() * size_of::<f32>()];
        values.copy_data_u8(&mut bytes, values.numel());
        self.0.write(&bytes)?;
        Ok(self)
    }

    /// Makes it durable, and returns its path and its hash.
    pub fn finish(self) -> Result<(PathBuf, String)> {
        self.0.finish()
    }

    /// The path of one of the `count` files that stand for `whole`, as transformers names them.
    pub fn shard_path(whole: &Path, number: usize, count: usize) -> PathBuf {
        let stem = whole.file_stem().unwrap_or_default().display();
        let name = format!("{stem}-{:05}-of-{count:05}.safetensors", number + 1);
        if count == 1 { whole.into() } else { whole.with_file_name(name) }
    }

    /// Says which of the files that stand for `whole` has each tensor. One file needs no index.
    pub fn write_index(whole: &Path, files: &[&TensorSpecs]) -> Result<()> {
        if files.len() == 1 {
            return Ok(());
        }
        let (mut weight_map, mut total_size) = (BTreeMap::new(), 0);
        for (number, tensors) in files.iter().enumerate() {
            let path = Self::shard_path(whole, number, files.len());
            for (name, shape) in *tensors {
                weight_map.insert(name, path.file_name().unwrap_or_default().display().to_string());
                total_size += count(shape) * size_of::<f32>();
            }
        }
        let index = json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
        let path = index_path(whole);
        fs::write(&path, serde_json::to_vec_pretty(&index)?).with_context(|| format!("can't write {}", path.display()))
    }
}

fn index_path(whole: &Path) -> PathBuf {
    whole.with_added_extension("index.json")
}

/// The names of the files that an index lists.
pub fn read_index(path: &Path) -> Result<BTreeSet<String>> {
    let shown = path.display();
    let index: Json = serde_json::from_slice(&fs::read(path)?).with_context(|| shown.to_string())?;
    let names = index["weight_map"].as_object().with_context(|| format!("{shown} has no weight_map"))?.values();
    let names: BTreeSet<String> = names.filter_map(|name| name.as_str().map(String::from)).collect();
    ensure!(names.iter().all(|name| !name.contains('/')), "{shown} names a file outside the model's folder");
    Ok(names)
}

fn shape_of(info: &TensorInfo) -> Vec<i64> {
    info.shape.iter().map(|&size| size as i64).collect()
}

fn count(shape: &[i64]) -> usize {
    shape.iter().product::<i64>() as usize
}
