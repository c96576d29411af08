//! Becoming a user with no privilege, for good.

use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Uid, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::error::{Result, Step};

/// Whom the VMM runs as, in the jailer's user namespace.
#[derive(Debug, Clone)]
pub struct User {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
}

/// Becomes `user`, or stays the caller, with no capability and no way to gain one.
pub fn drop_all(user: Option<&User>) -> Result<()> {
    if let Some(User { uid, gid, groups }) = user {
        for bit in 0..u64::BITS {
            match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(
                1 << bit,
            )) {
                // Past the last capability that this kernel has.
                Err(Errno::INVAL) => break,
                result => result.step("empty the capability bounding set")?,
            }
        }
        thread::set_thread_groups(groups).step("set the supplementary groups")?;
        thread::set_thread_res_gid(*gid, *gid, *gid)
            .step(format_args!("become group {}", gid.as_raw()))?;
        thread::set_thread_res_uid(*uid, *uid, *uid)
            .step(format_args!("become user {}", uid.as_raw()))?;
    }
    // User 0 keeps its capabilities through the above. This also empties the ambient set.
    let none = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets {
            effective: none,
            permitted: none,
            inheritable: none,
        },
    )
    .step("drop capabilities")?;
    thread::set_no_new_privs(true).step("set no_new_privs")?;
    // The pod's processes have the same user, and must not reach into the jailer.
    set_dumpable_behavior(DumpableBehavior::NotDumpable).step("forbid tracing")
}
