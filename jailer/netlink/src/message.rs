//! The wire format: a header, a family's fixed part, then nested type-length-value attributes.

use std::net::IpAddr;

pub(crate) const HEADER_LEN: usize = 16;
const NESTED: u16 = libc::NLA_F_NESTED as u16;

/// A request under construction.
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

    /// Adds an attribute.
    pub fn bytes(self, kind: u16, value: impl AsRef<[u8]>) -> Self {
        let value = value.as_ref();
        self.attribute_header(kind, value.len()).append(value)
    }

    /// Adds a number in host byte order, as rtnetlink wants it.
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

    /// Adds an IPv4 or IPv6 address.
    pub fn address(self, kind: u16, value: IpAddr) -> Self {
        match value {
            IpAddr::V4(address) => self.bytes(kind, address.octets()),
            IpAddr::V6(address) => self.bytes(kind, address.octets()),
        }
    }

    /// Adds an attribute that holds whatever `fill` adds.
    pub fn nest(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        let inner = fill(Self(Vec::new()));
        self.bytes(kind | NESTED, inner.0)
    }

    fn attribute_header(mut self, kind: u16, value_len: usize) -> Self {
        let len = u16::try_from(4 + value_len).expect("an attribute is under 64 KiB");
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

/// The attributes in a reply, as `(type, value)`. A malformed one ends the list.
#[derive(Debug, Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// The value of the first attribute of this type.
    pub fn get(mut self, kind: u16) -> Option<&'a [u8]> {
        self.find(|(found, _)| *found == kind)
            .map(|(_, value)| value)
    }

    /// The attributes inside an attribute; none if it is absent.
    pub fn nested(self, kind: u16) -> Self {
        Self(self.get(kind).unwrap_or_default())
    }

    /// A number in host byte order.
    pub fn u32(self, kind: u16) -> Option<u32> {
        self.get(kind)?.try_into().ok().map(u32::from_ne_bytes)
    }

    /// A NUL-terminated string.
    pub fn text(self, kind: u16) -> Option<String> {
        let text = self.get(kind)?.split(|&byte| byte == 0).next()?;
        Some(String::from_utf8_lossy(text).into_owned())
    }

    /// An IPv4 or IPv6 address, told apart by length.
    pub fn address(self, kind: u16) -> Option<IpAddr> {
        parse_address(self.get(kind)?)
    }
}

impl<'a> Iterator for Attributes<'a> {
    type Item = (u16, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let &[l0, l1, k0, k1] = self.0.first_chunk()?;
        let len = usize::from(u16::from_ne_bytes([l0, l1]));
        let value = self.0.get(4..len)?;
        self.0 = self.0.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((
            u16::from_ne_bytes([k0, k1]) & libc::NLA_TYPE_MASK as u16,
            value,
        ))
    }
}

pub(crate) fn parse_address(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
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
        let attributes = Attributes(&bytes[HEADER_LEN..]);
        assert_eq!(attributes.text(3).as_deref(), Some("eth0"));
        assert_eq!(attributes.nested(18).u32(1), Some(7));
    }

    #[test]
    fn a_false_length_ends_the_list() {
        assert_eq!(Attributes(&[0, 0, 1, 0]).count(), 0);
        assert_eq!(Attributes(&[200, 0, 1, 0, 9]).count(), 0);
    }
}
