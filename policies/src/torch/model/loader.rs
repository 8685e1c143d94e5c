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
    operators::{Linear, LoraAdapter, RmsNorm, Weight},
    weights::TensorSpecs,
};
use crate::torch::{
    device::{Compute, KernelChoice},
    kernels,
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

type Identity = (Vec<PathBuf>, TensorSpecs, Kind, KernelChoice);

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
        let weight = Rc::new(Weight { tensor, index, kernels: kernels::select(self.compute) });
        self.parameters.extend(is_trained.then(|| (specs, weight.clone())));
        weight
    }

    pub fn is_stored(&self, specs: &TensorSpecs) -> bool {
        self.base.has(specs)
    }

    pub fn base(&mut self, specs: TensorSpecs) -> Result<Rc<Weight>> {
        let (Compute { device, kind, kernels }, is_trained) = (self.compute, self.trainable == Trainable::Full);
        let identity = (self.files.shards.clone(), specs.clone(), kind, kernels);
        if let Some(shared) = self.frozen.0.get(&identity).and_then(Weak::upgrade).filter(|_| !is_trained) {
            return Ok(shared);
        }
        let tensor = self.base.read(&specs, kind, device)?;
        let weight = self.weight(specs, tensor, is_trained);
        if !is_trained {
            self.frozen.0.insert(identity, Rc::downgrade(&weight));
        }
        Ok(weight)
    }

    pub fn norm(&mut self, name: &str, size: i64) -> Result<RmsNorm> {
        Ok(RmsNorm {
            weight: self.base(vec![(format!("{name}.weight"), vec![size])])?,
            epsilon: self.config.rms_norm_eps,
        })
    }

    /// Takes projections of one input, each a name and an output size.
    pub fn linear(&mut self, outputs: &[(String, i64)], input: i64, has_bias: bool) -> Result<Linear> {
        let weights = outputs.iter().map(|(name, output)| (format!("{name}.weight"), vec![*output, input]));
        let biases = outputs.iter().map(|(name, output)| (format!("{name}.bias"), vec![*output]));
        Ok(Linear {
            weight: self.base(weights.collect())?,
            bias: has_bias.then(|| self.base(biases.collect())).transpose()?,
            adapter: self.files.source.lora.map(|lora| self.adapter(lora, outputs, input)).transpose()?,
        })
    }

    fn adapter(&mut self, lora: Lora, outputs: &[(String, i64)], input: i64) -> Result<LoraAdapter> {
        let Compute { device, kind, .. } = self.compute;
        let [a, b] = lora.specs(outputs, input);
        let [a_values, b_values] = match &self.adapters {
            Some(files) => [files.read(&a, kind, device)?, files.read(&b, kind, device)?],
            None => Lora::fresh(&a, &b).map(|values| values.to(device).to_kind(kind)),
        };
        let is_trained = self.trainable == Trainable::Adapters;
        let factors = [self.weight(a, a_values, is_trained), self.weight(b, b_values, is_trained)];
        Ok(LoraAdapter::new(factors, outputs.iter().map(|(_, size)| *size).collect(), lora.scale()))
    }
}
