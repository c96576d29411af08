//! The files that it takes to run the VMM.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::error::{Context, Result, bail};

const PT_INTERP: u32 = 3;

/// The VMM, with its loader and libraries if it is linked dynamically.
pub struct Program {
    /// The name of the VMM's file, which is also that of its jails' folder.
    pub name: OsString,
    /// The VMM itself comes first.
    pub files: Vec<ProgramFile>,
}

/// A file, by its paths on the host and in the VMM's root.
pub struct ProgramFile {
    pub host_path: PathBuf,
    pub jail_path: PathBuf,
    /// What the VMM's user must be allowed to do with it, as a mode for "others".
    access: u32,
}

impl ProgramFile {
    pub fn is_usable_by_all(&self) -> io::Result<bool> {
        // Whichever class the user falls in must have the access.
        let wanted = self.access * 0o111;
        Ok(fs::metadata(&self.host_path)?.mode() & wanted == wanted)
    }
}

impl Program {
    /// The VMM alone, as it is run outside a jail.
    pub fn locate(path: &Path) -> Result<Self> {
        let host_path =
            fs::canonicalize(path).context(format_args!("find the VMM {}", path.display()))?;
        if !host_path.is_file() {
            bail!("cannot run the VMM {}: it is not a file", path.display());
        }
        // Firecracker's jailer goes by the name of a link's target. But one who has made `firecracker`
        // a link to Husk expects the jails where they have always been.
        let named = if host_path.ends_with("husk-vmm") {
            path
        } else {
            &host_path
        };
        let name = OsString::from(named.file_name().unwrap_or_default());
        Ok(Self {
            files: vec![ProgramFile {
                jail_path: Path::new("/").join(&name),
                host_path,
                access: 0o5,
            }],
            name,
        })
    }

    /// Adds what the dynamic loader will look for.
    pub fn with_libraries(mut self) -> Result<Self> {
        let vmm = self.files[0].host_path.clone();
        let Some(loader) = loader(&vmm).context(format_args!("read the VMM {}", vmm.display()))?
        else {
            return Ok(self);
        };
        let action = format!("list the libraries of {}", vmm.display());
        let output = Command::new(&loader)
            .arg("--list")
            .arg(&vmm)
            .env_clear()
            .output()
            .context(&action)?;
        if !output.status.success() {
            bail!(
                "cannot {action}: {}",
                String::from_utf8_lossy(&output.stderr).trim()
            );
        }
        let listing = String::from_utf8_lossy(&output.stdout);
        let libraries = listing.lines().filter_map(|line| {
            let (name, rest) = line.trim().split_once(" => ")?;
            Some((name, Path::new(rest.rsplit_once(" (")?.0)))
        });
        let libraries: Vec<_> = libraries
            .filter(|(name, _)| !name.starts_with('/'))
            .collect();
        // Without its cache the loader searches only its built-in folders, and the C library's is one.
        let home = libraries
            .iter()
            .find(|(name, _)| name.starts_with("libc.so"))
            .and_then(|(_, path)| path.parent());
        for (name, path) in &libraries {
            let jail_path = home.map_or(path.into(), |home| home.join(name));
            if jail_path != loader {
                self.files.push(ProgramFile {
                    host_path: path.into(),
                    jail_path,
                    access: 0o4,
                });
            }
        }
        self.files.push(ProgramFile {
            host_path: loader.clone(),
            jail_path: loader,
            access: 0o5,
        });
        Ok(self)
    }
}

/// The dynamic loader that a 64-bit ELF program names, if any.
fn loader(program: &Path) -> io::Result<Option<PathBuf>> {
    let file = File::open(program)?;
    let read = |offset, len| {
        let mut bytes = vec![0; len];
        file.read_exact_at(&mut bytes, offset).map(|()| bytes)
    };
    let number = |bytes: &[u8]| {
        bytes
            .iter()
            .rev()
            .fold(0, |number, &byte| number << 8 | u64::from(byte))
    };
    let header = read(0, 64)
        .ok()
        .filter(|header| header.starts_with(b"\x7fELF\x02\x01"));
    let header = header.ok_or_else(|| io::Error::other("it is not a 64-bit ELF program"))?;
    let segments = read(
        number(&header[32..40]),
        number(&header[56..58]) as usize * 56,
    )?;
    let Some(segment) = segments
        .chunks(56)
        .find(|segment| segment.starts_with(&PT_INTERP.to_le_bytes()))
    else {
        return Ok(None);
    };
    let path = read(
        number(&segment[8..16]),
        number(&segment[32..40]).min(4096) as usize,
    )?;
    Ok(path
        .split(|&byte| byte == 0)
        .next()
        .map(|path| OsStr::from_bytes(path).into()))
}
