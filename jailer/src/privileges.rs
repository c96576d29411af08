//! Becoming a user with no privilege, for good.

use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Uid, getgid, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::error::{Context, Result};
use crate::sys;

/// The group that by convention owns no files.
const NOGROUP: u32 = 65534;

/// Whom the VMM runs as, in the jailer's user namespace.
#[derive(Debug, Clone)]
pub struct User {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
}

/// Becomes `user`, or stays the caller, with no capability and no way to gain one.
pub fn drop_all(user: Option<&User>) -> Result<()> {
    if let Some(user) = user {
        switch_user(user, &[user.gid])?;
    }
    drop_capabilities()
}

/// Like [`drop_all`], but leaves another group as the saved group id, for
/// [`stay_undumpable_after_exec`]. Running a program forgets it.
pub fn drop_all_but_spare_group(user: &User) -> Result<()> {
    // Any other group will do, but a user namespace may lack the usual ones.
    let gid = user.gid.as_raw();
    let spares = [NOGROUP, NOGROUP - 1, gid ^ 1]
        .into_iter()
        .filter(|spare| *spare != gid && *spare != u32::MAX);
    switch_user(user, &spares.map(Gid::from_raw).collect::<Vec<_>>())?;
    drop_capabilities()
}

/// Gives up the spare group, in a process that will run no program.
pub fn drop_spare_group() -> Result<()> {
    let gid = getgid();
    thread::set_thread_res_gid(gid, gid, gid).context("give up the spare group")
}

/// Keeps the pod from tracing the VMM in the moment before the VMM can forbid that itself. A
/// process that did so would escape the pod's seccomp profile.
///
/// `execve` makes a process dumpable again, unless it changes the process's credentials. It always
/// resets the file system group id to the effective one. So with that id set to the spare group,
/// the VMM starts undumpable, and with no trace of the spare group.
pub fn stay_undumpable_after_exec() -> Result<()> {
    sys::use_saved_group_for_files().context("keep the VMM from being traced")
}

/// The first of `saved_gids` that the kernel takes becomes the saved group id.
fn switch_user(User { uid, gid, groups }: &User, saved_gids: &[Gid]) -> Result<()> {
    for bit in 0..u64::BITS {
        match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit))
        {
            // Past the last capability that this kernel has.
            Err(Errno::INVAL) => break,
            result => result.context("empty the capability bounding set")?,
        }
    }
    thread::set_thread_groups(groups).context("set the supplementary groups")?;
    let mut switched = Err(Errno::INVAL);
    for saved in saved_gids {
        switched = switched.or_else(|_| thread::set_thread_res_gid(*gid, *gid, *saved));
    }
    switched.context(format_args!("become group {}", gid.as_raw()))?;
    thread::set_thread_res_uid(*uid, *uid, *uid)
        .context(format_args!("become user {}", uid.as_raw()))
}

fn drop_capabilities() -> Result<()> {
    // User 0 keeps its capabilities through a change of user. This also empties the ambient set.
    let none = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets {
            effective: none,
            permitted: none,
            inheritable: none,
        },
    )
    .context("drop capabilities")?;
    thread::set_no_new_privs(true).context("set no_new_privs")?;
    // The pod's processes have the same user, and must not reach into the jailer.
    set_dumpable_behavior(DumpableBehavior::NotDumpable).context("forbid tracing")
}
