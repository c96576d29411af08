//! Packs a folder, the agent and the kernel's drivers into an initramfs.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use protocol::modules::{PACKED_FOLDER, load_order_with};
use rustix::fs::{FileType, major, makedev, minor};
use rustix::process::{getegid, geteuid};

use crate::cache::Cache;
use crate::unpack;

/// Where the agent is in the guest. It is not `/init`, so a folder that has one keeps it.
pub const INIT: &str = "/.husk/agent";
/// An initramfs has to fit below the PCI hole, and takes memory twice while it is unpacked.
const MAX_SIZE: u64 = 2 << 30;
/// These are not packed, since the guest mounts file systems over them.
const MOUNT_POINTS: [&str; 3] = ["dev", "proc", "sys"];
const PAGE: u64 = 4096;

/// The kernel modules to pack.
pub struct Drivers<'a> {
    /// It holds their `modules.dep`.
    pub folder: &'a Path,
    /// Those beyond the ones that every VM gets.
    pub more: &'a [&'a str],
    /// Those of the usual ones whose devices this VM cannot have.
    pub absent: &'a [&'a str],
    pub cache: Option<&'a Cache>,
}

/// Writes the archive, and gives the memory that its files take once they are unpacked.
///
/// With no `folder`, it holds only what the agent needs to reach a root on a disk.
pub fn pack(
    folder: Option<&Path>,
    agent: &Path,
    drivers: Option<Drivers>,
    output: &File,
) -> Result<u64> {
    let mut archive = Archive {
        output: BufWriter::new(output),
        count: 0,
        size: 0,
        linked: HashMap::new(),
    };
    archive.folder(".", 0o755)?;
    if let Some(folder) = folder {
        if fs::symlink_metadata(folder.join("tmp")).is_err() {
            archive.folder("tmp", 0o1777)?;
        }
        archive.tree(folder, Path::new(""))?;
    }
    archive.folder("dev", 0o755)?;
    // A program needs these before it can mount /dev.
    for (name, mode, device) in [
        ("dev/console", 0o600, makedev(5, 1)),
        ("dev/null", 0o666, makedev(1, 3)),
    ] {
        archive.entry(
            name.as_ref(),
            CpioHeader {
                device,
                ..CpioHeader::new(FileType::CharacterDevice, mode)
            },
            io::empty(),
        )?;
    }
    archive.copy(agent, INIT.as_ref())?;
    if let Some(drivers) = drivers {
        archive.add_drivers(&drivers)?;
    }
    archive.entry("TRAILER!!!".as_ref(), CpioHeader::default(), io::empty())?;
    archive.output.flush()?;
    Ok(archive.size)
}

/// The fields of one archive entry's header.
#[derive(Default)]
struct CpioHeader {
    /// Entries that have the same one are hard links.
    shared_inode: Option<u32>,
    mode: u32,
    uid: u32,
    gid: u32,
    modified: u32,
    size: u64,
    device: u64,
}

impl CpioHeader {
    fn new(kind: FileType, permissions: u32) -> Self {
        Self {
            mode: kind.as_raw_mode() | permissions,
            ..Self::default()
        }
    }

    /// A plain user's files become root's, as they do in a rootless container.
    fn of(metadata: &Metadata) -> Self {
        let id = |id, own| if id == own { 0 } else { id };
        Self {
            mode: metadata.mode(),
            uid: id(metadata.uid(), geteuid().as_raw()),
            gid: id(metadata.gid(), getegid().as_raw()),
            modified: metadata.mtime().try_into().unwrap_or(0),
            device: metadata.rdev(),
            ..Self::default()
        }
    }
}

/// A writer of cpio archives in the `newc` format, which is what the kernel unpacks.
struct Archive<'a> {
    output: BufWriter<&'a File>,
    count: u32,
    size: u64,
    linked: HashMap<(u64, u64), u32>,
}

