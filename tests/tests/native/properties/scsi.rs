//! SCSI disks and CD-ROM drives, command by command.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use devices::disk::Image;
use devices::virtio::ImageDrive;
use devices::virtio::scsi::Scsi;
use husk_rig::scsi::{CONTROL, DRIVE, EVENTS, Failure, cdb};
use husk_rig::{Part, Rig, Wiring, catalog};
use husk_tests::{json, random_bytes, wait_for};
use proptest::collection::vec;
use proptest::prelude::*;

use super::{seeded, wiring};

const TEST_UNIT_READY: [u8; 6] = [0; 6];
const READ_CAPACITY: u8 = 0x25;
const READ: u8 = 0x28;
const WRITE: u8 = 0x2a;
const WRITE_SAME: u8 = 0x41;

const BLOCKS: usize = 64;

fn config(mut fields: serde_json::Value) -> spec::Drive {
    (fields["drive_id"], fields["is_root_device"]) = (json!("drive"), json!(false));
    serde_json::from_value(fields).unwrap()
}

fn drive(file: &File, fields: serde_json::Value) -> Rig {
    let recipe = catalog::scsi(file.try_clone().unwrap(), config(fields));
    Rig::new(Wiring::Pci, recipe)
}

fn sense(code: [u8; 3]) -> Result<Vec<u8>, Failure> {
    Err(Failure::Sense(code))
}

fn restore(rig: &mut Rig) {
    let saved = rig.save();
    rig.restore(&saved).unwrap();
    rig.resume();
}

fn replace(rig: &Rig, image: Image) {
    rig.pause();
    rig.with_device(|drive: &mut Scsi| drive.replace(image))
        .unwrap();
    rig.resume();
}

proptest! {
    #![proptest_config(seeded(48))]

    /// Each restore comes straight after the kick, so it may find the command at any stage.
    #[test]
    fn a_scsi_command_is_done_once_whenever_a_restore_comes(
        wiring in wiring(),
        commands in vec((0..3, 0..4usize, 0..BLOCKS - 8, 1..8u8, any::<bool>()), 0..60),
    ) {
        let mut model = random_bytes(0, BLOCKS * 512);
        let file = catalog::file_with(&model);
        let recipe = catalog::scsi(file.try_clone().unwrap(), config(json!({})));
        let mut rig = Rig::new(wiring, recipe);
        for (seed, (kind, form, first, count, restores)) in (1..).zip(commands) {
            let place = &mut model[first * 512..][..usize::from(count) * 512];
            let first = first as u8;
            // Reads of 6, 10, 12 and 16 bytes. A write's opcode is 2 more.
            let mut transfer = [
                vec![0x08, 0, 0, first, count],
                cdb(READ, first.into(), count.into()),
                vec![0xa8, 0, 0, 0, 0, first, 0, 0, 0, count],
                vec![0x88, 0, 0, 0, 0, 0, 0, 0, 0, first, 0, 0, 0, count],
            ][form].clone();
            let mut expected = Vec::new();
            if kind == 0 {
                rig.offer_command(&transfer, &[], place.len() + form);
                expected = place.into();
            } else if kind == 1 {
                transfer[0] += 2;
                place.copy_from_slice(&random_bytes(seed, place.len()));
                rig.offer_command(&transfer, place, 0);
            } else {
                place.fill(0);
                rig.offer_command(&cdb(WRITE_SAME, first.into(), count.into()), &[0; 512], 0);
            }
            if restores {
                restore(&mut rig);
            }
            prop_assert!(wait_for("the answer", || rig.take_answer()) == Ok(expected));
        }
        rig.settle();
        prop_assert_eq!(rig.take_answer(), None);
        let mut stored = vec![0; model.len()];
        file.read_exact_at(&mut stored, 0).unwrap();
        prop_assert!(stored == model);
    }
}

