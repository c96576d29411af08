//! The image's files, as they are after the layers so far.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

/// The index of an [`Inode`] in its [`Tree`].
pub type InodeId = usize;

pub const ROOT: InodeId = 0;
const MAX_NAME_LEN: usize = 255;
const MAX_PATH_LEN: usize = 4095;
/// As in Linux.
const MAX_SYMLINK_HOPS: usize = 40;
/// A small layer can unpack to endless entries. This is room for a few million real ones.
const MAX_MEMORY: usize = 1 << 30;
const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";

/// What every kind of file has.
#[derive(Default)]
pub struct Metadata {
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    /// In seconds since 1970.
    pub modified: i64,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// Where a file's bytes are on the disk. They are in one piece.
#[derive(Clone, Copy)]
pub struct Span {
    pub first_block: u32,
    pub size: u64,
}

/// What differs between the kinds of file.
pub enum Contents {
    File(Span),
    Folder(BTreeMap<Vec<u8>, Child>),
    Symlink(Vec<u8>),
    Device {
        is_block: bool,
        major: u32,
        minor: u32,
    },
    Fifo,
}

impl Contents {
    pub fn folder() -> Self {
        Self::Folder(BTreeMap::new())
    }
}

/// What a name in a folder stands for.
#[derive(Clone, Copy)]
pub struct Child {
    pub inode: InodeId,
    /// The last layer that had this name, or one below it. A whiteout hides only earlier layers.
    layer: usize,
}

/// A file of any kind. Hard links share one.
pub struct Inode {
    pub metadata: Metadata,
    pub contents: Contents,
}

impl Inode {
    /// For a folder that a layer uses without listing it.
    fn implied_folder() -> Self {
        Self {
            metadata: Metadata {
                permissions: 0o755,
                ..Metadata::default()
            },
            contents: Contents::folder(),
        }
    }

    pub fn children(&self) -> Option<&BTreeMap<Vec<u8>, Child>> {
        match &self.contents {
            Contents::Folder(children) => Some(children),
            _ => None,
        }
    }
}

/// A file system in memory. An inode that loses its last name stays, out of reach.
pub struct Tree {
    pub inodes: Vec<Inode>,
    layer: usize,
    /// An estimate of the bytes in use.
    memory: usize,
}

impl Tree {
    pub fn new() -> Self {
        Self {
            inodes: vec![Inode::implied_folder()],
            layer: 0,
            memory: 0,
        }
    }

    pub fn begin_layer(&mut self) {
        self.layer += 1;
    }

    /// Puts `inode` at `path`. A folder over a folder keeps the contents; anything else replaces.
    pub fn insert(&mut self, path: &[u8], inode: Inode) -> Result<()> {
        let is_folder = inode.children().is_some();
        let xattrs = inode.metadata.xattrs.iter();
        self.charge(
            xattrs
                .map(|(key, value)| 64 + key.len() + value.len())
                .sum(),
        )?;
        if let Contents::Symlink(target) = &inode.contents {
            let is_valid = (1..=MAX_PATH_LEN).contains(&target.len()) && !target.contains(&0);
            ensure!(is_valid, "the link's target is not a path");
            self.charge(target.len())?;
        }
        let names = components(path)?;
        let Some((name, above)) = names.split_last() else {
            // Docker ignores its mode and owner, which are often those of a builder's private folder.
            ensure!(is_folder, "the root must be a folder");
            return Ok(());
        };
        let parent = self.make_folders(above)?;
        let id = match self.child(parent, name) {
            Some(old) if is_folder && self.inodes[old].children().is_some() => {
                self.inodes[old].metadata = inode.metadata;
                old
            }
            _ => self.allocate(inode)?,
        };
        self.set_child(parent, name, id)
    }

    /// Makes `path` another name of `target`.
    pub fn link(&mut self, path: &[u8], target: &[u8]) -> Result<()> {
        let found = self.find(target)?;
        let found = found.filter(|&id| self.inodes[id].children().is_none());
        let id = found.with_context(|| {
            let target = String::from_utf8_lossy(target);
            format!("it is a hard link to {target:?}, which is missing or is a folder")
        })?;
        let names = components(path)?;
        let (name, above) = names.split_last().context("the root must be a folder")?;
        let parent = self.make_folders(above)?;
        self.set_child(parent, name, id)
    }

    /// If `path` is a whiteout, removes what it hides. Tells whether it was one.
    pub fn apply_whiteout(&mut self, path: &[u8]) -> Result<bool> {
        let names = components(path)?;
        let Some((&name, above)) = names.split_last() else {
            return Ok(false);
        };
        let Some(hidden) = name.strip_prefix(WHITEOUT_PREFIX) else {
            return Ok(false);
        };
        if self.has_replaced(above) {
            return Ok(true);
        }
        let (parent, layer) = (self.make_folders(above)?, self.layer);
        let mut folders = Vec::new();
        match self.children_mut(parent) {
            _ if name == OPAQUE_MARKER => folders.push(parent),
            Some(children) => match children.get(hidden) {
                Some(child) if child.layer == layer => folders.push(child.inode),
                _ => drop(children.remove(hidden)),
            },
            None => {}
        }
        // The marker may come after what its own layer puts in the folder, which stays.
        while let Some(folder) = folders.pop() {
            if let Some(children) = self.children_mut(folder) {
                children.retain(|_, child| child.layer == layer);
                folders.extend(children.values().map(|child| child.inode));
            }
        }
        Ok(true)
    }

