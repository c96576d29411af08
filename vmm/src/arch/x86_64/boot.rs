//! Gets a new machine to its first instruction, by a kernel or by firmware.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use devices::GuestRam;
use devices::acpi::AcpiModel;
use devices::legacy::FwCfgState;
use kvm_ioctls::VcpuFd;
use spec::{BootSource, FwCfgFile, VmConfig};

use super::cpus::Cpus;
use super::description::MachineDescription;
use super::firmware::{Bios, KernelItems, Uefi, fw_cfg, kernel_items};
use super::layout::{MP_TABLE, PIC_PINS, RESET_VECTOR, SMBIOS};
use super::{acpi, cmdline, entry, kernel, mptable, smbios, write};
use crate::error::{Context, Result, ensure};

/// Real-mode code that resets the machine through the keyboard controller:
/// `mov al, 0xfe; out 0x64, al; 1: hlt; jmp 1b`.
///
/// On a hardware-reduced machine, a Linux that is built for EFI reboots through EFI, and failing
/// that by a jump to the BIOS's reset vector. Without firmware, this is what it must find there.
const RESET_STUB: [u8; 7] = [0xb0, 0xfe, 0xe6, 0x64, 0xf4, 0xeb, 0xfd];

/// What a machine boots.
pub enum Boot {
    Kernel { image: File, initrd: Option<File> },
    Bios(Bios),
    Uefi(Uefi),
}

/// Opens the kernel that UEFI firmware is to start, if there is one.
pub fn open_uefi_kernel(
    source: &BootSource,
    open: impl Fn(&str) -> Result<File>,
) -> Result<Option<KernelItems>> {
    let (Some(_), Some(kernel)) = (&source.uefi, &source.kernel_image_path) else {
        return Ok(None);
    };
    let initrd = source.initrd_path.as_deref().map(&open).transpose()?;
    kernel_items(open(kernel)?, initrd).map(Some)
}

/// Reads the user's own items for fw_cfg.
pub fn read_fw_cfg_files(
    config: &VmConfig,
    open: impl Fn(&str) -> Result<File>,
) -> Result<Vec<(String, Vec<u8>)>> {
    /// They are saved with the machine's state.
    const MAX_LEN: usize = 512 << 10;
    let read = |FwCfgFile { name, path }: &FwCfgFile| {
        let mut file = open(path)?;
        let len = file.seek(SeekFrom::End(0))? as usize;
        ensure!(
            len <= MAX_LEN,
            "{path:?} has {len} bytes, and fw_cfg takes {MAX_LEN}"
        );
        let mut contents = vec![0; len];
        file.read_exact_at(&mut contents, 0)?;
        Ok((name.clone(), contents))
    };
    let files = config.boot_source.iter().flat_map(|source| &source.fw_cfg);
    files.map(read).collect()
}

impl Boot {
    /// `open` turns a path of the boot source into a file.
    pub fn open(config: &VmConfig, pci: bool, open: impl Fn(&str) -> Result<File>) -> Result<Self> {
        let source = config
            .boot_source
            .as_ref()
            .context("there is nothing to boot: set boot-source first")?;
        let open_optional = |path: &Option<String>| path.as_deref().map(&open).transpose();
        ensure!(
            pci || source.uefi.is_none() && source.firmware_path.is_none(),
            "firmware finds drives only on PCI: start the VMM with --enable-pci"
        );
        if let Some(uefi) = &source.uefi {
            let template = open_optional(&uefi.vars_template_path)?;
            return Uefi::new(open(&uefi.code_path)?, template).map(Self::Uefi);
        }
        if let Some(image) = open_optional(&source.firmware_path)? {
            ensure!(
                config.machine.mem_size_mib >= 16,
                "firmware needs at least 16 MiB of memory"
            );
            let display = config.display.clone().unwrap_or_default();
            return Bios::new(image, open_optional(&display.video_bios_path)?).map(Self::Bios);
        }
        Ok(Self::Kernel {
            image: open_optional(&source.kernel_image_path)?
                .context("boot-source names no kernel")?,
            initrd: open_optional(&source.initrd_path)?,
        })
    }

