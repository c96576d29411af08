//! What the process does to itself before it has threads.

use std::io;

use landlock::{
    ABI, Access, AccessFs, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetStatus,
};
use rustix::process::{DumpableBehavior, Resource, Rlimit, getrlimit, setrlimit};
use vmm::{Error, Result};

/// Room for the descriptors of a VM with many devices.
const DESCRIPTOR_TABLE: i32 = 255;

pub fn prepare_process() -> Result<()> {
    crate::sys::use_one_heap();
    // Other processes of the same user, such as the pod's, must not read guest memory.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
        .map_err(io::Error::from)?;
    // A soft limit of 1024 is there for select(2), and vsock alone may need that many.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    );
    // Growing the table once there are threads waits for an RCU grace period.
    let _ = rustix::io::fcntl_dupfd_cloexec(io::stderr(), DESCRIPTOR_TABLE);
    // An abort after a panic would be killed by seccomp in some threads, and hide the cause.
    std::panic::set_hook(Box::new(|panic| {
        log::error!("a bug in the VMM: {panic}");
        std::process::exit(spec::ExitReason::Failure.status().into());
    }));
    Ok(())
}

/// Leaves the process its open descriptors, and sockets in its working folder.
pub fn restrict_files() -> Result<()> {
    let restrict = || -> std::result::Result<_, Box<dyn std::error::Error>> {
        let sockets =
            PathBeneath::new(PathFd::new(".")?, AccessFs::MakeSock | AccessFs::RemoveFile);
        let rules = Ruleset::default()
            .handle_access(AccessFs::from_all(ABI::V5))?
            .create()?;
        Ok(rules.add_rule(sockets)?.restrict_self()?.ruleset)
    };
    match restrict() {
        Ok(RulesetStatus::NotEnforced) => {
            Err(Error::new("--landlock: this kernel has no Landlock"))
        }
        Ok(_) => Ok(()),
        Err(error) => Err(Error::new(format_args!("--landlock: {error}"))),
    }
}
