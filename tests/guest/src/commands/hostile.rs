//! Misbehaviour on purpose. Each command leaves the devices reset, and fit for use again.

use alloc::vec::Vec;

use virtio_drivers::transport::{DeviceStatus, DeviceType, Transport};

use super::{Arguments, Outcome};
use crate::machine::{Machine, PCI_CONFIGURATION, Place};
use crate::ring::{Device, INDIRECT, NEXT, VsockPacket, WRITE, allocate};
use crate::sys::{self, peek, poke};

/// `abuse:DEVICE_ID:QUEUES:QUEUE:TRICK` plays a trick on every queue, and says what came of it on
/// `QUEUE`: `needs-reset` or `served`.
pub fn abuse(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    let kind = DeviceType::try_from(arguments.number() as u32).expect("a device id");
    let (queues, watched, trick) = (arguments.number(), arguments.number(), arguments.word());
    let mut device = Device::start(machine, kind, queues as u16);
    let memory = allocate(4096);
    for queue in 0..queues {
        let ring = &mut device.rings[queue];
        ring.describe(0, memory, 64, NEXT);
        ring.describe(1, memory + 64, 513, WRITE);
        let (mut head, mut times) = (0, 1);
        match trick {
            "loop" => poke(ring.descriptors + 14, 0_u16),
            "stray-next" => poke(ring.descriptors + 14, u16::MAX),
            "outside" => ring.describe(1, 1 << 40, 16, WRITE),
            "device-memory" => ring.describe(1, 0xd000_0000, 16, WRITE),
            "wrap" => ring.describe(1, u64::MAX - 7, 16, WRITE),
            "huge" => ring.describe(1, memory, 0xffff_0000, WRITE),
            "misordered" => {
                ring.describe(0, memory, 64, NEXT | WRITE);
                ring.describe(1, memory, 64, 0);
            }
            "indirect-loop" => ring.describe(0, ring.descriptors, 16, INDIRECT),
            "stray-head" => head = ring.size,
            "index-jump" => times = 2 * ring.size,
            "empty" => ring.describe(0, memory, 0, 0),
            "same-head" | "reset-at-once" => times = ring.size,
            "moved-queue" => {
                device
                    .transport
                    .queue_set(queue as u16, 3, 1 << 40, 1 << 41, u64::MAX)
            }
            "stray-queue" => device.transport.queue_set(999, 8, memory, memory, memory),
            _ => panic!("there is no trick {trick}"),
        }
        (0..times).for_each(|_| device.rings[queue].offer(head));
        device.publish(queue);
    }
    if trick == "reset-at-once" {
        device.transport.set_status(DeviceStatus::empty());
        return Ok("served".into());
    }
    loop {
        if device.needs_reset() {
            return Ok("needs-reset".into());
        }
        if device.rings[watched].take().is_some() {
            return Ok("served".into());
        }
    }
}

fn configuration(place: Place) -> Option<u64> {
    match place {
        Place::Pci(function) => Some(PCI_CONFIGURATION + (u64::from(function.device) << 15)),
        Place::Mmio(_) => None,
    }
}

const BAR: u64 = 0x10;

