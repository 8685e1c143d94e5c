fn main() {
    #[cfg(feature = "torch")]
    libtorch::build_binding();
    println!("cargo::rerun-if-changed=build.rs");
}

#[cfg(feature = "torch")]
mod libtorch {
    use std::{
        env, fs,
        path::{Path, PathBuf},
    };

    const BINDING: &str = "src/torch/binding";

    pub fn build_binding() {
        let libraries = env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names libtorch's folder");
        let torch = fs::canonicalize(Path::new(&libraries).join("..")).expect("libtorch is there");
        let mut binding = cc::Build::new();
        // It only passes calls on, so it is barely optimised, and its inline functions must not displace libtorch's own.
        binding.cpp(true).std("c++17").opt_level(1).flag("-fvisibility-inlines-hidden").warnings(false);
        binding.includes([torch.join("include"), torch.join("include/torch/csrc/api/include"), source("include")]);
        // As libtorch was compiled, since these change its classes.
        binding.define("NDEBUG", None).define("USE_C10D_GLOO", None).define("USE_C10D_NCCL", None);
        compile_cuda_binding(&binding, &torch);
        binding
            .files(["aten.cpp", "c10d.cpp", "dispatcher.cpp", "recorder.cpp"].map(source))
            .compile("rubrium_binding");

        println!("cargo::rustc-link-arg=-Wl,-rpath,{libraries}");
        // Link arguments don't reach dependent crates, so pass the folder on to their build scripts.
        println!("cargo::metadata=lib={libraries}");
        let sources = fs::read_dir(BINDING).expect("the sources are there").flatten().map(|entry| entry.path());
        for path in sources.filter(|path| path.extension().is_none_or(|extension| extension != "rs")) {
            println!("cargo::rerun-if-changed={}", path.display());
        }
    }

    fn source(name: &str) -> PathBuf {
        Path::new(BINDING).join(name)
    }

    /// CUDA's headers are in the packages that pip installs beside torch. Without them, the library is left empty.
    fn compile_cuda_binding(settings: &cc::Build, torch: &Path) {
        let library = Path::new(&env::var("OUT_DIR").expect("cargo sets it")).join("librubrium_cuda.so");
        // Only Triton's has the folder `crt`, which the runtime's headers include.
        let headers = ["nvidia/cu13/include", "nvidia/nccl/include", "triton/backends/nvidia/include"];
        let headers = headers.map(|folder| torch.with_file_name(folder));
        if !headers.iter().all(|folder| folder.exists()) {
            println!(
                "cargo::warning={} is not PyPI's torch with CUDA 13, so this build can't use a GPU",
                torch.display()
            );
            return fs::write(library, []).expect("OUT_DIR can be written");
        }
        let mut compiler = settings.clone().includes(headers).get_compiler().to_command();
        compiler.args(["-shared", "-s", "-o"]).arg(library).arg(source("cuda.cpp")).arg("-L").arg(torch.join("lib"));
        let status = compiler.args(["-ltorch_cuda", "-lc10_cuda", "-ltorch_cpu", "-lc10"]).status();
        assert!(status.is_ok_and(|status| status.success()), "cuda.cpp doesn't compile");
    }
}
