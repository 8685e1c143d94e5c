fn main() {
    if !cfg!(feature = "no-rpath") {
        let libtorch = std::env::var("DEP_RUBRIUM_TORCH_LIB").expect("rubrium-policies names libtorch's folder");
        println!("cargo::rustc-link-arg=-Wl,-rpath,{libtorch}");
    }
    println!("cargo::rerun-if-changed=scenarios");
}
