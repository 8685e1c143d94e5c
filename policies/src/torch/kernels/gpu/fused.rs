//! Safe calls of the kernels in `fused.cu`. Each checks its tensors' shapes and types, which a kernel can't.

use std::ffi::CStr;

use tch::{Kind, Tensor};

use super::launch::{
    Argument::{self, Count, Real},
    Launch,
};
use crate::torch::kernels::{Heads, Softmax};

const ABSENT: Argument = Argument::Tensor(None);

/// Where each row stands among those that were gathered for attention, as compressed sparse rows.
pub struct Places {
    /// Where each row's places start in `all`, with an end after the last.
    starts: Tensor,
    all: Tensor,
    /// How many were gathered.
    gathered: i64,
}

impl Places {
    /// The starts and then the places, for `rows` rows of which `listed` were gathered, in that order.
    pub fn describe(listed: impl Iterator<Item = usize>, rows: usize) -> [Vec<usize>; 2] {
        let mut by_row: Vec<(usize, usize)> = listed.zip(0..).collect();
        by_row.sort_unstable();
        let starts = (0..=rows).map(|row| by_row.partition_point(|&(other, _)| other < row)).collect();
        [starts, by_row.into_iter().map(|(_, place)| place).collect()]
    }

    /// # Safety
    /// Whenever a kernel reads them, they must hold what [`Self::describe`] gave, though `all` may be filled out.
    pub unsafe fn new(starts: Tensor, all: Tensor) -> Self {
        assert!(starts.kind() == Kind::Int64 && all.kind() == Kind::Int64);
        Self { gathered: all.size()[0], starts, all }
    }

    fn rows(&self) -> i64 {
        self.starts.size()[0] - 1
    }

    fn arguments(&self) -> [Argument<'_>; 2] {
        [(&self.starts).into(), (&self.all).into()]
    }
}

#[track_caller]
fn expect(tensor: &Tensor, kind: Kind, count: i64) -> Argument<'_> {
    assert!(tensor.kind() == kind && tensor.numel() as i64 == count, "{:?} is not {count} of {kind:?}", tensor.size());
    tensor.into()
}

fn empty(like: &Tensor, shape: &[i64]) -> Tensor {
    Tensor::empty(shape, (like.kind(), like.device()))
}

fn single_precision(like: &Tensor, shape: &[i64]) -> Tensor {
    Tensor::empty(shape, (Kind::Float, like.device()))
}

/// For a kernel whose items are rows of `width`.
///
/// # Safety
/// As for [`Launch::run`].
unsafe fn by_rows(kernel: &'static CStr, arguments: &[Argument], items: i64, width: i64) {
    // SAFETY: the caller vouches for it.
    unsafe { Launch { kernel, arguments, items, width, step: width }.run() }
}

/// With `delta`, `x` is added to that in place, and the sum is normalised.
pub fn norm(x: &Tensor, delta: Option<&Tensor>, weight: &Tensor, epsilon: f64) -> Tensor {
    let ((rows, width), normed) = (x.size2().expect("rows"), x.empty_like());
    let (weight, delta) = (expect(weight, x.kind(), width), delta.map(|delta| expect(delta, x.kind(), rows * width)));
    let arguments = [x.into(), weight, delta.unwrap_or(ABSENT), (&normed).into(), Count(width), Real(epsilon)];
    // SAFETY: the sizes were checked.
    unsafe { by_rows(c"Norm", &arguments, rows, width) };
    normed
}

pub fn gate(gate_up: &Tensor) -> Tensor {
    let (rows, width) = gate_up.size2().map(|(rows, both)| (rows, both / 2)).expect("rows");
    let gated = empty(gate_up, &[rows, width]);
    // SAFETY: each row has at least two of that width.
    unsafe { by_rows(c"Gate", &[gate_up.into(), (&gated).into(), Count(width)], rows, width) };
    gated
}

pub fn gate_back(gate_up: &Tensor, upstream: &Tensor) -> Tensor {
    let ((rows, width), gradient) = (upstream.size2().expect("rows"), gate_up.empty_like());
    let arguments =
        [expect(gate_up, upstream.kind(), 2 * rows * width), upstream.into(), (&gradient).into(), Count(width)];
    // SAFETY: the sizes were checked.
    unsafe { by_rows(c"GateBack", &arguments, rows, width) };
    gradient
}

pub fn softmax(logits: &Tensor, temperature: f64, kind: Kind) -> Softmax {
    let (rows, width) = logits.size2().expect("rows");
    let [log_sums, entropies] = [(); 2].map(|()| single_precision(logits, &[rows, 1]));
    let probabilities = Tensor::empty([rows, width], (kind, logits.device()));
    let [rounded, exact] = match kind {
        Kind::Float => [ABSENT, (&probabilities).into()],
        _ => [expect(&probabilities, logits.kind(), rows * width), ABSENT],
    };
    let (figures, scale) = ([&log_sums, &entropies].map(Argument::from), Real(temperature.recip()));
    // SAFETY: the outputs were made to fit.
    unsafe {
        by_rows(c"Softmax", &[logits.into(), rounded, exact, figures[0], figures[1], Count(width), scale], rows, width)
    };
    Softmax { probabilities, log_sums, entropies: Some(entropies) }
}

/// The number of tokens and a head's width.
fn sizes(heads: &Heads) -> (i64, i64) {
    (heads.projected.size()[0], heads.cos.size()[2])
}

