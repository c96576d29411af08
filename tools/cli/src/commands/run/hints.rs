//! Recognises what was given in the wrong place, and names the right one.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail};
use clap::error::{ContextKind, ContextValue, ErrorKind};

/// Adds a tip to the refusal of a `husk run` that was typed as a `docker run` would be.
pub fn add_hint(mut error: clap::Error, words: &[OsString]) -> clap::Error {
    let mut own = words.iter().take_while(|word| *word != "--");
    let culprit = error.get(ContextKind::InvalidArg).map(ToString::to_string);
    let tip = match (error.kind(), culprit) {
        _ if words.get(1).is_none_or(|word| word != "run") => return error,
        (ErrorKind::InvalidValue, Some(flag))
            if flag.starts_with("--disk") && own.any(|word| word == "-d") =>
        {
            "-d is short for --disk; to run in the background, give --detach"
        }
        (ErrorKind::UnknownArgument, Some(word)) if !word.starts_with('-') => {
            "a command goes after --, as in `husk run --image debian:12 -- make test`"
        }
        _ => return error,
    };
    let tips = ContextValue::StyledStrs(vec![tip.into()]);
    error.insert(ContextKind::Suggested, tips);
    error
}

/// Fails if `path`, which was given as a manifest, is plainly something else.
pub fn check_manifest(path: &Path) -> Result<()> {
    let name = path.display();
    let is_named_as_manifest = (path.extension())
        .is_some_and(|it| ["yaml", "yml", "json"].iter().any(|known| it == *known));
    let text = path.to_string_lossy();
    match Kind::of(path) {
        Kind::Folder if path.join("snapshot.json").exists() => {
            bail!("{name} is a snapshot; run it with --from-snapshot {name}")
        }
        Kind::Folder if path.join("oci-layout").exists() => {
            bail!("{name} is an OCI layout; run it with --image oci:{name}")
        }
        Kind::Folder => bail!("{name} is a folder; make it the guest's root with --rootfs {name}"),
        Kind::Archive => bail!("{}", archive_hint(path)),
        Kind::Kernel => bail!("{name} is a kernel; boot it with --kernel {name}"),
        Kind::Disc => bail!("{name} is a CD-ROM image; boot it with --cdrom {name}"),
        Kind::Disk => bail!("{name} is a disk image; boot it with --disk {name}"),
        Kind::Missing if !is_named_as_manifest && !text.starts_with(['.', '/', '-']) => {
            bail!("there is no manifest {name}; to run an OCI image, give --image {name}")
        }
        Kind::Missing | Kind::Other => Ok(()),
    }
}

/// Fails if `path`, the value of `--rootfs`, is not a folder.
pub fn check_rootfs(path: &Path) -> Result<()> {
    let name = path.display();
    match Kind::of(path) {
        Kind::Archive => bail!("--rootfs takes a folder, and {}", archive_hint(path)),
        Kind::Disk | Kind::Disc => {
            bail!("--rootfs takes a folder, and {name} is a disk image; give it to --disk")
        }
        Kind::Missing if path.to_string_lossy().contains(':') => {
            bail!("there is no folder {name}; to run an OCI image, give --image {name}")
        }
        _ => Ok(()),
    }
}

fn archive_hint(path: &Path) -> String {
    let name = path.display();
    format!(
        "{name} is an archive; run what `docker save` wrote with --image docker-archive:{name}, \
         and an OCI image with --image oci-archive:{name}, or unpack a root for --rootfs"
    )
}

/// What a path looks like.
enum Kind {
    Missing,
    Folder,
    Archive,
    Kernel,
    Disc,
    Disk,
    Other,
}

impl Kind {
    fn of(path: &Path) -> Self {
        /// Enough to reach the first volume descriptor of ISO 9660.
        const SAMPLE_LEN: u64 = 0x8006;
        let mut start = Vec::new();
        match path.try_exists() {
            Ok(false) => return Self::Missing,
            _ if path.is_dir() => return Self::Folder,
            // Reading from a pipe would take the manifest away.
            _ if !path.is_file() => return Self::Other,
            _ => drop(File::open(path).and_then(|it| it.take(SAMPLE_LEN).read_to_end(&mut start))),
        }
        let has = |at: usize, magic: &[u8]| start.get(at..).is_some_and(|it| it.starts_with(magic));
        let is_raw = (path.extension()).is_some_and(|it| it == "raw" || it == "img");
        if has(257, b"ustar") || has(0, b"\x1f\x8b") || has(0, b"\x28\xb5\x2f\xfd") {
            Self::Archive
        } else if has(0x202, b"HdrS") || has(0, b"\x7fELF") {
            Self::Kernel
        } else if has(0x8001, b"CD001") {
            Self::Disc
        } else if is_raw || has(0, b"QFI\xfb") || has(510, b"\x55\xaa") || has(1080, b"\x53\xef") {
            Self::Disk
        } else {
            Self::Other
        }
    }
}
