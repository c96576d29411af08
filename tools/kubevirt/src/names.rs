//! The names and addresses that follow from a VM's name, and so are the same in each of its pods.
//!
//! Guests keep these on their disks, so none of the ways in which they are made may ever change.

use std::hash::{BuildHasher, RandomState};

use launcher::Mac;
use uuid::Uuid;

use crate::field::is_dns_label;

const UUID_NAMESPACE: Uuid = Uuid::from_u128(0x6875736b_2c4d_4b7e_8a13_6f0d95e2c871);
const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;
/// A StatefulSet puts its name and a hash in a label.
const MAX_STATEFUL_SET_NAME: usize = 52;
const HASH_LEN: usize = 8;

/// Whether Kubernetes takes this as the name of an object.
pub fn is_valid(name: &str) -> bool {
    // Unlike in DNS, only the whole has a limit.
    let is_part = |part: &str| {
        let mut characters = part.chars();
        !part.is_empty()
            && !part.starts_with('-')
            && !part.ends_with('-')
            && characters.all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'))
    };
    name.len() <= MAX_NAME && name.split('.').all(is_part)
}

/// The name for an object's `generateName`, as the API server would make it.
pub fn generate(prefix: &str) -> String {
    let random = RandomState::new().hash_one(prefix) & 0xf_ffff;
    format!("{}{random:05x}", start(prefix, MAX_LABEL - 5))
}

/// The value of KubeVirt's label `vmi.kubevirt.io/id`, by which `virtctl expose` selects.
pub fn id(name: &str) -> String {
    if name.len() <= MAX_LABEL {
        return name.into();
    }
    with_hash(name, name, MAX_LABEL)
}

/// The id of a hotpluggable volume's drive. A number would change as others come and go, and a
/// migration pairs drives by their ids.
pub fn drive_id(volume: &str) -> String {
    id(&format!("volume-{volume}"))
}

/// The guest's host name, if the manifest gives none.
pub fn hostname(name: &str) -> &str {
    let first = name.split('.').next().unwrap_or(name);
    start(first, MAX_LABEL).trim_end_matches('-')
}

/// The hash keeps `a.b` apart from `a-b`.
pub fn stateful_set(name: &str) -> String {
    if is_dns_label(name) && name.len() <= MAX_STATEFUL_SET_NAME {
        return name.into();
    }
    with_hash(&name.replace('.', "-"), name, MAX_STATEFUL_SET_NAME)
}

/// The claim that keeps the VM's UEFI variables.
pub fn variables_claim(name: &str) -> String {
    format!("{}-uefi-vars", stateful_set(name))
}

pub fn uuid(namespace: &str, name: &str) -> String {
    hash(&format!("{namespace}/{name}")).to_string()
}

/// A locally administered address for one interface of the VM that has this instance id.
pub fn mac(instance_id: &str, interface: &str) -> Mac {
    let [a, b, c, d, e, ..] = hash(&format!("{instance_id} {interface}")).into_bytes();
    Mac([0x02, a, b, c, d, e])
}

fn hash(text: &str) -> Uuid {
    Uuid::new_v5(&UUID_NAMESPACE, text.as_bytes())
}

/// The start of `text`, then a hash of `name`, in at most `len` characters.
fn with_hash(text: &str, name: &str, len: usize) -> String {
    let hash = sha1_smol::Sha1::from(name).digest().to_string();
    format!("{}-{}", start(text, len - HASH_LEN - 1), &hash[..HASH_LEN])
}

fn start(text: &str, len: usize) -> &str {
    &text[..text.floor_char_boundary(len)]
}