/// Runs a kernel that derives from `Heads`, with `items` for each token.
///
/// # Safety
/// `more` must be the rest of its arguments.
unsafe fn on_heads(kernel: &'static CStr, heads: &Heads, more: &[Argument], items: i64) {
    let ((rows, width), kind, [queries, keys]) = (sizes(heads), heads.projected.kind(), heads.counts);
    let [query_norm, key_norm] = heads.norms.map_or([ABSENT; 2], |norms| norms.map(|norm| expect(norm, kind, width)));
    let [cos, sin] = [heads.cos, heads.signed_sin].map(|angles| expect(angles, kind, rows * width));
    assert!(width % 2 == 0 && queries % keys == 0);
    let projected = expect(heads.projected, kind, rows * (queries + 2 * keys) * width);
    let own =
        [projected, query_norm, key_norm, cos, sin, Count(queries), Count(keys), Count(width), Real(heads.epsilon)];
    // SAFETY: these were checked, and the caller vouches for the others.
    unsafe { Launch { kernel, arguments: &[&own, more].concat(), items: rows * items, width, step: width / 2 }.run() }
}

/// The queries and the keys.
pub fn rotate(heads: &Heads) -> [Tensor; 2] {
    let (rows, width) = sizes(heads);
    let [queries, keys] = heads.counts.map(|count| empty(heads.projected, &[rows, count, width]));
    let outputs = [(&queries).into(), (&keys).into(), ABSENT, ABSENT, ABSENT, ABSENT];
    // SAFETY: the outputs were made to fit.
    unsafe { on_heads(c"Rotate", heads, &outputs, heads.each().iter().sum()) };
    [queries, keys]
}

/// Writes keys and values into the KV cache. Returns the queries at their places, with the heads that share keys as
/// rows of one head.
///
/// # Safety
/// `slots` must be rows of the cache.
pub unsafe fn rotate_into(heads: &Heads, cache: &[Tensor; 2], slots: &Tensor, places: &Places) -> Tensor {
    let ((rows, width), [count, kv_heads]) = (sizes(heads), heads.counts);
    let queries = empty(heads.projected, &[places.gathered * count / kv_heads, kv_heads, width]);
    let [keys, values] = cache.each_ref().map(|all| expect(all, queries.kind(), cache[0].size()[0] * kv_heads * width));
    assert_eq!(places.rows(), rows);
    let outputs =
        [&[(&queries).into(), keys, values, expect(slots, Kind::Int64, rows)][..], &places.arguments()].concat();
    // SAFETY: the sizes were checked, and the caller vouches for the slots.
    unsafe { on_heads(c"Rotate", heads, &outputs, heads.each().iter().sum()) };
    queries
}

/// The gradient by the projections and, if asked for, each token's by the two norms' weights.
pub fn rotate_back(heads: &Heads, upstream: &[Tensor; 3], with_norms: bool) -> (Tensor, Option<Tensor>) {
    let ((rows, width), by_projected) = (sizes(heads), heads.projected.empty_like());
    let by_norms = with_norms.then(|| single_precision(&by_projected, &[rows, 2, width]));
    let [queries, keys, values] =
        std::array::from_fn(|n| expect(&upstream[n], by_projected.kind(), rows * heads.each()[n] * width));
    let more = [queries, keys, values, (&by_projected).into(), Argument::Tensor(by_norms.as_ref())];
    // SAFETY: the sizes were checked.
    unsafe { on_heads(c"RotateBack", heads, &more, 3) };
    (by_projected, by_norms)
}

/// Merges the attention of gathered queries into that of their rows, which goes on from `earlier`. Each is an output
/// with its log-sums as `[heads, rows]`. `sharing` is how many heads were made rows of one.
pub fn merge(
    [outputs, log_sums]: [Tensor; 2],
    places: &Places,
    sharing: i64,
    earlier: Option<[Tensor; 2]>,
) -> [Tensor; 2] {
    let (rows, (_, folded_heads, width)) = (places.rows(), outputs.size3().expect("heads"));
    let (heads, kind) = (folded_heads * sharing, outputs.kind());
    let (merged, earlier) = match earlier {
        Some([merged, log_sums]) => (merged, Some(log_sums)),
        None => (empty(&outputs, &[rows, heads, width]), None),
    };
    let merged_log_sums = single_precision(&outputs, &[heads, rows]);
    let given = [
        expect(&outputs, kind, places.gathered * heads * width),
        expect(&log_sums, Kind::Float, places.gathered * heads),
        earlier.as_ref().map_or(ABSENT, |earlier| expect(earlier, Kind::Float, rows * heads)),
    ];
    let made = [expect(&merged, kind, rows * heads * width), (&merged_log_sums).into()];
    let sizes = [rows, places.gathered, heads, sharing, width].map(Count);
    // SAFETY: the sizes were checked.
    unsafe { by_rows(c"Merge", &[&given[..], &places.arguments(), &made, &sizes].concat(), rows * heads, width) };
    [merged, merged_log_sums]
}

/// Adds to each row of `sums` what stands at its places in `gathered`.
pub fn add_gathered(sums: &Tensor, gathered: &Tensor, places: &Places) {
    let (width, [starts, all]) = (sums.size()[1..].iter().product(), places.arguments());
    let [gathered, sums] =
        [(gathered, places.gathered), (sums, places.rows())].map(|(all, rows)| expect(all, sums.kind(), rows * width));
    // SAFETY: the sizes were checked.
    unsafe { by_rows(c"AddGathered", &[gathered, starts, all, sums, Count(width)], places.rows(), width) };
}
