//! qcow2 images, versions 2 and 3. It is written here because `imago` reads no zstd clusters.
//!
//! A crash or a power cut can leak clusters, but cannot corrupt the image:
//!
//! 1. A new cluster's data and refcount are written at once, while the table entry that points to
//!    it waits in memory.
//! 2. A commit makes those durable, writes the entries, and makes them durable.
//! 3. Only then are the clusters that the old entries pointed to released.

mod compressed;
mod grow;
mod layout;
mod refcounts;
mod store;
mod wait;

use std::collections::BTreeMap;
use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

use qcow2::{Header, autoclear, corrupt};

use self::compressed::Decompressor;
use self::layout::Layout;
use self::refcounts::Refcounts;
use self::store::{OFFSET_MASK, Store};
use self::wait::Wait;
use super::{Disk, HostFile, SECTOR, fill_with_zeroes};
use crate::Buffers;

const READS_ZERO: u64 = 1;
const COMPRESSED: u64 = 1 << 62;
/// The refcount is exactly one, so the cluster can be written in place. QEMU calls this "copied".
const COPIED: u64 = 1 << 63;

/// With this many entries or freed bytes waiting, they are committed without a flush from the guest.
const PENDING_LIMIT: usize = 8192;
const UNRELEASED_LIMIT: u64 = 32 << 20;

/// What an L2 entry says of one cluster of the disk. The offsets are in the host's file.
enum Cluster {
    Unallocated,
    /// It may have space set aside all the same.
    Zero(Option<u64>),
    Data(u64),
    Compressed(Range<u64>),
}

/// The parts of an image that writes change.
struct Metadata {
    l1_table: Range<u64>,
    /// L1 and L2 entries that are not in the file yet, by their offset there.
    pending: BTreeMap<u64, u64>,
    /// Clusters to release once `pending` is durable.
    to_release: Vec<u64>,
    refcounts: Refcounts,
    /// The header still claims features, such as bitmaps, that a write would leave stale.
    must_autoclear: bool,
}

/// An open qcow2 image.
pub struct Qcow2 {
    layout: Layout,
    size: AtomicU64,
    growing: Mutex<()>,
    store: Store,
    data_file: Option<HostFile>,
    backing: Option<Arc<dyn Disk>>,
    decompressor: Decompressor,
    /// Held for reading during data I/O, so that no cluster is reused under it.
    metadata: RwLock<Metadata>,
}

impl Qcow2 {
    pub fn open(
        file: HostFile,
        data_file: Option<HostFile>,
        backing: Option<Arc<dyn Disk>>,
        writable: bool,
    ) -> io::Result<Self> {
        let layout = Layout::read(&file, writable)?;
        let mismatch = match (
            &layout.backing_name,
            &backing,
            layout.has_data_file,
            &data_file,
        ) {
            (Some(name), None, ..) => Some(format!(
                "it names the backing file {name:?}, which `backing` must give too"
            )),
            (None, Some(_), ..) => Some("it has no backing file, but `backing` gives one".into()),
            (.., true, None) => {
                Some("it has an external data file, which `data_file` must give".into())
            }
            (.., false, Some(_)) => Some("it has no external data file, but one is given".into()),
            _ => None,
        };
        if let Some(mismatch) = mismatch {
            return Err(io::Error::other(mismatch));
        }
        let metadata = RwLock::new(Metadata {
            l1_table: layout.l1_table.clone(),
            pending: BTreeMap::new(),
            to_release: Vec::new(),
            refcounts: Refcounts::new(&layout),
            must_autoclear: writable && layout.has_stale_features,
        });
        let (store, decompressor) = (Store::new(file), Decompressor::default());
        Ok(Self {
            size: layout.size.into(),
            growing: Mutex::default(),
            layout,
            store,
            data_file,
            backing,
            decompressor,
            metadata,
        })
    }

