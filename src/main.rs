/// Reading a large task file is mostly allocation, on several threads, which glibc makes wait for each other.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    rubrium::main(rubrium::registry())
}
