//! Tells the network's switches where a guest is, after it has moved.

use std::sync::OnceLock;

use super::HEADER_LEN;
use crate::Buffers;

const SOURCE_OFFSET: usize = 6;
const BROADCAST: [u8; 6] = [0xff; 6];
/// RARP's EtherType, then a request for the IPv4 address of an Ethernet host.
const RARP_REQUEST: [u8; 10] = [0x80, 0x35, 0, 1, 8, 0, 6, 4, 0, 3];
const MIN_FRAME_LEN: usize = 60;

/// The guest's MAC address. A guest that was given none makes one up, and its first frame shows it.
#[derive(Default)]
pub struct GuestMac(pub OnceLock<[u8; 6]>);

impl GuestMac {
    pub fn learn_from(&self, frame: &Buffers<'_>) {
        if self.0.get().is_none()
            && let Some(source) = frame.read_value(SOURCE_OFFSET)
        {
            self.0.get_or_init(|| source);
        }
    }

    /// A broadcast from the guest's address, with its virtio header. It is RARP, as QEMU's is,
    /// because that needs no IP address and nothing answers it.
    pub fn announcement(&self) -> Option<Vec<u8>> {
        let (mac, no_address) = (&self.0.get()?[..], &[0; 4][..]);
        let parts = [
            &[0; HEADER_LEN][..],
            &BROADCAST,
            mac,
            &RARP_REQUEST,
            mac,
            no_address,
            mac,
        ];
        let mut frame = parts.concat();
        frame.resize(HEADER_LEN + MIN_FRAME_LEN, 0);
        Some(frame)
    }
}
