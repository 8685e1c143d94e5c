fn main() {
    let libtorch = std::env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names libtorch's folder");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{libtorch}");
    // Link arguments don't reach dependent crates, so pass the folder on to their build scripts.
    println!("cargo::metadata=lib={libtorch}");
    println!("cargo::rerun-if-changed=build.rs");
}
