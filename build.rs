fn main() {
    // rubrium-policies names libtorch's folder only if it links it.
    if let Ok(libtorch) = std::env::var("DEP_RUBRIUM_TORCH_LIB")
        && !cfg!(feature = "no-rpath")
    {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{libtorch}");
    }
    println!("cargo::rerun-if-changed=scenarios");
}
