//! Boot through OVMF.

mod kernel;
mod variables;

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use devices::GuestRam;
use devices::legacy::FwCfgState;

pub use kernel::{KernelItems, kernel_items};
pub use variables::open_variable_file;

use super::table_loader::{self, Zone};
use super::{boot_path, fw_cfg, in_boot_order};
use crate::arch::x86_64::acpi::Tables;
use crate::arch::x86_64::cpu_topology::CpuTopology;
use crate::arch::x86_64::description::MachineDescription;
use crate::arch::x86_64::write;
use crate::error::{Context, Result, ensure};

const MIB: usize = 1 << 20;
const MAX_FLASH_LEN: usize = 8 * MIB;
const TABLES_FILE: &str = "etc/acpi/tables";

/// The contents of the flash: the variable store, and then the code.
pub struct Uefi {
    pub variables: Vec<u8>,
    code: Vec<u8>,
}

fn read(mut file: File, what: &str) -> Result<Vec<u8>> {
    let len = file.seek(SeekFrom::End(0))? as usize;
    ensure!(
        len <= MAX_FLASH_LEN,
        "{what} has {len} bytes, too many for OVMF"
    );
    let mut bytes = vec![0; len];
    file.read_exact_at(&mut bytes, 0)
        .context(format_args!("cannot read {what}"))?;
    ensure!(
        variables::volume_len(&bytes).is_some(),
        "{what} is no part of OVMF: it does not start with a firmware volume"
    );
    Ok(bytes)
}

impl Uefi {
    pub fn new(code: File, template: Option<File>) -> Result<Self> {
        let mut code = read(code, "the UEFI firmware")?;
        // An `OVMF.fd` is both files in one.
        let own = Vec::from_iter(code.drain(..variables::store_len(&code).unwrap_or(0)));
        let variables = template.map_or(Ok(own), |file| read(file, "the variables' template"))?;
        ensure!(
            variables::store_len(&variables) == Some(variables.len()),
            "the UEFI firmware needs a template for its variables, such as OVMF_VARS_4M.fd"
        );
        // The firmware is built for one address, which follows from the size of the whole.
        ensure!(
            (variables.len() + code.len()).is_power_of_two(),
            "the UEFI firmware and its variables are of different builds: they have {} and {} bytes",
            code.len(),
            variables.len()
        );
        Ok(Self { variables, code })
    }

    pub fn len(&self) -> u64 {
        (self.variables.len() + self.code.len()) as u64
    }

    /// Returns what fw_cfg is to hold.
    pub fn load(
        self,
        machine: &MachineDescription<'_>,
        topology: CpuTopology,
        ram: &GuestRam,
        acpi: &Tables,
    ) -> Result<FwCfgState> {
        write(ram, (1 << 32) - self.len(), &self.variables)?;
        write(ram, (1 << 32) - self.code.len() as u64, &self.code)?;

        // OVMF installs a copy of each table that a pointer leads to, and links the copies itself.
        let mut tables = acpi.bytes.clone();
        let mut commands = table_loader::allocate(TABLES_FILE, 64, Zone::Anywhere);
        for offset in &acpi.offsets {
            commands.extend(table_loader::add_pointer(TABLES_FILE, tables.len() as u32));
            tables.extend(offset.to_le_bytes());
        }
        let mut files = vec![
            (TABLES_FILE, tables),
            (table_loader::FILE, commands),
            // Looking for a boot server that is not there takes minutes.
            ("opt/org.tianocore/IPv4PXESupport", b"n".into()),
            ("opt/org.tianocore/IPv6PXESupport", b"n".into()),
        ];
        if machine.config.has_smm() {
            // This tells OVMF that an SMI reaches every vCPU, so that it waits for them all.
            files.extend([
                ("etc/smi/supported-features", 1u64.to_le_bytes().into()),
                ("etc/smi/requested-features", vec![0; 8]),
                ("etc/smi/features-ok", vec![1]),
            ]);
        }
        files.extend(boot_order(machine).map(|order| ("bootorder", order)));
        let mut items = fw_cfg(machine, topology, files);
        items.announce_dma();
        Ok(items)
    }
}

/// OVMF sorts its boot entries by this list. A guest that keeps its variables manages their order
/// itself, unless a drive is given a place.
fn boot_order(machine: &MachineDescription<'_>) -> Option<Vec<u8>> {
    let (drives, source) = (&machine.boot_drives, machine.config.boot_source.as_ref()?);
    if source.kernel_image_path.is_none() && !drives.iter().any(|drive| drive.record.uefi) {
        log::warn!("no drive is partitioned for UEFI, so the firmware may stop in its shell");
    }
    let is_ordered = drives.iter().any(|drive| drive.config.boot_order.is_some());
    let paths: String = in_boot_order(drives).into_iter().map(boot_path).collect();
    (is_ordered || source.uefi.as_ref()?.vars_path.is_none()).then(|| (paths + "\0").into())
}
