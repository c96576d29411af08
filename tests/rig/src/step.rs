//! What any driver can do to any device, by the rules or against them.

use arbitrary::Arbitrary;
use vm_memory::{Bytes, GuestAddress};

use crate::ring::{RAM_LEN, RINGS_END};
use crate::{Part, Rig};

/// One thing that a driver, or the VMM, does to a device.
#[derive(Arbitrary, Clone, Debug)]
pub enum Step {
    Offer {
        queue: u8,
        readable: Vec<u8>,
        /// The length of each readable piece but the last.
        cuts: Vec<u8>,
        writable: Vec<u16>,
    },
    Collect,
    Initialise {
        features: u64,
    },
    Describe {
        queue: u8,
        index: u8,
        address: Address,
        len: u32,
        flags: u8,
        next: u8,
    },
    Announce {
        queue: u8,
        head: u8,
    },
    Scribble {
        address: u16,
        bytes: Access,
    },
    Register {
        page: u8,
        offset: u16,
        access: Access,
        is_write: bool,
    },
    PciConfig {
        offset: u8,
        access: Access,
        is_write: bool,
    },
    /// Saves the device, and goes on with one restored from the edited state.
    Restore(Vec<Edit>),
}

/// A guest address, chosen so that the interesting ones come up often.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Address {
    NearRings(u16),
    NearEndOfRam(i16),
    Anywhere(u64),
}

/// One to eight bytes.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Access {
    value: u64,
    len: u8,
}

impl Access {
    fn bytes(self) -> Vec<u8> {
        self.value.to_le_bytes()[..=usize::from(self.len % 8)].into()
    }
}

/// Replaces a few bytes of a well-formed file.
#[derive(Arbitrary, Clone, Debug)]
pub struct Edit {
    at: u16,
    remove: u8,
    insert: Vec<u8>,
}

pub fn edit(bytes: &mut Vec<u8>, edits: &[Edit]) {
    for Edit { at, remove, insert } in edits {
        let start = usize::from(*at) % (bytes.len() + 1);
        let end = bytes.len().min(start + usize::from(remove % 16));
        bytes.splice(start..end, insert.iter().copied());
    }
}

impl Rig {
    pub fn apply(&mut self, step: &Step) {
        let queues = self.rings.len();
        let existing = |queue: &u8| usize::from(*queue) % queues;
        match step {
            Step::Offer {
                queue,
                readable,
                cuts,
                writable,
            } => {
                let (mut parts, mut rest) = (Vec::new(), readable.as_slice());
                for cut in cuts {
                    let piece = rest.split_off(..usize::from(*cut));
                    parts.extend(piece.map(Part::Readable));
                }
                parts.extend((!rest.is_empty()).then_some(Part::Readable(rest)));
                parts.extend(writable.iter().map(|len| Part::Writable((*len).into())));
                self.offer(existing(queue), &parts);
            }
            Step::Collect => {
                self.settle();
                (0..queues).for_each(|queue| while self.take(queue).is_some() {});
            }
            Step::Initialise { features } => self.initialise(*features),
            Step::Describe {
                queue,
                index,
                address,
                len,
                flags,
                next,
            } => {
                let address = match *address {
                    Address::NearRings(address) => address.into(),
                    Address::NearEndOfRam(offset) => RAM_LEN.wrapping_add_signed(offset.into()),
                    Address::Anywhere(address) => address,
                };
                let [index, flags, next] = [*index, *flags, *next].map(u16::from);
                self.rings[existing(queue)].describe(index, address, *len, flags, next);
            }
            Step::Announce { queue, head } => self.announce(existing(queue), (*head).into()),
            Step::Scribble { address, bytes } => {
                let address = GuestAddress(u64::from(*address) % RINGS_END);
                self.ram.write_slice(&bytes.bytes(), address).unwrap();
            }
            Step::Register {
                page,
                offset,
                access,
                is_write,
            } => {
                let offset = u64::from(page % 8) << 12 | u64::from(offset % 0x200);
                match is_write {
                    true => self.write(offset, &access.bytes()),
                    false => self.read(offset, &mut access.bytes()),
                }
            }
            Step::PciConfig {
                offset,
                access,
                is_write,
            } => self.access_pci_config(*offset, &mut access.bytes(), *is_write),
            Step::Restore(edits) => {
                let mut saved = self.save();
                edit(&mut saved, edits);
                let restored = self.restore(&saved);
                assert!(
                    restored.is_ok() || !(self.is_honest && edits.is_empty()),
                    "{restored:?}"
                );
                self.resume();
            }
        }
        self.is_honest &= match step {
            Step::Offer { .. } | Step::Collect | Step::Initialise { .. } => true,
            Step::Restore(edits) => edits.is_empty(),
            _ => false,
        };
    }
}
