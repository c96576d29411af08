//! virtio-rng.

use alloc::{format, vec};

use virtio_drivers::device::rng::VirtIORng;
use virtio_drivers::transport::DeviceType;

use super::{Arguments, Outcome};
use crate::machine::Machine;
use crate::sys::Physical;

/// `rng:BYTES` prints that many random bytes in hexadecimal.
pub fn draw(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    let mut rng = VirtIORng::<Physical, _>::new(machine.open(DeviceType::EntropySource, 0))?;
    let mut bytes = vec![0; arguments.number()];
    let len = rng.request_entropy(&mut bytes)?;
    Ok(bytes[..len]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect())
}
