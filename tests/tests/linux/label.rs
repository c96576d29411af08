//! The pod's security label. The nested host has AppArmor.

use std::process::Command;

use husk_tests::*;

/// Allows what container runtimes' default profiles allow.
const PROFILE: &str = "profile husk-test flags=(attach_disconnected,mediate_deleted) { file, network, capability, signal, unix, deny mount, }";

#[test]
fn the_vmm_gets_the_pods_apparmor_profile() {
    let needs = "this test needs a host with AppArmor, and apparmor_parser";
    shell(&format!(
        "mountpoint -q /sys/kernel/security || mount -t securityfs none /sys/kernel/security
         echo '{PROFILE}' | apparmor_parser --replace --skip-cache || {{ echo {needs} >&2; exit 1; }}"
    ));
    let script = "echo changeprofile husk-test >/proc/self/attr/apparmor/current; echo confined; sleep 100000 & wait";
    let mut pod = Pod::run(Netns::new(), Command::new("sh").args(["-ec", script]));
    pod.process.stdout.expect("confined");
    let pid = pod.pid.to_string();

    let mut vmm = Launch::default().jailed(&["--pod-pid", &pid]).spawn();
    assert_eq!(
        vmm.status().read("attr/apparmor/current"),
        "husk-test (enforce)\n"
    );
    vmm.boot_guest("spin");
    vmm.process.stdout.expect("guest: ready");

    let kept = Launch::default()
        .jailed(&["--pod-pid", &pid, "--keep-label"])
        .spawn();
    assert_eq!(kept.status().read("attr/apparmor/current"), "unconfined\n");
}
