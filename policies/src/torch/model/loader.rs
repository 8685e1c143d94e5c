//! Reads weights by their checkpoint's names, and notes which of them training changes.

use std::{
    cell::RefCell,
    collections::HashMap,
    path::PathBuf,
    rc::{Rc, Weak},
};

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::{
    Config, Lora, ModelFiles, WeightFiles,
    operators::{Adapter, Linear, Norm, Weight},
    weights::Parts,
};
use crate::torch::kernels::KernelChoice;

#[derive(Clone, Copy)]
pub struct Compute {
    pub device: Device,
    pub kind: Kind,
    pub kernels: KernelChoice,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Trained {
    Nothing,
    Adapters,
    Everything,
}

impl Trained {
    pub fn of(trainable: bool, lora: Option<Lora>) -> Self {
        match (trainable, lora) {
            (false, _) => Self::Nothing,
            (true, Some(_)) => Self::Adapters,
            (true, None) => Self::Everything,
        }
    }
}

type Identity = (Vec<PathBuf>, Parts, Kind, KernelChoice);

thread_local! {
    /// A device has one thread, and its models share the weights that none of them changes.
    static FROZEN: RefCell<HashMap<Identity, Weak<Weight>>> = RefCell::default();
}

pub struct Loader<'a> {
    pub config: &'a Config,
    pub parameters: Vec<(Parts, Rc<Weight>)>,
    files: &'a ModelFiles,
    base: WeightFiles,
    /// Absent if there are no adapters, or they are new.
    adapters: Option<WeightFiles>,
    compute: Compute,
    trained: Trained,
}

impl<'a> Loader<'a> {
    pub fn new(files: &'a ModelFiles, compute: Compute, trained: Trained) -> Result<Self> {
        let (base, adapters) = (WeightFiles::open(&files.shards)?, files.open_adapters()?);
        Ok(Self { config: &files.source.config, parameters: Vec::new(), files, base, adapters, compute, trained })
    }

    fn weight(&mut self, parts: Parts, tensor: Tensor, is_trained: bool) -> Rc<Weight> {
        let (number, kernels) = (is_trained.then_some(self.parameters.len()), self.compute.kernels);
        let weight = Rc::new(Weight { tensor, number, kernels: kernels.on(self.compute.device) });
        self.parameters.extend(is_trained.then(|| (parts, weight.clone())));
        weight
    }

    pub fn is_stored(&self, parts: &Parts) -> bool {
        self.base.has(parts)
    }

    pub fn base(&mut self, parts: Parts) -> Result<Rc<Weight>> {
        let (Compute { device, kind, kernels }, is_trained) = (self.compute, self.trained == Trained::Everything);
        let identity = (self.files.shards.clone(), parts.clone(), kind, kernels);
        if let Some(shared) = FROZEN.with_borrow(|all| all.get(&identity)?.upgrade()).filter(|_| !is_trained) {
            return Ok(shared);
        }
        let tensor = self.base.read(&parts, kind, device)?;
        let weight = self.weight(parts, tensor, is_trained);
        if !is_trained {
            FROZEN.with_borrow_mut(|all| all.insert(identity, Rc::downgrade(&weight)));
        }
        Ok(weight)
    }

    pub fn norm(&mut self, name: &str, width: i64) -> Result<Norm> {
        Ok(Norm {
            weight: self.base(vec![(format!("{name}.weight"), vec![width])])?,
            epsilon: self.config.norm_epsilon,
        })
    }

    /// Takes projections of one input, each a name and an output width.
    pub fn linear(&mut self, outputs: &[(String, i64)], input: i64, has_bias: bool) -> Result<Linear> {
        let weights = outputs.iter().map(|(name, output)| (format!("{name}.weight"), vec![*output, input]));
        let biases = outputs.iter().map(|(name, output)| (format!("{name}.bias"), vec![*output]));
        Ok(Linear {
            weight: self.base(weights.collect())?,
            bias: has_bias.then(|| self.base(biases.collect())).transpose()?,
            adapter: self.files.source.lora.map(|lora| self.adapter(lora, outputs, input)).transpose()?,
        })
    }

    fn adapter(&mut self, lora: Lora, outputs: &[(String, i64)], input: i64) -> Result<Adapter> {
        let Compute { device, kind, .. } = self.compute;
        let [a, b] = lora.parts(outputs, input);
        let [a_values, b_values] = match &self.adapters {
            Some(files) => [files.read(&a, kind, device)?, files.read(&b, kind, device)?],
            None => Lora::fresh(&a, &b).map(|values| values.to(device).to_kind(kind)),
        };
        let is_trained = self.trained == Trained::Adapters;
        let factors = [self.weight(a, a_values, is_trained), self.weight(b, b_values, is_trained)];
        Ok(Adapter::new(factors, outputs.iter().map(|(_, width)| *width).collect(), lora.scale()))
    }
}
