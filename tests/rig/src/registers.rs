//! Where each transport keeps the registers that a driver needs (virtio 1.2, 4.1.4 and 4.2.2).

/// The offset of each register in one transport.
pub struct Registers {
    pub device_features_select: u64,
    pub device_features: u64,
    pub driver_features_select: u64,
    pub driver_features: u64,
    pub status: u64,
    pub interrupt_status: u64,
    pub queue_select: u64,
    pub queue_size: u64,
    pub queue_ready: u64,
    /// Of the descriptors, the available ring and the used ring.
    pub queue_addresses: [u64; 3],
    pub notify: u64,
    /// From one queue's `notify` to the next one's.
    pub notify_stride: u64,
    /// Every register that keeps its value when it is read and through a snapshot.
    pub steady: &'static [std::ops::Range<u64>],
}

pub const MMIO: Registers = Registers {
    device_features_select: 0x14,
    device_features: 0x10,
    driver_features_select: 0x24,
    driver_features: 0x20,
    status: 0x70,
    interrupt_status: 0x60,
    queue_select: 0x30,
    queue_size: 0x38,
    queue_ready: 0x44,
    queue_addresses: [0x80, 0x90, 0xa0],
    notify: 0x50,
    notify_stride: 0,
    steady: &[0..0xfc, 0x100..0x180],
};

pub const PCI: Registers = Registers {
    device_features_select: 0x00,
    device_features: 0x04,
    driver_features_select: 0x08,
    driver_features: 0x0c,
    status: 0x14,
    interrupt_status: 0x1000,
    queue_select: 0x16,
    queue_size: 0x18,
    queue_ready: 0x1c,
    queue_addresses: [0x20, 0x28, 0x30],
    notify: 0x3000,
    notify_stride: 4,
    steady: &[0..0x15, 0x16..0x38, 0x2000..0x2080, 0x4000..0x4090],
};