/// `noise:SEED:COUNT` makes random accesses, of any size and alignment, to registers and ports.
pub fn noise(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    // None of these is an address in the guest's own image, where a device might then write.
    const VALUES: [u64; 10] = [0, 1, 2, 3, 0x0b, 0x0f, 0x100, 0x8000, 0x400_0000, u64::MAX];
    const PORTS: [u16; 8] = [0x60, 0x70, 0x71, 0x402, 0x511, 0x602, 0xcfc, 0xcff];
    let mut state = arguments.number() as u64;
    let mut next = |below: usize| {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (state >> 33) as usize % below
    };
    let (mut pages, mut saved) = (Vec::new(), Vec::new());
    for (_, place) in machine.devices() {
        if let Place::Mmio(base) = place {
            pages.push(base);
        }
        if let Some(space) = configuration(place) {
            saved.push((space + BAR, peek::<u32>(space + BAR)));
            pages.extend(
                (0..6)
                    .map(|page| u64::from(peek::<u32>(space + BAR)) + page * 4096)
                    .chain([space]),
            );
        }
    }
    if machine
        .devices()
        .iter()
        .any(|(kind, _)| *kind == DeviceType::Input)
    {
        // The display that goes with a tablet: its configuration space, and its mode registers.
        let display = PCI_CONFIGURATION + 0x1000;
        pages.extend([display, u64::from(peek::<u32>(display + BAR + 8)) + 0x500]);
    }
    for _ in 0..arguments.number() {
        let offset = [next(0x40), next(0x48) * 4, next(0xff8)][next(3)];
        let (address, value) = (
            pages[next(pages.len())] + offset as u64,
            VALUES[next(VALUES.len())],
        );
        match next(10) {
            0 => poke(address, value as u8),
            1 => poke(address, value as u16),
            2 | 3 => poke(address, value as u32),
            4 => poke(address, value),
            5 => _ = peek::<u8>(address),
            6 => _ = peek::<u32>(address),
            7 => _ = peek::<u64>(address),
            8 => sys::port_write(PORTS[next(PORTS.len())], next(256) as u8),
            _ => _ = sys::port_read(PORTS[next(PORTS.len())]),
        }
    }
    saved
        .into_iter()
        .for_each(|(register, bar)| poke(register, bar));
    Ok("ok".into())
}

/// `move-bars` puts every BAR on RAM, on the APIC and on one another, and then each in a new place.
pub fn move_bars(machine: &Machine, _: &mut Arguments) -> Outcome {
    let spaces: Vec<_> = machine
        .devices()
        .into_iter()
        .filter_map(|(_, place)| configuration(place))
        .collect();
    let disk = Device::start(machine, DeviceType::Block, 1);
    for address in [
        0x10_0000_u32,
        0xfee0_0000,
        0xe000_0000,
        0xffff_8000,
        0xf000_0000,
    ] {
        spaces.iter().for_each(|space| poke(space + BAR, address));
    }
    (0..)
        .zip(&spaces)
        .for_each(|(index, space)| poke(space + BAR, 0xf100_0000_u32 + (index << 16)));
    // Its registers are no longer where the driver would reset it.
    core::mem::forget(disk);
    Ok("ok".into())
}

/// `vsock-flood:PORT:CONNECTIONS` opens that many, and sends on each far past its credit, while it
/// claims to have room without end.
pub fn vsock_flood(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    const CHUNK: usize = 64 << 10;
    let (port, connections) = (arguments.number() as u32, arguments.number() as u32);
    let mut vsock = Device::start(machine, DeviceType::Socket, 3);
    let guest_cid = vsock.transport.read_config_space::<u32>(0)?.into();
    let (inbox, packet) = (allocate(4096), allocate(VsockPacket::LEN + CHUNK));
    for head in 0..vsock.rings[0].size {
        vsock.rings[0].describe(head, inbox, 4096, WRITE);
        vsock.rings[0].offer(head);
    }
    for own_port in 0..connections {
        for (op, len) in [(VsockPacket::REQUEST, 0)]
            .into_iter()
            .chain([(VsockPacket::DATA, CHUNK); 10])
        {
            VsockPacket {
                guest_cid,
                ports: (own_port, port),
                op,
                len,
                window: u32::MAX,
                forwarded: 1 << 31,
            }
            .write(packet);
            vsock.rings[1].describe(0, packet, VsockPacket::LEN + len, 0);
            vsock.rings[1].offer(0);
            vsock.publish(1);
            while vsock.rings[1].take().is_none() {
                while let Some((head, _)) = vsock.rings[0].take() {
                    vsock.rings[0].offer(head);
                }
                vsock.publish(0);
            }
        }
    }
    Ok("ok".into())
}
