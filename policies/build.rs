use std::path::Path;

const BINDING: &str = "src/torch/binding";

fn main() {
    let libtorch = std::env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names libtorch's folder");
    let mut binding = cc::Build::new();
    // It only passes calls on, so it is barely optimised, and its inline functions must not displace libtorch's own.
    binding.cpp(true).std("c++17").opt_level(1).flag("-fvisibility-inlines-hidden").warnings(false);
    binding.include(Path::new(&libtorch).with_file_name("include"));
    binding.files(["aten.cpp", "c10d.cpp"].map(|name| Path::new(BINDING).join(name))).compile("rubrium_binding");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{libtorch}");
    // Link arguments don't reach dependent crates, so pass the folder on to their build scripts.
    println!("cargo::metadata=lib={libtorch}");
    println!("cargo::rustc-env=RUBRIUM_LIBTORCH_LIB={libtorch}");
    for name in ["aten.cpp", "c10d.cpp", "binding.h"] {
        println!("cargo::rerun-if-changed={BINDING}/{name}");
    }
}
