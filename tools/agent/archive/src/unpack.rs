//! Writes the entries of an archive into a folder.

use std::cell::Cell;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use tar::{Archive, Entry, EntryType};

use crate::file::{PendingFile, at, copy};

/// The most that the headers of one entry may take. They are held in memory.
const MAX_HEADERS_LEN: u64 = 1 << 20;

/// What a copy keeps of a file, beside its contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attributes {
    pub mode: u32,
    /// Seconds since 1970, if they are known.
    pub modified: Option<u64>,
}

impl Attributes {
    fn time(self) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(self.modified?))
    }
}

/// Makes files, folders and links at or below one path, from an archive or one by one.
pub struct Unpacker {
    root: PathBuf,
    /// What the entries call `root`.
    root_name: PathBuf,
    follows_links: bool,
    /// These get their attributes last: filling a folder changes its time, and may need more
    /// permissions than it is to have.
    new_folders: Vec<(PathBuf, Attributes)>,
    left_out: Vec<PathBuf>,
}

impl Unpacker {
    /// For the guest, which trusts the host. Links in `folder` are followed, as `cp` follows them.
    pub fn trusting(folder: &Path) -> Self {
        Self {
            follows_links: true,
            ..Self::confined(folder, "".as_ref())
        }
    }

    /// For the host, which does not trust the guest. The entry `root_name` becomes `root`, and no
    /// name or link can lead anywhere else.
    pub fn confined(root: &Path, root_name: &Path) -> Self {
        Self {
            root: root.into(),
            root_name: without_dots(root_name).collect(),
            follows_links: false,
            new_folders: Vec::new(),
            left_out: Vec::new(),
        }
    }

    /// Unpacks every entry, and reads `input` to its end, where a broken transfer shows.
    pub fn unpack(&mut self, mut input: impl Read) -> io::Result<()> {
        let budget = Cell::new(MAX_HEADERS_LEN);
        let mut archive = Archive::new(Budgeted {
            inner: &mut input,
            budget: &budget,
        });
        for entry in archive.entries()? {
            budget.set(u64::MAX);
            self.unpack_entry(entry?)?;
            budget.set(MAX_HEADERS_LEN);
        }
        io::copy(&mut input, &mut io::sink()).map(drop)
    }

    fn unpack_entry(&mut self, mut entry: Entry<impl Read>) -> io::Result<()> {
        let name = entry.path()?.into_owned();
        let header = entry.header();
        let attributes = Attributes {
            mode: header.mode()?,
            modified: header.mtime().ok(),
        };
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        match header.entry_type() {
            EntryType::Directory => self.add_folder(&name, attributes),
            EntryType::Symlink => self.add_symlink(&name, &target),
            EntryType::Link => self.add_hard_link(&name, &target),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let len = entry.size();
                self.write_file(&name, attributes, &mut entry, Some(len))
            }
            _ => {
                self.left_out.push(name);
                Ok(())
            }
        }
    }

    /// Makes a folder. One that exists keeps its own attributes.
    pub fn add_folder(&mut self, name: &Path, attributes: Attributes) -> io::Result<()> {
        let path = self.resolve(name)?;
        if path.is_dir() {
            return Ok(());
        }
        if self.follows_links
            && let Some(parent) = path.parent()
        {
            fs::create_dir_all(parent).map_err(at(parent))?;
        }
        DirBuilder::new()
            .mode(0o700)
            .create(&path)
            .map_err(at(&path))?;
        self.new_folders.push((path, attributes));
        Ok(())
    }

    /// Writes a file, which takes its place only when all of `contents` has been read.
    pub fn add_file(
        &self,
        name: &Path,
        attributes: Attributes,
        contents: impl Read,
    ) -> io::Result<()> {
        self.write_file(name, attributes, contents, None)
    }

    fn write_file(
        &self,
        name: &Path,
        attributes: Attributes,
        contents: impl Read,
        len: Option<u64>,
    ) -> io::Result<()> {
        let path = self.resolve(name)?;
        let mode = attributes.mode & 0o777;
        let write = || {
            // The user chose the root, so a link there is the user's own.
            let mut file = if self.follows_links || path == self.root {
                PendingFile::following_links(&path, mode)?
            } else {
                PendingFile::replacing_links(&path, mode)?
            };
            let copied = copy(contents, &mut file)?;
            if len.is_some_and(|len| len != copied) {
                return Err(io::Error::new(
                    ErrorKind::UnexpectedEof,
                    "the archive is cut short",
                ));
            }
            if let Some(time) = attributes.time() {
                file.set_modified(time);
            }
            file.commit()
        };
        write().map_err(at(&path))
    }

    /// Makes a symbolic link, in place of any file or link of that name.
    pub fn add_symlink(&self, name: &Path, target: &Path) -> io::Result<()> {
        let path = self.vacate(name)?;
        symlink(target, &path).map_err(at(&path))
    }

    fn add_hard_link(&self, name: &Path, original: &Path) -> io::Result<()> {
        let original = self.resolve(original)?;
        let path = self.vacate(name)?;
        fs::hard_link(original, &path).map_err(at(&path))
    }

    /// Gives the new folders their attributes. Returns the names of the entries that were left out.
    pub fn finish(self) -> io::Result<Vec<PathBuf>> {
        for (path, attributes) in self.new_folders.iter().rev() {
            let folder = File::open(path).map_err(at(path))?;
            // FAT has no modes. If these calls fail, the folder stays private.
            if let Some(time) = attributes.time() {
                let _ = folder.set_modified(time);
            }
            let _ = folder.set_permissions(Permissions::from_mode(attributes.mode & 0o1777));
        }
        Ok(self.left_out)
    }

    /// The path for a link, with any file or link that was there removed.
    fn vacate(&self, name: &Path) -> io::Result<PathBuf> {
        let path = self.resolve(name)?;
        // Later entries would be written through a link at the root.
        if path == self.root {
            return Err(self.escape(name));
        }
        // If this fails, making the link fails too, and says why.
        let _ = fs::remove_file(&path);
        Ok(path)
    }

    /// Where the entry `name` goes.
    fn resolve(&self, name: &Path) -> io::Result<PathBuf> {
        let plain: PathBuf = without_dots(name).collect();
        let relative = plain
            .strip_prefix(&self.root_name)
            .map_err(|_| self.escape(name))?;
        let mut path = self.root.clone();
        for (depth, part) in relative.components().enumerate() {
            let crosses_link = !self.follows_links && depth > 0 && path.is_symlink();
            if crosses_link || !matches!(part, Component::Normal(_)) {
                return Err(self.escape(name));
            }
            path.push(part);
        }
        Ok(path)
    }

    fn escape(&self, name: &Path) -> io::Error {
        let message = format!("the entry {name:?} would lead out of {:?}", self.root);
        io::Error::new(ErrorKind::InvalidData, message)
    }
}

fn without_dots(path: &Path) -> impl Iterator<Item = Component<'_>> {
    path.components().filter(|part| *part != Component::CurDir)
}

/// A reader that fails once it has passed on `budget` bytes.
struct Budgeted<'a, R> {
    inner: R,
    budget: &'a Cell<u64>,
}

impl<R: Read> Read for Budgeted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let left = self.budget.get().checked_sub(count as u64);
        let too_long = || io::Error::new(ErrorKind::InvalidData, "an entry's headers are too long");
        self.budget.set(left.ok_or_else(too_long)?);
        Ok(count)
    }
}
