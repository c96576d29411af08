//! A kernel that OVMF is to start, as the items of fw_cfg in which QEMU passes one.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use devices::legacy::{FileItem, FwCfgState};

use crate::error::{Context, Result, ensure};

// Each part has an item with its size, and one with its bytes.
const SETUP: (u16, u16) = (0x17, 0x18);
const KERNEL: (u16, u16) = (0x08, 0x11);
const INITRD: (u16, u16) = (0x0b, 0x12);
const COMMAND_LINE: (u16, u16) = (0x14, 0x15);

/// Where a bzImage says how many sectors of real-mode code follow its first.
const SETUP_SECTORS: usize = 0x1f1;

/// The parts that stay in their files.
pub struct KernelItems(Vec<((u16, u16), FileItem)>);

/// OVMF joins the two parts of the image again, and runs it as the EFI program that it also is.
pub fn kernel_items(mut image: File, initrd: Option<File>) -> Result<KernelItems> {
    let (mut header, len) = ([0; 512], image.seek(SeekFrom::End(0))?);
    image
        .read_exact_at(&mut header, 0)
        .context("cannot read the kernel")?;
    ensure!(
        header.starts_with(b"MZ"),
        "UEFI boots only a kernel that has an EFI stub, such as a distribution's vmlinuz"
    );
    let split = len.min((u64::from(header[SETUP_SECTORS]) + 1) * 512);
    let image = Arc::new(image);
    let mut parts = vec![
        (SETUP, image.clone(), 0..split),
        (KERNEL, image, split..len),
    ];
    if let Some(mut initrd) = initrd {
        let len = initrd.seek(SeekFrom::End(0))?;
        parts.push((INITRD, Arc::new(initrd), 0..len));
    }
    ensure!(
        parts.iter().all(|(.., range)| range.end <= u32::MAX.into()),
        "UEFI takes no kernel or initrd of 4 GiB or more"
    );
    let items = (parts.into_iter()).map(|(keys, file, range)| (keys, FileItem { file, range }));
    Ok(KernelItems(items.collect()))
}

impl KernelItems {
    /// Adds the sizes and the command line, which are small enough to be saved with fw_cfg.
    pub fn announce(&self, command_line: &str, items: &mut FwCfgState) {
        // Older builds of OVMF append `initrd=initrd`, which after a `--` would go to init. The
        // kernel's EFI stub reads only as far as the end of the line.
        let has_initrd = self.0.iter().any(|(keys, _)| *keys == INITRD);
        let command_line = match has_initrd && command_line.contains(" --") {
            true => format!("initrd=initrd {command_line}\n"),
            false => command_line.into(),
        };
        let size = |len: u64| (len as u32).to_le_bytes().into();
        for ((size_key, _), FileItem { range, .. }) in &self.0 {
            items.insert(*size_key, size(range.end - range.start));
        }
        items.insert(COMMAND_LINE.0, size(command_line.len() as u64 + 1));
        items.insert(COMMAND_LINE.1, format!("{command_line}\0").into());
    }

    pub fn into_files(self) -> BTreeMap<u16, FileItem> {
        (self.0.into_iter().map(|((_, key), item)| (key, item))).collect()
    }
}
