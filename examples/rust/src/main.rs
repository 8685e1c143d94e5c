mod policy;
mod role;

fn main() -> std::process::ExitCode {
    let registry = rubrium::registry()
        .role::<role::Brevity>("brevity", "Scores an answer by how few words it has")
        .policy::<policy::Parrot>("parrot", "Repeats the start of its prompt");
    rubrium::main(registry)
}
