//! The side that receives the VM.
//!
//! The stream is hostile. All files are opened before its first byte is read, and no value in it
//! sizes an allocation or reaches memory without a check.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use devices::disk::{HostFile, is_in_use};
use kvm_ioctls::Kvm;
use rustix::fs::Advice;
use spec::{Drive, MigrationReceive, VmConfig};

use super::connection::Connection;
use super::fingerprint::Fingerprint;
use super::wire::{Fingerprints, MAGIC, Reply, Request, VERSION};
use crate::error::{Context, Error, ErrorKind, Result, ensure};
use crate::host::{Access, HostResources};
use crate::machine::{Arrival, Origin};
use crate::memory::{Memory, PAGE};
use crate::precopy::{BATCH_LEN, FileChange, FileCopies};
use crate::state;

/// One attempt to receive a VM.
pub struct Target {
    /// This side's own at first, and then with what the guest has become on the source.
    pub config: Arc<VmConfig>,
    kvm: Kvm,
    /// By name, the files of all drives but those in `to_fill`.
    images: BTreeMap<String, Image>,
    to_fill: BTreeMap<String, File>,
    copies: FileCopies,
}

/// A file that the source is to have too.
struct Image {
    file: HostFile,
    /// Whether the source's lock shows here, and so its writes do too.
    is_coherent: bool,
}

/// A VM whose memory and disks have arrived.
pub struct ReceivedVm {
    pub origin: Origin,
    pub is_running: bool,
    pub metadata: Option<serde_json::Value>,
}

impl Target {
    pub fn prepare(
        config: &Arc<VmConfig>,
        host: &HostResources,
        request: &MigrationReceive,
    ) -> Result<Self> {
        ensure!(
            config.boot_source.is_some(),
            WrongState: "the VM must first be configured as it is on the source"
        );
        super::config::ensure_movable(config)?;
        let (mut images, mut to_fill) = (BTreeMap::new(), BTreeMap::new());
        for id in &request.copy_drives {
            let drive = config.drives.iter().find(|drive| drive.drive_id == *id);
            let missing = format_args!("copy_drives: there is no drive {id:?}");
            for path in drive.context_as(ErrorKind::NotFound, missing)?.top_paths() {
                to_fill.insert(path.clone(), host.open(path, Access::ReadWrite)?);
            }
        }
        for drive in &config.drives {
            for path in drive.paths().filter(|path| !to_fill.contains_key(*path)) {
                let file = HostFile::new(host.open(path, Access::Read)?, false, drive.direct)?;
                let is_coherent = false;
                images.insert(path.clone(), Image { file, is_coherent });
            }
        }
        Ok(Self {
            config: config.clone(),
            kvm: host.kvm()?,
            images,
            to_fill,
            copies: FileCopies::default(),
        })
    }

    /// Reads the source's offer, and accepts it if this host can run the VM.
    pub fn accept(&mut self, connection: &Connection) -> Result<Arrival> {
        ensure!(
            connection.receive_array()? == MAGIC,
            "the other side is not Husk"
        );
        let version = u32::from_le_bytes(connection.receive_array()?);
        ensure!(
            (1..=VERSION).contains(&version),
            Unsupported: "the stream has version {version}, and this release reads up to {VERSION}"
        );
        let Request::Offer { images } = connection.receive()? else {
            return Err(out_of_turn());
        };
        let (theirs, outline) = state::read(connection).context("the source's offer")?;
        let config = Arc::new(super::config::reconcile(&self.config, &theirs)?);
        let arrival = Arrival::prepare(&self.kvm, &config, outline)?;
        let mut copy_drives = Vec::new();
        for drive in &config.drives {
            self.check_read_only_images(drive, &images)?;
            if self.begin_copies(drive)? {
                copy_drives.push(drive.drive_id.clone());
            }
        }
        for image in self.images.values_mut() {
            image.is_coherent = is_in_use(image.file.file())?;
        }
        self.config = config;
        connection.send(&Reply::Accepted { copy_drives })?;
        Ok(arrival)
    }

    /// Takes memory and disks until the source has sent the paused machine's state.
    pub fn receive(
        &mut self,
        connection: &Connection,
        arrival: &mut Arrival,
    ) -> Result<ReceivedVm> {
        let memory = &arrival.memory;
        let (mut synced_at, mut buffer) = (Instant::now(), Vec::new());
        loop {
            let len = match connection.receive()? {
                Request::Pages { data, zeroes } => {
                    let pages = memory.buffers(check_batch(&data)?, true)?;
                    connection.receive_bytes(&pages)?;
                    zero_pages(memory, check_batch(&zeroes)?)?;
                    pages.len()
                }
                Request::File { index, change } => {
                    let len = match change {
                        FileChange::Write { len, .. } => len,
                        FileChange::Length(_) | FileChange::Zero { .. } => 0,
                    };
                    ensure!(u64::from(len) <= BATCH_LEN, "a piece has {len} bytes");
                    buffer.resize(len as usize, 0);
                    connection.receive_bytes(&buffer.as_mut_slice().into())?;
                    self.copies.apply(index, change, &mut buffer)?;
                    buffer.len()
                }
                Request::Sync => {
                    self.copies.sync()?;
                    connection.send(&Reply::Synced)?;
                    synced_at = Instant::now();
                    0
                }
                Request::Finish {
                    images,
                    saved_after,
                    is_running,
                    metadata,
                } => {
                    let (_, state) = state::read(connection).context("the VM's state")?;
                    self.copies.sync()?;
                    self.check_shared_images(&images)?;
                    let now = Instant::now();
                    let origin = Origin::Migration {
                        state,
                        memory: memory.clone(),
                        blank_vcpus: std::mem::take(&mut arrival.blank_vcpus),
                        saved_at: synced_at + saved_after.min(now - synced_at),
                    };
                    return Ok(ReceivedVm {
                        origin,
                        is_running,
                        metadata,
                    });
                }
                Request::Offer { .. } | Request::Start => return Err(out_of_turn()),
            };
            connection.progress.advance(len as u64)?;
        }
    }

