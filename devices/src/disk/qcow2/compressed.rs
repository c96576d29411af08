//! Compressed clusters.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use miniz_oxide::inflate::core::inflate_flags::TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF;
use miniz_oxide::inflate::core::{DecompressorOxide, decompress};
use qcow2::corrupt;
use zstd::zstd_safe;

use super::layout::{Compression, Layout};
use super::wait::Wait;
use crate::disk::{Disk, HostFile};
use crate::{Buffers, lock};

/// How much is kept decompressed, within the two limits below.
const KEPT_BYTES: u64 = 1 << 20;
const MIN_KEPT_CLUSTERS: u64 = 4;
const MAX_KEPT_CLUSTERS: u64 = 64;

/// A cluster's contents. It is locked while the first reader fills it, and the others wait for that.
type Contents = Arc<Mutex<Option<Vec<u8>>>>;

/// Reads compressed clusters. It keeps the last few, since each of a guest's programs reads its
/// cluster in many small pieces.
///
/// Husk never writes a compressed cluster, so a kept one cannot go stale.
#[derive(Default)]
pub struct Decompressor(Mutex<VecDeque<(Range<u64>, Contents)>>);

impl Decompressor {
    /// Fills `target` from `skip` bytes into the cluster that is stored in `stored`.
    pub fn read(
        &self,
        file: &HostFile,
        layout: &Layout,
        stored: Range<u64>,
        skip: usize,
        target: &Buffers<'_>,
        wait: Wait,
    ) -> io::Result<()> {
        let contents = self.contents(&stored, layout);
        let mut contents = wait.lock(&contents)?;
        let cluster = match &mut *contents {
            Some(cluster) => cluster,
            // Decompressing would hold up the requests behind this one.
            None if wait == Wait::No => return Err(ErrorKind::WouldBlock.into()),
            None => contents.insert(read_cluster(file, layout, stored)?),
        };
        target.write(0, &cluster[skip..]);
        Ok(())
    }

    /// Finds or adds a cluster, as the most recently used.
    fn contents(&self, stored: &Range<u64>, layout: &Layout) -> Contents {
        let mut kept = lock(&self.0);
        let place = kept.iter().position(|(other, _)| other == stored);
        let found = place.and_then(|place| kept.remove(place));
        let contents = found.map(|(_, contents)| contents).unwrap_or_default();
        kept.push_front((stored.clone(), contents.clone()));
        kept.truncate(
            (KEPT_BYTES / layout.cluster_len).clamp(MIN_KEPT_CLUSTERS, MAX_KEPT_CLUSTERS) as usize,
        );
        contents
    }
}

fn read_cluster(file: &HostFile, layout: &Layout, stored: Range<u64>) -> io::Result<Vec<u8>> {
    let mut input = vec![0; (stored.end - stored.start) as usize];
    file.read(stored.start, &input.as_mut_slice().into())?;
    let mut cluster = vec![0; layout.cluster_len as usize];
    let is_whole = match layout.compression {
        Compression::Deflate => inflate(&input, &mut cluster),
        Compression::Zstd => unzstd(&input, &mut cluster).is_some(),
    };
    match is_whole {
        true => Ok(cluster),
        false => Err(corrupt("a compressed cluster does not decompress")),
    }
}

fn inflate(input: &[u8], cluster: &mut [u8]) -> bool {
    let flags = TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF;
    let (_, _, written) = decompress(
        &mut Box::<DecompressorOxide>::default(),
        input,
        cluster,
        0,
        flags,
    );
    written == cluster.len()
}

/// A cluster may be several frames, and is followed by unrelated bytes.
fn unzstd(mut input: &[u8], mut cluster: &mut [u8]) -> Option<()> {
    while !cluster.is_empty() {
        let frame = input.split_off(..zstd_safe::find_frame_compressed_size(input).ok()?)?;
        let len = zstd_safe::decompress(cluster, frame).ok()?;
        cluster = &mut cluster[len..];
    }
    Some(())
}
