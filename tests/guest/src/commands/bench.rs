//! Workloads for the benchmark. Each prints `go` when it is set up, and checks the data that it moves.

use alloc::format;
use alloc::vec::Vec;
use core::mem::ManuallyDrop;

use virtio_drivers::transport::{DeviceType, Transport};

use super::{Arguments, Outcome};
use crate::machine::Machine;
use crate::ring::{Device, NEXT, Ring, VsockPacket, WRITE, allocate, write_bytes};
use crate::serial::println;
use crate::sys::{peek, poke};

const RX: usize = 0;
const TX: usize = 1;
const PAGE: usize = 4096;

/// The device is never reset, so that the VMM's threads are still there to be measured.
fn start(machine: &Machine, kind: DeviceType, queues: u16) -> ManuallyDrop<Device> {
    ManuallyDrop::new(Device::start(machine, kind, queues))
}

/// `bench-block:WRITE:ORDER:BYTES:DEPTH:COUNT`
///
/// Each page of the disk starts with its offset. A write also puts the complement after it. The
/// order is sequential (0), random (1), or that of two sequential readers that take turns (2).
pub fn block(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    let disk = start(machine, DeviceType::Block, 1);
    let size = u64::from(disk.transport.read_config_space::<u32>(0)?) * 512;
    run_requests(disk, size, Bus::Block, arguments)
}

/// `bench-scsi:SIZE:0:ORDER:BYTES:DEPTH:COUNT` reads in the same way from a SCSI disk of that size.
pub fn scsi(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    let mut disk = start(machine, DeviceType::ScsiHost, 3);
    // TEST UNIT READY takes the unit attention with which a new disk may refuse its first command.
    let header = allocate(PAGE);
    poke(header, SCSI_UNIT);
    disk.rings[2].describe(0, header, SCSI_REQUEST_LEN, NEXT);
    disk.rings[2].describe(1, header + RESPONSE, SCSI_RESPONSE_LEN, WRITE);
    disk.rings[2].offer(0);
    disk.publish(2);
    wait(&mut disk, 2);
    run_requests(disk, arguments.number() as u64, Bus::Scsi, arguments)
}

/// Where the device's answer is, from the start of a request's header.
const RESPONSE: u64 = 64;
const SCSI_UNIT: [u8; 4] = [1, 0, 0x40, 0];
const SCSI_REQUEST_LEN: usize = 51;
const SCSI_RESPONSE_LEN: usize = 108;

/// How a disk's requests are laid out.
#[derive(Clone, Copy, PartialEq)]
enum Bus {
    Block,
    Scsi,
}

impl Bus {
    fn describe(self, ring: &Ring, head: u16, (header, data): (u64, u64), len: usize, write: bool) {
        if self == Self::Scsi {
            ring.describe(head, header, SCSI_REQUEST_LEN, NEXT);
            ring.describe(head + 1, header + RESPONSE, SCSI_RESPONSE_LEN, NEXT | WRITE);
            ring.describe(head + 2, data, len, WRITE);
        } else {
            ring.describe(head, header, 16, NEXT);
            ring.describe(head + 1, data, len, if write { NEXT } else { NEXT | WRITE });
            ring.describe(head + 2, header + RESPONSE, 1, WRITE);
        }
    }

    fn write_header(self, header: u64, offset: u64, len: usize, write: bool) {
        if self == Self::Scsi {
            let ([a, b, c, d], [e, f]) = (
                ((offset / 512) as u32).to_be_bytes(),
                ((len / 512) as u16).to_be_bytes(),
            );
            poke(header, SCSI_UNIT);
            // The tag, and then READ (10).
            poke(header + 8, header);
            poke(header + 19, [0x28, 0, a, b, c, d, 0, e, f, 0]);
        } else {
            poke(header, [u64::from(write), offset / 512]);
        }
    }

    fn has_succeeded(self, header: u64) -> bool {
        match self {
            Self::Block => peek::<u8>(header + RESPONSE) == 0,
            Self::Scsi => peek::<u16>(header + RESPONSE + 10) == 0,
        }
    }
}

