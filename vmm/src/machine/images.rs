//! The files behind a machine's drives.

use std::io::{self, Seek, SeekFrom};
use std::sync::Arc;

use devices::disk::{Disk, HostFile};
use spec::{Drive, VmConfig};

use super::Machine;
use crate::device_manager::drive_id;

/// One file of a drive's chain. Any thread can read it while the drive runs.
#[derive(Clone)]
pub struct ImageFile {
    /// As the configuration names it.
    pub path: String,
    pub drive_id: String,
    pub disk: Arc<dyn Disk>,
    /// Its place among [`Drive::paths`].
    pub index: usize,
}

impl ImageFile {
    pub fn file(&self) -> &HostFile {
        self.disk.files()[self.index]
    }

    /// How long it is now.
    pub fn len(&self) -> io::Result<u64> {
        self.file().file().seek(SeekFrom::End(0))
    }
}

impl Machine {
    /// The files of all drives that the VMM serves itself.
    pub fn images(&self, config: &VmConfig) -> Vec<ImageFile> {
        let files_of = |drive: &Drive| {
            let device = self.devices.get(&drive_id(&drive.drive_id)).ok()?;
            let disk = device.virtio()?.disk()?;
            let describe = |(index, path): (usize, &String)| ImageFile {
                path: path.clone(),
                drive_id: drive.drive_id.clone(),
                disk: disk.clone(),
                index,
            };
            Some(Vec::from_iter(drive.paths().enumerate().map(describe)))
        };
        config
            .drives
            .iter()
            .filter_map(files_of)
            .flatten()
            .collect()
    }
}
