//! Asks a guest to shut down.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use spec::{ActionType, VmState, WantedState};

use crate::api::Api;
use crate::registry::Vm;

/// Leaves time to flush the disks within the 30 seconds that Kubernetes gives a pod by default.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(25);
const REPEAT: Duration = Duration::from_secs(2);

/// Asks again and again, since a guest that is booting misses it, until the VMM has gone.
///
/// It does so on a thread, so that a slow answer cannot make the caller miss its deadline.
pub fn keep_asking(vm: &Vm) {
    vm.mark_stopping();
    let api = vm.api.clone();
    thread::spawn(move || {
        while wake(&api).is_ok() {
            // A failure is tried again, and at the deadline the VM is stopped anyway.
            let _ = api.act(ActionType::Shutdown);
            thread::sleep(REPEAT);
        }
    });
}

/// A paused guest could not shut down. Fails if the VMM has gone.
pub fn wake(api: &Api) -> Result<()> {
    if api.state()? == VmState::Paused {
        let _ = api.set_state(WantedState::Resumed);
    }
    Ok(())
}
