//! A tensor's rows, read and written in single precision from any thread.

use std::{marker::PhantomData, ops::Range};

use multiversion::multiversion;
use tch::{Device, Kind, Tensor};

use super::{
    arithmetic::{prefetch, update},
    threads,
};

/// A task takes rows until it has about this many values.
const TASK_VALUES: usize = 1 << 14;

#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    data: *mut u8,
    pub rows: usize,
    pub width: usize,
    stride: usize,
    is_bf16: bool,
    tensor: PhantomData<&'a ()>,
}

// SAFETY: its safe methods only read the borrowed tensor, and callers of the others vouch that they don't race.
unsafe impl Sync for Matrix<'_> {}

impl<'a> Matrix<'a> {
    /// A row is all that follows the first dimension, and must be contiguous. A vector is any number of equal rows.
    pub fn of(tensor: &'a Tensor) -> Self {
        let (mut size, mut stride, kind) = (tensor.size(), tensor.stride(), tensor.kind());
        if size.len() == 1 {
            size.insert(0, i64::MAX);
            stride.insert(0, 0);
        }
        assert!(tensor.device() == Device::Cpu && matches!(kind, Kind::Float | Kind::BFloat16));
        let mut width = 1;
        for (&size, &stride) in size.iter().zip(&stride).skip(1).rev() {
            assert!(size <= 1 || stride == width, "a row is not contiguous");
            width *= size;
        }
        let [rows, width, stride] = [size[0], width, stride[0]].map(|count| count as usize);
        Self { data: tensor.data_ptr().cast(), rows, width, stride, is_bf16: kind != Kind::Float, tensor: PhantomData }
    }

    /// The same memory, with each two neighbours in bf16 taken for one value. That may be moved, but is no number.
    pub fn in_pairs(self) -> Option<Self> {
        let is_even = [self.width, self.stride, self.data.addr() / 2].iter().all(|count| count.is_multiple_of(2));
        (self.is_bf16 && is_even).then_some(Self {
            width: self.width / 2,
            stride: self.stride / 2,
            is_bf16: false,
            ..self
        })
    }

    #[inline(always)]
    fn address<T>(&self, row: usize, column: usize, count: usize) -> *mut T {
        assert!(row < self.rows && column + count <= self.width);
        self.data.cast::<T>().wrapping_add(row * self.stride + column)
    }

