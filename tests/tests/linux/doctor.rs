//! `husk doctor --self-test`

use husk_tests::*;

/// It gives up before the test does, so that a step which hangs shows its cause.
fn self_test() -> String {
    let seconds = wait_timeout().as_secs() * 3 / 4;
    format!("TMPDIR=$PWD/tmp husk doctor --self-test --timeout {seconds}")
}

#[test]
fn the_self_test_passes_each_step_and_leaves_nothing_behind() {
    let husk = Husk::installed(&[]);
    let mut doctor = Netns::new()
        .enter(|| Process::spawn(&mut husk.command(&format!("mkdir tmp; {}", self_test()))));
    let steps = "versions boot serial vsock disk entropy snapshot migration add-disk add-vcpu \
                 add-memory shutdown watchdog network share bios uefi-boot";
    for step in steps.split(' ') {
        doctor.stdout.expect(&format!("ok       {step:11} "));
    }
    assert_eq!(doctor.exit_code(), 0);
    eprint!("{}", doctor.stdout.finish());
    assert_eq!(husk.run("ls -A tmp scratch"), "scratch:\n\ntmp:");
}

#[test]
fn the_self_test_shows_why_a_guest_did_not_boot() {
    let husk = Husk::installed(&[]);
    husk.run("mkdir tmp; cd usr/share; rm husk; mkdir husk; seq 9999 >husk/vmlinux");
    let output = husk.try_run(&format!("{} --json", self_test()));
    let findings: Vec<Value> = serde_json::from_str(&output.stdout).unwrap();
    let last = findings.last().unwrap();
    assert_eq!([&last["check"], &last["level"]], ["boot", "problem"]);
    assert_contains(last["finding"].as_str().unwrap(), "| husk: ");
    assert_eq!((output.code, &*husk.run("ls -A tmp")), (1, ""));
}
