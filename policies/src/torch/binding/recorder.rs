//! Records the operators that a thread calls, through libtorch's `RecordFunction`.

use std::{cell::RefCell, ffi::CStr};

use super::Text;

unsafe extern "C" {
    safe fn rubrium_record(entered: unsafe extern "C" fn(Text, Text), left: extern "C" fn()) -> u64;
    safe fn rubrium_stop_recording(recording: u64);
}

#[derive(Debug, Default, PartialEq)]
pub struct Call {
    pub name: String,
    /// Tensors' types and shapes, and scalars' values.
    pub arguments: String,
    /// The operators that it called in turn.
    pub within: Vec<Call>,
}

thread_local! {
    /// The calls that have begun, under one that stands for the recording. libtorch's callbacks capture nothing.
    static OPEN: RefCell<Vec<Call>> = RefCell::default();
}

pub fn record(work: impl FnOnce()) -> Vec<Call> {
    /// # Safety
    /// Both must be C strings.
    unsafe extern "C" fn entered(name: Text, arguments: Text) {
        // SAFETY: the recorder gives two C strings.
        let [name, arguments] = [name, arguments].map(|text| unsafe { CStr::from_ptr(text) }.to_string_lossy().into());
        OPEN.with_borrow_mut(|open| open.push(Call { name, arguments, within: Vec::new() }));
    }
    extern "C" fn left() {
        OPEN.with_borrow_mut(|open| {
            let ended = open.pop();
            open.last_mut().expect("the recording is open").within.extend(ended);
        });
    }
    OPEN.set(vec![Call::default()]);
    let recording = rubrium_record(entered, left);
    work();
    rubrium_stop_recording(recording);
    OPEN.take().remove(0).within
}
