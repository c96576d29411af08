//! Compressed clusters.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Mutex;

use miniz_oxide::inflate::core::inflate_flags::TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF;
use miniz_oxide::inflate::core::{DecompressorOxide, decompress};
use ruzstd::decoding::StreamingDecoder;

use super::corrupt;
use super::header::{Compression, Header};
use crate::disk::{Disk, HostFile};
use crate::{Buffers, lock};

/// Keeps the last cluster, since a guest reads one in many small pieces.
///
/// Husk never writes a compressed cluster, so what was at an offset is never stale.
#[derive(Default)]
pub struct Decompressor(Mutex<(Range<u64>, Vec<u8>)>);

impl Decompressor {
    /// Fills `target` from `skip` bytes into the cluster that is stored in `stored`.
    pub fn read(
        &self,
        file: &HostFile,
        header: &Header,
        stored: Range<u64>,
        skip: usize,
        target: &Buffers<'_>,
    ) -> io::Result<()> {
        let mut last = lock(&self.0);
        if last.0 != stored {
            let mut input = vec![0; (stored.end - stored.start) as usize];
            file.read(stored.start, &input.as_mut_slice().into())?;
            let mut cluster = vec![0; header.cluster_len as usize];
            let whole = match header.compression {
                Compression::Deflate => inflate(&input, &mut cluster),
                Compression::Zstd => unzstd(&input, &mut cluster).is_some(),
            };
            if !whole {
                return Err(corrupt("a compressed cluster does not decompress"));
            }
            *last = (stored, cluster);
        }
        target.write(0, &last.1[skip..]);
        Ok(())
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
        let frame = StreamingDecoder::new(&mut input).ok()?;
        io::copy(&mut frame.take(cluster.len() as u64), &mut cluster).ok()?;
    }
    Some(())
}