    fn read_lock(&self) -> RwLockReadGuard<'_, Metadata> {
        self.metadata.read().expect("a panic ends the process")
    }

    /// The metadata, ready to be changed.
    fn write_lock(&self) -> io::Result<RwLockWriteGuard<'_, Metadata>> {
        let mut metadata = self.metadata.write().expect("a panic ends the process");
        let unreleased = metadata.to_release.len() as u64 * self.layout.cluster_len;
        if metadata.pending.len() >= PENDING_LIMIT || unreleased >= UNRELEASED_LIMIT {
            self.commit(&mut metadata)?;
        }
        Ok(metadata)
    }

    fn autoclear(&self) -> io::Result<()> {
        if self.read_lock().must_autoclear {
            let mut metadata = self.write_lock()?;
            let kept = self.raw_data_file().map_or(0, |_| autoclear::DATA_FILE_RAW);
            self.store.set_header_fields(
                offset_of!(Header, autoclear_features),
                &[&kept.to_be_bytes()],
            )?;
            metadata.must_autoclear = false;
        }
        Ok(())
    }

    fn data(&self) -> &HostFile {
        self.data_file.as_ref().unwrap_or(&self.store.file)
    }

    /// The data file, if it has to stay a raw image. Zeroes must then be written to it, since its
    /// other readers do not see the flags in our tables.
    fn raw_data_file(&self) -> Option<&HostFile> {
        self.data_file
            .as_ref()
            .filter(|_| self.layout.has_raw_data_file)
    }

    /// Splits a range at cluster boundaries.
    fn pieces(&self, offset: u64, len: u64) -> impl Iterator<Item = Range<u64>> {
        let (cluster_len, end) = (self.layout.cluster_len, offset + len);
        let starts = (offset - offset % cluster_len..end).step_by(cluster_len as usize);
        starts.map(move |start| start.max(offset)..end.min(start + cluster_len))
    }

    fn entry(&self, metadata: &Metadata, slot: u64, wait: Wait) -> io::Result<u64> {
        metadata
            .pending
            .get(&slot)
            .map_or_else(|| self.store.read_word(slot, wait), |entry| Ok(*entry))
    }

    fn l1_slot(&self, metadata: &Metadata, offset: u64) -> u64 {
        metadata.l1_table.start + offset / self.layout.l2_span() * 8
    }

    fn l2_slot(&self, metadata: &Metadata, offset: u64, wait: Wait) -> io::Result<Option<u64>> {
        let index = offset % self.layout.l2_span() / self.layout.cluster_len;
        match self.entry(metadata, self.l1_slot(metadata, offset), wait)? & OFFSET_MASK {
            0 => Ok(None),
            table => Ok(Some(self.check_cluster(metadata, table)? + index * 8)),
        }
    }

    /// Refuses an offset in the header, the L1 table or the refcount table. Otherwise one damaged
    /// entry could let a write destroy the whole image.
    fn check_cluster(&self, metadata: &Metadata, cluster: u64) -> io::Result<u64> {
        let is_metadata = cluster == 0
            || metadata.l1_table.contains(&cluster)
            || metadata.refcounts.is_table(cluster);
        if is_metadata || !cluster.is_multiple_of(self.layout.cluster_len) {
            return Err(corrupt("a table entry points where no cluster can be"));
        }
        Ok(cluster)
    }

    fn lookup(&self, metadata: &Metadata, offset: u64, wait: Wait) -> io::Result<Cluster> {
        let Some(slot) = self.l2_slot(metadata, offset, wait)? else {
            return Ok(Cluster::Unallocated);
        };
        let entry = self.entry(metadata, slot, wait)?;
        if entry & COMPRESSED != 0 {
            let offset_bits = 70 - self.layout.cluster_len.ilog2();
            let start = entry & ((1 << offset_bits) - 1);
            let sectors = ((entry & (COMPRESSED - 1)) >> offset_bits) + 1;
            return Ok(Cluster::Compressed(
                start..start - start % SECTOR + sectors * SECTOR,
            ));
        }
        let cluster = match entry & OFFSET_MASK {
            // In a data file, every cluster is where the guest sees it.
            _ if self.data_file.is_some() => {
                (entry & COPIED != 0).then(|| offset - offset % self.layout.cluster_len)
            }
            0 => None,
            cluster => Some(self.check_cluster(metadata, cluster)?),
        };
        Ok(match cluster {
            _ if entry & READS_ZERO != 0 => Cluster::Zero(cluster),
            Some(cluster) => Cluster::Data(cluster),
            None => Cluster::Unallocated,
        })
    }

    fn read_pieces(
        &self,
        metadata: &Metadata,
        offset: u64,
        target: &Buffers<'_>,
        wait: Wait,
    ) -> io::Result<()> {
        self.pieces(offset, target.len() as u64)
            .try_for_each(|piece| {
                let part =
                    target.slice((piece.start - offset) as usize..(piece.end - offset) as usize);
                self.read_piece(metadata, piece.start, &part, wait)
            })
    }

    /// `target` stays within one cluster.
    fn read_piece(
        &self,
        metadata: &Metadata,
        offset: u64,
        target: &Buffers<'_>,
        wait: Wait,
    ) -> io::Result<()> {
        let within = offset % self.layout.cluster_len;
        match (self.lookup(metadata, offset, wait)?, &self.backing) {
            (Cluster::Data(cluster), _) => wait.read(self.data(), cluster + within, target),
            (Cluster::Compressed(stored), _) => self.decompressor.read(
                &self.store.file,
                &self.layout,
                stored,
                within as usize,
                target,
                wait,
            ),
            (Cluster::Unallocated, Some(backing)) => {
                // An overlay may be larger than its base.
                let backed = backing
                    .size()
                    .saturating_sub(offset)
                    .min(target.len() as u64) as usize;
                target.slice(backed..target.len()).zero();
                if backed == 0 {
                    Ok(())
                } else {
                    wait.read(&**backing, offset, &target.slice(0..backed))
                }
            }
            (Cluster::Unallocated | Cluster::Zero(_), _) => {
                target.zero();
                Ok(())
            }
        }
    }

    /// `source` stays within one cluster.
    fn write_piece(&self, offset: u64, source: &Buffers<'_>) -> io::Result<()> {
        let within = offset % self.layout.cluster_len;
        let metadata = self.read_lock();
        if let Cluster::Data(cluster) = self.lookup(&metadata, offset, Wait::Yes)? {
            return self.data().write(cluster + within, source);
        }
        drop(metadata);

        let metadata = &mut *self.write_lock()?;
        let old = self.lookup(metadata, offset, Wait::Yes)?;
        let slot = self.ensure_l2_slot(metadata, offset)?;
        let (cluster, is_new) = match old {
            // Another queue got here first.
            Cluster::Data(cluster) => return self.data().write(cluster + within, source),
            Cluster::Zero(Some(cluster)) => (cluster, false),
            _ if self.data_file.is_some() => (offset - within, false),
            _ => (self.find_free(metadata)?, true),
        };
        if source.len() as u64 == self.layout.cluster_len {
            self.data().write(cluster, source)?;
        } else {
            let mut whole = vec![0; self.layout.cluster_len as usize];
            self.read_piece(
                metadata,
                offset - within,
                &whole.as_mut_slice().into(),
                Wait::Yes,
            )?;
            source.read(0, &mut whole[within as usize..]);
            if let Some(file) = self.raw_data_file() {
                // The last cluster may reach past the disk's end, and the file must not.
                let end = self.size().max(file.size()) - cluster;
                whole.truncate(end as usize);
            }
            self.data().write(cluster, &whole.as_mut_slice().into())?;
        }
        if is_new {
            metadata.refcounts.claim(&self.store, cluster)?;
            self.release_later(metadata, old)?;
        }
        metadata.pending.insert(slot, cluster | COPIED);
        Ok(())
    }

    fn find_free(&self, metadata: &mut Metadata) -> io::Result<u64> {
        let cluster = metadata.refcounts.find_free(&self.store)?;
        self.check_cluster(metadata, cluster)
    }

    fn ensure_l2_slot(&self, metadata: &mut Metadata, offset: u64) -> io::Result<u64> {
        loop {
            if let Some(slot) = self.l2_slot(metadata, offset, Wait::Yes)? {
                return Ok(slot);
            }
            let table = self.find_free(metadata)?;
            self.store.clear(table, self.layout.cluster_len)?;
            metadata.refcounts.claim(&self.store, table)?;
            let slot = self.l1_slot(metadata, offset);
            metadata.pending.insert(slot, table | COPIED);
        }
    }

    /// Queues the space of a cluster whose entry is being replaced, to be freed after the commit.
    fn release_later(&self, metadata: &mut Metadata, old: Cluster) -> io::Result<()> {
        let cluster_len = self.layout.cluster_len;
        match (old, &self.data_file) {
            (Cluster::Data(cluster) | Cluster::Zero(Some(cluster)), Some(file)) => {
                file.discard(cluster, cluster_len)?;
            }
            (Cluster::Data(cluster) | Cluster::Zero(Some(cluster)), None) => {
                metadata.to_release.push(cluster)
            }
            (Cluster::Compressed(stored), _) => {
                let pieces = self.pieces(stored.start, stored.end - stored.start);
                metadata
                    .to_release
                    .extend(pieces.map(|piece| piece.start - piece.start % cluster_len));
            }
            (Cluster::Unallocated | Cluster::Zero(None), _) => {}
        }
        Ok(())
    }

    /// Frees the cluster that `piece` fills, so that it reads zero, and says whether it could.
    fn drop_cluster(&self, piece: &Range<u64>, hide_backing: bool) -> io::Result<bool> {
        let Layout {
            cluster_len,
            has_zero_flag,
            ..
        } = self.layout;
        let whole = piece.start.is_multiple_of(cluster_len)
            && (piece.end == piece.start + cluster_len || piece.end == self.size());
        if !whole || (self.backing.is_some() && !has_zero_flag) {
            return Ok(false);
        }
        let metadata = &mut *self.write_lock()?;
        match self.lookup(metadata, piece.start, Wait::Yes)? {
            Cluster::Zero(None) => {}
            Cluster::Unallocated if self.backing.is_none() || !hide_backing => {}
            old => {
                let slot = self.ensure_l2_slot(metadata, piece.start)?;
                self.release_later(metadata, old)?;
                metadata.pending.insert(
                    slot,
                    if self.backing.is_some() {
                        READS_ZERO
                    } else {
                        0
                    },
                );
            }
        }
        Ok(true)
    }

    fn sync(&self) -> io::Result<()> {
        self.data_file
            .iter()
            .chain([&self.store.file])
            .try_for_each(HostFile::flush)
    }

    fn commit(&self, metadata: &mut Metadata) -> io::Result<()> {
        self.sync()?;
        if !metadata.pending.is_empty() {
            metadata
                .pending
                .iter()
                .try_for_each(|(slot, entry)| self.store.set_word(*slot, *entry))?;
            self.store.file.flush()?;
            metadata.pending.clear();
        }
        while let Some(cluster) = metadata.to_release.pop() {
            let cluster = self.check_cluster(metadata, cluster)?;
            metadata.refcounts.release(&self.store, cluster)?;
        }
        Ok(())
    }
}

