//! The header and tables of a qcow2 image, which is read and then written.
#![no_main]

use std::io;

use devices::disk::{Image, Layer, boot_record};
use husk_rig::catalog::file_with;
use spec::DiskFormat;

fn exercise(bytes: &[u8], has_base: bool, writable: bool) -> io::Result<()> {
    let layer = |bytes, format| Layer {
        name: "layer".into(),
        file: file_with(bytes),
        format,
        data_file: None,
    };
    let mut layers = vec![layer(bytes, DiskFormat::Qcow2)];
    layers.extend(has_base.then(|| layer(&[1; 4096], DiskFormat::Raw)));
    let disk = Image::open(layers, writable, false)?.disk;
    boot_record(&*disk, false)?;
    boot_record(&*disk, true)?;
    let (size, mut buffer) = (disk.size() / 512 * 512, [2; 2048]);
    let Some(last) = size.checked_sub(buffer.len() as u64) else {
        return Ok(());
    };
    for offset in [0, 1536, 4096, 32_256, last].map(|offset| offset.min(last)) {
        // One bad cluster must not hide the code behind the others.
        let _ = disk.read(offset, &buffer.as_mut_slice().into());
        if writable {
            let _ = disk.write(offset, &buffer[..1024].as_mut().into());
            let _ = disk.write_zeroes(offset + 512, 1024, offset != 0);
            let _ = disk.discard(offset + 1024, 1024);
            disk.flush()?;
        }
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = exercise(bytes, false, false);
    let _ = exercise(bytes, false, true).or_else(|_| exercise(bytes, true, true));
});