impl Archive<'_> {
    /// Adds everything under the folder `source`, as `name`.
    fn tree(&mut self, source: &Path, name: &Path) -> Result<()> {
        let entries =
            fs::read_dir(source).with_context(|| format!("cannot read {}", source.display()))?;
        for entry in entries {
            let entry = entry?;
            let (source, name) = (entry.path(), name.join(entry.file_name()));
            if MOUNT_POINTS.iter().any(|empty| name == Path::new(empty)) {
                continue;
            }
            let is_folder = self
                .add(&source, &name)
                .with_context(|| format!("cannot pack {}", source.display()))?;
            if is_folder {
                self.tree(&source, &name)?;
            }
        }
        Ok(())
    }

    /// Adds one entry of any type, and tells whether it is a folder.
    fn add(&mut self, source: &Path, name: &Path) -> Result<bool> {
        let metadata = fs::symlink_metadata(source)?;
        let mut header = CpioHeader::of(&metadata);
        // With `./` before it, even a file named `TRAILER!!!` is not taken for the archive's end.
        let name = &Path::new(".").join(name);
        if metadata.is_symlink() {
            let target = fs::read_link(source)?;
            let target = target.as_os_str().as_bytes();
            self.entry(
                name,
                CpioHeader {
                    size: target.len() as u64,
                    ..header
                },
                target,
            )?;
        } else if metadata.is_file() {
            if metadata.nlink() > 1 {
                let inode = self.linked.entry((metadata.dev(), metadata.ino()));
                header.shared_inode = Some(*inode.or_insert(self.count));
            }
            let is_first = header.shared_inode.is_none_or(|inode| inode == self.count);
            header.size = if is_first { metadata.len() } else { 0 };
            self.entry(name, header, File::open(source)?)?;
        } else {
            self.entry(name, header, io::empty())?;
        }
        Ok(metadata.is_dir())
    }

    /// Adds modules, unpacked if the cache allows, and a `modules.dep` that lists just these.
    fn add_drivers(&mut self, drivers: &Drivers) -> Result<()> {
        let packed_folder = Path::new(PACKED_FOLDER);
        let all = fs::read_to_string(drivers.folder.join("modules.dep"))?;
        let mut files = load_order_with(&all, drivers.more);
        let is_absent = |file: &str| {
            drivers
                .absent
                .iter()
                .any(|it| file.contains(&format!("/{it}.ko")))
        };
        files.retain(|file| !is_absent(file));
        let is_packed = |line: &&str| {
            line.split_once(':')
                .is_some_and(|(file, _)| files.contains(&file))
        };
        let mut modules_dep = Vec::from_iter(all.lines().filter(is_packed)).join("\n");
        for file in files {
            let source = drivers.folder.join(file);
            let unpacked = drivers
                .cache
                .and_then(|cache| unpack::module(&source, cache));
            let (Some(content), Some((name, _compression))) = (unpacked, file.rsplit_once('.'))
            else {
                self.copy(&source, &packed_folder.join(file))?;
                continue;
            };
            self.add_husk_file(
                &packed_folder.join(name),
                content.metadata()?.len(),
                content,
            )?;
            modules_dep = modules_dep.replace(file, name);
        }
        let name = packed_folder.join("modules.dep");
        self.add_husk_file(&name, modules_dep.len() as u64, modules_dep.as_bytes())
    }

    fn folder(&mut self, name: impl AsRef<Path>, permissions: u32) -> Result<()> {
        self.entry(
            name.as_ref(),
            CpioHeader::new(FileType::Directory, permissions),
            io::empty(),
        )
    }

    fn copy(&mut self, source: &Path, name: &Path) -> Result<()> {
        let file =
            File::open(source).with_context(|| format!("cannot read {}", source.display()))?;
        self.add_husk_file(name, file.metadata()?.len(), file)
    }

    /// Adds a file of Husk's, and the folders above it.
    fn add_husk_file(&mut self, name: &Path, size: u64, content: impl Read) -> Result<()> {
        let name = name.strip_prefix("/")?;
        let parents: Vec<_> = name.ancestors().skip(1).collect();
        parents
            .iter()
            .rev()
            .skip(1)
            .try_for_each(|parent| self.folder(parent, 0o755))?;
        self.entry(
            name,
            CpioHeader {
                size,
                ..CpioHeader::new(FileType::RegularFile, 0o755)
            },
            content,
        )
    }

    fn entry(&mut self, name: &Path, header: CpioHeader, content: impl Read) -> Result<()> {
        let CpioHeader {
            shared_inode,
            mode,
            uid,
            gid,
            modified,
            size,
            device,
        } = header;
        // An inode and its name take about a quarter of a page.
        self.size += size.next_multiple_of(PAGE) + PAGE / 4;
        ensure!(
            self.size <= MAX_SIZE,
            "--rootfs takes up to 2 GiB; for more, make a disk with `mke2fs -d`"
        );
        let name = name.as_os_str().as_bytes();
        let (inode, links) = shared_inode.map_or((self.count, 1), |inode| (inode, 2));
        self.count += 1;
        let (size_field, name_field) = (size as u32, name.len() as u32 + 1);
        let fields = [
            inode,
            mode,
            uid,
            gid,
            links,
            modified,
            size_field,
            0,
            0,
            major(device),
            minor(device),
            name_field,
            0,
        ];
        let mut head = [
            b"070701",
            fields
                .map(|field| format!("{field:08x}"))
                .concat()
                .as_bytes(),
            name,
        ]
        .concat();
        head.resize((head.len() + 1).next_multiple_of(4), 0);
        self.output.write_all(&head)?;
        let copied = io::copy(&mut content.take(size), &mut self.output)?;
        ensure!(copied == size, "it shrank while it was read");
        Ok(self
            .output
            .write_all(&[0; 3][..(size.next_multiple_of(4) - size) as usize])?)
    }
}
