//! What devices need from the VMM around them: threads, and someone to report to.

use std::sync::Arc;
use std::sync::mpsc::Receiver;

pub trait Platform: Send + Sync {
    /// Runs a thread, though perhaps only once the vCPUs are under way.
    fn spawn(&self, thread: Thread);
    /// Must not block, and must stay bounded however often the guest causes it.
    fn report(&self, report: Report);
}

#[derive(Debug, PartialEq, Eq)]
pub enum Report {
    PowerOff,
    Reset,
    Panic,
    NothingToBoot,
    DiskError {
        drive_id: String,
        error: String,
        pause: bool,
    },
    DeviceFailed {
        device: String,
        error: String,
    },
    /// The guest opened a channel that nobody on the host is on.
    Knock(Channel),
}

/// A byte stream between the VMM and the guest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Channel {
    Vsock(u32),
    /// A named port of the virtio console.
    Port(String),
}

/// Decides which system calls a thread may make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Device,
    Disk,
    Memory,
    Net,
    Socket,
}

pub struct Thread {
    pub name: String,
    pub role: Role,
    pub probe: Probe,
    /// Must call its argument, which confines the thread, before it looks at guest data.
    pub body: ThreadBody,
}

pub type ThreadBody = Box<dyn FnOnce(&dyn Fn()) + Send>;

/// Asks a thread how it is. The thread itself answers, from the loop that does its work.
pub type Probe = Arc<dyn Fn() -> Receiver<Result<(), String>> + Send + Sync>;
