//! SCSI commands and task management, for a disk or a CD-ROM drive whose disc comes and goes.
#![no_main]

use std::os::unix::fs::FileExt;

use arbitrary::Arbitrary;
use devices::disk::Image;
use devices::virtio::ImageDrive;
use devices::virtio::scsi::Scsi;
use husk_rig::{Part, Rig, Step, Wiring, catalog, scsi};

static CONTENTS: [u8; 64 << 10] = [1; _];
const INQUIRY: [u8; 6] = [0x12, 0, 0, 0, 36, 0];

#[derive(Arbitrary, Debug)]
enum Move {
    Any(Step),
    Command {
        cdb: [u8; 16],
        data: Vec<u8>,
        /// The data is padded with zeroes to this length.
        data_len: u16,
        room: u16,
    },
    Control {
        kind: u8,
        function: u8,
    },
    PressEject,
    /// Takes the disc out for a moment.
    ChangeDisc([u8; 16]),
}

libfuzzer_sys::fuzz_target!(|input: (Wiring, [bool; 4], Vec<Move>)| {
    let (wiring, [cdrom, read_only, writeback, without_ring], moves) = input;
    let config = spec::Drive {
        cdrom,
        is_read_only: Some(read_only || cdrom),
        cache_type: match writeback {
            true => spec::CacheType::Writeback,
            false => spec::CacheType::Unsafe,
        },
        io_engine: without_ring.then_some(spec::IoEngine::Sync),
        ..Default::default()
    };
    let file = catalog::file_with(&CONTENTS);
    let recipe = catalog::scsi(file.try_clone().unwrap(), config.clone());
    let mut rig = Rig::new(wiring, recipe);
    let replace = |rig: &Rig, image| {
        rig.pause();
        rig.with_device(|drive: &mut Scsi| drive.replace(image))
            .unwrap();
        rig.resume();
    };
    for next in moves {
        match next {
            Move::Any(step) => rig.apply(&step),
            Move::Command {
                cdb,
                mut data,
                data_len,
                room,
            } => {
                data.resize(data_len.into(), 0);
                rig.offer_command(&cdb, &data, room.into());
            }
            Move::Control { kind, function } => {
                let header = [kind % 4, function].map(|field| u32::from(field).to_le_bytes());
                let request = [header.as_flattened(), &scsi::DRIVE, &[0; 8]].concat();
                rig.offer(
                    scsi::CONTROL,
                    &[Part::Readable(&request), Part::Writable(5)],
                );
            }
            Move::PressEject => drop(rig.with_device(|drive: &mut Scsi| drive.request_eject())),
            Move::ChangeDisc(cdb) => {
                replace(&rig, Image::empty());
                // The first only hears of the change.
                for _ in 0..2 {
                    rig.offer_command(&cdb, &[], 4096);
                }
                replace(&rig, catalog::image(&file, &config).unwrap());
            }
        }
    }
    rig.apply(&Step::Collect);
    // Whatever went before, a reset brings the drive back.
    rig.initialise(u64::MAX);
    assert_eq!(
        rig.command(&INQUIRY, &[], 36).map(|data| data.len()),
        Ok(36)
    );
    drop(rig);

    assert_eq!(file.metadata().unwrap().len(), CONTENTS.len() as u64);
    let mut after = vec![0; CONTENTS.len()];
    file.read_exact_at(&mut after, 0).unwrap();
    assert!(!config.read_only() || after == CONTENTS);
});