    /// Says that the machine is built, and waits until the source has given the VM up.
    pub fn await_start(connection: &Connection) -> Result<()> {
        connection.send(&Reply::Loaded)?;
        match connection.receive()? {
            Request::Start => Ok(()),
            _ => Err(out_of_turn()),
        }
    }

    /// Tells the source how it has ended. Whether the source hears that changes nothing here.
    pub fn conclude(connection: Connection, outcome: &Result<()>) {
        match outcome {
            Ok(()) => drop(connection.send_last(&Reply::Started)),
            Err(error) => connection.close_with(&Reply::Refused(error.to_string())),
        }
    }

    /// Tells whether the drive's top image is one to fill.
    fn begin_copies(&mut self, drive: &Drive) -> Result<bool> {
        let mut is_copied = false;
        for (path, file) in drive
            .top_paths()
            .filter_map(|it| self.to_fill.remove_entry(it))
        {
            ensure!(
                !is_in_use(&file)?,
                Busy: "{path:?} is in use, so it cannot be replaced by a copy"
            );
            self.copies.add(&path, file)?;
            is_copied = true;
        }
        Ok(is_copied)
    }

    fn check_read_only_images(&self, drive: &Drive, theirs: &Fingerprints) -> Result<()> {
        let written = match drive.read_only() && !drive.shareable {
            true => 0,
            false => drive.top_paths().count(),
        };
        for (index, path) in drive.paths().enumerate().skip(written) {
            if let Some(image) = self.images.get(path) {
                let own = Fingerprint::of(&image.file).context(path)?;
                let theirs = theirs.get(&drive.drive_id).and_then(|it| it.get(index));
                ensure!(
                    theirs.is_some_and(|theirs| theirs.looks_like(&own)),
                    "{path:?} is not the image that the source has in the drive {:?}",
                    drive.drive_id
                );
            }
        }
        Ok(())
    }

    fn check_shared_images(&self, theirs: &Fingerprints) -> Result<()> {
        for drive in self.config.drives.iter().filter(|it| !it.read_only()) {
            for (index, path) in drive.top_paths().enumerate() {
                let Some(image) = self.images.get(path) else {
                    continue;
                };
                if !image.is_coherent {
                    // What this host has cached of it is from before the source's last writes.
                    rustix::fs::fadvise(image.file.file(), 0, None, Advice::DontNeed)
                        .context(path)?;
                }
                let own = Fingerprint::of(&image.file).context(path)?;
                let theirs = theirs.get(&drive.drive_id).and_then(|it| it.get(index));
                ensure!(
                    drive.shareable || theirs == Some(&own),
                    "{path:?} is not the file that the source writes for the drive {:?}; it must \
                     be on storage that both share, or else be copied",
                    drive.drive_id
                );
            }
        }
        Ok(())
    }
}

fn check_batch(ranges: &[Range<u64>]) -> Result<&[Range<u64>]> {
    let add = |sum: u64, range: &Range<u64>| sum.checked_add(range.end.checked_sub(range.start)?);
    let is_whole = |range: &Range<u64>| (range.start | range.end).is_multiple_of(PAGE as u64);
    ensure!(
        ranges
            .iter()
            .try_fold(0, add)
            .is_some_and(|len| len <= BATCH_LEN)
            && ranges.iter().all(is_whole),
        "a batch of pages is too large, or has parts of pages"
    );
    Ok(ranges)
}

/// A page that reads as zeroes is left alone, so that one that was never touched takes no memory.
fn zero_pages(memory: &Memory, ranges: &[Range<u64>]) -> Result<()> {
    for page in ranges.iter().cloned().flat_map(|range| range.step_by(PAGE)) {
        if !memory.is_zero_page(page) {
            let addresses = page..page + PAGE as u64;
            memory.buffers(&[addresses], true)?.zero();
        }
    }
    Ok(())
}

fn out_of_turn() -> Error {
    Error::new("the source has spoken out of turn")
}

#[test]
fn the_source_hears_of_a_start_that_a_cancellation_came_too_late_for() {
    use super::connection::Endpoint;
    use crate::progress::Progress;

    let (near, far) = std::os::unix::net::UnixStream::pair().unwrap();
    let [of_source, of_target] = [(); 2].map(|()| Progress::new(|_, _| ()));
    let source = Endpoint::Connected(near).open(&of_source).unwrap();
    let target = Endpoint::Connected(far).open(&of_target).unwrap();
    of_target.cancel("too late");
    Target::conclude(target, &Ok(()));
    assert!(source.receive::<Reply>().unwrap() == Reply::Started);
}
