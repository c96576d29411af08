//! Opens, makes and grows a disk's files, and describes the result to the VMM.

use std::fs::{self, File, Permissions};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{FlockOperation, OFlags, fcntl_lock};
use rustix::io::Errno;
use spec::{BackingImage, CacheType, DiskFormat, Drive, DriveBus};

use super::{Disk, DiskSource, Image, SECTOR, WriteMode, direct, format};
use crate::iso;
use crate::passed_fds::{self, PassedFds};
use crate::seed::{self, Files, GuestIdentity};

/// An image, opened.
struct Layer {
    name: String,
    file: File,
    format: DiskFormat,
    data_file: Option<String>,
}

impl Disk {
    /// Opens or makes the disk's files, adds them to `fds`, and gives the VMM's description of it.
    pub(crate) fn prepare(
        &self,
        id: String,
        identity: &GuestIdentity,
        fds: &mut PassedFds,
    ) -> Result<Drive> {
        let size = self.size.map(|size| size.next_multiple_of(SECTOR));
        let raw =
            |name: &str, file| vec![Layer::new(format!("{name} {id}"), file, DiskFormat::Raw)];
        let layers = match &self.source {
            DiskSource::Seed(cloud_init) => {
                let (label, files) = cloud_init.contents(identity);
                raw("cloud-init seed", self.file_system(label, &files)?)
            }
            DiskSource::Files { label, files } => raw(label, self.file_system(label, files)?),
            DiskSource::Empty if self.cdrom => Vec::new(),
            DiskSource::Empty => {
                let file = fds.scratch_file()?;
                file.set_len(size.unwrap_or(0))
                    .context("cannot make an empty disk of that size")?;
                raw("empty", file)
            }
            DiskSource::Images(images) => self.open_chain(images, size, fds)?,
        };
        let mut lent = layers.into_iter().map(
            |Layer {
                 name,
                 file,
                 format,
                 data_file,
             }| BackingImage {
                path: fds.add(name, file),
                format,
                data_file,
            },
        );
        let top = lent.next();
        let bus = if self.cdrom { DriveBus::Scsi } else { self.bus };
        let mut drive = Drive {
            serial: self.serial.as_ref().map(|it| fit_serial(it, bus, &id)),
            drive_id: id,
            path_on_host: top.as_ref().map(|top| top.path.clone()),
            format: top.as_ref().map(|top| top.format).unwrap_or_default(),
            data_file: top.and_then(|top| top.data_file),
            backing: lent.collect(),
            is_read_only: Some(*self.writes() == WriteMode::ReadOnly),
            cache_type: CacheType::Writeback,
            direct: self.direct,
            num_queues: self.queues.filter(|_| bus == DriveBus::Virtio),
            boot_order: self.boot_order,
            on_error: self.on_error,
            bus: (bus != DriveBus::default()).then_some(bus),
            cdrom: self.cdrom,
            // An overlay is this VM's own.
            shareable: self.shareable
                && !matches!(self.writes(), WriteMode::Ephemeral | WriteMode::Overlay(_)),
            ..Drive::default()
        };
        direct::fall_back_if_needed(&mut drive, fds);
        Ok(drive)
    }

    fn file_system(&self, label: &str, files: &Files) -> Result<File> {
        match self.cdrom || self.iso {
            true => iso::image(label, files),
            false => seed::disk(label, files),
        }
    }

    /// Opens the images, with an overlay on top if the disk needs one. The layers go from the top
    /// down.
    fn open_chain(
        &self,
        images: &[Image],
        size: Option<u64>,
        fds: &mut PassedFds,
    ) -> Result<Vec<Layer>> {
        let top = images.first().context("the disk has no image")?;
        if let (WriteMode::Create, Some(size), false) = (self.writes(), size, top.path.exists()) {
            ensure!(
                images.len() == 1,
                "create makes an image without backing; use overlay= for that"
            );
            create(&top.path, |file| {
                match top.format.or(format::by_extension(top)) {
                    Some(DiskFormat::Qcow2) => Ok(qcow2::create(file, size, None)?),
                    _ => Ok(file.set_len(size)?),
                }
            })?;
        }
        let is_in_place = matches!(self.writes(), WriteMode::Write | WriteMode::Create);
        let open = |(depth, image)| Layer::open(image, is_in_place && depth == 0, fds);
        let mut layers = images
            .iter()
            .enumerate()
            .map(open)
            .collect::<Result<Vec<_>>>()?;
        refuse_unnamed_backing(&layers)?;
        let base = &layers[0];
        let overlay = match self.writes() {
            WriteMode::ReadOnly => None,
            WriteMode::Write | WriteMode::Create => size
                .map(|size| base.grow(size, layers.get(1)))
                .transpose()
                .map(|_| None)?,
            WriteMode::Ephemeral => {
                let file = fds.scratch_file()?;
                base.create_overlay(&top.path, &file, size)?;
                Some(Layer::new(
                    format!("overlay of {}", base.name),
                    file,
                    DiskFormat::Qcow2,
                ))
            }
            WriteMode::Overlay(path) => Some(open_persistent_overlay(path, base, &top.path, size)?),
        };
        layers.splice(..0, overlay);
        Ok(layers)
    }
}