fn run_requests(
    mut disk: ManuallyDrop<Device>,
    size: u64,
    bus: Bus,
    arguments: &mut Arguments,
) -> Outcome {
    let (write, order) = (arguments.number() != 0, arguments.number());
    let [len, depth, count] = [(); 3].map(|()| arguments.number());
    let (queue, blocks) = (disk.rings.len() - 1, size / len as u64);
    let slots: Vec<_> = (0..depth)
        .map(|_| (allocate(PAGE), allocate(len)))
        .collect();
    let pages = || (0..len as u64).step_by(PAGE);
    let mut issued = 0_u64;
    // Gives the request's offset.
    let mut issue = |disk: &mut Device, slot: usize| {
        let block = match order {
            0 => issued,
            // An odd stride visits each of a power of two of blocks once.
            1 => issued.wrapping_mul(0x9e37_79b1),
            _ => issued / 2 + issued % 2 * blocks / 2,
        };
        issued += 1;
        let ((header, data), offset) = (slots[slot], block % blocks * len as u64);
        bus.write_header(header, offset, len, write);
        for page in pages().filter(|_| write) {
            poke(data + page, [offset + page, !(offset + page)]);
        }
        disk.rings[queue].offer(3 * slot as u16);
        offset
    };
    let mut offsets = Vec::new();
    for (slot, buffers) in slots.iter().enumerate() {
        bus.describe(&disk.rings[queue], 3 * slot as u16, *buffers, len, write);
        offsets.push(issue(&mut disk, slot));
    }
    println!("go");
    let mut done = 0;
    while done < count {
        disk.publish(queue);
        while let Some((head, _)) = disk.rings[queue].take() {
            let slot = usize::from(head / 3);
            let (header, data) = slots[slot];
            assert!(bus.has_succeeded(header), "a request failed");
            assert!(
                pages().all(|page| peek::<u64>(data + page) == offsets[slot] + page),
                "the data is wrong"
            );
            done += 1;
            if done + depth <= count {
                offsets[slot] = issue(&mut disk, slot);
            }
        }
    }
    Ok("ok".into())
}

const NET_HEADER: usize = 12;
/// The virtio, Ethernet, IP, and UDP or ICMP headers.
const PAYLOAD: usize = NET_HEADER + 14 + 20 + 8;
/// Firecracker takes no smaller receive buffer for a large frame.
const FRAME_ROOM: usize = 65_562;

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let sum: u32 = bytes
        .chunks(2)
        .map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1]))
        .sum();
    (!((sum % 0xffff) as u16)).to_be_bytes()
}

/// A frame from 10.0.0.2 to the tap, 10.0.0.1 at 06:00:00:00:00:01. Its payload is zeroes.
fn frame(protocol: u8, inner: [u8; 8], payload: usize) -> (u64, usize) {
    let [high, low] = (28 + payload as u16).to_be_bytes();
    let mut ip = [
        0x45, 0, high, low, 0, 0, 0, 0, 64, protocol, 0, 0, 10, 0, 0, 2, 10, 0, 0, 1,
    ];
    [ip[10], ip[11]] = checksum(&ip);
    let ethernet = [6, 0, 0, 0, 0, 1, 6, 0, 0, 0, 0, 2, 8, 0];
    let address = allocate(PAYLOAD + payload);
    write_bytes(
        address + NET_HEADER as u64,
        &[&ethernet[..], &ip, &inner].concat(),
    );
    (address, PAYLOAD + payload)
}

/// Fills a receive queue with buffers of `len` bytes.
fn stock(device: &mut Device, len: usize) -> Vec<u64> {
    let ring = &mut device.rings[RX];
    let buffers: Vec<_> = (0..ring.size).map(|_| allocate(len)).collect();
    for (head, buffer) in (0..).zip(&buffers) {
        ring.describe(head, *buffer, len, WRITE);
        ring.offer(head);
    }
    device.publish(RX);
    buffers
}

/// `bench-send:BYTES:COUNT` sends UDP datagrams to port 9.
pub fn send(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    let (len, count) = (arguments.number(), arguments.number());
    let mut net = start(machine, DeviceType::Network, 2);
    let [high, low] = (8 + len as u16).to_be_bytes();
    let (address, frame_len) = frame(17, [0, 9, 0, 9, high, low, 0, 0], len);
    let depth = usize::from(net.rings[TX].size);
    for head in 0..depth as u16 {
        net.rings[TX].describe(head, address, frame_len, 0);
        net.rings[TX].offer(head);
    }
    println!("go");
    let mut done = 0;
    while done < count {
        net.publish(TX);
        while let Some((head, _)) = net.rings[TX].take() {
            done += 1;
            if done + depth <= count {
                net.rings[TX].offer(head);
            }
        }
    }
    Ok("ok".into())
}

/// `bench-receive:BYTES:COUNT` takes UDP datagrams whose first and last bytes are equal.
pub fn receive(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    let (len, count) = (arguments.number(), arguments.number());
    let mut net = start(machine, DeviceType::Network, 2);
    let buffers = stock(&mut net, if len > 1400 { FRAME_ROOM } else { 2048 });
    println!("go");
    let mut done = 0;
    while done < count {
        while let Some((head, written)) = net.rings[RX].take() {
            let data = buffers[usize::from(head)] + PAYLOAD as u64;
            if written == PAYLOAD + len {
                assert_eq!(
                    peek::<u8>(data),
                    peek::<u8>(data + len as u64 - 1),
                    "the data is wrong"
                );
                done += 1;
            }
            net.rings[RX].offer(head);
        }
        net.publish(RX);
    }
    Ok("ok".into())
}

