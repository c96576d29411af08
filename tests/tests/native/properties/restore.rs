//! Devices that are saved and restored at any moment.

use std::os::unix::fs::FileExt;

use arbitrary::Unstructured;
use husk_rig::{Part, Recipe, Rig, Step, Wiring, catalog};
use husk_tests::{Netns, random_bytes, wait_for, wait_until};
use proptest::collection::vec;
use proptest::prelude::*;

use super::{seeded, tap, wiring};

/// Small numbers are the ones that mean something to a device.
fn step() -> impl Strategy<Value = Step> {
    vec(
        prop_oneof![3 => Just(0), 3 => 0u8..8, 2 => any::<u8>()],
        120,
    )
    .prop_flat_map(|rest| (any::<[u8; 4]>(), Just(rest)))
    .prop_map(|(kind, rest)| {
        let bytes = [&kind[..], &rest].concat();
        Unstructured::new(&bytes).arbitrary().unwrap()
    })
}

fn every_device(netns: &Netns) -> [(&'static str, Recipe); 10] {
    let disk = || catalog::file_with(&[0; 1 << 16]);
    [
        ("block", catalog::block(disk(), spec::Drive::default())),
        ("scsi", catalog::scsi(disk(), spec::Drive::default())),
        ("net", catalog::net(tap(netns, ""), None)),
        ("vsock", catalog::vsock(catalog::listener()).0),
        ("console", catalog::console(catalog::listener())),
        ("tablet", catalog::tablet()),
        ("rng", catalog::rng()),
        ("balloon", catalog::balloon()),
        ("mem", catalog::mem()),
        ("pmem", catalog::pmem()),
    ]
}

#[test]
fn save_then_restore_changes_nothing() {
    let netns = Netns::new();
    proptest!(seeded(48), |(wiring in wiring(), steps in vec(step(), 0..24))| {
        for (name, recipe) in every_device(&netns) {
            let mut rig = Rig::new(wiring, recipe);
            steps.iter().for_each(|step| rig.apply(step));
            let saved = rig.save();
            let appearance = rig.appearance();
            rig.restore(&saved).unwrap();
            prop_assert_eq!(rig.save(), saved, "the state of {}", name);
            prop_assert!(rig.appearance() == appearance, "what the driver sees of {}", name);
        }
    });
}

#[test]
fn a_reset_mends_a_device_that_was_saved_as_failed_before_it_started() {
    let mut rig = Rig::new(Wiring::Mmio, catalog::rng());
    rig.apply(&Step::Announce {
        queue: 0,
        head: 200,
    });
    wait_until("the device to fail", || rig.needs_reset());
    // In CBOR, a small number is one byte, which follows the name of its field.
    let mut saved = rig.save();
    let status = saved
        .windows(7)
        .position(|name| name == b"\x66status")
        .unwrap()
        + 7;
    assert_eq!(std::mem::take(&mut saved[status]), 0x0f);
    rig.restore(&saved).unwrap();
    rig.resume();
    rig.initialise(u64::MAX);
    assert!(!rig.needs_reset());
}

const SECTORS: usize = 64;

proptest! {
    #![proptest_config(seeded(64))]

    /// Each restore comes straight after the kick, so it may find the request at any stage.
    #[test]
    fn a_disk_request_is_done_once_whenever_a_restore_comes(
        wiring in wiring(),
        requests in vec((any::<bool>(), 0..SECTORS - 8, 1..8usize, any::<bool>()), 0..80),
    ) {
        let mut model = random_bytes(0, SECTORS * 512);
        let file = catalog::file_with(&model);
        let recipe = catalog::block(file.try_clone().unwrap(), spec::Drive::default());
        let mut rig = Rig::new(wiring, recipe);
        for (seed, (is_write, sector, sectors, restores)) in (1..).zip(requests) {
            let header = [u64::from(is_write), sector as u64].map(u64::to_le_bytes);
            let header = Part::Readable(header.as_flattened());
            let place = &mut model[sector * 512..][..sectors * 512];
            let expected = if is_write {
                place.copy_from_slice(&random_bytes(seed, place.len()));
                rig.offer(0, &[header, Part::Readable(place), Part::Writable(1)]);
                vec![0]
            } else {
                rig.offer(0, &[header, Part::Writable(place.len()), Part::Writable(1)]);
                [place, &[0][..]].concat()
            };
            if restores {
                let saved = rig.save();
                rig.restore(&saved).unwrap();
                rig.resume();
            }
            prop_assert!(wait_for("the answer", || rig.take(0)) == expected);
        }
        rig.settle();
        prop_assert_eq!(rig.take(0), None);
        let mut stored = vec![0; model.len()];
        file.read_exact_at(&mut stored, 0).unwrap();
        prop_assert!(stored == model);
    }
}
