//! virtio-net.

use alloc::vec;

use virtio_drivers::device::net::VirtIONetRaw;
use virtio_drivers::transport::DeviceType;

use super::{Arguments, Outcome};
use crate::machine::Machine;
use crate::serial::println;
use crate::sys::Physical;

const ETHERNET_LEN: usize = 14;
const LARGEST_FRAME: usize = 9216;

/// `net-echo:COUNT` answers ARP for any address, and sends that many UDP datagrams back.
pub fn echo(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    let mut net = VirtIONetRaw::<Physical, _, 16>::new(machine.open(DeviceType::Network, 0))?;
    let mac = net.mac_address();
    println!("net-echo: listening as {mac:02x?}");
    let mut left = arguments.number();
    let mut buffer = vec![0; LARGEST_FRAME];
    while left > 0 {
        let (header_len, len) = net.receive_wait(&mut buffer)?;
        let frame = &mut buffer[header_len..][..len];
        let (ethernet, packet) = frame.split_at_mut(ETHERNET_LEN);
        match (&ethernet[12..], &*packet) {
            // An ARP request.
            ([8, 6], [_, _, _, _, _, _, 0, 1, ..]) => {
                packet[7] = 2;
                packet[8..28].rotate_left(10);
                packet[8..14].copy_from_slice(&mac);
            }
            // UDP over IPv4. Swapping addresses and ports keeps both checksums right.
            ([8, 0], [0x45, _, _, _, _, _, _, _, _, 17, ..]) => {
                packet[12..20].rotate_left(4);
                packet[20..24].rotate_left(2);
                left -= 1;
            }
            _ => continue,
        }
        ethernet.copy_within(6..12, 0);
        ethernet[6..12].copy_from_slice(&mac);
        net.send(frame)?;
    }
    Ok("ok".into())
}
