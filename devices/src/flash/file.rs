//! The file in which a VM's UEFI variables outlast it. It is a plain image of the variable store,
//! as QEMU keeps one, so tools such as `virt-fw-vars` work on it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::disk::Locks;

/// The part of a new file that is written last. It fits a sector, so it lands whole or not at all.
const HEADER_LEN: usize = 512;

/// An open variable file, locked as a disk image is.
pub struct VariableFile {
    file: File,
    pub(super) locks: Locks,
}

impl VariableFile {
    /// Also gives what the file holds. A new one is filled with `initial` first.
    ///
    /// With `is_incoming` it is not locked yet, since the source of a migration may still have it.
    pub fn open(
        name: &str,
        file: File,
        initial: &[u8],
        is_incoming: bool,
    ) -> io::Result<(Self, Vec<u8>)> {
        let mut locks = Locks::default();
        locks.add(name, file.try_clone()?, true);
        locks.set_held(!is_incoming)?;
        let this = Self { file, locks };

        let (found, needed) = (this.file.metadata()?.len(), initial.len());
        let mut contents = vec![0; needed.min(found as usize)];
        this.file.read_exact_at(&mut contents, 0)?;
        // A crash while the file was being filled has left it without its header.
        let is_new = found <= needed as u64 && contents.iter().take(HEADER_LEN).all(|it| *it == 0);
        if is_new && let Some((header, rest)) = initial.split_at_checked(HEADER_LEN) {
            this.write(HEADER_LEN as u64, rest)?;
            this.write(0, header)?;
            return Ok((this, initial.into()));
        }
        if found != needed as u64 {
            return Err(io::Error::other(format!(
                "it has {found} bytes, but this firmware's variables take {needed}: \
                 it was made with another build of OVMF, or is no variable file"
            )));
        }
        Ok((this, contents))
    }

    /// Returns once the bytes are durable.
    pub(super) fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)?;
        self.file.sync_data()
    }
}
