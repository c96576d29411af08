//! The part of an instance's status that only the VM knows: whether it is paused, and its guest.

use std::time::Duration;

use serde_json::{Value, json};

use super::Reconciler;
use crate::jobs::Publisher;
use crate::object::{Fields, Object};
use crate::pod;
use crate::report::Report;
use crate::rules::CHANGED_AT;

/// A VM is asked often while its guest boots, and then ever more seldom, since each question
/// starts a process on its node.
const FIRST_INTERVAL: Duration = Duration::from_secs(3);
const LONGEST_INTERVAL: Duration = Duration::from_secs(300);

impl Reconciler {
    /// The latest report from the pod. Whatever hints at a change has it asked again at once.
    pub(super) fn observe(&'static self, instance: &Object, pod: &Object) -> Option<Report> {
        // The pause at the end of a migration is not worth showing.
        if !pod::is_running(pod) || pod::is_migrating(instance) {
            self.reports.stop(&instance.key());
            return None;
        }
        let id = format!(
            "{} {} {}",
            pod.uid(),
            pod.is("Ready"),
            instance.text(CHANGED_AT)
        );
        let pod = pod.key();
        self.reports.poll(
            &self.queue,
            &instance.key(),
            id,
            |reports: Publisher<Report>| async move {
                let mut interval = FIRST_INTERVAL;
                loop {
                    match Report::fetch(self.cluster, &pod).await {
                        Ok(report) => reports.publish(report.trimmed()),
                        Err(error) => eprintln!("asking {pod} for its status: {error:#}"),
                    }
                    tokio::time::sleep(interval).await;
                    interval = LONGEST_INTERVAL.min(interval * 3 / 2);
                }
            },
        )
    }
}

/// Without a report, what an earlier one said is kept.
pub fn describe(instance: &mut Object, pod: &Object, report: Option<&Report>) {
    let report = report.filter(|report| report.has_started());
    let interfaces = interfaces(instance, pod, report);
    instance.set("/status/interfaces", interfaces);
    let Some(report) = report else {
        return;
    };
    match (report.is_paused(), report.faults()) {
        (false, _) => instance.remove_condition("Paused"),
        (true, faults) if faults.is_empty() => {
            instance.set_condition("Paused", true, "PausedByUser", "")
        }
        (true, faults) => instance.set_condition("Paused", true, "PausedIOError", &faults),
    }
    // A paused guest's agent is only silent.
    if report.has_agent() {
        instance.set_condition("AgentConnected", true, "", "");
    } else if !report.is_paused() {
        instance.remove_condition("AgentConnected");
    }
    if let Some(os) = report.os() {
        instance.set("/status/guestOSInfo", os);
    }
}

/// The one on the pod's network comes first, and has the pod's addresses, at which it is reached.
fn interfaces(instance: &Object, pod: &Object, report: Option<&Report>) -> Vec<Value> {
    let devices = instance.at("/spec/domain/devices");
    let present = devices
        .list("/interfaces")
        .iter()
        .filter(|interface| interface["state"] != "absent");
    let mut names = Vec::from_iter(present.map(|interface| interface.text("/name")));
    if devices.list("/interfaces").is_empty() && devices["autoattachPodInterface"] != false {
        names.push("default");
    }
    let is_secondary = |name: &str| {
        let mut networks = instance.list("/spec/networks").iter();
        networks
            .any(|it| it["name"] == name && it.has("/multus") && it["multus"]["default"] != true)
    };
    let describe = |(index, name): (usize, &str)| {
        let earlier = || {
            instance
                .list("/status/interfaces")
                .iter()
                .find(|it| it["name"] == name)
                .cloned()
        };
        let fresh = report
            .filter(|report| !report.is_paused())
            .map(|report| report.interface(index));
        let mut interface = fresh.or_else(earlier).unwrap_or(json!({}));
        if !is_secondary(name) {
            let addresses = pod
                .list("/status/podIPs")
                .iter()
                .map(|entry| entry["ip"].clone());
            interface.set("/ipAddresses", Vec::from_iter(addresses));
        }
        interface.set("/name", name);
        interface.set("/ipAddress", interface.at("/ipAddresses/0").clone());
        interface
    };
    let mut all = Vec::from_iter(names.into_iter().enumerate().map(describe));
    all.sort_by_key(|interface| is_secondary(interface.text("/name")));
    all
}
