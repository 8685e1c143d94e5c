fn main() {
    #[cfg(feature = "torch")]
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}/lib", env!("LIBTORCH"));
}
