//! Opens, makes and grows a disk's files, and describes the result to the VMM.

use std::fs::{self, File, Permissions};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{FlockOperation, OFlags, fcntl_lock};
use rustix::io::Errno;
use spec::{BackingImage, CacheType, DiskFormat, Drive};

use super::{Access, Disk, Image, Source, format, qcow2};
use crate::run::loans::{self, Loans};
use crate::run::seed::{self, Identity};

const SECTOR: u64 = 512;

/// An image, opened.
struct Layer {
    name: String,
    file: File,
    format: DiskFormat,
    data_file: Option<String>,
}

impl Disk {
    pub fn prepare(&self, id: String, identity: &Identity, loans: &mut Loans) -> Result<Drive> {
        let size = self.size.map(|size| size.next_multiple_of(SECTOR));
        let raw =
            |name: &str, file| vec![Layer::new(format!("{name} {id}"), file, DiskFormat::Raw)];
        let layers = match &self.source {
            Source::Seed(cloud_init) => raw("cloud-init seed", cloud_init.disk(identity)?),
            Source::Files { label, files } => raw(label, seed::disk(label, files)?),
            Source::Empty => {
                let file = loans.scratch_file()?;
                file.set_len(size.unwrap_or(0))
                    .context("cannot make an empty disk of that size")?;
                raw("empty", file)
            }
            Source::Images(images) => self.stack(images, size, loans)?,
        };
        let mut lent = layers.into_iter().map(
            |Layer {
                 name,
                 file,
                 format,
                 data_file,
             }| BackingImage {
                path: loans.add(name, file),
                format,
                data_file,
            },
        );
        let top = lent.next().context("the disk has no image")?;
        Ok(Drive {
            drive_id: id,
            path_on_host: Some(top.path),
            format: top.format,
            data_file: top.data_file,
            backing: lent.collect(),
            is_read_only: Some(self.access == Access::ReadOnly),
            cache_type: CacheType::Writeback,
            direct: self.direct,
            num_queues: self.queues,
            boot_order: self.boot_order,
            serial: self.serial.clone(),
            on_error: self.on_error,
            ..Drive::default()
        })
    }

    /// The layers from the top down.
    fn stack(&self, images: &[Image], size: Option<u64>, loans: &mut Loans) -> Result<Vec<Layer>> {
        let top = images.first().context("the disk has no image")?;
        if let (Access::Create, Some(size), false) = (&self.access, size, top.path.exists()) {
            ensure!(
                images.len() == 1,
                "create makes an image without backing; use overlay= for that"
            );
            create(&top.path, |file| {
                match top.format.or(format::by_extension(top)) {
                    Some(DiskFormat::Qcow2) => qcow2::create(file, size, None),
                    _ => Ok(file.set_len(size)?),
                }
            })?;
        }
        let is_in_place = matches!(self.access, Access::Write | Access::Create);
        let open = |(depth, image)| Layer::open(image, is_in_place && depth == 0, loans);
        let mut layers = images
            .iter()
            .enumerate()
            .map(open)
            .collect::<Result<Vec<_>>>()?;
        refuse_unnamed_backing(&layers)?;
        let base = &layers[0];
        let overlay = match &self.access {
            Access::ReadOnly => None,
            Access::Write | Access::Create => {
                size.map(|size| base.grow(size)).transpose().map(|_| None)?
            }
            Access::ThrowAway => {
                let file = loans.scratch_file()?;
                base.cover(&top.path, &file, size)?;
                Some(Layer::new(
                    format!("overlay of {}", base.name),
                    file,
                    DiskFormat::Qcow2,
                ))
            }
            Access::Overlay(path) => Some(kept_overlay(path, base, &top.path, size)?),
        };
        layers.splice(..0, overlay);
        Ok(layers)
    }
}

/// The VMM refuses this too. Here the message can name the option that mends it.
fn refuse_unnamed_backing(layers: &[Layer]) -> Result<()> {
    if let Some(last) = layers
        .last()
        .filter(|last| last.format == DiskFormat::Qcow2)
        && let Some(backing) = last.header()?.backing_name(&last.file)
    {
        bail!(
            "{} names the backing file {backing:?}; if the guest may read that, add backing=FILE",
            last.name
        );
    }
    Ok(())
}