#[test]
fn a_bad_scsi_command_is_refused_with_its_reason_and_writes_nothing() {
    let contents = random_bytes(1, BLOCKS * 512);
    let file = catalog::file_with(&contents);
    let mut rig = drive(&file, json!({}));
    let far = [&[0x8a, 0][..], &[0xff; 8], &[0, 0, 0, 1]].concat();
    let unmap_far = [
        &[0, 22, 0, 16, 0, 0, 0, 0][..],
        &[0xff; 8],
        &[0, 0, 0, 2, 0, 0, 0, 0],
    ]
    .concat();
    let cases = [
        (cdb(WRITE, 63, 2), vec![0; 1024], sense([5, 0x21, 0])),
        (far, vec![0; 512], sense([5, 0x21, 0])),
        (cdb(0x42, 0, 24), unmap_far, sense([5, 0x21, 0])),
        (cdb(0x42, 0, 24), vec![0; 23], sense([5, 0x1a, 0])),
        (cdb(WRITE, 0, 2), vec![0; 1023], Err(Failure::Transport(1))),
        (cdb(READ, 0, 1), vec![], Err(Failure::Transport(1))),
        (cdb(WRITE_SAME, 0, 0), vec![0; 512], sense([5, 0x24, 0])),
        (cdb(WRITE_SAME, 0, 1), vec![1; 512], sense([5, 0x26, 0])),
        (vec![0x04], vec![], sense([5, 0x20, 0])),
    ];
    for (command, data, expected) in cases {
        assert_eq!(rig.command(&command, &data, 0), expected, "{command:x?}");
    }
    let both_ways = rig.command(&cdb(WRITE, 0, 1), &[0; 512], 512);
    assert_eq!(both_ways, Err(Failure::Transport(9)));
    drop(rig);
    let mut rig = drive(&file, json!({"is_read_only": true}));
    assert_eq!(
        rig.command(&cdb(WRITE, 0, 1), &[0; 512], 0),
        sense([7, 0x27, 0])
    );
    assert!(rig.command(&cdb(READ, 0, 64), &[], contents.len()) == Ok(contents));
}

#[test]
fn a_scsi_disk_claims_no_discards_or_units_that_it_lacks() {
    let mut rig = drive(
        &catalog::file_with(&[0; 512]),
        json!({"is_read_only": true}),
    );
    let block_limits = rig.command(&[0x12, 1, 0xb0, 0, 64], &[], 64).unwrap();
    assert_eq!(block_limits[20..], [0; 44]);
    let mut units = |select| rig.command(&[0xa0, 0, select, 0, 0, 0, 0, 0, 0, 16], &[], 16);
    let (all, well_known) = (units(0).unwrap(), units(1).unwrap());
    assert_eq!((all[3], well_known[3]), (8, 0));
}

#[test]
fn a_disc_whose_file_has_grown_is_a_new_disc() {
    let file = catalog::file_with(&[1; 2048]);
    let mut rig = drive(&file, json!({"cdrom": true}));
    rig.offer(EVENTS, &[Part::Writable(16)]);
    file.set_len(4096).unwrap();
    rig.with_device(|drive: &mut Scsi| drive.grow(None))
        .unwrap();
    rig.settle();
    assert_eq!(rig.command(&TEST_UNIT_READY, &[], 0), sense([6, 0x28, 0]));
    assert_eq!(rig.command(&cdb(READ, 1, 1), &[], 2048), Ok(vec![0; 2048]));
    assert_eq!(rig.take(EVENTS), None);
}

#[test]
fn an_abort_is_answered_only_after_the_commands_before_it() {
    let limit = json!({"ops": {"size": 1, "refill_time": 3_600_000}});
    let mut rig = drive(
        &catalog::file_with(&[7; 512]),
        json!({"rate_limiter": limit}),
    );
    assert!(rig.command(&cdb(READ, 0, 1), &[], 512).is_ok());
    rig.offer_command(&cdb(READ, 0, 1), &[], 512);
    let abort = [&[0; 8][..], &DRIVE, &[0; 8]].concat();
    rig.offer(CONTROL, &[Part::Readable(&abort), Part::Writable(1)]);
    rig.settle();
    assert_eq!((rig.take(CONTROL), rig.take_answer()), (None, None));

    rig.with_device(|drive: &mut Scsi| drive.set_rate_limit(None));
    assert_eq!(wait_for("the abort's answer", || rig.take(CONTROL)), [0]);
    assert_eq!(rig.take_answer(), Some(Ok(vec![7; 512])));
}

