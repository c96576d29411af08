//! How a watchdog is asked for. The tests with Linux show it working.

use husk_tests::*;

#[test]
fn husk_run_gives_the_vm_a_watchdog_with_its_action() {
    let husk = Husk::new();
    let mut run = husk.spawn("husk run --kernel $GUEST --append do=spin --watchdog power-off");
    run.stdout.expect("guest: ready");
    let socket = husk.run("find run -name api.sock");
    let api = Api {
        socket: husk.path(&socket),
    };
    assert_eq!(
        api.get("/vm/config")["watchdog"],
        json!({"action": "PowerOff"})
    );
}

#[test]
fn a_watchdog_is_refused_without_pci() {
    let vmm = Vmm::spawn();
    vmm.api.put("/watchdog", json!({}));
    vmm.api
        .put("/boot-source", json!({"kernel_image_path": test_guest()}));
    let start = json!({"action_type": "InstanceStart"});
    assert_contains(
        &vmm.api.request("PUT", "/actions", start).fault(),
        "watchdog: it needs PCI",
    );
}