fn kept_overlay(path: &Path, base: &Layer, base_path: &Path, size: Option<u64>) -> Result<Layer> {
    if !path.exists() {
        create(path, |file| base.cover(base_path, file, size))?;
    }
    let file = loans::open(path, OFlags::RDWR)?;
    let overlay = Layer::new(path.to_string_lossy().into(), file, DiskFormat::Qcow2);
    let recorded = overlay.header()?.backing_name(&overlay.file);
    let recorded = recorded
        .with_context(|| format!("{} is not an overlay: it has no backing file", overlay.name))?;
    // Over another image the guest would see a corrupt disk. A base that is gone may have moved.
    let inode = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    if let Ok(found) = fs::metadata(path.with_file_name("").join(&recorded)) {
        let is_same = inode(found) == inode(base.file.metadata()?);
        ensure!(
            is_same,
            "{} is an overlay of {recorded:?}, not of {}",
            overlay.name,
            base.name
        );
    }
    size.map(|size| overlay.grow(size)).transpose()?;
    Ok(overlay)
}

/// The file appears complete, or not at all, and never replaces another.
fn create(path: &Path, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let attempt = || -> Result<()> {
        let folder = Path::new(".").join(path.with_file_name(""));
        let mut builder = tempfile::Builder::new();
        let file = builder
            .prefix(".husk-")
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(&folder)?;
        fill(file.as_file())?;
        file.as_file().sync_all()?;
        file.persist_noclobber(path)?;
        Ok(File::open(folder)?.sync_all()?)
    };
    attempt().with_context(|| format!("cannot make {}", path.display()))
}

impl Layer {
    fn new(name: String, file: File, format: DiskFormat) -> Self {
        Self {
            name,
            file,
            format,
            data_file: None,
        }
    }

    fn open(image: &Image, is_written: bool, loans: &mut Loans) -> Result<Self> {
        let access = if is_written {
            OFlags::RDWR
        } else {
            OFlags::RDONLY
        };
        let file = loans::open(&image.path, access)?;
        let format = format::decide(image, &file, is_written)?;
        let lend =
            |path: &Path| anyhow::Ok(loans.add(path.to_string_lossy(), loans::open(path, access)?));
        let data_file = image.data_file.as_deref().map(lend).transpose()?;
        Ok(Self {
            name: image.path.to_string_lossy().into(),
            file,
            format,
            data_file,
        })
    }

    fn header(&self) -> Result<qcow2::Header> {
        qcow2::Header::read(&self.file).with_context(|| format!("cannot use {}", self.name))
    }

    fn size(&self) -> Result<u64> {
        match self.format {
            DiskFormat::Raw => Ok((&self.file).seek(SeekFrom::End(0))?),
            DiskFormat::Qcow2 => Ok(self.header()?.size()),
        }
    }

    /// The size that the disk will have.
    fn no_smaller(&self, wanted: Option<u64>) -> Result<u64> {
        let size = self.size()?;
        let wanted = wanted.unwrap_or(size);
        ensure!(
            wanted >= size,
            "{} has {size} bytes, and shrinking it to {wanted} would lose data",
            self.name
        );
        Ok(wanted)
    }

    /// Makes `overlay` an empty image over this one.
    fn cover(&self, own_path: &Path, overlay: &File, size: Option<u64>) -> Result<()> {
        let size = self
            .no_smaller(size)?
            .checked_next_multiple_of(SECTOR)
            .unwrap_or(u64::MAX);
        qcow2::create(
            overlay,
            size,
            Some((&fs::canonicalize(own_path)?, self.format)),
        )
    }

    fn grow(&self, size: u64) -> Result<()> {
        if self.no_smaller(Some(size))? == self.size()? {
            return Ok(());
        }
        // This conflicts with the locks of any VM, and of qemu-img.
        if let Err(Errno::AGAIN | Errno::ACCESS) =
            fcntl_lock(&self.file, FlockOperation::NonBlockingLockExclusive)
        {
            bail!("cannot grow {}: it is in use", self.name);
        }
        let grown = match self.format {
            DiskFormat::Raw => self.file.set_len(size).map_err(Into::into),
            DiskFormat::Qcow2 => self.header()?.grow(&self.file, size),
        };
        let _ = fcntl_lock(&self.file, FlockOperation::Unlock);
        grown.with_context(|| format!("cannot grow {}", self.name))
    }
}
