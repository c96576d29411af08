//! The block that holds an inode's extended attributes.

use anyhow::{Context, Result, ensure};

use super::blocks::{BLOCK_LEN, Fields};

const MAGIC: u32 = 0xea02_0000;
const HEADER_LEN: usize = 32;
const ENTRY_HEADER_LEN: usize = 16;
/// A name is stored as the number of its prefix, and the rest. An ACL's name is all prefix.
const NAMESPACES: [(&[u8], u8); 3] = [(b"user.", 1), (b"trusted.", 4), (b"security.", 6)];
const ACLS: [(&[u8], u8); 2] = [
    (b"system.posix_acl_access", 2),
    (b"system.posix_acl_default", 3),
];

/// An attribute in its stored form. The fields are in the order by which entries are sorted.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Attribute<'a> {
    prefix: u8,
    name_len: u8,
    name: &'a [u8],
    value: Vec<u8>,
}

/// Gives `None` if there is nothing to store.
pub fn encode(xattrs: &[(Vec<u8>, Vec<u8>)]) -> Result<Option<Vec<u8>>> {
    let mut attributes = Vec::new();
    for (name, value) in xattrs {
        attributes.extend(Attribute::new(name, value)?);
    }
    if attributes.is_empty() {
        return Ok(None);
    }
    attributes.sort();
    let mut block = vec![0; BLOCK_LEN];
    block.set_u32(0, MAGIC);
    block.set_u32(4, 1); // The inodes that share it.
    block.set_u32(8, 1); // Its length in blocks.
    // Entries grow from the start and values from the end, with at least four zeroes between.
    let (mut entry_at, mut value_at) = (HEADER_LEN, BLOCK_LEN);
    for attribute in attributes {
        let entry_len = (ENTRY_HEADER_LEN + attribute.name.len()).next_multiple_of(4);
        let value_len = attribute.value.len().next_multiple_of(4);
        ensure!(
            entry_at + entry_len + 4 + value_len <= value_at,
            "its extended attributes take more than the 4 KiB that ext4 has for them"
        );
        value_at -= value_len;
        block.set_bytes(value_at, &attribute.value);
        let hash = hash(attribute.name, &block[value_at..][..value_len]);
        let entry = &mut block[entry_at..];
        entry.set_bytes(0, &[attribute.name_len, attribute.prefix]);
        entry.set_u16(2, if value_len == 0 { 0 } else { value_at as u16 });
        entry.set_u32(8, attribute.value.len() as u32);
        entry.set_u32(12, hash);
        entry.set_bytes(ENTRY_HEADER_LEN, attribute.name);
        entry_at += entry_len;
    }
    Ok(Some(block))
}

impl<'a> Attribute<'a> {
    /// Gives `None` for a name that Linux does not know, such as those of macOS.
    fn new(name: &'a [u8], value: &[u8]) -> Result<Option<Self>> {
        let acl = ACLS.iter().find(|(known, _)| *known == name);
        let split = |&(text, prefix)| Some((prefix, name.strip_prefix::<[u8]>(text)?));
        let (prefix, name, value) = match (acl, NAMESPACES.iter().find_map(split)) {
            (Some(&(_, prefix)), _) => {
                let acl = encode_acl(value).context("its ACL is malformed")?;
                (prefix, &[][..], acl)
            }
            (_, Some((prefix, rest))) if !rest.is_empty() && !rest.contains(&0) => {
                (prefix, rest, value.into())
            }
            _ => return Ok(None),
        };
        Ok(Some(Self {
            prefix,
            name_len: (name.len().try_into()).context("an attribute's name is too long")?,
            name,
            value,
        }))
    }
}

/// ext4's form of an ACL differs from the system calls': only named users and groups have an id.
fn encode_acl(value: &[u8]) -> Option<Vec<u8>> {
    const NAMED_USER: u8 = 2;
    const NAMED_GROUP: u8 = 8;
    let (entries, []) = value.strip_prefix(&2u32.to_le_bytes())?.as_chunks::<8>() else {
        return None;
    };
    let mut stored = Vec::from(1u32.to_le_bytes());
    for entry in entries {
        let has_id = matches!(entry[0], NAMED_USER | NAMED_GROUP);
        stored.extend(&entry[..if has_id { 8 } else { 4 }]);
    }
    Some(stored)
}

fn hash(name: &[u8], padded_value: &[u8]) -> u32 {
    let of_name = (name.iter()).fold(0u32, |hash, &byte| hash.rotate_left(5) ^ u32::from(byte));
    let words = padded_value.as_chunks().0.iter();
    words.fold(of_name, |hash, &word| {
        hash.rotate_left(16) ^ u32::from_le_bytes(word)
    })
}
