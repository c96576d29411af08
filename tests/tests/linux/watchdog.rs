//! The watchdog, under Linux's `i6300esb` driver.

use husk_tests::*;

/// Boots a guest that reloads the watchdog until the process in `/tmp/feeder` is stopped.
fn guarded_guest(folder: &TempDir, action: &str) -> Vmm {
    let mut vmm = Launch::new(Transport::Pci).spawn();
    vmm.add_modules_drive(folder.path(), "watchdog i6300esb");
    vmm.api.put("/watchdog", json!({"action": action}));
    vmm.boot_stock_kernel("");
    vmm.shell(
        "cd /tmp; tar -xf /dev/vda; insmod watchdog.ko; insmod i6300esb.ko heartbeat=8
         (while :; do echo; sleep 0.5; done) >/dev/watchdog & echo $! >/tmp/feeder
         until [ -e /proc/$!/fd/1 ]; do sleep 0.1; done; sleep 1",
    );
    vmm
}

#[test]
fn a_guest_is_reset_once_it_hangs_and_not_for_time_spent_paused_or_saved() {
    let folder = scratch();
    let vmm = guarded_guest(&folder, "Reset");
    let mut snapshot =
        json!({"snapshot_path": vmm.path("state"), "mem_file_path": vmm.path("memory")});
    vmm.api.patch("/vm", json!({"state": "Paused"}));
    std::thread::sleep(std::time::Duration::from_secs(9));
    vmm.api.put("/snapshot/create", snapshot.clone());
    assert_eq!(vmm.api.get("/health")["healthy"], true);

    let mut restored = Vmm::spawn();
    snapshot["resume_vm"] = true.into();
    restored.api.put("/snapshot/load", snapshot);
    let mut events = restored.api.events();
    restored.shell("sleep 9");
    assert!(!(events.text() + &vmm.api.events().expect("paused")).contains("watchdog"));

    restored.process.send("kill -STOP $(cat /tmp/feeder)\n");
    events.expect(r#""event":"watchdog_expired","action":"Reset""#);
    events.expect("rebooted");
    restored.process.stdout.expect("guest: ready");
}

#[test]
fn the_other_actions_power_off_or_ask_the_guest_to() {
    for (action, status) in [("PowerOff", 4), ("Shutdown", 0)] {
        let folder = scratch();
        let mut vmm = guarded_guest(&folder, action);
        vmm.process.send("kill -STOP $(cat /tmp/feeder)\n");
        assert_eq!(vmm.process.exit_code(), status, "{action}");
    }
}
