//! The VM's counters, for Prometheus and as Firecracker's JSON lines.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs::File;
use std::io::Write as _;
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};
use spec::{MetricsConfig, VmState};
use vmm::{DeviceMetrics, Metrics};

const EXITS: [&str; 4] = ["io_in", "io_out", "mmio_read", "mmio_write"];
const QUEUE_COUNTERS: [(&str, &str); 4] = [
    ("requests", "Requests completed."),
    (
        "from_guest_bytes",
        "Bytes that the guest offered, headers included.",
    ),
    (
        "to_guest_bytes",
        "Bytes written for the guest, headers included.",
    ),
    ("interrupts", "Interrupts raised."),
];

pub fn prometheus(
    id: &str,
    state: VmState,
    machine: &spec::MachineConfig,
    metrics: &Metrics,
) -> String {
    let mut text = String::new();
    // Ids hold no character that a label would need to escape.
    let mut family = |name: &str, kind: &str, help: &str, samples: Vec<(String, u64)>| {
        let _ = writeln!(text, "# HELP husk_{name} {help}\n# TYPE husk_{name} {kind}");
        for (labels, value) in samples {
            let _ = writeln!(text, "husk_{name}{{vm=\"{id}\"{labels}}} {value}");
        }
    };
    let states = [
        (VmState::NotStarted, "not_started"),
        (VmState::Running, "running"),
        (VmState::Paused, "paused"),
    ];
    let states =
        states.map(|(which, name)| (format!(",state=\"{name}\""), u64::from(which == state)));
    family(
        "state",
        "gauge",
        "1 for the state that the VM is in.",
        states.into(),
    );
    family(
        "vcpus",
        "gauge",
        "Virtual processors.",
        vec![(String::new(), machine.vcpu_count.into())],
    );
    family(
        "memory_bytes",
        "gauge",
        "Guest memory at boot.",
        vec![(String::new(), machine.mem_size_mib << 20)],
    );

    let exits = metrics
        .vcpu_exits
        .iter()
        .enumerate()
        .flat_map(|(vcpu, counts)| {
            EXITS.iter().zip(counts).map(move |(reason, count)| {
                (format!(",vcpu=\"{vcpu}\",reason=\"{reason}\""), *count)
            })
        });
    family(
        "vcpu_exits_total",
        "counter",
        "Guest accesses that the VMM served.",
        exits.collect(),
    );
    for (index, (name, help)) in QUEUE_COUNTERS.into_iter().enumerate() {
        let samples = metrics.devices.iter().flat_map(|device| {
            let label = |queue| format!(",device=\"{}\",queue=\"{queue}\"", device.name);
            device
                .queues
                .iter()
                .enumerate()
                .map(move |(queue, counts)| (label(queue), counts[index]))
        });
        family(
            &format!("queue_{name}_total"),
            "counter",
            help,
            samples.collect(),
        );
    }
    text
}

/// Appends what has changed since the last line.
pub struct JsonLines {
    file: File,
    /// The fields that every line has.
    constant: Value,
    reported: BTreeMap<(String, String), u64>,
    /// The end of a line that a full FIFO did not take.
    unsent: Vec<u8>,
}

impl JsonLines {
    pub fn new(file: File, config: &MetricsConfig, id: &str, start_up: &Value) -> Self {
        let mut constant = json!({"api_server": start_up});
        if config.emit_id {
            constant["id"] = id.into();
        }
        if let Some(properties) = &config.properties {
            constant["properties"] = json!(properties);
        }
        Self {
            file,
            constant,
            reported: BTreeMap::new(),
            unsent: Vec::new(),
        }
    }

    /// While the reader is behind, no line is made, and the next one covers the gap.
    pub fn flush(&mut self, metrics: &Metrics) {
        if !self.send() {
            return;
        }
        let mut line = self.constant.clone();
        line["utc_timestamp_ms"] =
            (UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64).into();
        let totals = totals(metrics);
        for (key @ (group, name), total) in &totals {
            // A reboot starts the counters afresh.
            line[group][name] = self
                .reported
                .get(key)
                .and_then(|old| total.checked_sub(*old))
                .unwrap_or(*total)
                .into();
        }
        (self.reported, self.unsent) = (totals, format!("{line}\n").into_bytes());
        self.send();
    }

    fn send(&mut self) -> bool {
        if !self.unsent.is_empty() {
            self.unsent
                .drain(..self.file.write(&self.unsent).unwrap_or(0));
        }
        self.unsent.is_empty()
    }
}

/// By group and name. Drives and interfaces count both for themselves and for their kind.
fn totals(metrics: &Metrics) -> BTreeMap<(String, String), u64> {
    let mut totals = BTreeMap::new();
    let mut add = |group: &str, name: &str, count| {
        *totals.entry((group.into(), name.into())).or_default() += count
    };
    for counts in &metrics.vcpu_exits {
        EXITS
            .iter()
            .zip(counts)
            .for_each(|(reason, count)| add("vcpu", &format!("exit_{reason}"), *count));
    }
    for device in &metrics.devices {
        let kind = device.name.split(':').next().unwrap_or_default();
        for (name, count) in figures(kind, device) {
            add(if kind == "rng" { "entropy" } else { kind }, name, count);
            if kind != device.name {
                add(&device.name.replace(':', "_"), name, count);
            }
        }
    }
    totals
}

/// A device's counters under Firecracker's names, without the virtio headers.
fn figures(kind: &str, device: &DeviceMetrics) -> Vec<(&'static str, u64)> {
    let total = |first: usize, step: usize, counter: usize| -> u64 {
        device
            .queues
            .iter()
            .skip(first)
            .step_by(step)
            .map(|counts| counts[counter])
            .sum()
    };
    let packets = |header_len: u64| {
        let (received, sent) = (total(0, 2, 0), total(1, 2, 0));
        vec![
            ("rx_packets_count", received),
            (
                "rx_bytes_count",
                total(0, 2, 2).saturating_sub(received * header_len),
            ),
            ("tx_packets_count", sent),
            (
                "tx_bytes_count",
                total(1, 2, 1).saturating_sub(sent * header_len),
            ),
        ]
    };
    let requests = total(0, 1, 0);
    match kind {
        "block" => vec![
            ("request_count", requests),
            ("read_bytes", total(0, 1, 2).saturating_sub(requests)),
            ("write_bytes", total(0, 1, 1).saturating_sub(requests * 16)),
        ],
        "net" => packets(12),
        "vsock" => packets(44),
        "rng" => vec![
            ("entropy_event_count", requests),
            ("entropy_bytes", total(0, 1, 2)),
        ],
        _ => vec![("request_count", requests)],
    }
}
