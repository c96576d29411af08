//! The metadata service, from the guest's Ethernet frames up to its HTTP requests.
#![no_main]

use arbitrary::Arbitrary;
use devices::mmds::Store;
use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use husk_fuzz::{GUEST_MAC, TAP};
use husk_rig::{Edit, Part, Rig, Wiring, catalog, edit};
use serde_json::json;

const GUEST: [u8; 4] = [10, 0, 0, 2];
const SERVICE: [u8; 4] = [169, 254, 7, 7];
const NET_HEADER: [u8; 12] = [0; 12];
const REQUESTS: [&str; 4] = [
    "",
    "GET /a/b HTTP/1.1\r\nAccept: application/json\r\nX-metadata-token: x\r\n\r\n",
    "GET /long HTTP/1.0\r\nContent-Length: 0\r\n\r\n",
    "PUT /latest/api/token HTTP/1.1\r\nX-metadata-token-ttl-seconds: 60\r\n\r\n",
];

#[derive(Arbitrary, Debug)]
enum Move {
    Arp(Vec<Edit>),
    Segment(Segment),
    Listen,
}

#[derive(Arbitrary, Debug)]
struct Segment {
    port: u8,
    /// From an address that no ARP request has come from.
    is_stranger: bool,
    flags: u8,
    window: u16,
    /// How far its sequence and acknowledgement numbers are from the right ones.
    slips: [Slip; 2],
    request: u8,
    request_edits: Vec<Edit>,
    frame_edits: Vec<Edit>,
}

#[derive(Arbitrary, Debug, Clone, Copy)]
enum Slip {
    None,
    Small(i16),
    HalfWayRound(i16),
}

impl Slip {
    fn of(self, number: u32) -> u32 {
        number.wrapping_add_signed(match self {
            Self::None => 0,
            Self::Small(by) => by.into(),
            Self::HalfWayRound(by) => i32::MIN.wrapping_add(by.into()),
        })
    }
}

/// For each port: the next sequence number to send, and the one to acknowledge.
type Numbers = [[u32; 2]; 4];

impl Segment {
    fn frame(self, numbers: &mut Numbers) -> Vec<u8> {
        let port = self.port % 4;
        let [sequence, acknowledgement] = &mut numbers[usize::from(port)];
        let mut payload = Vec::from(REQUESTS[usize::from(self.request % 4)]);
        edit(&mut payload, &self.request_edits);
        let mut header = etherparse::TcpHeader::new(1000 + u16::from(port), 80, 0, self.window);
        [header.fin, header.syn, header.rst, header.ack] =
            [1, 2, 4, 16].map(|bit| self.flags & bit != 0);
        header.sequence_number = self.slips[0].of(*sequence);
        header.acknowledgment_number = self.slips[1].of(*acknowledgement);
        let len = payload.len() as u32 + u32::from(header.syn) + u32::from(header.fin);
        *sequence = header.sequence_number.wrapping_add(len);
        let mut frame = Vec::new();
        let source = if self.is_stranger {
            [10, 0, 0, 3]
        } else {
            GUEST
        };
        let builder = PacketBuilder::ethernet2(GUEST_MAC, [0xff; 6]).ipv4(source, SERVICE, 64);
        let _ = builder.tcp_header(header).write(&mut frame, &payload);
        edit(&mut frame, &self.frame_edits);
        frame
    }
}

fn listen(rig: &mut Rig, numbers: &mut Numbers) {
    while rig.offer(0, &[Part::Writable(2048)]) {}
    rig.settle();
    while let Some(bytes) = rig.take(0) {
        if let Ok(packet) = SlicedPacket::from_ethernet(&bytes[NET_HEADER.len()..])
            && let Some(TransportSlice::Tcp(tcp)) = packet.transport
        {
            let len = tcp.payload().len() as u32 + u32::from(tcp.syn()) + u32::from(tcp.fin());
            numbers[usize::from(tcp.destination_port() % 4)][1] =
                tcp.sequence_number().wrapping_add(len);
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Move>)| {
    let (needs_token, moves) = input;
    let mut store = Store::new(1 << 20);
    let document = json!({"a": {"b": "text", "c": [1]}, "long": "x".repeat(20_000)});
    store.put(document).unwrap();
    let config = spec::MmdsConfig {
        ipv4_address: Some(SERVICE.into()),
        version: match needs_token {
            true => spec::MmdsVersion::V2,
            false => spec::MmdsVersion::V1,
        },
        ..Default::default()
    };
    let recipe = catalog::net(TAP.0.try_clone().unwrap(), Some((store, config)));
    let (mut rig, mut numbers) = (Rig::new(Wiring::Mmio, recipe), Numbers::default());
    for next in moves.into_iter().chain([Move::Listen]) {
        let frame = match next {
            Move::Arp(edits) => {
                let request = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
                let (all, own) = (&[0xff; 6][..], &GUEST_MAC[..]);
                let mut frame = [all, own, &request, own, &GUEST, all, &SERVICE].concat();
                edit(&mut frame, &edits);
                frame
            }
            Move::Segment(segment) => segment.frame(&mut numbers),
            Move::Listen => {
                listen(&mut rig, &mut numbers);
                continue;
            }
        };
        while rig.take(1).is_some() {}
        rig.offer(1, &[&NET_HEADER[..], &frame].map(Part::Readable));
    }
});
