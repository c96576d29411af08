//! Gets a new machine to its first instruction, by a kernel or by firmware.

use std::fs::File;

use devices::GuestRam;
use kvm_ioctls::VcpuFd;
use spec::VmConfig;
use vm_memory::{Bytes, GuestAddress};

use super::firmware::Firmware;
use super::layout::{MP_TABLE, SMBIOS};
use super::{Board, Cpus, Layout, acpi, cmdline, entry, kernel, mptable, smbios};
use crate::error::{Context, Result, ensure};
use crate::host::{Access, Host};
use crate::plug::{Devices, Place};

/// The machine as the guest's tables describe it.
pub struct Plan<'a> {
    pub config: &'a VmConfig,
    pub layout: &'a Layout,
    pub devices: &'a Devices,
    pub cpus: &'a Cpus,
    pub pci: bool,
}

impl Plan<'_> {
    /// The address and pin of each.
    pub(super) fn mmio_devices(&self) -> impl Iterator<Item = (u64, u32)> {
        self.devices.iter().filter_map(|device| match device.place {
            Place::Mmio { base, pin } => Some((base, pin)),
            Place::Pci { .. } => None,
        })
    }
}

pub enum Boot {
    Kernel { image: File, initrd: Option<File> },
    Firmware(Firmware),
}

impl Boot {
    pub fn open(host: &Host, config: &VmConfig, pci: bool) -> Result<Self> {
        let source = config
            .boot_source
            .as_ref()
            .context("there is nothing to boot: set boot-source first")?;
        let open = |path: &Option<String>| {
            path.as_ref()
                .map(|path| host.open(path, Access::Read))
                .transpose()
        };
        if let Some(firmware) = open(&source.firmware_path)? {
            ensure!(
                pci,
                "firmware finds drives only on PCI: start the VMM with --enable-pci"
            );
            ensure!(
                config.machine.mem_size_mib >= 16,
                "firmware needs at least 16 MiB of memory"
            );
            return Firmware::new(firmware).map(Self::Firmware);
        }
        let image = open(&source.kernel_image_path)?.context("boot-source names no kernel")?;
        Ok(Self::Kernel {
            image,
            initrd: open(&source.initrd_path)?,
        })
    }

    pub fn firmware_len(&self) -> Option<u64> {
        match self {
            Self::Kernel { .. } => None,
            Self::Firmware(firmware) => Some(firmware.len()),
        }
    }

    pub fn load(
        self,
        plan: &Plan<'_>,
        ram: &GuestRam,
        board: &mut Board,
        vcpus: &[VcpuFd],
    ) -> Result<()> {
        plan.cpus.prepare(vcpus)?;
        let tables = acpi::tables(plan);
        write(ram, plan.layout.tables.start, &tables)?;
        match self {
            // A new vCPU is at the reset vector already.
            Self::Firmware(firmware) => {
                board.add_firmware_devices(firmware.load(plan, ram, &tables)?)
            }
            Self::Kernel { image, initrd } => {
                write(ram, MP_TABLE, &mptable::build(plan.cpus.topology))?;
                let machine = &plan.config.machine;
                if machine.uuid.is_some() || machine.serial_number.is_some() {
                    write(ram, SMBIOS, &smbios::in_place(machine, SMBIOS))?;
                }
                let start = kernel::load(plan.layout, ram, image, initrd, &cmdline::build(plan))?;
                entry::enter(&vcpus[0], ram, start)
            }
        }
    }
}

pub(super) fn write(ram: &GuestRam, address: u64, bytes: &[u8]) -> Result<()> {
    ram.write_slice(bytes, GuestAddress(address))
        .context("guest memory is too small for the boot tables")
}
