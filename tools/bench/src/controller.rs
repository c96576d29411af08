//! `husk-controller` with many VMs, against a real API server. Their pods are never scheduled.

use std::thread::sleep;
use std::time::{Duration, Instant};

use husk_tests::{Controller, ProcessStatus, json, kubectl, try_kubectl};

/// How long the controller must have written nothing to count as settled.
const QUIET_TIME: Duration = Duration::from_secs(15);

pub fn run(count: u32) {
    // The VMs are made while no controller runs, so that kubectl's pace is no part of the result.
    drop(Controller::start(&[]));
    kubectl("delete mutatingwebhookconfiguration husk-controller");
    let vm = |index| {
        let template =
            json!({"spec": {"schedulerName": "none", "domain": {"memory": {"guest": "1Gi"}}}});
        json!({
            "apiVersion": "kubevirt.io/v1",
            "kind": "VirtualMachine",
            "metadata": {"name": format!("vm-{index}")},
            "spec": {"runStrategy": "Always", "template": template},
        })
    };
    let list =
        json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter((0..count).map(vm))});
    try_kubectl("create --validate=false -f -", &list.to_string()).unwrap();

    let (before, started) = (writes(), Instant::now());
    let controller = Controller::start(&[]);
    let (mut written, mut changed_at) = (before, Instant::now());
    while changed_at.elapsed() < QUIET_TIME {
        sleep(Duration::from_secs(2));
        if let Some(now) = Some(writes()).filter(|now| *now != written) {
            (written, changed_at) = (now, Instant::now());
        }
    }
    let phases = kubectl("get vmi -o jsonpath={..status.phase}");
    assert_eq!(phases.matches("Scheduling").count(), count as usize);
    println!(
        "{count} VMs were reconciled in {} s, with {} writes and at most {} of memory. Nothing was written in the next {} s.",
        (changed_at - started).as_secs(),
        written - before,
        ProcessStatus(controller.process.id()).field("VmHWM"),
        QUIET_TIME.as_secs(),
    );
}

/// The API server's count of the writes to VMs and pods.
fn writes() -> u64 {
    let has_any = |line: &str, parts: &[&str]| parts.iter().any(|part| line.contains(part));
    let metrics = kubectl("get --raw /metrics");
    let counters = metrics.lines().filter(|line| {
        line.starts_with("apiserver_request_total{")
            && has_any(line, &[r#"group="kubevirt.io""#, r#"resource="pods""#])
            && !has_any(
                line,
                &[r#"verb="GET""#, r#"verb="LIST""#, r#"verb="WATCH""#],
            )
    });
    counters
        .filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok())
        .sum()
}
