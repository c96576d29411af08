//! The wire format: a header, a family's fixed part, then nested type-length-value attributes.

use netlink_packet_core::{Emitable, NlasIterator};

pub(crate) const HEADER_LEN: usize = 16;
const ATTRIBUTE_HEADER_LEN: usize = 4;
const NESTED: u16 = libc::NLA_F_NESTED as u16;

/// A request under construction, for a family that has no crate of message types.
#[derive(Debug, Clone)]
pub struct Message(Vec<u8>);

impl Message {
    /// Starts a request with the `NLM_F_*` `flags` and the family's `fixed` part.
    pub fn new(kind: u16, flags: i32, fixed: &[u8]) -> Self {
        let mut bytes = vec![0; HEADER_LEN];
        bytes[4..6].copy_from_slice(&kind.to_ne_bytes());
        bytes[6..8].copy_from_slice(&((flags | libc::NLM_F_REQUEST) as u16).to_ne_bytes());
        Self(bytes).append(fixed)
    }

    /// A whole request, from a type of `netlink-packet-route`.
    pub(crate) fn with_payload(kind: u16, flags: i32, payload: &impl Emitable) -> Self {
        let mut bytes = vec![0; payload.buffer_len()];
        payload.emit(&mut bytes);
        Self::new(kind, flags, &bytes)
    }

    /// Adds an attribute.
    pub fn bytes(self, kind: u16, value: impl AsRef<[u8]>) -> Self {
        let value = value.as_ref();
        self.attribute_header(kind, value.len()).append(value)
    }

    /// Adds a number in host byte order.
    pub fn u32(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, value.to_ne_bytes())
    }

    /// Adds a number in network byte order, as nftables wants it.
    pub fn be32(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, value.to_be_bytes())
    }

    /// Adds a NUL-terminated string.
    pub fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, [value.as_bytes(), b"\0"].concat())
    }

    /// Adds an attribute that holds whatever `fill` adds.
    pub fn nest(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        let inner = fill(Self(Vec::new()));
        self.bytes(kind | NESTED, inner.0)
    }

    fn attribute_header(mut self, kind: u16, value_len: usize) -> Self {
        let len =
            u16::try_from(ATTRIBUTE_HEADER_LEN + value_len).expect("an attribute is under 64 KiB");
        self.0.extend(len.to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self
    }

    fn append(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub(crate) fn finish(mut self, sequence: u32) -> Vec<u8> {
        let len = self.0.len() as u32;
        self.0[..4].copy_from_slice(&len.to_ne_bytes());
        self.0[8..12].copy_from_slice(&sequence.to_ne_bytes());
        self.0
    }
}

/// The value of the first attribute of this type. A malformed attribute ends the search.
pub fn find_attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(attributes)
        .map_while(Result::ok)
        .find(|attribute| attribute.kind() == kind)?;
    let len = found.length().into();
    found.into_inner().get(ATTRIBUTE_HEADER_LEN..len)
}

pub(crate) fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes
        .get(offset..)?
        .first_chunk()
        .copied()
        .map(u32::from_ne_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_are_padded_nested_and_read_back() {
        let message = Message::new(16, 0, &[])
            .text(3, "eth0")
            .nest(18, |inner| inner.u32(1, 7));
        let bytes = message.finish(1);
        assert_eq!(u32_at(&bytes, 0), Some(16 + 12 + 12));
        let attribute = |kind| find_attribute(&bytes[HEADER_LEN..], kind).unwrap();
        assert_eq!(attribute(3), b"eth0\0");
        assert_eq!(
            find_attribute(attribute(18), 1),
            Some(&7u32.to_ne_bytes()[..])
        );
    }

    #[test]
    fn a_false_length_ends_the_list() {
        assert_eq!(find_attribute(&[0, 0, 1, 0], 1), None);
        assert_eq!(find_attribute(&[200, 0, 1, 0, 9], 1), None);
    }
}