    /// Whether this layer has put a link or a file in place of one of these folders. Some builders
    /// still list whiteouts for what the folder held.
    fn has_replaced(&self, folders: &[&[u8]]) -> bool {
        let mut folder = ROOT;
        for name in folders {
            let Some(child) = self.inodes[folder]
                .children()
                .and_then(|all| all.get(*name))
            else {
                return false;
            };
            if self.inodes[child.inode].children().is_none() {
                return child.layer == self.layer;
            }
            folder = child.inode;
        }
        false
    }

    pub fn ensure_folder(&mut self, path: &[u8]) -> Result<()> {
        self.make_folders(&components(path)?).map(drop)
    }

    /// The one file in `/disk`, if the image has no programs and so can only be a containerDisk.
    pub fn container_disk(&self) -> Option<Span> {
        let files = self.inodes[self.child(ROOT, b"disk")?].children()?;
        let [disk] = Vec::from_iter(files.values().map(|child| child.inode))[..] else {
            return None;
        };
        let is_program = |(id, inode): (InodeId, &Inode)| {
            let is_file = matches!(inode.contents, Contents::File(_));
            id != disk && is_file && inode.metadata.permissions & 0o111 != 0
        };
        match self.inodes[disk].contents {
            Contents::File(span) if !self.inodes.iter().enumerate().any(is_program) => Some(span),
            _ => None,
        }
    }

    fn find(&mut self, path: &[u8]) -> Result<Option<InodeId>> {
        let names = components(path)?;
        let Some((name, above)) = names.split_last() else {
            return Ok(Some(ROOT));
        };
        let parent = self.walk(above, false)?;
        Ok(parent.and_then(|parent| self.child(parent, name)))
    }

    fn make_folders(&mut self, names: &[&[u8]]) -> Result<InodeId> {
        self.walk(names, true)?.context("its folder is missing")
    }

    /// Follows `names` to a folder, and links as the guest would: none leads above the root.
    fn walk(&mut self, names: &[&[u8]], creates: bool) -> Result<Option<InodeId>> {
        let mut pending: Vec<Vec<u8>> = names.iter().rev().map(|name| name.to_vec()).collect();
        let (mut trail, mut hops) = (Vec::new(), 0);
        while let Some(name) = pending.pop() {
            let folder = trail.last().copied().unwrap_or(ROOT);
            let id = match (&name[..], self.child(folder, &name)) {
                (b"" | b".", _) => continue,
                (b"..", _) => {
                    trail.pop();
                    continue;
                }
                (_, Some(id)) => id,
                (_, None) if creates => self.allocate(Inode::implied_folder())?,
                (_, None) => return Ok(None),
            };
            match &self.inodes[id].contents {
                Contents::Folder(_) if creates => self.set_child(folder, &name, id)?,
                Contents::Folder(_) => {}
                Contents::Symlink(target) => {
                    hops += 1;
                    ensure!(hops <= MAX_SYMLINK_HOPS, "its path has a loop of links");
                    if target.starts_with(b"/") {
                        trail.clear();
                    }
                    pending.extend(target.rsplit(|&byte| byte == b'/').map(Vec::from));
                    continue;
                }
                _ => bail!("{:?} is not a folder", String::from_utf8_lossy(&name)),
            }
            trail.push(id);
        }
        Ok(Some(trail.pop().unwrap_or(ROOT)))
    }

    fn child(&self, folder: InodeId, name: &[u8]) -> Option<InodeId> {
        Some(self.inodes[folder].children()?.get(name)?.inode)
    }

    fn children_mut(&mut self, folder: InodeId) -> Option<&mut BTreeMap<Vec<u8>, Child>> {
        match &mut self.inodes[folder].contents {
            Contents::Folder(children) => Some(children),
            _ => None,
        }
    }

    fn set_child(&mut self, folder: InodeId, name: &[u8], inode: InodeId) -> Result<()> {
        ensure!(name.len() <= MAX_NAME_LEN, "a name is over 255 bytes long");
        let layer = self.layer;
        let children = self.children_mut(folder).context("it is not in a folder")?;
        match children.insert(name.into(), Child { inode, layer }) {
            None => self.charge(2 * size_of::<(Vec<u8>, Child)>() + name.len()),
            Some(_) => Ok(()),
        }
    }

    fn allocate(&mut self, inode: Inode) -> Result<InodeId> {
        // The first name in a folder costs a whole node of its B-tree.
        self.charge(size_of::<Inode>() + inode.children().map_or(0, |_| 512))?;
        self.inodes.push(inode);
        Ok(self.inodes.len() - 1)
    }

    fn charge(&mut self, bytes: usize) -> Result<()> {
        self.memory += bytes;
        ensure!(
            self.memory <= MAX_MEMORY,
            "the image has too many files: their names and attributes take over 1 GiB"
        );
        Ok(())
    }
}

/// The names in a path. As in containerd, `..` is resolved in the text, and stops at the root.
fn components(path: &[u8]) -> Result<Vec<&[u8]>> {
    ensure!(path.len() <= MAX_PATH_LEN, "its path is too long");
    ensure!(!path.contains(&0), "its path has a NUL in it");
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    Ok(names)
}
