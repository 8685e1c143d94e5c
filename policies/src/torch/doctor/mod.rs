//! Tries a device on a tiny random model, against other kernels on the CPU: for `rubrium doctor`, and before a run
//! trusts a GPU.

mod checks;
mod facts;
mod tiny_model;

use std::{sync::Arc, thread, time::Duration};

use anyhow::{Context, Result, bail};
use rubrium_actors::Failure;
use serde::Deserialize;
use serde_json::json;
use tch::{Device, Kind};

use self::tiny_model::TinyModel;
pub use self::{checks::Finding, facts::facts};
use super::{
    device::{self, Compute, KernelChoice, Precision, gpus},
    distributed::ProcessGroup,
    model::{Lora, ModelSource},
};

/// Each device's description, with what was found on it or why nothing could be. The CPU is first.
pub fn examine_devices() -> impl Iterator<Item = (String, Result<Vec<Finding>>)> {
    let gpus = (0..).map_while(|index| gpus::get(index).map(|_| Device::Cuda(index)));
    [Device::Cpu].into_iter().chain(gpus).map(|device| {
        let compute =
            Compute { int8: false, device, kind: Precision::Auto.resolve(device), kernels: KernelChoice::Auto };
        (device::describe(compute), examine(compute))
    })
}

fn examine(compute: Compute) -> Result<Vec<Finding>> {
    device::check_support(compute)?;
    let whole = TinyModel::new(None, None)?;
    let mut findings = try_out(&whole, compute, ProcessGroup::single_process())?;
    let adapters = TinyModel::new(None, Some(Lora::deserialize(json!({ "rank": 8 }))?))?;
    findings.push(Finding::worst("LoRA", try_out(&adapters, compute, ProcessGroup::single_process())));
    let group = ProcessGroup::loopback(Duration::from_secs(30));
    findings.push(Finding::worst("collectives", group.and_then(|group| try_out(&whole, compute, Arc::new(group)))));
    Ok(findings)
}

/// Fails unless a tiny model with the heads and the blocks of `source` comes out right.
pub fn check(source: &ModelSource, compute: Compute) -> Result<()> {
    let found = TinyModel::new(Some(&source.config), source.lora)
        .and_then(|tiny| try_out(&tiny, compute, ProcessGroup::single_process()));
    let failed = || format!("a tiny model like it fails on {}; `rubrium doctor` says more", device::describe(compute));
    match found.with_context(failed)?.iter().find(|finding| !finding.passes()) {
        Some(wrong) => bail!("{}\n{wrong}", failed()),
        None => Ok(()),
    }
}

fn try_out(tiny_model: &TinyModel, compute: Compute, ranks: Arc<ProcessGroup>) -> Result<Vec<Finding>> {
    let kernels = if compute.kernels.is_fused(compute.device) { KernelChoice::Libtorch } else { KernelChoice::Auto };
    let plain = Compute { int8: false, device: Device::Cpu, kind: Kind::Float, kernels };
    let compare = || {
        device::init_compute_thread(compute.device)?;
        checks::compare(
            &mut tiny_model.load(compute, ranks)?,
            &mut tiny_model.load(plain, ProcessGroup::single_process())?,
        )
    };
    // On a thread of its own, as a model is. tch reports a failed operation by panicking.
    let found = thread::scope(|scope| scope.spawn(compare).join());
    found.unwrap_or_else(|panic| Err(Failure::from_panic(panic).into_error()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::torch::{device::DeviceChoice, engine::Engine};

    /// A GPU's kernels, on one if there is one.
    fn compute(kind: Kind) -> Compute {
        Compute { int8: false, device: DeviceChoice::Auto.resolve(0).unwrap(), kind, kernels: KernelChoice::Libtorch }
    }

    fn wrong_after(kind: Kind, spoil: impl FnOnce(&mut Engine)) -> Vec<&'static str> {
        let (tiny_model, subject) = (TinyModel::new(None, None).unwrap(), compute(kind));
        device::init_compute_thread(subject.device).unwrap();
        let plain = Compute { int8: false, device: Device::Cpu, kind: Kind::Float, kernels: KernelChoice::Auto };
        let [mut subject, mut reference] =
            [subject, plain].map(|compute| tiny_model.load(compute, ProcessGroup::single_process()).unwrap());
        spoil(&mut subject);
        let findings = checks::compare(&mut subject, &mut reference).unwrap();
        findings.iter().for_each(|finding| println!("{kind:?}: {finding}"));
        findings.iter().filter(|finding| !finding.passes()).map(|finding| finding.name).collect()
    }

    #[test]
    fn sound_kernels_pass_in_either_type() {
        for kind in [Kind::BFloat16, Kind::Float] {
            assert_eq!(wrong_after(kind, |_| ()), [""; 0]);
        }
    }

    #[test]
    fn a_planted_fault_fails_even_under_bf16s_rounding() {
        // As if attention had lost one of its heads, in one layer.
        let lose_head = |engine: &mut Engine| {
            let output = engine.model.parameters.iter().find(|(specs, _)| specs[0].0.contains("1.self_attn.o_proj"));
            _ = output.unwrap().1.tensor.narrow(1, 0, 128).zero_();
        };
        let wrong = wrong_after(Kind::BFloat16, lose_head);
        assert!(
            ["prefill", "grammar", "gradient"].iter().all(|name| wrong.contains(name)) && wrong.len() == 4,
            "{wrong:?}"
        );
        let stale = |engine: &mut Engine| engine.trainer.as_mut().unwrap().optimiser.steps = 3;
        assert_eq!(wrong_after(Kind::BFloat16, stale), ["AdamW"]);
    }

    #[test]
    fn a_model_whose_heads_the_kernels_cannot_take_is_refused() {
        let mut source = TinyModel::new(None, None).unwrap().source;
        source.config.layers[0].attention.block.head_dim = 20;
        let error = check(&source, compute(Kind::BFloat16)).unwrap_err();
        assert!(format!("{error:#}").contains("multiple of 8"), "{error:#}");
    }
}
