//! The layers of an OCI image, which are made into a disk.
#![no_main]

use husk_rig::catalog::file_with;
use layers::DiskBuilder;

const RECORD_LEN: usize = 512;
const MAGIC: std::ops::Range<usize> = 257..262;
const CHECKSUM: std::ops::Range<usize> = 148..156;

/// Nearly every change to a header would otherwise stop at its checksum.
fn mend_checksums(archive: &mut [u8]) {
    for record in archive.as_chunks_mut::<RECORD_LEN>().0 {
        if record[MAGIC] == *b"ustar" {
            record[CHECKSUM].fill(b' ');
            let sum: u32 = record.iter().copied().map(u32::from).sum();
            record[CHECKSUM].copy_from_slice(format!("{sum:07o}\0").as_bytes());
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut bytes = bytes.to_vec();
    mend_checksums(&mut bytes);
    let (mut builder, mut rest) = (DiskBuilder::new(file_with(&[])), &bytes[..]);
    // Each layer ends at a record of zeroes, and the next begins there.
    while !rest.is_empty() {
        if builder.add_layer(&mut rest).is_err() {
            return;
        }
    }
    let _ = builder.extract_container_disk(&file_with(&[]));
    let _ = builder.finish();
});
