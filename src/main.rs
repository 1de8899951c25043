//! The program. All that it does is in the library, starting at [`agentvm::cli`].

fn main() {
    std::process::exit(agentvm::cli::main());
}
