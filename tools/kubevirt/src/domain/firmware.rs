//! `domain.firmware`

use spec::{MachineConfig, limits};

use crate::field::{Field, Mapping};
use crate::machine::{Firmware, ImageFile, KernelBoot};
use crate::storage::image_file;

/// Also sets the UUID and the serial number.
pub fn read(firmware: &Mapping, config: &mut MachineConfig) -> (Firmware, Option<KernelBoot>) {
    let uuid = firmware.get("uuid");
    config.uuid = uuid.owned_text();
    if config.uuid.is_some() && config.uuid_bytes().is_none() {
        uuid.refuse("is not a UUID such as 5d307ca9-b3ef-428c-8861-06e72d69f223");
    }
    config.serial_number = firmware.get("serial").owned_text();
    firmware.unsupported(&["acpi"], "ACPI tables cannot be added");
    (
        read_bootloader(&firmware.get("bootloader").object(), config.mem_size_mib),
        read_kernel(&firmware.get("kernelBoot")),
    )
}

fn read_bootloader(bootloader: &Mapping, memory_mib: u64) -> Firmware {
    match bootloader.choice(&["bios", "efi"]) {
        None => Firmware::Unspecified,
        Some(("bios", field)) => {
            // The BIOS always writes to the serial console.
            field.object().get("useSerial").flag();
            Firmware::Bios
        }
        Some((_, field)) => {
            if memory_mib < limits::UEFI_MEMORY_MIB {
                let least = limits::UEFI_MEMORY_MIB;
                field.refuse(format_args!("needs at least {least}Mi of memory"));
            }
            let efi = field.object();
            Firmware::Uefi {
                secure_boot: efi.get("secureBoot").flag().unwrap_or(true),
                persistent: efi.get("persistent").is_true(),
            }
        }
    }
}

fn read_kernel(field: &Field) -> Option<KernelBoot> {
    let boot = field.object();
    let arguments = boot.get("kernelArgs").owned_text().unwrap_or_default();
    if !field.is_set() {
        return None;
    }
    let container = boot.get("container").object();
    let kernel = image_file(&container, "kernelPath", None);
    let initrd = container.get("initrdPath").image_path();
    Some(KernelBoot {
        initrd: initrd.map(|path| ImageFile {
            path,
            ..kernel.clone()
        }),
        kernel,
        arguments,
    })
}
