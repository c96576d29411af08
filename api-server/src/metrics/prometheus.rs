//! The counters in Prometheus's text format.

use std::fmt::{Display, Write};

use serde_json::json;
use spec::{MigrationStatus, VmState};
use vmm::{DiskMetrics, Handle, Metrics};

use super::EXITS;
use super::json::device_counters;

const QUEUE_COUNTERS: [(&str, &str); 4] = [
    ("queue_requests_total", "Requests completed."),
    (
        "queue_from_guest_bytes_total",
        "Bytes that the guest offered, headers included.",
    ),
    (
        "queue_to_guest_bytes_total",
        "Bytes written for the guest, headers included.",
    ),
    ("queue_interrupts_total", "Interrupts raised."),
];

/// In the order of a device's `disk` totals.
const DISK_OPERATIONS: [&str; 4] = ["read", "write", "flush", "discard"];

/// In the order of an interface's [`device_counters`].
const NETWORK_COUNTERS: [(&str, &str); 4] = [
    ("network_receive_packets_total", "Frames to the guest."),
    ("network_receive_bytes_total", "Bytes to the guest."),
    ("network_transmit_packets_total", "Frames from the guest."),
    ("network_transmit_bytes_total", "Bytes from the guest."),
];

/// The body of the answer to a scrape.
pub fn prometheus(id: &str, vm: &Handle) -> String {
    let mut page = Page {
        id,
        text: String::new(),
    };
    let metrics = vm.metrics();
    page.add_machine(vm, &metrics);
    page.add_vcpus(&metrics);
    page.add_disks(&metrics);
    if let Some(status) = vm.migration() {
        page.add_migration(&status);
    }
    page.add_interfaces(&metrics);
    page.add_queues(&metrics);
    page.text
}

/// The text so far. Ids hold no character that a label would need to escape.
struct Page<'a> {
    id: &'a str,
    text: String,
}

impl Page<'_> {
    /// Each sample has its labels, each after a comma, and its value. As is Prometheus's custom, a
    /// name that ends in `_total` is a counter's.
    fn add(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (String, impl Display)>,
    ) {
        let Self { id, text } = self;
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        let _ = writeln!(text, "# HELP husk_{name} {help}\n# TYPE husk_{name} {kind}");
        for (labels, value) in samples {
            let _ = writeln!(text, "husk_{name}{{vm=\"{id}\"{labels}}} {value}");
        }
    }

    fn add_machine(&mut self, vm: &Handle, metrics: &Metrics) {
        let (state, config) = (vm.state(), vm.config());
        let states = [
            (VmState::NotStarted, "not_started"),
            (VmState::Running, "running"),
            (VmState::Paused, "paused"),
        ]
        .map(|(which, name)| (format!(",state=\"{name}\""), u8::from(which == state)));
        self.add("state", "1 for the state that the VM is in.", states);
        let machine = &config.machine;
        for (name, help, value) in [
            ("vcpus", "Virtual processors.", machine.vcpu_count.into()),
            (
                "memory_bytes",
                "Guest memory at boot.",
                machine.mem_size_mib << 20,
            ),
            (
                "memory_resident_bytes",
                "Guest memory that is in the host's memory.",
                vm.resident_memory(),
            ),
            (
                "interrupt_routes",
                "MSI-X vectors that have a route in KVM.",
                metrics.interrupt_routes as u64,
            ),
        ] {
            self.add(name, help, [(String::new(), value)]);
        }
    }

    /// Of the latest migration, whether it is under way or has ended.
    fn add_migration(&mut self, status: &MigrationStatus) {
        let labels = format!(
            ",direction={},phase={}",
            json!(status.direction),
            json!(status.phase)
        );
        self.add("migration", "1 for the phase that it is in.", [(labels, 1)]);
        let gauges = [
            (
                "transferred_bytes",
                "Memory and disks so far.",
                status.transferred_bytes as f64,
            ),
            (
                "remaining_bytes",
                "What is left of this round.",
                status.remaining_bytes as f64,
            ),
            ("rounds", "Rounds of copying so far.", status.rounds.into()),
            (
                "throttle_ratio",
                "How much the vCPUs are held back.",
                f64::from(status.throttle_percent) / 100.0,
            ),
            (
                "elapsed_seconds",
                "Since the two sides met.",
                status.elapsed_ms as f64 / 1000.0,
            ),
        ];
        for (name, help, value) in gauges {
            self.add(&format!("migration_{name}"), help, [(String::new(), value)]);
        }
    }

    fn add_vcpus(&mut self, metrics: &Metrics) {
        let times = metrics.vcpu_times.iter().enumerate();
        self.add(
            "vcpu_seconds_total",
            "The host's processor time that a vCPU has used.",
            times.map(|(vcpu, time)| (format!(",vcpu=\"{vcpu}\""), time.as_secs_f64())),
        );
        let exits = metrics.vcpu_exits.iter().enumerate();
        let exits = exits.flat_map(|(vcpu, counts)| {
            EXITS.iter().zip(counts).map(move |(reason, count)| {
                (format!(",vcpu=\"{vcpu}\",reason=\"{reason}\""), *count)
            })
        });
        self.add(
            "vcpu_exits_total",
            "Guest accesses that the VMM served.",
            exits,
        );
    }

    fn add_disks(&mut self, metrics: &Metrics) {
        let mut all: Vec<(String, DiskMetrics)> = Vec::new();
        for device in &metrics.devices {
            if let Some(id) = device.name.strip_prefix("block:") {
                let labels = |operation| format!(",disk=\"{id}\",operation=\"{operation}\"");
                all.extend(DISK_OPERATIONS.map(labels).into_iter().zip(device.disk));
            }
        }
        let samples = || all.iter().cloned();
        self.add(
            "disk_requests_total",
            "Requests that a disk has carried out.",
            samples().map(|(labels, totals)| (labels, totals.requests)),
        );
        self.add(
            "disk_bytes_total",
            "The bytes of those requests.",
            samples().map(|(labels, totals)| (labels, totals.bytes)),
        );
        self.add(
            "disk_seconds_total",
            "The sum of those requests' latencies.",
            samples().map(|(labels, totals)| (labels, totals.time.as_secs_f64())),
        );
    }

    fn add_interfaces(&mut self, metrics: &Metrics) {
        for (index, (name, help)) in NETWORK_COUNTERS.into_iter().enumerate() {
            let samples = metrics.devices.iter().filter_map(|device| {
                let id = device.name.strip_prefix("net:")?;
                let (_, count) = device_counters("net", device)[index];
                Some((format!(",interface=\"{id}\""), count))
            });
            self.add(name, help, samples);
        }
    }

    fn add_queues(&mut self, metrics: &Metrics) {
        for (index, (name, help)) in QUEUE_COUNTERS.into_iter().enumerate() {
            let samples = metrics.devices.iter().flat_map(|device| {
                let label = |queue| format!(",device=\"{}\",queue=\"{queue}\"", device.name);
                let queues = device.queues.iter().enumerate();
                queues.map(move |(queue, counts)| (label(queue), counts[index]))
            });
            self.add(name, help, samples);
        }
    }
}