    /// All its values where they lie, if they are contiguous and in single precision.
    pub fn as_slice(&self) -> Option<&'a [f32]> {
        // SAFETY: the tensor has that many, and outlives the slice.
        let slice = || unsafe { std::slice::from_raw_parts(self.data.cast(), self.rows * self.width) };
        (!self.is_bf16 && self.stride == self.width).then(slice)
    }

    /// These rows where they lie or, unless they are contiguous and in single precision, copied into `spare`.
    #[inline(always)]
    pub fn rows<'b>(&'b self, rows: Range<usize>, spare: &'b mut [f32]) -> &'b [f32] {
        let count = rows.len() * self.width;
        if self.is_bf16 || (rows.len() > 1 && self.stride != self.width) {
            rows.zip(spare.chunks_mut(self.width)).for_each(|(row, to)| self.read(row, 0, to));
            return &spare[..count];
        }
        assert!(rows.end <= self.rows);
        // SAFETY: the bounds have been checked.
        unsafe { std::slice::from_raw_parts(self.address(rows.start, 0, self.width), count) }
    }

    #[inline(always)]
    pub fn row<'b>(&'b self, row: usize, spare: &'b mut [f32]) -> &'b [f32] {
        self.rows(row..row + 1, spare)
    }

    /// # Safety
    /// Nothing else may read or write this row while the slice lasts.
    pub unsafe fn row_mut(&self, row: usize) -> &'a mut [f32] {
        assert!(!self.is_bf16);
        // SAFETY: `address` has checked the bounds, and the caller has them to itself.
        unsafe { std::slice::from_raw_parts_mut(self.address(row, 0, self.width), self.width) }
    }

    #[inline(always)]
    pub fn read(&self, row: usize, column: usize, to: &mut [f32]) {
        // SAFETY: `address` has checked the bounds.
        unsafe {
            match self.is_bf16 {
                true => widen(std::slice::from_raw_parts(self.address(row, column, to.len()), to.len()), to),
                false => to.copy_from_slice(std::slice::from_raw_parts(self.address(row, column, to.len()), to.len())),
            }
        }
    }

    /// # Safety
    /// No other thread may read or write this one's row meanwhile.
    pub unsafe fn copy_row(&self, row: usize, from: &Self, from_row: usize) {
        assert_eq!(self.is_bf16, from.is_bf16);
        let width = self.width;
        // SAFETY: `address` has checked the bounds, and the caller has them to itself.
        unsafe {
            match self.is_bf16 {
                true => self.address::<u16>(row, 0, width).copy_from(from.address(from_row, 0, width), width),
                false => self.address::<f32>(row, 0, width).copy_from(from.address(from_row, 0, width), width),
            }
        }
    }

    /// Starts to fetch what `read` will soon be asked for.
    #[inline(always)]
    pub fn prefetch(&self, row: usize, column: usize, count: usize) {
        let size = if self.is_bf16 { 2 } else { 4 };
        let start = self.data.wrapping_add((row * self.stride + column) * size);
        for line in 0..(count * size).div_ceil(64) {
            prefetch(start.wrapping_add(64 * line));
        }
    }

    /// # Safety
    /// No other thread may read or write these values meanwhile.
    #[inline(always)]
    pub unsafe fn write(&self, row: usize, column: usize, from: &[f32]) {
        let count = from.len();
        // SAFETY: `address` has checked the bounds, and the caller has them to itself.
        unsafe {
            match self.is_bf16 {
                true => narrow(from, std::slice::from_raw_parts_mut(self.address(row, column, count), count)),
                // Most runs are too short to be worth a call to memcpy.
                false => update(
                    std::slice::from_raw_parts_mut(self.address(row, column, count), count),
                    [from],
                    |_, [value]| value,
                ),
            }
        }
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn widen(from: &[u16], to: &mut [f32]) {
    to.iter_mut().zip(from).for_each(|(to, &from)| *to = f32::from_bits(u32::from(from) << 16));
}

/// To the nearest, and ties to even. `half`'s conversion branches, and so takes a value at a time.
#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+fma"))]
fn narrow(from: &[f32], to: &mut [u16]) {
    for (to, from) in to.iter_mut().zip(from) {
        let bits = if from.is_nan() { f32::NAN.to_bits() } else { from.to_bits() };
        *to = ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16;
    }
}

/// Shares out rows of this width among the threads. `work` gets a row's number, and its thread's buffers.
pub fn for_rows(rows: usize, width: usize, work: impl Fn(usize, &mut [Vec<f32>; 2]) + Sync) {
    let together = rows.div_ceil((rows * width).div_ceil(TASK_VALUES).max(1)).max(1);
    threads::for_each(rows.div_ceil(together), |task, buffers| {
        (task * together..rows.min((task + 1) * together)).for_each(|row| work(row, buffers));
    });
}

/// Makes tensors of these widths and types, a row at a time. `work` gets a row's number and a spare buffer.
pub fn make_rows<const N: usize>(
    rows: usize,
    outputs: [(usize, Kind); N],
    work: impl Fn(usize, &mut Vec<f32>, [&mut [f32]; N]) + Sync,
) -> [Tensor; N] {
    let made = outputs.map(|(width, kind)| Tensor::empty([rows as i64, width as i64], (kind, Device::Cpu)));
    let matrices = made.each_ref().map(Matrix::of);
    for_rows(rows, outputs[0].0, |row, [spare, buffer]| {
        let mut rows = cut(buffer, outputs.map(|(width, _)| width));
        for (own, matrix) in rows.iter_mut().zip(&matrices).filter(|(_, matrix)| !matrix.is_bf16) {
            // SAFETY: each row of these new tensors belongs to one task.
            *own = unsafe { matrix.row_mut(row) };
        }
        work(row, spare, rows.each_mut().map(|own| &mut **own));
        for (own, matrix) in rows.iter().zip(&matrices).filter(|(_, matrix)| matrix.is_bf16) {
            // SAFETY: each row of these new tensors belongs to one task.
            unsafe { matrix.write(row, 0, own) };
        }
    });
    made
}

/// Makes each row of the outputs from the same row of the inputs.
pub fn map_rows<const M: usize, const N: usize>(
    inputs: [&Tensor; M],
    outputs: [(usize, Kind); N],
    work: impl Fn([&[f32]; M], [&mut [f32]; N]) + Sync,
) -> [Tensor; N] {
    let inputs = inputs.map(Matrix::of);
    make_rows(inputs[0].rows, outputs, |row, spare, outputs| {
        let mut spares = cut(spare, inputs.map(|input| input.width)).into_iter();
        work(inputs.each_ref().map(|input| input.row(row, spares.next().expect("one for each"))), outputs);
    })
}

/// Slices of these lengths, which hold whatever the buffer did. Each starts on a cache line.
pub fn cut<const N: usize>(buffer: &mut Vec<f32>, lengths: [usize; N]) -> [&mut [f32]; N] {
    const LINE: usize = 16;
    let needed = LINE + lengths.iter().map(|length| length.next_multiple_of(LINE)).sum::<usize>();
    buffer.resize(needed.max(buffer.len()), 0.0);
    let skipped = buffer.as_ptr().align_offset(LINE * size_of::<f32>());
    let mut rest = &mut buffer[skipped..];
    lengths.map(|length| &mut rest.split_off_mut(..length.next_multiple_of(LINE)).expect("has room")[..length])
}
