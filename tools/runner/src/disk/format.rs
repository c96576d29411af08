//! Decides what format an image has.
//!
//! A guest can put any header on a raw disk, so the contents decide only for an image that no
//! guest has been able to write. An image that is written as raw gets an extended attribute that
//! says so, and stays raw when it is later used as a base.

use std::fs::File;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use anyhow::{Result, bail};
use rustix::fs::{OFlags, XattrFlags, fgetxattr, fremovexattr, fsetxattr};
use spec::DiskFormat;

use super::Image;
use crate::passed_fds;

/// Marks an image that a guest has written as a raw disk.
const RAW_XATTR: &str = "user.husk.raw";

/// The magic bytes of formats that users often try, what each is, and what to do about it.
const UNSUPPORTED_FORMATS: [(&[u8], &str, &str); 6] = [
    (b"\xfd7zXZ\0", "packed with xz", "unpack it"),
    (b"\x1f\x8b\x08", "packed with gzip", "unpack it"),
    (b"\x28\xb5\x2f\xfd", "packed with zstd", "unpack it"),
    (b"KDMV", "a VMDK image", "use `qemu-img convert`"),
    (b"vhdxfile", "a VHDX image", "use `qemu-img convert`"),
    (b"<<< ", "a VDI image", "use `qemu-img convert`"),
];

/// The format of `image`: as the user gave it, or else inferred. An image that will be written has
/// the result recorded in its extended attribute.
pub fn resolve(image: &Image, file: &File, is_written: bool) -> Result<DiskFormat> {
    let format = image
        .format
        .map_or_else(|| infer(image, file, is_written), Ok)?;
    // Block devices, and some file systems, take no attributes.
    let _ = match format {
        _ if !is_written => Ok(()),
        DiskFormat::Raw => fsetxattr(file, RAW_XATTR, b"1", XattrFlags::empty()),
        DiskFormat::Qcow2 => fremovexattr(file, RAW_XATTR),
    };
    Ok(format)
}

/// The format that the file's extension stands for, if it stands for only one.
pub fn by_extension(image: &Image) -> Option<DiskFormat> {
    match image
        .path
        .extension()?
        .to_str()?
        .to_ascii_lowercase()
        .as_str()
    {
        "qcow2" | "qcow" => Some(DiskFormat::Qcow2),
        "raw" | "iso" | "ext4" => Some(DiskFormat::Raw),
        // Distributions use .img for both.
        _ => None,
    }
}

/// Tells the format from the first bytes. That is safe only if no guest can have written the image.
pub fn by_contents(path: &Path) -> Result<DiskFormat> {
    let is_qcow2 = first_bytes(&passed_fds::open(path, OFlags::RDONLY)?).starts_with(qcow2::MAGIC);
    Ok(if is_qcow2 {
        DiskFormat::Qcow2
    } else {
        DiskFormat::Raw
    })
}

fn first_bytes(file: &File) -> [u8; 8] {
    let mut bytes = [0; 8];
    // For a file shorter than this, the rest stays zero.
    let _ = file.read_exact_at(&mut bytes, 0);
    bytes
}

fn infer(image: &Image, file: &File, is_written: bool) -> Result<DiskFormat> {
    let name = image.path.display();
    let start = first_bytes(file);
    let looks_like_qcow2 = start.starts_with(qcow2::MAGIC);
    let is_marked = fgetxattr(file, RAW_XATTR, &mut [0; 8]).is_ok();
    let is_device = file.metadata()?.file_type().is_block_device();
    match by_extension(image) {
        Some(DiskFormat::Qcow2) if is_marked => {
            bail!(
                "{name} was written as a raw disk, whatever its name says; give format=raw or format=qcow2"
            )
        }
        Some(format) => Ok(format),
        None if is_marked || is_device => {
            if looks_like_qcow2 {
                log::info!(
                    "{name} starts as qcow2 does, but a guest may have written that; it is used as raw"
                );
            }
            Ok(DiskFormat::Raw)
        }
        // Neither guess is safe. As qcow2 its header may be a guest's forgery, and as raw the guest
        // might format it and destroy a real image.
        None if looks_like_qcow2 && is_written => {
            bail!(
                "{name} looks like qcow2, but a disk that is written is never guessed; give format=qcow2 or format=raw"
            )
        }
        None if looks_like_qcow2 => Ok(DiskFormat::Qcow2),
        None => match UNSUPPORTED_FORMATS
            .iter()
            .find(|(magic, ..)| start.starts_with(magic))
        {
            Some((_, kind, remedy)) => bail!("{name} is {kind}; {remedy}, or give format=raw"),
            None => Ok(DiskFormat::Raw),
        },
    }
}
