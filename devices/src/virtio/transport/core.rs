//! Feature negotiation, device status and queue set-up.

use std::any::Any;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueState, QueueT};

use super::TransportInputs;
use crate::bus::read_bytes;
use crate::disk::Disk;
use crate::irq::{EventNotifier, IoEvent};
use crate::lock;
use crate::state::State;
use crate::virtio::context::VirtioInterrupt;
use crate::virtio::{
    DeviceCapabilities, DeviceError, QueueCounters, VirtioDevice, Virtqueue, has_feature,
};

/// A register that both transports have, wherever they keep it. Halves are 0 (low) and 1 (high).
#[derive(Clone, Copy)]
pub(super) enum Register {
    DeviceFeaturesSelect,
    DeviceFeatures,
    DriverFeaturesSelect,
    DriverFeatures,
    Status,
    ConfigGeneration,
    QueueSelect,
    QueueMaxSize,
    QueueSize,
    QueueReady,
    QueueDescriptors(u32),
    QueueAvailable(u32),
    QueueUsed(u32),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct QueueSetup {
    size: u16,
    ready: bool,
    descriptors: u64,
    available: u64,
    used: u64,
    next_available: u16,
    next_used: u16,
}

/// What the driver has set up. A reset clears all of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CoreState {
    status: u32,
    device_features_select: u32,
    driver_features_select: u32,
    driver_features: u64,
    queue_select: u32,
    queues: Vec<QueueSetup>,
    failure: Option<String>,
}

impl CoreState {
    fn fresh(capabilities: &DeviceCapabilities) -> Self {
        let setup = |&size| QueueSetup {
            size,
            ..QueueSetup::default()
        };
        Self {
            queues: capabilities.queue_sizes.iter().map(setup).collect(),
            ..Self::default()
        }
    }
}

/// The address that the driver writes to notify a queue, and the value if that address serves
/// several queues.
pub(super) type NotifyLayout = fn(base: u64, queue: usize) -> (u64, Option<u32>);

/// The part of a transport that PCI and MMIO have in common. It starts and stops the device as the
/// driver asks.
pub struct Core {
    inputs: TransportInputs,
    pub(super) capabilities: DeviceCapabilities,
    state: CoreState,
    interrupt: Arc<dyn VirtioInterrupt>,
    kicks: Vec<EventNotifier>,
    counters: Vec<Arc<QueueCounters>>,
    notify_layout: NotifyLayout,
    io_events: Vec<IoEvent>,
    base: Option<u64>,
    paused: bool,
    started: bool,
    /// Interrupts that were on their way at the snapshot are lost, so all are raised once.
    restored: bool,
}

impl Core {
    /// The core begins paused.
    pub(super) fn new(
        inputs: TransportInputs,
        interrupt: Arc<dyn VirtioInterrupt>,
        notify_layout: NotifyLayout,
        saved: Option<CoreState>,
    ) -> io::Result<Self> {
        let capabilities = inputs.device.capabilities();
        let restored = saved.is_some();
        let mut state = saved.unwrap_or_else(|| CoreState::fresh(&capabilities));
        let uses_missing_features = state.status & VIRTIO_CONFIG_S_FEATURES_OK != 0
            && state.driver_features & !capabilities.features != 0;
        if state.queues.len() != capabilities.queue_sizes.len() || uses_missing_features {
            return Err(io::Error::other(
                "it lacks queues or features that the saved guest uses",
            ));
        }
        *lock(&inputs.context.failure) = state.failure.take();
        if state.status & VIRTIO_CONFIG_S_DRIVER_OK != 0 {
            inputs.context.driver_is_ready();
        } else if state.status != 0 {
            inputs.context.assume_missed_change();
        }
        inputs.context.interrupt.get_or_init(|| interrupt.clone());
        Ok(Self {
            kicks: state
                .queues
                .iter()
                .map(|_| EventNotifier::new())
                .collect::<io::Result<_>>()?,
            counters: state.queues.iter().map(|_| Arc::default()).collect(),
            inputs,
            capabilities,
            state,
            interrupt,
            notify_layout,
            io_events: Vec::new(),
            base: None,
            paused: true,
            started: false,
            restored,
        })
    }

    /// The device, if it is a `D`.
    pub fn device<D: VirtioDevice>(&mut self) -> Option<&mut D> {
        (&mut *self.inputs.device as &mut dyn Any).downcast_mut()
    }

    pub fn counters(&self) -> Vec<Arc<QueueCounters>> {
        self.counters.clone()
    }

    pub fn pause(&mut self) {
        self.paused = true;
        self.stop();
    }

    pub fn resume(&mut self) {
        self.paused = false;
        self.start();
        if std::mem::take(&mut self.restored) && self.started {
            (0..self.kicks.len()).for_each(|queue| self.interrupt.queue_used(queue));
            self.interrupt.config_changed();
        }
    }