/// `bench-ping:COUNT` pings the host, one at a time.
pub fn ping(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    let mut net = start(machine, DeviceType::Network, 2);
    let buffers = stock(&mut net, 2048);
    let (request, len) = frame(1, [8, 0, 0xf7, 0xff, 0, 0, 0, 0], 56);
    net.rings[TX].describe(0, request, len, 0);
    println!("go");
    for _ in 0..arguments.number() {
        net.rings[TX].offer(0);
        net.publish(TX);
        let head = wait(&mut net, RX);
        assert_eq!(
            peek::<u8>(buffers[usize::from(head)] + PAYLOAD as u64 - 8),
            0,
            "it is no echo reply"
        );
        net.rings[RX].offer(head);
        net.publish(RX);
        wait(&mut net, TX);
    }
    Ok("ok".into())
}

/// `bench-echo` answers each UDP datagram with one that has the same first 8 bytes.
pub fn echo(machine: &Machine, _: &mut Arguments) -> Outcome {
    let mut net = start(machine, DeviceType::Network, 2);
    let buffers = stock(&mut net, 2048);
    let (answer, len) = frame(17, [0, 9, 0, 9, 0, 16, 0, 0], 8);
    net.rings[TX].describe(0, answer, len, 0);
    println!("go");
    loop {
        let head = wait(&mut net, RX);
        poke(
            answer + PAYLOAD as u64,
            peek::<[u8; 8]>(buffers[usize::from(head)] + PAYLOAD as u64),
        );
        net.rings[TX].offer(0);
        net.publish(TX);
        net.rings[RX].offer(head);
        net.publish(RX);
        wait(&mut net, TX);
    }
}

fn wait(device: &mut Device, queue: usize) -> u16 {
    core::iter::repeat_with(|| device.rings[queue].take())
        .flatten()
        .next()
        .map_or(0, |(head, _)| head)
}

/// Each byte of a stream is its position modulo this.
const PERIOD: usize = 251;

/// `bench-vsock:SEND:MIB` moves that much on one stream to the host's port 9.
pub fn vsock(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    const CHUNK: usize = 256 * PERIOD;
    const WINDOW: u32 = 256 << 10;
    let (sending, total) = (arguments.number() != 0, arguments.number() << 20);
    let mut vsock = start(machine, DeviceType::Socket, 3);
    let guest_cid = vsock.transport.read_config_space::<u32>(0)?.into();
    // Linux's sizes.
    let buffers = stock(&mut vsock, PAGE);
    let (headers, chunk) = (allocate(64 * 128), allocate(CHUNK));
    (0..CHUNK).for_each(|position| poke(chunk + position as u64, (position % PERIOD) as u8));
    let mut free: Vec<u16> = (0..128).collect();
    let mut post = |vsock: &mut Device, op: u16, len: usize, received: usize| {
        while free.is_empty() {
            free.push(wait(vsock, TX) / 2);
        }
        let slot = free.pop().unwrap_or_default();
        let header = headers + 64 * u64::from(slot);
        VsockPacket {
            guest_cid,
            ports: (9, 9),
            op,
            len,
            window: WINDOW,
            forwarded: received as u32,
        }
        .write(header);
        vsock.rings[TX].describe(
            2 * slot,
            header,
            VsockPacket::LEN,
            if len == 0 { 0 } else { NEXT },
        );
        vsock.rings[TX].describe(2 * slot + 1, chunk, len, 0);
        vsock.rings[TX].offer(2 * slot);
        vsock.publish(TX);
    };
    post(&mut vsock, VsockPacket::REQUEST, 0, 0);
    println!("go");

    let (mut sent, mut received, mut announced, mut limit) = (0, 0, 0, 0_u32);
    while sent.max(received) < total {
        while let Some((head, _)) = vsock.rings[RX].take() {
            let packet = buffers[usize::from(head)];
            let (len, data) = (
                peek::<u32>(packet + 24) as usize,
                packet + VsockPacket::LEN as u64,
            );
            assert_ne!(
                peek::<u16>(packet + 30),
                VsockPacket::RESET,
                "the stream was reset"
            );
            limit = peek::<u32>(packet + 36).wrapping_add(peek(packet + 40));
            let is_right =
                |at: usize| usize::from(peek::<u8>(data + at as u64)) == (received + at) % PERIOD;
            assert!(
                len == 0 || (is_right(0) && is_right(len - 1)),
                "the data is wrong"
            );
            received += len;
            if peek::<u16>(packet + 30) == VsockPacket::CREDIT_REQUEST
                || received - announced >= WINDOW as usize / 4
            {
                announced = received;
                post(&mut vsock, VsockPacket::CREDIT_UPDATE, 0, received);
            }
            vsock.rings[RX].offer(head);
        }
        vsock.publish(RX);
        let len = (limit.wrapping_sub(sent as u32) as usize).min(CHUNK) / PERIOD * PERIOD;
        if sending && len != 0 {
            post(&mut vsock, VsockPacket::DATA, len, 0);
            sent += len;
        }
    }
    // The device must take all that was sent before the clock stops.
    while vsock.rings[TX].taken != vsock.rings[TX].offered {
        wait(&mut vsock, TX);
    }
    Ok(format!("{}", sent.max(received)))
}
