//! The files that a machine under UEFI keeps using: its variables, and a kernel if it has one.

use std::fs::File;

use devices::legacy::FwCfgDma;
use devices::state::State;
use spec::VmConfig;

use crate::arch::{self, Board, BoardInputs, KernelItems};
use crate::error::{Context, Result, ensure};
use crate::host::{Access, HostResources};
use crate::memory::Memory;

/// Those files, opened.
pub struct UefiFiles {
    variables: Option<(String, File)>,
    pub kernel: Option<KernelItems>,
    is_incoming: bool,
}

impl UefiFiles {
    /// Gives nothing for a machine without UEFI.
    pub fn open(
        config: &VmConfig,
        host: &HostResources,
        is_restored: bool,
        is_incoming: bool,
    ) -> Result<Option<Self>> {
        let (Some(source), Some(uefi)) = (&config.boot_source, config.uefi()) else {
            return Ok(None);
        };
        let open = |path: &String| Ok((path.clone(), host.open(path, Access::ReadWrite)?));
        let variables: Option<Result<_>> = uefi.vars_path.as_ref().map(open);
        let kernel = match arch::open_uefi_kernel(source, |path| host.open(path, Access::Read)) {
            // Unless it was saved in its first seconds, the guest has read its kernel long ago.
            Err(_) if is_restored => None,
            kernel => kernel?,
        };
        Ok(Some(Self {
            variables: variables.transpose()?,
            kernel,
            is_incoming,
        }))
    }

    /// Gives the board its flash, and makes that and the variable file agree.
    ///
    /// At a boot, `variables` are the template's. They are replaced by the file's, or else by those
    /// that were `kept` from before a reboot. A restored flash has its contents already.
    pub fn add_flash(
        &mut self,
        board: &mut Board,
        inputs: &BoardInputs<'_>,
        variables: Option<&mut Vec<u8>>,
        kept: Option<Vec<u8>>,
        saved: &mut Option<State>,
    ) -> Result<()> {
        let len = variables.as_ref().map_or(0, |variables| variables.len());
        let flash = board.add_flash(inputs, len, saved)?;
        let (is_restored, mut restored) = (variables.is_none(), flash.variables()?);
        let variables = variables.unwrap_or(&mut restored);
        if let Some((name, file)) = self.variables.take() {
            let (file, contents) =
                arch::open_variable_file(&name, file, variables, self.is_incoming)?;
            // The firmware remembers where the store ends, so it would write over what is new.
            ensure!(
                !is_restored || contents == *variables,
                "{name:?} {}",
                match self.is_incoming {
                    true => "holds other UEFI variables than the guest has; remove it",
                    false => "has changed since the snapshot; give another with uefi_vars_override",
                }
            );
            *variables = contents;
            flash.keep_in(file);
        } else if let Some(kept) = kept {
            let same_size = Some(kept).filter(|kept| kept.len() == len);
            *variables =
                same_size.context("the UEFI firmware has been replaced by another build")?;
        }
        Ok(())
    }

    pub fn into_dma(self, memory: &Memory) -> FwCfgDma {
        FwCfgDma {
            ram: memory.dma().clone(),
            files: self.kernel.map(KernelItems::into_files).unwrap_or_default(),
        }
    }
}
