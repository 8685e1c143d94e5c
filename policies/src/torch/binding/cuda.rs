//! A GPU's memory, streams and graphs.

use std::{
    ffi::{CStr, OsStr, c_int},
    fs::{self, File},
    io::{self, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
    ptr,
    sync::LazyLock,
};

use anyhow::{Context, Result, anyhow, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::{Handle, Text, check};

unsafe extern "C" {
    safe fn rubrium_free_memory(gpu: i8, bytes: &mut usize) -> Text;
    safe fn rubrium_empty_cache() -> Text;
    safe fn rubrium_own_stream(gpu: i8) -> Text;
}

/// `cuda.cpp`, compiled. It is empty if the build found no CUDA beside libtorch.
static COMPILED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/librubrium_cuda.so"));

type OnGraph = unsafe extern "C" fn(Handle) -> Text;

/// The functions of `cuda.cpp`.
pub struct Binding {
    count_gpus: extern "C" fn(&mut c_int) -> Text,
    versions: extern "C" fn(&mut c_int, &mut c_int) -> Text,
    graphs: Graphs,
    pub(super) nccl: unsafe extern "C" fn(Handle, c_int, c_int, i64, &mut Handle) -> Text,
}

struct Graphs {
    begin: extern "C" fn(&mut Handle) -> Text,
    end: OnGraph,
    replay: OnGraph,
    drop: OnGraph,
}

/// The first call loads libtorch's CUDA libraries, for good. It needs no driver.
pub fn binding() -> Result<&'static Binding> {
    /// The libraries register themselves with the process's libtorch, and can't be unloaded.
    static LOADED: LazyLock<Result<Binding>> = LazyLock::new(load);
    LOADED.as_ref().map_err(|error| anyhow!("{error:#}"))
}

fn load() -> Result<Binding> {
    let libtorch = libtorch_folder()?;
    ensure!(libtorch.join("libtorch_cuda.so").exists(), "the torch in {} was built without CUDA", libtorch.display());
    open(&libtorch.join("libtorch_cuda.so"))?;
    load_nvrtc()?;
    ensure!(!COMPILED.is_empty(), "Rubrium was compiled against a torch without CUDA's headers; build it again");
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"rubrium_cuda".as_ptr(), libc::MFD_CLOEXEC) };
    ensure!(descriptor >= 0, "can't make a file in memory: {}", io::Error::last_os_error());
    // SAFETY: the descriptor is new, and nobody else's.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(COMPILED)?;
    let own = open(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref())?;
    // SAFETY: each field has its function's type, and the library is never closed.
    unsafe {
        Ok(Binding {
            count_gpus: *own.get("rubrium_count_gpus")?,
            versions: *own.get("rubrium_versions")?,
            nccl: *own.get("rubrium_nccl")?,
            graphs: Graphs {
                begin: *own.get("rubrium_graph_begin")?,
                end: *own.get("rubrium_graph_end")?,
                replay: *own.get("rubrium_graph_replay")?,
                drop: *own.get("rubrium_graph_drop")?,
            },
        })
    }
}

/// NVRTC lies beside the CUDA runtime that libtorch has loaded. It opens its built-ins by their bare name, which
/// finds them only if they are loaded already.
fn load_nvrtc() -> Result<()> {
    let runtime = library_with(c"cudaRuntimeGetVersion")?;
    let folder = runtime.parent().context("the CUDA runtime has no folder")?;
    let files = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    for name in ["libnvrtc-builtins.so.", "libnvrtc.so."] {
        let found =
            files.iter().find(|path| path.file_name().is_some_and(|own| own.as_bytes().starts_with(name.as_bytes())));
        open(found.with_context(|| format!("{} has no {name}*, which comes with torch", folder.display()))?)?;
    }
    Ok(())
}

fn open(path: &Path) -> Result<&'static Library> {
    // SAFETY: these libraries are made to be loaded at any time.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) };
    Ok(Box::leak(Box::new(library.with_context(|| format!("can't load {}", path.display()))?)))
}

/// Where the libtorch that this process runs on is.
pub fn libtorch_folder() -> Result<PathBuf> {
    let library = library_with(c"aoti_torch_abi_version")?;
    Ok(library.parent().context("libtorch has no folder")?.into())
}

fn library_with(function: &CStr) -> Result<PathBuf> {
    let mut found = MaybeUninit::uninit();
    // SAFETY: the name is a C string, and `dladdr` fills `found` with another unless it returns 0.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, function.as_ptr());
        ensure!(libc::dladdr(address, found.as_mut_ptr()) != 0, "no loaded library has {function:?}");
        Ok(fs::canonicalize(OsStr::from_bytes(CStr::from_ptr(found.assume_init().dli_fname).to_bytes()))?)
    }
}

