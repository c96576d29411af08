//! Reads an image's layers into a disk, and checks their digests on the way.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use layers::DiskBuilder;

use crate::cache::{DISK_FILE, DiskKind, ImageInfo};
use crate::digest::Digest;
use crate::oci::{Image, Layer};
use crate::unpack::decompress;

const QCOW2_MAGIC: &[u8; 4] = b"QFI\xfb";

/// Makes the disk in `folder`. With `shown_name`, progress is shown on standard error.
pub fn to_disk(image: &Image, folder: &Path, shown_name: Option<&str>) -> Result<ImageInfo> {
    let sizes = image.layers.iter().map(|layer| layer.blob.size);
    let total = sizes.fold(0, u64::saturating_add);
    let progress = match shown_name {
        Some(name) => show_progress(name, total)?,
        None => ProgressBar::hidden(),
    };
    let (path, extracted_path) = (folder.join(DISK_FILE), folder.join("extracted"));
    let mut builder = DiskBuilder::new(create_read_only(&path)?);
    for (index, (layer, diff_id)) in image.layers.iter().zip(image.config.diff_ids()).enumerate() {
        let place = format!("layer {} of {}", index + 1, image.layers.len());
        // A log gets a line for each layer, in place of the bar.
        if shown_name.is_some() && progress.is_hidden() {
            let size = HumanBytes(layer.blob.size);
            let _ = writeln!(io::stderr(), "husk: {place}, {size}");
        }
        progress.set_message(place.clone());
        let blob = image.store.open(&layer.blob);
        blob.and_then(|blob| add_layer(&mut builder, progress.wrap_read(blob), layer, diff_id))
            .with_context(|| format!("in {place}"))?;
    }

    let process = image.config.process.clone().unwrap_or_default();
    let extracted = create_read_only(&extracted_path)?;
    let kind = if builder.extract_container_disk(&extracted)? {
        fs::rename(extracted_path, &path)?;
        let mut magic = [0; 4];
        extracted.read_at(&mut magic, 0)?;
        match &magic == QCOW2_MAGIC {
            true => DiskKind::Qcow2,
            false => DiskKind::Raw,
        }
    } else {
        fs::remove_file(extracted_path)?;
        if let Some(folder) = &process.working_dir {
            (builder.ensure_folder(folder)).context("cannot make its working folder")?;
        }
        DiskKind::Root {
            disk_bytes: builder.finish()?,
        }
    };
    File::open(path)?.sync_all()?;
    Ok(ImageInfo { kind, process })
}

/// Only the descriptor that this gives can write the file.
fn create_read_only(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .create_new(true)
        .mode(0o444)
        .open(path)
}

fn show_progress(name: &str, total: u64) -> Result<ProgressBar> {
    let _ = writeln!(io::stderr(), "husk: getting {name}");
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
    let bar = ProgressBar::new(total).with_style(style);
    Ok(bar.with_finish(ProgressFinish::AndClear))
}

fn add_layer(
    builder: &mut DiskBuilder,
    blob: impl Read,
    layer: &Layer,
    diff_id: &Digest,
) -> Result<()> {
    let blob = blob.take(layer.blob.size);
    let mut blob: Box<dyn Read> = match layer.has_own_digest {
        true => Box::new(layer.blob.digest.verify(blob)),
        false => Box::new(blob),
    };
    let mut unpack = || -> Result<()> {
        let mut archive = BufReader::new(diff_id.verify(decompress(&mut blob)?));
        builder.add_layer(&mut archive)?;
        io::copy(&mut archive, &mut io::sink())?;
        Ok(())
    };
    let unpacked = unpack();
    // A damaged blob usually fails to unpack before it has ended, so both causes are given.
    match (unpacked, io::copy(&mut blob, &mut io::sink())) {
        (Err(first), Err(last)) if first.root_cause().to_string() != last.to_string() => {
            Err(first.context(last))
        }
        (unpacked, rest) => unpacked.and(rest.map(drop).map_err(Into::into)),
    }
}