#[test]
fn a_scsi_write_that_the_host_fails_is_reported_or_kept_for_a_retry() {
    let file = catalog::file_with(&[0; 512]);
    let unwritable = File::open(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap();
    let mut rig = drive(&unwritable, json!({"on_error": "Report"}));
    assert_eq!(
        rig.command(&cdb(WRITE, 0, 1), &[7; 512], 0),
        sense([3, 0x0c, 0])
    );
    drop(rig);

    let mut rig = drive(&unwritable, json!({}));
    rig.offer_command(&cdb(WRITE, 0, 1), &[7; 512], 0);
    rig.settle();
    assert_eq!(rig.take_answer(), None);
    replace(&rig, catalog::image(&file, &config(json!({}))).unwrap());
    assert_eq!(wait_for("the answer", || rig.take_answer()), Ok(Vec::new()));
    let mut stored = [0; 512];
    file.read_exact_at(&mut stored, 0).unwrap();
    assert_eq!(stored, [7; 512]);
}

#[test]
fn news_of_a_larger_scsi_disk_waits_for_the_guest_even_through_a_restore() {
    let mut rig = drive(&catalog::file_with(&[0; 512]), json!({}));
    rig.with_device(|drive: &mut Scsi| drive.grow(Some(4096)))
        .unwrap();
    restore(&mut rig);
    rig.offer(EVENTS, &[Part::Writable(16)]);
    let event = wait_for("the event", || rig.take(EVENTS));
    assert_eq!(event, [3, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0x2a, 9, 0, 0]);
    assert_eq!(rig.command(&TEST_UNIT_READY, &[], 0), sense([6, 0x2a, 9]));
    let capacity = rig.command(&cdb(READ_CAPACITY, 0, 0), &[], 8);
    assert_eq!(capacity.unwrap(), [0, 0, 0, 7, 0, 0, 2, 0]);
}

#[test]
fn a_tray_keeps_its_lock_its_position_and_its_news_through_restores() {
    let (lock, unlock) = ([0x1e, 0, 0, 0, 1], [0x1e]);
    let (open, close) = ([0x1b, 0, 0, 0, 2], [0x1b, 0, 0, 0, 3]);
    let mut rig = drive(&catalog::file_with(&[1; 4096]), json!({"cdrom": true}));
    let send = |rig: &mut Rig, command: &[u8]| {
        restore(rig);
        rig.command(command, &[], 2048)
    };
    // The event, and whether the tray is open (1) and has a disc that can be read (2).
    let poll =
        |rig: &mut Rig| send(rig, &[0x4a, 1, 0, 0, 0x10, 0, 0, 0, 8]).unwrap()[4..6].to_vec();
    let may_eject = |rig: &Rig| rig.with_device(|it: &mut Scsi| it.request_eject()).unwrap();

    send(&mut rig, &lock).unwrap();
    assert_eq!(send(&mut rig, &open), sense([5, 0x53, 2]));
    assert!(!may_eject(&rig));
    assert_eq!([poll(&mut rig), poll(&mut rig)], [[1, 2], [0, 2]]);
    send(&mut rig, &unlock).unwrap();
    send(&mut rig, &open).unwrap();
    assert!(may_eject(&rig));
    assert_eq!(poll(&mut rig), [3, 1]);
    assert_eq!(send(&mut rig, &cdb(READ, 0, 1)), sense([2, 0x3a, 2]));

    send(&mut rig, &close).unwrap();
    assert_eq!(poll(&mut rig), [2, 2]);
    assert_eq!(send(&mut rig, &cdb(READ, 1, 1)), sense([6, 0x28, 0]));
    assert_eq!(send(&mut rig, &cdb(READ, 1, 1)), Ok(vec![1; 2048]));

    replace(&rig, Image::empty());
    assert_eq!(rig.command(&TEST_UNIT_READY, &[], 0), sense([6, 0x28, 0]));
    assert_eq!(rig.command(&TEST_UNIT_READY, &[], 0), sense([2, 0x3a, 0]));
}
