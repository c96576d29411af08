//! Status, health and metrics. None of them waits for slow work on the control thread.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use devices::lock;
use devices::platform::Probe;
use devices::virtio::QueueCounters;
use spec::{Health, VmConfig, VmState};

use super::Handle;
use crate::machine::Machine;
use crate::vcpu::ExitCounters;

/// The control thread's latest word on the VM.
#[derive(Default)]
pub(super) struct Published {
    pub state: VmState,
    pub config: Arc<VmConfig>,
    /// By thread. The serial port's outlives a reboot; the others are replaced.
    probes: BTreeMap<String, Probe>,
    queues: Vec<(String, Vec<Arc<QueueCounters>>)>,
    exits: Vec<Arc<ExitCounters>>,
}

impl Published {
    pub fn observe(&mut self, machine: &Machine) {
        self.probes.extend(machine.threads.probes.iter().cloned());
        self.queues = machine
            .devices
            .iter()
            .map(|device| (device.name.clone(), device.transport.core().counters()))
            .collect();
        self.exits = machine
            .vcpus
            .iter()
            .map(|vcpu| vcpu.exits.clone())
            .collect();
    }
}

/// Totals since the machine was last booted or restored.
pub struct Metrics {
    /// For each vCPU: port reads, port writes, memory reads and memory writes that left KVM.
    pub vcpu_exits: Vec<[u64; 4]>,
    pub devices: Vec<DeviceMetrics>,
}

pub struct DeviceMetrics {
    /// Its kind, and after a colon its id if it has one.
    pub name: String,
    /// For each queue: requests, bytes from the guest, bytes to the guest, and interrupts.
    pub queues: Vec<[u64; 4]>,
}

impl Handle {
    /// Asks every thread that does work, and gives them `patience` to answer.
    pub fn health(&self, patience: Duration) -> Health {
        let probes = lock(&self.0.published).probes.clone();
        let mut asked: Vec<_> = probes
            .into_iter()
            .map(|(name, probe)| (name, probe()))
            .collect();
        let snapshotting = || self.0.snapshotting.load(Ordering::SeqCst);
        if !snapshotting() {
            asked.push(("control".into(), self.post(|_| Ok(()))));
        }
        let deadline = Instant::now() + patience;
        let culprits: BTreeMap<_, _> = asked
            .into_iter()
            .filter_map(|(name, answer)| {
                let trouble =
                    match answer.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                        Ok(verdict) => verdict.err()?,
                        Err(RecvTimeoutError::Timeout) if name == "control" && snapshotting() => {
                            return None;
                        }
                        Err(RecvTimeoutError::Timeout) => format!("gave no answer in {patience:?}"),
                        Err(RecvTimeoutError::Disconnected) => "has ended".into(),
                    };
                Some((name, trouble))
            })
            .collect();
        Health {
            healthy: culprits.is_empty(),
            culprits,
        }
    }

    pub fn metrics(&self) -> Metrics {
        let read =
            |counters: [&AtomicU64; 4]| counters.map(|counter| counter.load(Ordering::Relaxed));
        let queue = |queue: &Arc<QueueCounters>| {
            read([
                &queue.requests,
                &queue.bytes_from_guest,
                &queue.bytes_to_guest,
                &queue.interrupts,
            ])
        };
        let published = lock(&self.0.published);
        let device = |(name, queues): &(String, Vec<_>)| DeviceMetrics {
            name: name.clone(),
            queues: queues.iter().map(queue).collect(),
        };
        Metrics {
            vcpu_exits: published
                .exits
                .iter()
                .map(|exits| read(exits.each_ref()))
                .collect(),
            devices: published.queues.iter().map(device).collect(),
        }
    }
}
