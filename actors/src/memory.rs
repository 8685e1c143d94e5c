//! Whether a run's models fit in memory, and how much each may use beyond what it always holds.

use std::{collections::HashSet, num::NonZeroUsize};

use anyhow::{Result, bail};

/// The rest is for the allocator's waste, and for all that is not a model.
const USABLE_SHARE: f64 = 0.9;

/// GPUs to plan for, in place of this machine's. Each has a rank of its own.
#[derive(Clone, Copy, Debug)]
pub struct Gpus {
    pub count: NonZeroUsize,
    /// The bytes that are free on each.
    pub free: usize,
}

/// A model's estimate of its own needs, in bytes.
#[derive(Clone, Debug, Default)]
pub struct Footprint {
    pub device: String,
    /// On that device, before any model is loaded.
    pub free: usize,
    /// What the scenario says to take for `free`.
    pub stated: Option<usize>,
    pub weights: usize,
    /// Models on one device that give the same name hold their weights once.
    pub shared_as: Option<String>,
    /// What else it always holds.
    pub state: usize,
    /// The least that it can work in.
    pub least_room: usize,
    /// What would make it smaller.
    pub remedies: Vec<String>,
}

/// The room that each model may work in: its least, and an equal share of what its device has to spare.
pub(crate) fn share_out(models: &[(&str, Footprint)]) -> Result<Vec<usize>> {
    let room = |own: &Footprint| {
        let neighbours: Vec<_> = models.iter().filter(|(_, other)| other.device == own.device).collect();
        let free = neighbours.iter().filter_map(|(_, model)| model.stated).min().unwrap_or(neighbours[0].1.free);
        let usable = (free as f64 * USABLE_SHARE) as usize;
        let mut loaded = HashSet::new();
        let (mut needed, mut lines) = (0_usize, String::new());
        for (name, Footprint { weights, shared_as, state, least_room, remedies, .. }) in &neighbours {
            let weights = if shared_as.as_ref().is_none_or(|name| loaded.insert(name)) { *weights } else { 0 };
            needed = needed.saturating_add(weights + state).saturating_add(*least_room);
            let [weights, state, room] = [weights, *state, *least_room].map(gigabytes);
            lines += &format!("\n  `{name}`: {weights} of weights, {state} for training them, and {room} to work in");
            lines.extend(remedies.iter().map(|remedy| format!("\n    - {remedy}")));
        }
        let Some(spare) = usable.checked_sub(needed) else {
            let [needed, usable, free] = [needed, usable, free].map(gigabytes);
            bail!(
                "the models need about {needed} on {}, where they may use {usable} of the {free} that is free \
                 (a model's `memory_gb` overrides that):{lines}",
                own.device
            );
        };
        Ok(own.least_room + spare / neighbours.len())
    };
    models.iter().map(|(_, own)| room(own)).collect()
}

fn gigabytes(bytes: usize) -> String {
    format!("{:.1} GB", bytes as f64 / 1e9)
}

#[test]
fn each_device_is_shared_out_alone_and_shared_weights_count_once() {
    let model = |device: &str, shared_as: Option<&str>| Footprint {
        device: device.into(),
        free: 1000,
        weights: 400,
        shared_as: shared_as.map(String::from),
        state: 20,
        least_room: 100,
        ..Footprint::default()
    };
    let fitting = [("a", model("0", Some("base"))), ("b", model("1", Some("base"))), ("c", model("0", Some("base")))];
    assert_eq!(share_out(&fitting).unwrap(), [230, 480, 230]);
    let mut apart = [("a", model("0", None)), ("b", model("0", Some("base")))];
    assert!(share_out(&apart).is_err());
    apart[1].1.stated = Some(2000);
    assert_eq!(share_out(&apart).unwrap(), [480, 480]);
}