/// Where libtorch can use none, the error is its reason.
pub fn count_gpus() -> Result<usize> {
    let mut count = 0;
    // SAFETY: `check` gets the result of this thread's latest call into the binding.
    unsafe { check((binding()?.count_gpus)(&mut count)) }?;
    Ok(count as usize)
}

/// Of the CUDA runtime and of NCCL, each as its library numbers them.
pub fn versions() -> Result<[i32; 2]> {
    let (mut cuda, mut nccl) = (0, 0);
    // SAFETY: `check` gets the result of this thread's latest call into the binding.
    unsafe { check((binding()?.versions)(&mut cuda, &mut nccl)) }?;
    Ok([cuda, nccl])
}

pub fn free_memory(gpu: usize) -> Result<usize> {
    let mut bytes = 0;
    // SAFETY: `check` gets the result of this thread's latest call into the binding.
    unsafe { check(rubrium_free_memory(gpu.try_into()?, &mut bytes)) }?;
    Ok(bytes)
}

/// Gives back the memory that libtorch holds for later tensors. A tensor must have been made on a GPU before.
pub fn empty_cache() -> Result<()> {
    // SAFETY: `check` gets the result of this thread's latest call into the binding.
    unsafe { check(rubrium_empty_cache()) }
}

/// Moves this thread's work to a stream other than the default one, which can't be captured.
pub fn use_own_stream(gpu: usize) -> Result<()> {
    // SAFETY: `check` gets the result of this thread's latest call into the binding.
    unsafe { check(rubrium_own_stream(gpu.try_into()?)) }
}

/// A CUDA graph: kernels that are launched again, on the same addresses, by one call.
pub struct Graph {
    handle: Handle,
    calls: &'static Graphs,
    is_capturing: bool,
}

impl Graph {
    /// Records what `work` launches, without running it. `work` must neither copy from the host nor wait for the GPU.
    pub fn capture<T>(work: impl FnOnce() -> T) -> Result<(Self, T)> {
        Self::capture_by(&binding()?.graphs, work)
    }

    fn capture_by<T>(calls: &'static Graphs, work: impl FnOnce() -> T) -> Result<(Self, T)> {
        let mut handle = ptr::null_mut();
        // SAFETY: `check` gets the result of this thread's latest call into the binding.
        unsafe { check((calls.begin)(&mut handle)) }?;
        let mut graph = Self { handle, calls, is_capturing: true };
        let output = work();
        graph.end()?;
        Ok((graph, output))
    }

    fn end(&mut self) -> Result<()> {
        // SAFETY: the graph is live, and is still capturing.
        if std::mem::take(&mut self.is_capturing) { unsafe { check((self.calls.end)(self.handle)) } } else { Ok(()) }
    }

    /// # Safety
    /// Every tensor from outside that the captured work used must still be alive.
    pub unsafe fn replay(&self) -> Result<()> {
        // SAFETY: the graph is live, and the caller vouches for its addresses.
        unsafe { check((self.calls.replay)(self.handle)) }
    }
}

impl Drop for Graph {
    /// After a panic in a capture, the stream must stop capturing, or the run could not even save itself.
    fn drop(&mut self) {
        _ = self.end();
        // SAFETY: it is live, and is not used again.
        unsafe { (self.calls.drop)(self.handle) };
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, panic::catch_unwind};

    use super::*;

    #[test]
    fn the_binding_loads_with_every_symbol_and_needs_no_driver() {
        let [cuda, nccl] = versions().unwrap();
        assert!(cuda >= 13_000 && nccl >= 22_800, "{cuda}, {nccl}");
    }

    #[test]
    fn a_capture_ends_once_even_if_its_work_panics() {
        // C callbacks capture nothing.
        thread_local!(static CALLED: RefCell<String> = RefCell::default());
        extern "C" fn note<const LETTER: char, T>(_: T) -> Text {
            CALLED.with_borrow_mut(|called| called.push(LETTER));
            ptr::null()
        }
        extern "C" fn begin(_: &mut Handle) -> Text {
            note::<'b', _>(0)
        }
        static CALLS: Graphs = Graphs { begin, end: note::<'e', _>, replay: note::<'r', _>, drop: note::<'d', _> };
        drop(Graph::capture_by(&CALLS, || ()));
        assert!(catch_unwind(|| Graph::capture_by(&CALLS, || panic!("out of memory")).is_ok()).is_err());
        assert_eq!(CALLED.take(), "bedbed");
    }
}
