//! Domain names in DNS's wire format (RFC 1035).

use std::collections::HashMap;

use crate::dns::is_domain_name;

/// Pointers have 14 bits.
const MAX_POINTER: usize = 0x3fff;

/// The names in full, as IPv6 wants them, as many as fit in `room` bytes.
pub fn plain(names: &[String], room: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    for name in names.iter().filter(|name| is_domain_name(name)) {
        if bytes.len() + name.len() + 2 > room {
            break;
        }
        name.split('.')
            .for_each(|label| push_label(&mut bytes, label));
        bytes.push(0);
    }
    bytes
}

/// The names with shared endings replaced by pointers, as DHCP's search option allows (RFC 3397).
pub fn compressed(names: &[String]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut endings = HashMap::new();
    for name in names.iter().filter(|name| is_domain_name(name)) {
        let mut rest = name.as_str();
        while !rest.is_empty() && !endings.contains_key(rest) {
            if bytes.len() <= MAX_POINTER {
                endings.insert(rest, bytes.len() as u16);
            }
            let (label, ending) = rest.split_once('.').unwrap_or((rest, ""));
            push_label(&mut bytes, label);
            rest = ending;
        }
        match endings.get(rest) {
            Some(offset) => bytes.extend((0xc000 | offset).to_be_bytes()),
            None => bytes.push(0),
        }
    }
    bytes
}

fn push_label(bytes: &mut Vec<u8>, label: &str) {
    bytes.push(label.len() as u8);
    bytes.extend(label.as_bytes());
}