impl Disk for Qcow2 {
    fn size(&self) -> u64 {
        self.size.load(Ordering::Acquire)
    }

    fn read(&self, offset: u64, target: &Buffers<'_>) -> io::Result<()> {
        self.read_pieces(&self.read_lock(), offset, target, Wait::Yes)
    }

    fn read_cached(&self, offset: u64, target: &Buffers<'_>) -> bool {
        let metadata = self.metadata.try_read();
        metadata.is_ok_and(|it| self.read_pieces(&it, offset, target, Wait::No).is_ok())
    }

    fn write(&self, offset: u64, source: &Buffers<'_>) -> io::Result<()> {
        self.autoclear()?;
        self.pieces(offset, source.len() as u64)
            .try_for_each(|piece| {
                let part =
                    source.slice((piece.start - offset) as usize..(piece.end - offset) as usize);
                self.write_piece(piece.start, &part)
            })
    }

    fn flush(&self) -> io::Result<()> {
        // With no entry waiting, other requests need not wait for the host's disk.
        if self.read_lock().pending.is_empty() {
            return self.sync();
        }
        self.commit(&mut *self.write_lock()?)
    }

    fn grow(&self, size: Option<u64>) -> io::Result<u64> {
        if let Some(size) = size {
            self.grow_to(size)?;
        }
        Ok(self.size())
    }

    fn files(&self) -> Vec<&HostFile> {
        let below = self.backing.iter().flat_map(|backing| backing.files());
        let own = [&self.store.file].into_iter().chain(&self.data_file);
        own.chain(below).collect()
    }

    fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        self.autoclear()?;
        if let Some(file) = self.raw_data_file() {
            return file.discard(offset, len);
        }
        self.pieces(offset, len)
            .try_for_each(|piece| self.drop_cluster(&piece, false).map(drop))
    }

    fn write_zeroes(&self, offset: u64, len: u64, may_free: bool) -> io::Result<()> {
        self.autoclear()?;
        if let Some(file) = self.raw_data_file() {
            return file.write_zeroes(offset, len, may_free);
        }
        self.pieces(offset, len)
            .try_for_each(|piece| match self.drop_cluster(&piece, true)? {
                true => Ok(()),
                false => fill_with_zeroes(self, piece.start, piece.end - piece.start),
            })
    }
}
