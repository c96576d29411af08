//! The command lines of a pod's containers and probes.

/// The container in which the VM runs.
pub const VM_CONTAINER: &str = "vm";
/// Where Husk's image has the `husk` command.
pub const HUSK_PATH: &str = "/usr/bin/husk";

/// Keeps Kubernetes from expanding `$(NAME)` in a word of a command.
pub fn escape_variables(word: &str) -> String {
    word.replace('$', "$$")
}
