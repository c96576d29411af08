//! What devices and vCPUs tell the VMM.

/// Where events go. It is the VMM's control thread, as a device sees it.
pub trait EventSink: Send + Sync {
    /// Must not block, and must stay bounded however often the guest causes it.
    fn report(&self, event: MachineEvent);
}

/// Something that the machine cannot deal with by itself.
#[derive(Debug, PartialEq, Eq)]
pub enum MachineEvent {
    PowerOff,
    Reset,
    Panic,
    NothingToBoot,
    WatchdogExpired,
    /// KVM cannot run the guest any further.
    VcpuFailed(String),
    DiskError {
        drive_id: String,
        error: String,
        pause: bool,
    },
    DeviceFailed {
        device: String,
        error: String,
    },
    /// The guest has let go of a device or a vCPU, as it was asked to.
    Ejected,
    /// The guest opened a channel to which no host client is connected.
    GuestConnected(Channel),
}

/// A byte stream between the VMM and the guest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Channel {
    Vsock(u32),
    /// A named port of the virtio console.
    Port(String),
}

/// For a test that expects no event.
#[cfg(test)]
pub(crate) struct IgnoreEvents;

#[cfg(test)]
impl EventSink for IgnoreEvents {
    fn report(&self, _: MachineEvent) {}
}
