//! Reads weights by their checkpoint's names, and notes which of them training changes.

use std::{
    collections::HashMap,
    path::PathBuf,
    rc::{Rc, Weak},
};

use anyhow::Result;
use tch::{Kind, Tensor};

use super::{
    Config, Lora, ModelFiles, WeightFiles,
    blocks::{Linear, LinearConfig, LoraAdapter, NormConfig, RmsNorm, Weight},
    weights::TensorSpecs,
};
use crate::torch::{
    device::{Compute, KernelChoice},
    kernels::{self, Int8Matrix},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Trainable {
    Nothing,
    Adapters,
    Full,
}

impl Trainable {
    pub fn of(trainable: bool, lora: Option<Lora>) -> Self {
        match (trainable, lora) {
            (false, _) => Self::Nothing,
            (true, Some(_)) => Self::Adapters,
            (true, None) => Self::Full,
        }
    }
}

type Identity = (Vec<PathBuf>, TensorSpecs, Kind, KernelChoice, Option<Vec<i64>>);

/// The weights on one device that no model changes. Its models share them, as a reference does a LoRA policy's base.
#[derive(Default)]
pub struct FrozenWeights(HashMap<Identity, Weak<Weight>>);

pub struct Loader<'a> {
    pub config: &'a Config,
    pub parameters: Vec<(TensorSpecs, Rc<Weight>)>,
    files: &'a ModelFiles,
    base: WeightFiles,
    /// Absent if there are no adapters, or they are new.
    adapters: Option<WeightFiles>,
    compute: Compute,
    trainable: Trainable,
    frozen: &'a mut FrozenWeights,
}

impl<'a> Loader<'a> {
    pub fn new(
        files: &'a ModelFiles,
        compute: Compute,
        trainable: Trainable,
        frozen: &'a mut FrozenWeights,
    ) -> Result<Self> {
        let (base, adapters) = (WeightFiles::open(&files.shards)?, files.open_adapters()?);
        Ok(Self {
            config: &files.source.config,
            parameters: Vec::new(),
            files,
            base,
            adapters,
            compute,
            trainable,
            frozen,
        })
    }

    fn weight(&mut self, specs: TensorSpecs, tensor: Tensor, is_trained: bool) -> Rc<Weight> {
        let index = is_trained.then_some(self.parameters.len());
        let weight = Rc::new(Weight { tensor, quantized: Vec::new(), index, kernels: kernels::select(self.compute) });
        self.parameters.extend(is_trained.then(|| (specs, weight.clone())));
        weight
    }

    pub fn is_stored(&self, specs: &TensorSpecs) -> bool {
        self.base.has(specs)
    }

    pub fn base(&mut self, specs: TensorSpecs) -> Result<Rc<Weight>> {
        self.read(specs, None)
    }

    /// A weight that is only ever multiplied by, and so may be quantized. Its rows can be had apart at the `splits`.
    pub fn projection(&mut self, specs: TensorSpecs, splits: &[i64]) -> Result<Rc<Weight>> {
        self.read(specs, self.compute.int8.then(|| splits.into()))
    }

    fn read(&mut self, specs: TensorSpecs, quantized: Option<Vec<i64>>) -> Result<Rc<Weight>> {
        let (Compute { device, kind, kernels, .. }, is_trained) = (self.compute, self.trainable == Trainable::Full);
        let identity = (self.files.shards.clone(), specs.clone(), kind, kernels, quantized.clone());
        if let Some(shared) = self.frozen.0.get(&identity).and_then(Weak::upgrade).filter(|_| !is_trained) {
            return Ok(shared);
        }
        let tensor = self.base.read(&specs, kind, device)?;
        let weight = match quantized {
            Some(splits) => Rc::new(Weight {
                quantized: tensor.flatten(0, -2).tensor_split_indices(splits, 0).iter().map(Int8Matrix::new).collect(),
                tensor: Tensor::new(),
                index: None,
                kernels: kernels::select(self.compute),
            }),
            None => self.weight(specs, tensor, is_trained),
        };
        if !is_trained {
            self.frozen.0.insert(identity, Rc::downgrade(&weight));
        }
        Ok(weight)
    }

    pub fn norm(&mut self, config: &NormConfig) -> Result<RmsNorm> {
        Ok(RmsNorm::new(config, self.base(config.weights())?))
    }

    pub fn linear(&mut self, config: &LinearConfig) -> Result<Linear> {
        self.split_linear(config, &[])
    }

    pub fn split_linear(&mut self, config: &LinearConfig, splits: &[i64]) -> Result<Linear> {
        Ok(Linear {
            input: config.input,
            weight: self.projection(config.weights(), splits)?,
            bias: config.biases().map(|biases| self.base(biases)).transpose()?,
            adapter: self.files.source.lora.map_or(Ok(None), |lora| self.adapter(lora, config))?,
        })
    }

    /// Absent if none of its projections is adapted.
    fn adapter(&mut self, lora: Lora, config: &LinearConfig) -> Result<Option<LoraAdapter>> {
        let (mut outputs, mut columns, mut end) = (Vec::new(), Vec::new(), 0);
        for output @ (name, size) in &config.outputs {
            end += size;
            if self.files.adapted.contains(name) {
                outputs.push(output.clone());
                columns.push(end - size..end);
            }
        }
        if outputs.is_empty() {
            return Ok(None);
        }
        let Compute { device, kind, .. } = self.compute;
        let [a, b] = lora.specs(&outputs, config.input);
        let [a_values, b_values] = match &self.adapters {
            Some(files) => [files.read(&a, kind, device)?, files.read(&b, kind, device)?],
            None => Lora::fresh(&a, &b).map(|values| values.to(device).to_kind(kind)),
        };
        let is_trained = self.trainable == Trainable::Adapters;
        let factors = [self.weight(a, a_values, is_trained), self.weight(b, b_values, is_trained)];
        Ok(Some(LoraAdapter::new(factors, columns, end, lora.scale())))
    }
}
