//! The counters as Firecracker's JSON lines.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};
use spec::MetricsConfig;
use vmm::{DeviceMetrics, Metrics};

use super::{EXITS, fields};

/// Appends what has changed since the last line.
pub struct JsonLines {
    file: File,
    /// What every line starts from: the fields that never change, and a 0 for each counter.
    constant: Value,
    reported: BTreeMap<(String, String), u64>,
    /// The end of a line that a full FIFO did not take.
    unsent: Vec<u8>,
}

impl JsonLines {
    pub fn new(file: File, config: &MetricsConfig, id: &str, start_up: &Value) -> Self {
        let mut constant = fields::empty_line();
        for (name, time) in start_up.as_object().into_iter().flatten() {
            constant["api_server"][name] = time.clone();
        }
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
            if line[group].is_null() {
                // One drive's or interface's own group has the fields of its kind.
                line[group] = fields::empty_group(group.split('_').next().unwrap_or_default());
            }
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
        add(
            "interrupts",
            "triggers",
            device.queues.iter().map(|counts| counts[3]).sum(),
        );
        for (name, count) in device_counters(kind, device) {
            add(if kind == "rng" { "entropy" } else { kind }, name, count);
            if kind != device.name {
                add(&device.name.replace(':', "_"), name, count);
            }
        }
    }
    totals
}

/// A device's counters under Firecracker's names, without the virtio headers.
pub(super) fn device_counters(kind: &str, device: &DeviceMetrics) -> Vec<(&'static str, u64)> {
    let total = |first: usize, step: usize, counter: usize| -> u64 {
        // Where queues come in pairs, one that is left over is for control, and carries no data.
        device.queues[..device.queues.len() / step * step]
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
    let [reads, writes, flushes, _] = device.disk;
    match kind {
        "block" => vec![
            ("request_count", requests),
            ("read_count", reads.requests),
            ("read_bytes", reads.bytes),
            ("write_count", writes.requests),
            ("write_bytes", writes.bytes),
            ("flush_count", flushes.requests),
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