/// As much of a serial number as the bus can carry.
fn fit_serial(serial: &str, bus: DriveBus, id: &str) -> String {
    let most = bus.max_serial_len();
    let kept = &serial[..serial.floor_char_boundary(most)];
    if kept != serial {
        log::warn!(
            "the serial number of {id} is cut to {kept:?}, since its bus takes {most} bytes"
        );
    }
    kept.into()
}

/// Refuses a chain whose last image has a backing file that the user did not name. The VMM would
/// too, but it cannot tell the user which option to add.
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

fn open_persistent_overlay(
    path: &Path,
    base: &Layer,
    base_path: &Path,
    size: Option<u64>,
) -> Result<Layer> {
    if !path.exists() {
        create(path, |file| base.create_overlay(base_path, file, size))?;
    }
    let file = passed_fds::open(path, OFlags::RDWR)?;
    let overlay = Layer::new(path.to_string_lossy().into(), file, DiskFormat::Qcow2);
    let recorded = overlay.header()?.backing_name(&overlay.file);
    let recorded = recorded
        .with_context(|| format!("{} is not an overlay: it has no backing file", overlay.name))?;
    // Over any other base than its own, the overlay would show the guest a corrupt disk. But if
    // the recorded base no longer exists it may only have moved, so the user is believed.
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
    size.map(|size| overlay.grow(size, Some(base)))
        .transpose()?;
    Ok(overlay)
}

/// Makes the file at `path` with `fill`. It appears complete or not at all, and never replaces
/// another.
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

    fn open(image: &Image, is_written: bool, fds: &mut PassedFds) -> Result<Self> {
        let access = if is_written {
            OFlags::RDWR
        } else {
            OFlags::RDONLY
        };
        let file = passed_fds::open(&image.path, access)?;
        let format = format::resolve(image, &file, is_written)?;
        let lend = |path: &Path| {
            anyhow::Ok(fds.add(path.to_string_lossy(), passed_fds::open(path, access)?))
        };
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

    /// The size that the disk will have. Shrinking it is refused.
    fn checked_size(&self, wanted: Option<u64>) -> Result<u64> {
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
    fn create_overlay(&self, own_path: &Path, overlay: &File, size: Option<u64>) -> Result<()> {
        let size = self
            .checked_size(size)?
            .checked_next_multiple_of(SECTOR)
            .unwrap_or(u64::MAX);
        let path = fs::canonicalize(own_path)?;
        Ok(qcow2::create(overlay, size, Some((&path, self.format)))?)
    }

    fn grow(&self, size: u64, backing: Option<&Self>) -> Result<()> {
        if self.checked_size(Some(size))? == self.size()? {
            return Ok(());
        }
        // The new part must read as zeroes, and would show the rest of the backing file instead.
        if let Some(backing) = backing {
            ensure!(
                backing.size()? <= self.size()?,
                "{} is smaller than its backing file, so it needs `qemu-img resize` to grow",
                self.name
            );
        }
        // A lock on the whole file conflicts with the byte locks of any VMM, and of qemu-img.
        if let Err(Errno::AGAIN | Errno::ACCESS) =
            fcntl_lock(&self.file, FlockOperation::NonBlockingLockExclusive)
        {
            bail!("cannot grow {}: it is in use", self.name);
        }
        let grown = match self.format {
            DiskFormat::Raw => self.file.set_len(size),
            DiskFormat::Qcow2 => self.header()?.grow(&self.file, size),
        };
        let _ = fcntl_lock(&self.file, FlockOperation::Unlock);
        grown.with_context(|| format!("cannot grow {}", self.name))
    }
}
