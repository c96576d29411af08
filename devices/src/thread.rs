//! The threads that devices need. A device only describes them: the VMM starts and confines them.

use std::sync::Arc;
use std::sync::mpsc::Receiver;

/// Decides which system calls a thread may make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadRole {
    Device,
    Disk,
    Memory,
    Net,
    Socket,
    Vnc,
}

/// A thread that a device wants. The VMM may start it only once the vCPUs are under way.
pub struct Thread {
    pub name: String,
    pub role: ThreadRole,
    pub probe: HealthProbe,
    pub body: ThreadBody,
}

/// The code of a [`Thread`]. Its argument installs the seccomp filter, and must be called before
/// the thread looks at guest data.
pub type ThreadBody = Box<dyn FnOnce(&dyn Fn()) + Send>;

/// Asks a thread whether it is healthy. The thread answers from the loop that does its work, so no
/// answer means that it is stuck.
pub type HealthProbe = Arc<dyn Fn() -> Receiver<Result<(), String>> + Send + Sync>;