    pub(super) fn flush(&self) -> io::Result<()> {
        self.inputs.device.flush()
    }

    /// The disk of a drive that the VMM serves itself.
    pub fn disk(&mut self) -> Option<Arc<dyn Disk>> {
        Some(self.inputs.device.image()?.disk.clone())
    }

    pub(super) fn set_locked(&mut self, is_locked: bool) -> io::Result<()> {
        let image = self.inputs.device.image();
        image.map_or(Ok(()), |image| image.locks.set_held(is_locked))
    }

    /// Why the device can never be saved, if that is so.
    pub fn save_blocker(&self) -> Option<&'static str> {
        self.inputs.device.save_blocker()
    }

    /// Saves the device under `id`, and returns what the transport is to save of the core.
    pub(super) fn save(&self, id: &str, state: &mut State) -> io::Result<CoreState> {
        if let Some(reason) = self.save_blocker() {
            return Err(io::Error::new(io::ErrorKind::Unsupported, reason));
        }
        self.inputs.device.save(id, state)?;
        Ok(CoreState {
            failure: self.inputs.context.failure(),
            ..self.state.clone()
        })
    }

    pub(super) fn read_config(&self, offset: u64, data: &mut [u8]) {
        read_bytes(&self.inputs.device.config(), offset, data);
    }

    pub(super) fn write_config(&mut self, offset: u64, data: &[u8]) {
        self.inputs.device.write_config(offset, data);
    }

    /// Passes on a notification that KVM did not deliver by an ioeventfd.
    pub(super) fn kick(&self, queue: usize) {
        if let Some(kick) = self.kicks.get(queue) {
            kick.signal();
        }
    }

    pub(super) fn set_base(&mut self, base: Option<u64>) {
        self.base = base;
        self.register_io_events();
    }

    pub(super) fn read(&self, register: Register) -> u32 {
        let state = &self.state;
        let selected = state.queue_select as usize;
        let absent = QueueSetup::default();
        let queue = state.queues.get(selected).unwrap_or(&absent);
        match register {
            Register::DeviceFeaturesSelect => state.device_features_select,
            Register::DeviceFeatures => {
                half(self.capabilities.features, state.device_features_select)
            }
            Register::DriverFeaturesSelect => state.driver_features_select,
            Register::DriverFeatures => half(state.driver_features, state.driver_features_select),
            Register::Status if self.has_failed() => state.status | VIRTIO_CONFIG_S_NEEDS_RESET,
            Register::Status => state.status,
            Register::ConfigGeneration => {
                self.inputs.context.config_generation.load(Ordering::SeqCst)
            }
            Register::QueueSelect => state.queue_select,
            Register::QueueMaxSize => self
                .capabilities
                .queue_sizes
                .get(selected)
                .map_or(0, |&size| size.into()),
            Register::QueueSize => queue.size.into(),
            Register::QueueReady => queue.ready.into(),
            Register::QueueDescriptors(which) => half(queue.descriptors, which),
            Register::QueueAvailable(which) => half(queue.available, which),
            Register::QueueUsed(which) => half(queue.used, which),
        }
    }

    pub(super) fn write(&mut self, register: Register, value: u32) {
        let frozen = self.is_driver_ok();
        let state = &mut self.state;
        let queue = state
            .queues
            .get_mut(state.queue_select as usize)
            .filter(|_| !frozen);
        match (register, queue) {
            (Register::DeviceFeaturesSelect, _) => state.device_features_select = value,
            (Register::DriverFeaturesSelect, _) => state.driver_features_select = value,
            (Register::DriverFeatures, _) if state.status & VIRTIO_CONFIG_S_FEATURES_OK == 0 => {
                set_half(
                    &mut state.driver_features,
                    state.driver_features_select,
                    value,
                );
            }
            (Register::Status, _) if value == 0 => self.reset(),
            (Register::Status, _) => self.advance(value),
            (Register::QueueSelect, _) => state.queue_select = value,
            (Register::QueueReady, None) if value == 0 => self.retire_queue(),
            (Register::QueueSize, Some(queue)) => queue.size = value.try_into().unwrap_or(0),
            (Register::QueueReady, Some(queue)) => queue.ready = value == 1,
            (Register::QueueDescriptors(which), Some(queue)) => {
                set_half(&mut queue.descriptors, which, value);
            }
            (Register::QueueAvailable(which), Some(queue)) => {
                set_half(&mut queue.available, which, value);
            }
            (Register::QueueUsed(which), Some(queue)) => set_half(&mut queue.used, which, value),
            _ => {}
        }
    }

    fn is_driver_ok(&self) -> bool {
        self.state.status & VIRTIO_CONFIG_S_DRIVER_OK != 0
    }

    fn has_failed(&self) -> bool {
        lock(&self.inputs.context.failure).is_some()
    }

    /// Status bits are only ever added; a reset clears them.
    fn advance(&mut self, mut status: u32) {
        let accepted = self.state.driver_features;
        if accepted & !self.capabilities.features != 0 || !has_feature(accepted, VIRTIO_F_VERSION_1)
        {
            status &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        if (self.state.status | status) & VIRTIO_CONFIG_S_FEATURES_OK == 0 {
            status &= !VIRTIO_CONFIG_S_DRIVER_OK;
        }
        self.state.status |= status & 0xff & !VIRTIO_CONFIG_S_NEEDS_RESET;
        if self.is_driver_ok() {
            self.inputs.context.driver_is_ready();
        }
        self.start();
    }

    /// The one change that a started queue allows: an MMIO driver takes it back before freeing it.
    fn retire_queue(&mut self) {
        let index = self.state.queue_select as usize;
        if self
            .state
            .queues
            .get(index)
            .is_some_and(|queue| queue.ready)
        {
            self.stop();
            self.state.queues[index].ready = false;
            self.start();
        }
    }

    fn reset(&mut self) {
        // Drivers begin with a reset, which need not wait for a worker.
        if self.is_driver_ok() {
            self.stop();
            self.inputs.device.reset();
        }
        self.inputs.context.reset();
        self.state = CoreState::fresh(&self.capabilities);
        self.register_io_events();
    }

    fn start(&mut self) {
        if self.started || self.paused || !self.is_driver_ok() || self.has_failed() {
            return;
        }
        match (0..self.kicks.len())
            .map(|index| self.open_queue(index))
            .collect()
        {
            Ok(queues) => {
                self.inputs.device.start(self.state.driver_features, queues);
                self.started = true;
            }
            Err(error) => self.inputs.context.fail(&error),
        }
        if self.io_events.is_empty() {
            self.register_io_events();
        }
    }

    fn stop(&mut self) {
        if std::mem::take(&mut self.started) {
            for (setup, queue) in self.state.queues.iter_mut().zip(self.inputs.device.stop()) {
                setup.next_available = queue.ring.next_avail();
                setup.next_used = queue.ring.next_used();
            }
        }
    }

    fn open_queue(&self, index: usize) -> Result<Virtqueue, DeviceError> {
        let (setup, max_size) = (
            &self.state.queues[index],
            self.capabilities.queue_sizes[index],
        );
        let ring = match setup.ready {
            false => Queue::new(max_size)?,
            true => Queue::try_from(QueueState {
                max_size,
                size: setup.size,
                ready: true,
                desc_table: setup.descriptors,
                avail_ring: setup.available,
                used_ring: setup.used,
                next_avail: setup.next_available,
                next_used: setup.next_used,
                event_idx_enabled: has_feature(self.state.driver_features, VIRTIO_RING_F_EVENT_IDX),
            })?,
        };
        let ram = self.inputs.ram.clone();
        if setup.ready && !ring.is_valid(&*ram) {
            return Err(DeviceError::guest("a queue lies outside guest memory"));
        }
        let (kick, counters) = (self.kicks[index].clone(), self.counters[index].clone());
        Ok(Virtqueue::new(
            index,
            ring,
            ram,
            kick,
            self.interrupt.clone(),
            counters,
        ))
    }

    /// Has KVM signal the workers directly. That only saves time: without an ioeventfd, the write
    /// exits to the VMM and comes to `kick`.
    fn register_io_events(&mut self) {
        for io_event in self.io_events.drain(..) {
            if let Err(error) = self.inputs.io_events.detach(&io_event) {
                log::warn!(
                    "{}: cannot remove an ioeventfd: {error}",
                    self.inputs.context.name
                );
            }
        }
        let Some(base) = self.base.filter(|_| self.is_driver_ok()) else {
            return;
        };
        for (index, _) in self
            .state
            .queues
            .iter()
            .enumerate()
            .filter(|(_, queue)| queue.ready)
        {
            let (address, value) = (self.notify_layout)(base, index);
            let io_event = IoEvent {
                address,
                value,
                notifier: self.kicks[index].clone(),
            };
            match self.inputs.io_events.attach(&io_event) {
                Ok(()) => self.io_events.push(io_event),
                Err(error) => log::warn!(
                    "{}: cannot add an ioeventfd: {error}",
                    self.inputs.context.name
                ),
            }
        }
    }
}

fn half(value: u64, which: u32) -> u32 {
    if which < 2 {
        (value >> (32 * which)) as u32
    } else {
        0
    }
}

fn set_half(target: &mut u64, which: u32, value: u32) {
    if which < 2 {
        *target = *target & !(0xffff_ffff << (32 * which)) | u64::from(value) << (32 * which);
    }
}
