//! Status, health and metrics. None of them waits for slow work on the control thread.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use devices::lock;
use devices::thread::HealthProbe;
use devices::virtio::QueueCounters;
use spec::{Health, VmConfig, VmState};

use super::{Control, Handle};
use crate::arch::ExitCounters;
use crate::device_manager::ManagedDevice;
use crate::memory::Memory;
use crate::threads::ConfinedThread;
use crate::vcpu::{Vcpu, VcpuClock};

/// A reset flushes the disks and loads the kernel again. One that takes longer than this is stuck.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(60);

/// What the control thread last published about the VM, for other threads to read.
#[derive(Default)]
pub(super) struct Published {
    pub state: VmState,
    pub config: Arc<VmConfig>,
    pub migration: Option<spec::MigrationStatus>,
    /// By thread.
    probes: BTreeMap<String, HealthProbe>,
    queues: Vec<(String, Vec<Arc<QueueCounters>>)>,
    exits: Vec<Arc<ExitCounters>>,
    clocks: Vec<VcpuClock>,
    memory: Weak<Memory>,
    interrupt_routes: Arc<AtomicUsize>,
    /// How many changes have begun that end threads: resets, and removals of a device.
    changes: u64,
    /// When the one that is under way began.
    change_started: Option<Instant>,
}

impl Published {
    /// Some of the machine's threads are about to end, which must not count against its health.
    pub fn begin_change(&mut self) {
        self.changes += 1;
        self.change_started = Some(Instant::now());
    }
}

impl Control {
    /// Tells other threads what the machine now consists of, and ends any change.
    pub(super) fn publish_machine(&self) {
        let Some(machine) = &self.machine else {
            return;
        };
        let probes = machine.threads().map(ConfinedThread::probe);
        let probes = probes.chain(self.lasting_probes.clone()).collect();
        let queues =
            |device: &ManagedDevice| Some((device.id.clone(), device.virtio()?.counters()));
        let queues = machine.devices.iter().filter_map(queues).collect();
        let mut published = lock(&self.handle.0.published);
        (published.probes, published.queues) = (probes, queues);
        published.exits = machine
            .vcpus()
            .iter()
            .map(|vcpu| vcpu.exits.clone())
            .collect();
        published.clocks = machine.vcpus().iter().map(Vcpu::clock).collect();
        published.memory = Arc::downgrade(&machine.devices.resources.memory);
        published.interrupt_routes = machine.devices.resources.interrupts.route_count.clone();
        published.change_started = None;
    }
}

/// Totals since the machine was last booted or restored.
pub struct Metrics {
    /// For each vCPU: port reads, port writes, memory reads and memory writes that left KVM.
    pub vcpu_exits: Vec<[u64; 4]>,
    /// For each vCPU: the host's processor time that its thread has used, in the guest or not.
    pub vcpu_times: Vec<Duration>,
    pub devices: Vec<DeviceMetrics>,
    /// How many MSI-X vectors have a route in KVM now.
    pub interrupt_routes: usize,
}

/// The totals of one device.
pub struct DeviceMetrics {
    /// Its kind, and after a colon its id if it has one.
    pub name: String,
    /// For each queue: requests, bytes from the guest, bytes to the guest, and interrupts.
    pub queues: Vec<[u64; 4]>,
    /// Of a drive: its reads, writes, flushes and discards.
    pub disk: [DiskMetrics; 4],
}

/// The totals of one kind of request to a drive.
#[derive(Clone, Copy, Default)]
pub struct DiskMetrics {
    pub requests: u64,
    pub bytes: u64,
    /// From when each was taken until it was answered.
    pub time: Duration,
}

fn disk_metrics(queues: &[Arc<QueueCounters>]) -> [DiskMetrics; 4] {
    let mut totals = [DiskMetrics::default(); 4];
    for queue in queues {
        for (total, counters) in totals.iter_mut().zip(&queue.disk) {
            total.requests += counters.requests.load(Ordering::Relaxed);
            total.bytes += counters.bytes.load(Ordering::Relaxed);
            total.time += Duration::from_nanos(counters.nanoseconds.load(Ordering::Relaxed));
        }
    }
    totals
}

impl Handle {
    /// Asks every thread that does work, and gives them `timeout` to answer.
    pub fn health(&self, timeout: Duration) -> Health {
        let published = lock(&self.0.published);
        let (probes, changes) = (published.probes.clone(), published.changes);
        let change_started = published.change_started;
        drop(published);

        let mut culprits = BTreeMap::new();
        match change_started {
            Some(time) if time.elapsed() > CHANGE_TIMEOUT => {
                let problem =
                    format!("has not finished a reset or an unplug in {CHANGE_TIMEOUT:?}");
                culprits.insert("control".into(), problem);
            }
            Some(_) => {}
            None => culprits = self.find_culprits(probes, timeout),
        }
        // A change that began meanwhile has ended the threads that were asked.
        if lock(&self.0.published).changes != changes {
            culprits.clear();
        }
        Health {
            healthy: culprits.is_empty(),
            culprits,
        }
    }

    fn find_culprits(
        &self,
        probes: BTreeMap<String, HealthProbe>,
        timeout: Duration,
    ) -> BTreeMap<String, String> {
        let mut asked: Vec<_> = probes
            .into_iter()
            .map(|(name, probe)| (name, probe()))
            .collect();
        asked.push(("control".into(), self.post(|_| Ok(()))));
        let deadline = Instant::now() + timeout;
        let problem_of = |(name, answer): (String, Receiver<Result<(), String>>)| {
            let left = deadline.saturating_duration_since(Instant::now());
            let problem = match answer.recv_timeout(left) {
                Ok(verdict) => verdict.err()?,
                Err(RecvTimeoutError::Timeout) => format!("gave no answer in {timeout:?}"),
                Err(RecvTimeoutError::Disconnected) => "has ended".into(),
            };
            Some((name, problem))
        };
        asked.into_iter().filter_map(problem_of).collect()
    }

    /// How many bytes of guest memory are in the host's memory now.
    pub fn resident_memory(&self) -> u64 {
        let memory = lock(&self.0.published).memory.upgrade();
        memory.map_or(0, |memory| memory.resident_bytes())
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
            disk: disk_metrics(queues),
        };
        Metrics {
            vcpu_exits: published
                .exits
                .iter()
                .map(|exits| read(exits.each_ref()))
                .collect(),
            vcpu_times: published.clocks.iter().map(VcpuClock::read).collect(),
            devices: published.queues.iter().map(device).collect(),
            interrupt_routes: published.interrupt_routes.load(Ordering::Relaxed),
        }
    }
}
