//! Packs a folder, the agent and the kernel's drivers into an initramfs.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use protocol::modules::{PACKED_FOLDER, load_order};
use rustix::fs::{FileType, major, makedev, minor};
use rustix::process::{getegid, geteuid};

/// Outside the user's own names, so a folder that has an `/init` keeps it.
pub const INIT: &str = "/.husk/agent";
/// An initramfs has to fit below the PCI hole, and takes memory twice while it is unpacked.
const MAX_SIZE: u64 = 2 << 30;
/// The guest mounts its own over these.
const LEFT_EMPTY: [&str; 3] = ["dev", "proc", "sys"];
const PAGE: u64 = 4096;

/// Writes the archive, and gives the memory that its files take once they are unpacked.
pub fn pack(folder: &Path, agent: &Path, modules: Option<&Path>, output: &File) -> Result<u64> {
    let mut archive = Archive {
        output: BufWriter::new(output),
        count: 0,
        size: 0,
        linked: HashMap::new(),
    };
    archive.folder(".", 0o755)?;
    if fs::symlink_metadata(folder.join("tmp")).is_err() {
        archive.folder("tmp", 0o1777)?;
    }
    archive.tree(folder, Path::new(""))?;
    archive.folder("dev", 0o755)?;
    // A program needs these before it can mount /dev.
    for (name, mode, device) in [
        ("dev/console", 0o600, makedev(5, 1)),
        ("dev/null", 0o666, makedev(1, 3)),
    ] {
        archive.entry(
            name.as_ref(),
            Header {
                device,
                ..Header::new(FileType::CharacterDevice, mode)
            },
            io::empty(),
        )?;
    }
    archive.copy(agent, INIT.as_ref())?;
    if let Some(modules) = modules {
        let modules_dep = fs::read_to_string(modules.join("modules.dep"))?;
        let files = load_order(&modules_dep);
        for file in &files {
            archive.copy(&modules.join(file), &Path::new(PACKED_FOLDER).join(file))?;
        }
        let is_packed = |line: &&str| {
            line.split_once(':')
                .is_some_and(|(file, _)| files.contains(&file))
        };
        let packed = modules_dep
            .lines()
            .filter(is_packed)
            .collect::<Vec<_>>()
            .join("\n");
        archive.own_file(
            &Path::new(PACKED_FOLDER).join("modules.dep"),
            packed.len() as u64,
            packed.as_bytes(),
        )?;
    }
    archive.entry("TRAILER!!!".as_ref(), Header::default(), io::empty())?;
    archive.output.flush()?;
    Ok(archive.size)
}

#[derive(Default)]
struct Header {
    /// Entries that have the same one are hard links.
    shared_inode: Option<u32>,
    mode: u32,
    uid: u32,
    gid: u32,
    modified: u32,
    size: u64,
    device: u64,
}

impl Header {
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

/// The `newc` form of cpio.
struct Archive<'a> {
    output: BufWriter<&'a File>,
    count: u32,
    size: u64,
    linked: HashMap<(u64, u64), u32>,
}

impl Archive<'_> {
    fn tree(&mut self, source: &Path, name: &Path) -> Result<()> {
        let entries =
            fs::read_dir(source).with_context(|| format!("cannot read {}", source.display()))?;
        for entry in entries {
            let entry = entry?;
            let (source, name) = (entry.path(), name.join(entry.file_name()));
            if LEFT_EMPTY.iter().any(|empty| name == Path::new(empty)) {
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

    /// Tells whether it is a folder.
    fn add(&mut self, source: &Path, name: &Path) -> Result<bool> {
        let metadata = fs::symlink_metadata(source)?;
        let mut header = Header::of(&metadata);
        // With ./ before it, no file can be taken for the archive's end.
        let name = &Path::new(".").join(name);
        if metadata.is_symlink() {
            let target = fs::read_link(source)?;
            let target = target.as_os_str().as_bytes();
            self.entry(
                name,
                Header {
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

    fn folder(&mut self, name: impl AsRef<Path>, permissions: u32) -> Result<()> {
        self.entry(
            name.as_ref(),
            Header::new(FileType::Directory, permissions),
            io::empty(),
        )
    }

    fn copy(&mut self, source: &Path, name: &Path) -> Result<()> {
        let file =
            File::open(source).with_context(|| format!("cannot read {}", source.display()))?;
        self.own_file(name, file.metadata()?.len(), file)
    }

    /// Adds a file of Husk's, and the folders above it.
    fn own_file(&mut self, name: &Path, size: u64, content: impl Read) -> Result<()> {
        let name = name.strip_prefix("/")?;
        let parents: Vec<_> = name.ancestors().skip(1).collect();
        parents
            .iter()
            .rev()
            .skip(1)
            .try_for_each(|parent| self.folder(parent, 0o755))?;
        self.entry(
            name,
            Header {
                size,
                ..Header::new(FileType::RegularFile, 0o755)
            },
            content,
        )
    }

    fn entry(&mut self, name: &Path, header: Header, content: impl Read) -> Result<()> {
        let Header {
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
