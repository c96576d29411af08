//! qcow2 images, versions 2 and 3. It is written here because `imago` reads no zstd clusters.
//!
//! A crash or a power cut can leak clusters, but cannot corrupt the image:
//!
//! 1. A new cluster's data and refcount are written at once, while the table entry that points to
//!    it waits in memory.
//! 2. A commit makes those durable, writes the entries, and makes them durable.
//! 3. Only then are the clusters that the old entries pointed to released.

mod compressed;
mod header;
mod refcounts;
mod store;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};

use compressed::Decompressor;
use header::{AUTOCLEAR_FIELD, Header};
use refcounts::Refcounts;
use store::Store;

use super::{Disk, HostFile, SECTOR, fill_with_zeroes};
use crate::Buffers;

const OFFSET_MASK: u64 = 0x00ff_ffff_ffff_fe00;
const READS_ZERO: u64 = 1;
const COMPRESSED: u64 = 1 << 62;
/// The refcount is exactly one.
const EXCLUSIVE: u64 = 1 << 63;

/// With this many entries or freed bytes waiting, a commit happens unasked.
const PENDING_LIMIT: usize = 8192;
const ORPHANED_LIMIT: u64 = 32 << 20;

fn corrupt(what: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("the image is corrupt: {what}"),
    )
}

enum Cluster {
    Unallocated,
    /// It may have space set aside all the same.
    Zero(Option<u64>),
    Data(u64),
    Compressed(Range<u64>),
}

struct Metadata {
    /// L1 and L2 entries that are not in the file yet, by their offset there.
    pending: BTreeMap<u64, u64>,
    /// Clusters to release once `pending` is durable.
    orphans: Vec<u64>,
    refcounts: Refcounts,
    /// The header still claims features, such as bitmaps, that a write would leave stale.
    must_autoclear: bool,
}

