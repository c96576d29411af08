//! Finds a pod by what its processes have in their environment, whatever the container runtime.

use launcher::protocol::SECRET_VARIABLE;
use rustix::process::getpid;

use super::{Pod, Secret};
use crate::error::{Context, Result, bail};
use crate::procfs::ProcFs;

const UUID_VARIABLE: &str = "HUSK_VM_UUID";

/// The oldest process that has both the UUID and the secret; the others inherited them.
pub fn find_by_uuid(proc: &ProcFs, uuid: &str, secret: &Secret) -> Result<Pod> {
    let mut seen_uuid = false;
    let mut matches = Vec::new();
    // Processes come and go during the search, so one that cannot be read is passed over.
    for process in proc
        .processes()
        .context("list the host's processes")?
        .filter(|process| process.pid != getpid())
    {
        let Ok(environment) = process.read("environ") else {
            continue;
        };
        if !variable(&environment, UUID_VARIABLE)
            .is_some_and(|value| value.eq_ignore_ascii_case(uuid.as_bytes()))
        {
            continue;
        }
        seen_uuid = true;
        if variable(&environment, SECRET_VARIABLE).is_some_and(|value| secret.matches(value))
            && let (Ok(started), Ok(mounts), Ok(pids)) = (
                process.start_time(),
                process.namespace("mnt"),
                process.namespace("pid"),
            )
        {
            matches.push(((started, process.pid.as_raw_pid()), (mounts, pids), process));
        }
    }
    matches.sort_by_key(|(age, ..)| *age);
    let mut matches = matches.into_iter();
    let Some(((_, oldest), container, process)) = matches.next() else {
        if seen_uuid {
            bail!(
                "cannot enter the pod with {UUID_VARIABLE}={uuid}: its {SECRET_VARIABLE} does not match"
            );
        }
        bail!("cannot find the pod: no process has {UUID_VARIABLE}={uuid}");
    };
    if let Some(((_, other), ..)) = matches.find(|(_, elsewhere, _)| *elsewhere != container) {
        bail!(
            "cannot tell which pod has {UUID_VARIABLE}={uuid}: processes {oldest} and {other} match, in different containers"
        );
    }
    Pod::open(proc, process)
}

fn variable<'a>(environment: &'a [u8], name: &str) -> Option<&'a [u8]> {
    environment
        .split(|&byte| byte == 0)
        .find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
}
