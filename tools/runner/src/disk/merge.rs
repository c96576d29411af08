//! Merges a chain of qcow2 overlays into one image.
//!
//! Every clone adds an overlay to each disk. Without merging, a line of clones and snapshots would
//! grow deeper and larger without end.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use qcow2::{CLUSTER, Header};
use spec::DiskFormat;

const OFFSET_MASK: u64 = 0x00ff_ffff_ffff_fe00;
const READS_ZERO: u64 = 1;
const COMPRESSED: u64 = 1 << 62;
/// The cluster's refcount is exactly one.
const COPIED: u64 = 1 << 63;
const ENTRIES_PER_TABLE: u64 = CLUSTER / 8;
const REFCOUNTS_PER_BLOCK: u64 = CLUSTER / 2;

/// A qcow2 image of the plain kind that `qcow2::create` makes, with its tables read.
pub struct Overlay<'a> {
    file: &'a File,
    size: u64,
    /// Where each cluster that the image has is in the file, or `None` if it reads as zeroes.
    clusters: BTreeMap<u64, Option<u64>>,
}

impl<'a> Overlay<'a> {
    /// Gives `None` for an image that uses more of qcow2, such as compressed clusters.
    pub fn read(file: &'a File) -> Result<Option<Self>> {
        let header = Header::read(file)?;
        let Some(l1_offset) = header.plain_l1_offset() else {
            return Ok(None);
        };
        let cluster_count = header.size().div_ceil(CLUSTER);
        let l1 = read_table(file, l1_offset, cluster_count.div_ceil(ENTRIES_PER_TABLE))?;
        let mut clusters = BTreeMap::new();
        for (table, l1_entry) in (0..).zip(l1).filter(|(_, entry)| entry & OFFSET_MASK != 0) {
            let l2 = read_table(file, l1_entry & OFFSET_MASK, ENTRIES_PER_TABLE)?;
            for (index, entry) in (table * ENTRIES_PER_TABLE..cluster_count).zip(l2) {
                if entry & COMPRESSED != 0 {
                    return Ok(None);
                } else if entry & READS_ZERO != 0 {
                    clusters.insert(index, None);
                } else if entry & OFFSET_MASK != 0 {
                    clusters.insert(index, Some(entry & OFFSET_MASK));
                }
            }
        }
        Ok(Some(Self {
            file,
            size: header.size(),
            clusters,
        }))
    }

    /// Fills `buffer` with the guest's cluster `index`, which is at `offset` in the file.
    fn read_cluster(&self, index: u64, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        // What lies past the end of the disk, or of the file, reads as zeroes.
        buffer.fill(0);
        let len = CLUSTER.min(self.size - index * CLUSTER) as usize;
        let mut done = 0;
        while done < len {
            match self
                .file
                .read_at(&mut buffer[done..len], offset + done as u64)?
            {
                0 => break,
                count => done += count,
            }
        }
        Ok(())
    }
}

/// Writes to the empty file `target` an image that reads as `overlays` do, given from the top down.
///
/// `backing` is the format of the image under them, if there is one. `report` is told how many
/// bytes are done, and of how many; its error ends the work.
pub fn merge(
    overlays: &[Overlay],
    backing: Option<DiskFormat>,
    target: &File,
    mut report: impl FnMut(u64, u64) -> Result<()>,
) -> Result<()> {
    let size = overlays.first().context("there is nothing to merge")?.size;
    let mut newest = BTreeMap::new();
    for overlay in overlays.iter().rev() {
        let clusters = overlay.clusters.iter();
        newest.extend(clusters.map(|(&index, &offset)| (index, (overlay, offset))));
    }
    qcow2::create(
        target,
        size,
        backing.map(|format| ("snapshot".as_ref(), format)),
    )?;
    let mut image = Appender {
        file: target,
        end: target.metadata()?.len(),
    };

    let (mut buffer, zeroes) = (vec![0; CLUSTER as usize], vec![0; CLUSTER as usize]);
    let newest = Vec::from_iter(newest);
    let (mut done, total) = (0, newest.len() as u64 * CLUSTER);
    for group in newest.chunk_by(|a, b| a.0 / ENTRIES_PER_TABLE == b.0 / ENTRIES_PER_TABLE) {
        let mut l2 = vec![[0; 8]; ENTRIES_PER_TABLE as usize];
        for &(index, (overlay, offset)) in group {
            if let Some(offset) = offset {
                overlay.read_cluster(index, offset, &mut buffer)?;
            }
            let entry = match offset {
                Some(_) if buffer != zeroes => image.append(&buffer)? | COPIED,
                _ => READS_ZERO,
            };
            l2[(index % ENTRIES_PER_TABLE) as usize] = entry.to_be_bytes();
            done += CLUSTER;
            report(done, total)?;
        }
        let l1_entry = image.append(l2.as_flattened())? | COPIED;
        let l1_slot = qcow2::L1_OFFSET + group[0].0 / ENTRIES_PER_TABLE * 8;
        target.write_all_at(&l1_entry.to_be_bytes(), l1_slot)?;
    }
    image.write_refcounts()
}