pub struct Qcow2 {
    header: Header,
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
        let header = Header::read(&file, writable)?;
        let mismatch = match (
            &header.backing_name,
            &backing,
            header.has_data_file,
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
            pending: BTreeMap::new(),
            orphans: Vec::new(),
            refcounts: Refcounts::new(&header),
            must_autoclear: writable && header.has_autoclear_features,
        });
        let (store, decompressor) = (Store::new(file), Decompressor::default());
        Ok(Self {
            header,
            store,
            data_file,
            backing,
            decompressor,
            metadata,
        })
    }

    fn shared(&self) -> RwLockReadGuard<'_, Metadata> {
        self.metadata.read().expect("a panic ends the process")
    }

    /// The metadata, ready to be changed.
    fn exclusive(&self) -> io::Result<RwLockWriteGuard<'_, Metadata>> {
        let mut metadata = self.metadata.write().expect("a panic ends the process");
        let orphaned = metadata.orphans.len() as u64 * self.header.cluster_len;
        if metadata.pending.len() >= PENDING_LIMIT || orphaned >= ORPHANED_LIMIT {
            self.commit(&mut metadata)?;
        }
        Ok(metadata)
    }

    fn autoclear(&self) -> io::Result<()> {
        if self.shared().must_autoclear {
            let mut metadata = self.exclusive()?;
            self.store.set_word(AUTOCLEAR_FIELD, 0)?;
            self.store.file.flush()?;
            metadata.must_autoclear = false;
        }
        Ok(())
    }

    fn data(&self) -> &HostFile {
        self.data_file.as_ref().unwrap_or(&self.store.file)
    }

    /// Splits a range at cluster boundaries.
    fn pieces(&self, offset: u64, len: u64) -> impl Iterator<Item = Range<u64>> {
        let (cluster_len, end) = (self.header.cluster_len, offset + len);
        let starts = (offset - offset % cluster_len..end).step_by(cluster_len as usize);
        starts.map(move |start| start.max(offset)..end.min(start + cluster_len))
    }

    fn entry(&self, metadata: &Metadata, slot: u64) -> io::Result<u64> {
        metadata
            .pending
            .get(&slot)
            .map_or_else(|| self.store.word(slot), |entry| Ok(*entry))
    }

    fn l1_slot(&self, offset: u64) -> u64 {
        self.header.l1_offset + offset / self.header.l2_span() * 8
    }

    fn l2_slot(&self, metadata: &Metadata, offset: u64) -> io::Result<Option<u64>> {
        let index = offset % self.header.l2_span() / self.header.cluster_len;
        match self.entry(metadata, self.l1_slot(offset))? & OFFSET_MASK {
            0 => Ok(None),
            table => Ok(Some(self.checked(metadata, table)? + index * 8)),
        }
    }

    /// A damaged entry must not lead a write onto the tables that everything hangs from.
    fn checked(&self, metadata: &Metadata, cluster: u64) -> io::Result<u64> {
        let l1 = self.header.l1_offset..self.header.l1_offset + self.header.l1_len;
        let vital = cluster == 0 || l1.contains(&cluster) || metadata.refcounts.is_table(cluster);
        if vital || !cluster.is_multiple_of(self.header.cluster_len) {
            return Err(corrupt("a table entry points where no cluster can be"));
        }
        Ok(cluster)
    }

    fn lookup(&self, metadata: &Metadata, offset: u64) -> io::Result<Cluster> {
        let Some(slot) = self.l2_slot(metadata, offset)? else {
            return Ok(Cluster::Unallocated);
        };
        let entry = self.entry(metadata, slot)?;
        if entry & COMPRESSED != 0 {
            let offset_bits = 70 - self.header.cluster_len.ilog2();
            let start = entry & ((1 << offset_bits) - 1);
            let sectors = ((entry & (COMPRESSED - 1)) >> offset_bits) + 1;
            return Ok(Cluster::Compressed(
                start..start - start % SECTOR + sectors * SECTOR,
            ));
        }
        let cluster = match entry & OFFSET_MASK {
            // In a data file, every cluster is where the guest sees it.
            _ if self.data_file.is_some() => {
                (entry & EXCLUSIVE != 0).then(|| offset - offset % self.header.cluster_len)
            }
            0 => None,
            cluster => Some(self.checked(metadata, cluster)?),
        };
        Ok(match cluster {
            _ if entry & READS_ZERO != 0 => Cluster::Zero(cluster),
            Some(cluster) => Cluster::Data(cluster),
            None => Cluster::Unallocated,
        })
    }

    /// `target` stays within one cluster.
    fn read_piece(&self, metadata: &Metadata, offset: u64, target: &Buffers<'_>) -> io::Result<()> {
        let within = offset % self.header.cluster_len;
        match (self.lookup(metadata, offset)?, &self.backing) {
            (Cluster::Data(cluster), _) => self.data().read(cluster + within, target),
            (Cluster::Compressed(stored), _) => self.decompressor.read(
                &self.store.file,
                &self.header,
                stored,
                within as usize,
                target,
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
                    backing.read(offset, &target.slice(0..backed))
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
        let within = offset % self.header.cluster_len;
        let metadata = self.shared();
        if let Cluster::Data(cluster) = self.lookup(&metadata, offset)? {
            return self.data().write(cluster + within, source);
        }
        drop(metadata);

        let metadata = &mut *self.exclusive()?;
        let old = self.lookup(metadata, offset)?;
        let slot = self.ensure_l2_slot(metadata, offset)?;
        let (cluster, is_new) = match old {
            // Another queue got here first.
            Cluster::Data(cluster) => return self.data().write(cluster + within, source),
            Cluster::Zero(Some(cluster)) => (cluster, false),
            _ if self.data_file.is_some() => (offset - within, false),
            _ => (self.find_free(metadata)?, true),
        };
        if source.len() as u64 == self.header.cluster_len {
            self.data().write(cluster, source)?;
        } else {
            let mut whole = vec![0; self.header.cluster_len as usize];
            self.read_piece(metadata, offset - within, &whole.as_mut_slice().into())?;
            source.read(0, &mut whole[within as usize..]);
            self.data().write(cluster, &whole.as_mut_slice().into())?;
        }
        if is_new {
            metadata.refcounts.claim(&self.store, cluster)?;
            self.orphan(metadata, old)?;
        }
        metadata.pending.insert(slot, cluster | EXCLUSIVE);
        Ok(())
    }

    fn find_free(&self, metadata: &mut Metadata) -> io::Result<u64> {
        let cluster = metadata.refcounts.find_free(&self.store)?;
        self.checked(metadata, cluster)
    }

    fn ensure_l2_slot(&self, metadata: &mut Metadata, offset: u64) -> io::Result<u64> {
        loop {
            if let Some(slot) = self.l2_slot(metadata, offset)? {
                return Ok(slot);
            }
            let table = self.find_free(metadata)?;
            self.store.clear(table, self.header.cluster_len)?;
            metadata.refcounts.claim(&self.store, table)?;
            metadata
                .pending
                .insert(self.l1_slot(offset), table | EXCLUSIVE);
        }
    }

    /// Lets go of the space of a cluster whose entry is being replaced.
    fn orphan(&self, metadata: &mut Metadata, old: Cluster) -> io::Result<()> {
        let cluster_len = self.header.cluster_len;
        match (old, &self.data_file) {
            (Cluster::Data(cluster) | Cluster::Zero(Some(cluster)), Some(file)) => {
                file.discard(cluster, cluster_len)?;
            }
            (Cluster::Data(cluster) | Cluster::Zero(Some(cluster)), None) => {
                metadata.orphans.push(cluster)
            }
            (Cluster::Compressed(stored), _) => {
                let pieces = self.pieces(stored.start, stored.end - stored.start);
                metadata
                    .orphans
                    .extend(pieces.map(|piece| piece.start - piece.start % cluster_len));
            }
            (Cluster::Unallocated | Cluster::Zero(None), _) => {}
        }
        Ok(())
    }

    /// Frees the cluster that `piece` fills, so that it reads zero, and says whether it could.
    fn drop_cluster(&self, piece: &Range<u64>, hide_backing: bool) -> io::Result<bool> {
        let Header {
            cluster_len,
            size,
            has_zero_flag,
            ..
        } = self.header;
        let whole = piece.start.is_multiple_of(cluster_len)
            && piece.end == size.min(piece.start + cluster_len);
        if !whole || (self.backing.is_some() && !has_zero_flag) {
            return Ok(false);
        }
        let metadata = &mut *self.exclusive()?;
        match self.lookup(metadata, piece.start)? {
            Cluster::Zero(None) => {}
            Cluster::Unallocated if self.backing.is_none() || !hide_backing => {}
            old => {
                let slot = self.ensure_l2_slot(metadata, piece.start)?;
                self.orphan(metadata, old)?;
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
        while let Some(cluster) = metadata.orphans.pop() {
            let cluster = self.checked(metadata, cluster)?;
            metadata.refcounts.release(&self.store, cluster)?;
        }
        Ok(())
    }
}

impl Disk for Qcow2 {
    fn size(&self) -> u64 {
        self.header.size
    }

    fn read(&self, offset: u64, target: &Buffers<'_>) -> io::Result<()> {
        let metadata = self.shared();
        self.pieces(offset, target.len() as u64)
            .try_for_each(|piece| {
                let part =
                    target.slice((piece.start - offset) as usize..(piece.end - offset) as usize);
                self.read_piece(&metadata, piece.start, &part)
            })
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
        if self.shared().pending.is_empty() {
            return self.sync();
        }
        self.commit(&mut *self.exclusive()?)
    }

    fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        self.autoclear()?;
        self.pieces(offset, len)
            .try_for_each(|piece| self.drop_cluster(&piece, false).map(drop))
    }

    fn write_zeroes(&self, offset: u64, len: u64, _may_free: bool) -> io::Result<()> {
        self.autoclear()?;
        self.pieces(offset, len)
            .try_for_each(|piece| match self.drop_cluster(&piece, true)? {
                true => Ok(()),
                false => fill_with_zeroes(self, piece.start, piece.end - piece.start),
            })
    }
}
