//! Keeps what has been worked out from a kernel or a module, for the next start.
//!
//! The cache only saves time. Whoever gets nothing from it uses the original file.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags, openat};
use tempfile::NamedTempFile;

/// Its last part is the version of what the files hold.
const FOLDER: &str = "husk/kernels/v1";
/// Room for about eight kernels of a distribution.
const MAX_SIZE: u64 = 512 << 20;

/// A folder of files, each made from one version of another file.
pub struct Cache {
    folder: PathBuf,
    max_size: u64,
}

impl Cache {
    /// Gives `None` for a user who has no home. The folder is made when it is first written.
    pub fn of_user() -> Option<Self> {
        let caches = xdg::BaseDirectories::new().get_cache_home()?;
        Some(Self::new(caches.join(FOLDER), MAX_SIZE))
    }

    fn new(folder: PathBuf, max_size: u64) -> Self {
        Self { folder, max_size }
    }

    /// Opens what `make` writes for `source`. It calls `make` only if `source` is new or has changed.
    pub fn get(
        &self,
        source: &File,
        kind: &str,
        make: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<File> {
        let it = source.metadata()?;
        if !it.is_file() {
            return Err(io::Error::other("only a file says when it has changed"));
        }
        // Unlike the time of modification, nobody can set a file's time of change.
        let (device, inode, len) = (it.dev(), it.ino(), it.len());
        let changed = format!("{}.{:09}", it.ctime(), it.ctime_nsec());
        let name = format!("{device}-{inode}-{len}-{changed}.{kind}");
        if let Ok(file) = self.open_entry(&name) {
            return Ok(file);
        }

        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700).create(&self.folder)?;
        ensure_own(File::open(&self.folder)?)?;
        let draft = NamedTempFile::new_in(&self.folder)?;
        make(draft.as_file())?;
        // After a power cut, the name must not lead to half a file.
        draft.as_file().sync_data()?;
        draft.persist(self.folder.join(&name))?;
        let file = self.open_entry(&name)?;
        self.evict()?;
        Ok(file)
    }

    /// It is read-only, so that a VMM that is lent it cannot write to it.
    fn open_entry(&self, name: &str) -> io::Result<File> {
        let folder = ensure_own(File::open(&self.folder)?)?;
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        ensure_own(openat(folder, name, flags, Mode::empty())?.into())
    }

    /// Removes the files that were read longest ago. A VM that has one open keeps it.
    fn evict(&self) -> io::Result<()> {
        let entries = fs::read_dir(&self.folder)?.flatten();
        let mut files = Vec::from_iter(entries.filter_map(|entry| {
            let metadata = entry.metadata().ok()?;
            Some((metadata.accessed().ok()?, metadata.len(), entry.path()))
        }));
        files.sort();
        let mut total = 0;
        for (_, len, path) in files.into_iter().rev() {
            total += len;
            if total > self.max_size {
                // Another `husk run` may have been quicker.
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

/// Under sudo the cache may be in another user's home, who must not choose what root boots.
fn ensure_own(file: File) -> io::Result<File> {
    match file.metadata()?.uid() == rustix::process::geteuid().as_raw() {
        true => Ok(file),
        false => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// What the cache holds for `source`, if `text` is what would be made of it now.
    fn get(cache: &Cache, source: &File, text: &str) -> String {
        let file = cache.get(source, "text", |mut file| file.write_all(text.as_bytes()));
        io::read_to_string(file.unwrap()).unwrap()
    }

    #[test]
    fn a_file_is_made_again_only_once_its_source_has_changed() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path().into(), 100);
        let mut source = tempfile::tempfile().unwrap();
        let failed = cache.get(&source, "text", |_| Err(io::Error::other("no room")));
        assert_eq!(failed.unwrap_err().to_string(), "no room");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);

        assert_eq!(get(&cache, &source, "first"), "first");
        assert_eq!(get(&cache, &source, "second"), "first");
        source.write_all(b"more").unwrap();
        assert_eq!(get(&cache, &source, "third"), "third");
    }

    #[test]
    fn the_folder_stays_within_its_size() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path().into(), 10);
        for source in [(); 5].map(|()| tempfile::tempfile().unwrap()) {
            assert_eq!(get(&cache, &source, "four"), "four");
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }
}
