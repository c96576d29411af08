//! Copies of the files that the guest writes, as they are at the moment of the snapshot.
//!
//! Once these are made, the guest can run on while the rest of the snapshot is put together.

use std::fs::File;

use anyhow::{Context, Result};
use rustix::fs::ioctl_ficlone;

use super::draft::Draft;
use super::sparse;
use crate::inventory::Inventory;

/// The copy of one file, which is part of the draft.
pub struct FrozenFile {
    /// What the VMM calls the original.
    pub name: String,
    /// Its name in the snapshot's folder.
    pub part: String,
    pub file: File,
    /// Whether the VMM fills it while the guest runs. Otherwise it is filled during the pause.
    pub is_live: bool,
}

/// The copies of all the files that the guest can write.
pub struct FrozenFiles(pub Vec<FrozenFile>);

impl FrozenFiles {
    /// Adds an empty file for each to the draft.
    pub fn create(inventory: &Inventory, draft: &mut Draft, is_live: bool) -> Result<Self> {
        let config = &inventory.run_config.config;
        let drives = config.drives.iter().filter(|drive| !drive.read_only());
        let images = drives
            .flat_map(|drive| drive.top_paths())
            .map(|name| (name, is_live));
        let variables = config.uefi().and_then(|uefi| uefi.vars_path.as_ref());
        let mut copies = Vec::new();
        for (name, may_be_live) in images.chain(variables.map(|name| (name, false))) {
            let (part, file) = draft.create_numbered()?;
            // Where the file system can share blocks, a copy takes no time and no room.
            let can_reflink = ioctl_ficlone(&file, original(inventory, name)?).is_ok();
            file.set_len(0)?;
            copies.push(FrozenFile {
                name: name.clone(),
                part,
                file,
                is_live: may_be_live && !can_reflink,
            });
        }
        Ok(Self(copies))
    }

    /// Fills those that the VMM has not. The VM is paused.
    pub fn copy_the_rest(
        &self,
        inventory: &Inventory,
        report: impl Fn(&str, u64, u64) -> Result<()>,
    ) -> Result<()> {
        for FrozenFile { name, file, .. } in self.0.iter().filter(|copy| !copy.is_live) {
            let report = sparse::syncing(file, |done, total| report(name, done, total));
            sparse::copy(original(inventory, name)?, file, report)?;
        }
        Ok(())
    }
}

fn original<'a>(inventory: &'a Inventory, name: &str) -> Result<&'a File> {
    let found = inventory.files.iter().find(|(info, _)| info.name == name);
    Ok(&found
        .with_context(|| format!("the VM has no file {name}"))?
        .1)
}