/// Adds clusters to the end of a new image, in which every cluster is used exactly once.
struct Appender<'a> {
    file: &'a File,
    end: u64,
}

impl Appender<'_> {
    /// Gives the cluster's offset.
    fn append(&mut self, cluster: &[u8]) -> io::Result<u64> {
        let offset = self.end;
        self.file.write_all_at(cluster, offset)?;
        self.end += CLUSTER;
        Ok(offset)
    }

    fn write_refcounts(mut self) -> Result<()> {
        // The blocks that are added here need refcounts too.
        let mut blocks = vec![qcow2::REFCOUNT_BLOCK_OFFSET];
        while (blocks.len() as u64) * REFCOUNTS_PER_BLOCK < self.end / CLUSTER {
            blocks.push(self.append(&vec![0; CLUSTER as usize])?);
        }
        ensure!(
            blocks.len() as u64 <= ENTRIES_PER_TABLE,
            "the merged overlay would hold over 16 TiB"
        );
        for (index, block) in (0..).zip(blocks) {
            let count = REFCOUNTS_PER_BLOCK.min(self.end / CLUSTER - index * REFCOUNTS_PER_BLOCK);
            let refcounts = 1u16.to_be_bytes().repeat(count as usize);
            self.file.write_all_at(&refcounts, block)?;
            let slot = qcow2::REFCOUNT_TABLE_OFFSET + index * 8;
            self.file.write_all_at(&block.to_be_bytes(), slot)?;
        }
        Ok(())
    }
}

fn read_table(file: &File, offset: u64, entries: u64) -> io::Result<Vec<u64>> {
    let mut table = vec![[0; 8]; entries as usize];
    file.read_exact_at(table.as_flattened_mut(), offset)?;
    Ok(table.into_iter().map(u64::from_be_bytes).collect())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn shell(folder: &tempfile::TempDir, script: &str) {
        let output = Command::new("sh")
            .args(["-ec", script])
            .current_dir(folder)
            .output()
            .unwrap();
        assert!(output.status.success(), "needs qemu-utils: {output:?}");
    }

    #[test]
    fn qemu_reads_the_merged_image_as_it_reads_the_chain() {
        let folder = tempfile::tempdir().unwrap();
        shell(
            &folder,
            "seq 1000000 | head -c 3M >snapshot
            qemu-img create -f qcow2 -b snapshot -F raw middle 3146240
            qemu-io middle -c 'write -P 1 0 1M' -c 'write -z 2M 128k' -c 'write -P 2 3M 512'
            qemu-img create -f qcow2 -b middle -F qcow2 top 2G
            qemu-io top -c 'write -P 3 4k 4k' -c 'write -P 0 128k 64k' -c 'write -P 4 1500M 70k'
            qemu-img convert -c -O qcow2 snapshot packed",
        );
        let files = ["top", "middle", "packed"].map(|name| File::open(folder.path().join(name)));
        let [top, middle, packed] = files
            .each_ref()
            .map(|file| Overlay::read(file.as_ref().unwrap()).unwrap());
        assert!(packed.is_none());
        let (overlays, raw) = ([top.unwrap(), middle.unwrap()], Some(DiskFormat::Raw));
        let target = File::create_new(folder.path().join("merged")).unwrap();
        merge(&overlays, raw, &target, |_, _| Ok(())).unwrap();
        shell(
            &folder,
            "qemu-img check merged; qemu-img compare merged top",
        );
    }
}