    pub fn firmware_len(&self) -> Option<u64> {
        match self {
            Self::Kernel { .. } => None,
            Self::Bios(bios) => Some(bios.len()),
            Self::Uefi(uefi) => Some(uefi.len()),
        }
    }

    pub fn video_bios(&self) -> Option<&[u8]> {
        match self {
            Self::Bios(bios) => bios.video_bios.as_deref(),
            _ => None,
        }
    }

    /// The UEFI variables that the firmware will find. At first they are the template's.
    pub fn uefi_variables(&mut self) -> Option<&mut Vec<u8>> {
        match self {
            Self::Uefi(uefi) => Some(&mut uefi.variables),
            _ => None,
        }
    }

    /// Linux ignores the legacy PIC on a hardware-reduced machine. That is quicker, but it goes
    /// wrong in two cases. SeaBIOS leaves the PIT ticking on vector 8, which Linux would take for a
    /// double fault. And a kernel that is told not to use the I/O APIC would have no interrupts.
    pub fn acpi_model(&self, config: &VmConfig) -> AcpiModel {
        match self {
            Self::Kernel { .. } if !cmdline::disables_io_apic(config) => AcpiModel::HardwareReduced,
            _ => AcpiModel::Full,
        }
    }

    /// Returns what fw_cfg is to hold, if anything. Firmware needs no registers set, since a
    /// new vCPU is at the reset vector.
    pub fn load(
        self,
        machine: &MachineDescription<'_>,
        cpus: &Cpus,
        ram: &GuestRam,
        boot_vcpu: &VcpuFd,
        uefi_kernel: Option<&KernelItems>,
    ) -> Result<Option<FwCfgState>> {
        let tables = acpi::tables(machine, cpus, self.acpi_model(machine.config))?;
        match self {
            Self::Bios(bios) => bios.load(machine, cpus.topology, ram, &tables).map(Some),
            Self::Uefi(uefi) => {
                let mut items = uefi.load(machine, cpus.topology, ram, &tables)?;
                if let Some(kernel) = uefi_kernel {
                    kernel.announce(&cmdline::build(machine), &mut items);
                }
                Ok(Some(items))
            }
            Self::Kernel { image, initrd } => {
                write(ram, machine.layout.tables.start, &tables.bytes)?;
                stand_in_for_firmware(machine, cpus, ram)?;
                let command_line = cmdline::build(machine);
                let start = kernel::load(machine.layout, ram, image, initrd, &command_line)?;
                entry::enter(boot_vcpu, ram, start)?;
                let has_files = !machine.fw_cfg_files.is_empty();
                Ok(has_files.then(|| fw_cfg(machine, cpus.topology, Vec::new())))
            }
        }
    }
}

/// Leaves in the first MiB what a kernel expects firmware to have put there.
fn stand_in_for_firmware(
    machine: &MachineDescription<'_>,
    cpus: &Cpus,
    ram: &GuestRam,
) -> Result<()> {
    let config = &machine.config.machine;
    let present = cpus.topology.apic_ids().take(config.vcpu_count.into());
    write(ram, MP_TABLE, &mptable::build(present))?;
    write(ram, RESET_VECTOR, &RESET_STUB)?;
    if config.uuid.is_some() || config.serial_number.is_some() {
        write(ram, SMBIOS, &smbios::in_place(config, SMBIOS))?;
    }
    let is_beyond_pic = |(_, pin): &(u64, u32)| *pin >= PIC_PINS;
    if cmdline::disables_io_apic(machine.config) && machine.mmio_devices.iter().any(is_beyond_pic) {
        log::warn!(
            "with noapic the last MMIO devices get no interrupts; drop it, or use --enable-pci"
        );
    }
    Ok(())
}
