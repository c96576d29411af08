//! virtio-fs with the real virtiofsd, which is replaced by a new one at each restore.

use std::cell::RefCell;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::rc::Rc;

use husk_rig::{Address, Part, Rig, Step, Wiring, catalog};
use husk_tests::{TempDir, fixture, random_bytes, scratch, wait_for};
use proptest::collection::vec;
use proptest::prelude::*;

use super::{seeded, wiring};

const REQUESTS: usize = 1;
const ROOT: u64 = 1;

// FUSE's opcodes.
const WRITE: u32 = 16;
const INIT: u32 = 26;
const CREATE: u32 = 35;

/// Each ends by itself when its connection is closed, unless a driver has made it hang.
#[derive(Default)]
struct Servers(Vec<Child>);

impl Drop for Servers {
    fn drop(&mut self) {
        for server in &mut self.0 {
            let _ = server.kill();
            let _ = server.wait();
        }
    }
}

fn share(wiring: Wiring, folder: &TempDir) -> Rig {
    let (folder, servers) = (
        folder.path().to_owned(),
        Rc::new(RefCell::new(Servers::default())),
    );
    let connect = move || {
        let listener = catalog::listener();
        listener.set_nonblocking(false)?;
        let stream = UnixStream::connect_addr(&listener.local_addr()?)?;
        let server = Command::new(fixture("helpers/virtiofsd"))
            .args(["--fd=0", "--inode-file-handles=never", "--shared-dir"])
            .arg(&folder)
            .stdin(OwnedFd::from(listener))
            .stderr(Stdio::null())
            .spawn()?;
        servers.borrow_mut().0.push(server);
        Ok(stream)
    };
    Rig::with_shared_memory(wiring, catalog::fs(connect))
}

fn offer(rig: &mut Rig, opcode: u32, node: u64, body: &[u8]) {
    let len_and_opcode = (40 + body.len() as u64) | u64::from(opcode) << 32;
    let header = [len_and_opcode, 1, node, 0, 0]
        .map(u64::to_le_bytes)
        .concat();
    let parts = [
        Part::Readable(&header),
        Part::Readable(body),
        Part::Writable(512),
    ];
    assert!(rig.offer(REQUESTS, &parts));
}

/// The body of the next answer, which must not be an error.
#[track_caller]
fn answer(rig: &mut Rig) -> Vec<u8> {
    let mut header = wait_for("an answer", || rig.take(REQUESTS));
    assert_eq!(header[4..8], [0; 4]);
    header.split_off(16)
}

/// Mounts the share and makes a file in it, whose node and handle are returned.
fn mount_and_create(rig: &mut Rig) -> [u64; 2] {
    let words = |words: [u32; 4]| words.map(u32::to_le_bytes).concat();
    offer(rig, INIT, 0, &words([7, 31, 0, 0]));
    answer(rig);
    let how = words([libc::O_WRONLY as u32, 0o100_644, 0, 0]);
    offer(rig, CREATE, ROOT, &[&how[..], b"file\0"].concat());
    let created = answer(rig);
    [0, 128].map(|offset| u64::from_le_bytes(created[offset..].as_chunks().0[0]))
}

proptest! {
    #![proptest_config(seeded(6))]

    #[test]
    fn an_open_file_gets_each_write_once_whenever_a_restore_comes(
        wiring in wiring(),
        writes in vec((1..5000usize, any::<bool>()), 1..10),
    ) {
        let (folder, mut model) = (scratch(), Vec::new());
        let mut rig = share(wiring, &folder);
        let [node, handle] = mount_and_create(&mut rig);
        for (seed, (len, restores)) in (0..).zip(writes) {
            let data = random_bytes(seed, len);
            let place = [handle, model.len() as u64, len as u64, 0, 0].map(u64::to_le_bytes);
            offer(&mut rig, WRITE, node, &[place.as_flattened(), &data].concat());
            if restores {
                let saved = rig.save();
                rig.restore(&saved).unwrap();
                rig.resume();
            }
            prop_assert_eq!(&answer(&mut rig)[..4], (len as u32).to_le_bytes());
            model.extend(data);
        }
        rig.settle();
        prop_assert_eq!(rig.take(REQUESTS), None);
        prop_assert!(fs::read(folder.path().join("file")).unwrap() == model);
    }
}

/// Pausing must not leave a request in a stopped queue, which can make virtiofsd spin.
#[test]
fn a_pause_lets_the_server_answer_first() {
    let folder = scratch();
    let mut rig = share(Wiring::Pci, &folder);
    let [node, handle] = mount_and_create(&mut rig);
    let write = [handle, 0, 8, 0, 0, 7].map(u64::to_le_bytes);
    for _ in 0..100 {
        offer(&mut rig, WRITE, node, write.as_flattened());
        rig.pause();
        assert!(rig.take(REQUESTS).is_some());
        rig.resume();
    }
}

/// The queues are virtiofsd's to check. The VMM's part is to get them back, whatever became of it.
#[test]
fn a_broken_queue_costs_the_guest_at_most_its_share() {
    const NEXT: u8 = 1;
    const INDIRECT: u8 = 4;
    let tricks = [
        (Address::NearRings(0x4000), 64, NEXT, 0),
        (Address::NearRings(0x4000), 64, NEXT, 200),
        (Address::NearRings(0x800), 16, INDIRECT, 0),
        (Address::NearRings(0x4000), u32::MAX, 0, 0),
        (Address::NearEndOfRam(-2), 64, 0, 0),
        (Address::Anywhere(u64::MAX - 1), 64, 0, 0),
    ];
    for wiring in [Wiring::Mmio, Wiring::Pci] {
        for (address, len, flags, next) in tricks {
            let folder = scratch();
            let mut rig = share(wiring, &folder);
            // From here on the server has the queues.
            mount_and_create(&mut rig);
            let (queue, index) = (REQUESTS as u8, 0);
            rig.apply(&Step::Describe {
                queue,
                index,
                address,
                len,
                flags,
                next,
            });
            rig.apply(&Step::Announce { queue, head: index });
            rig.settle();
            rig.initialise(u64::MAX);
            offer(
                &mut rig,
                INIT,
                0,
                &[7, 31, 0, 0].map(u32::to_le_bytes).concat(),
            );
            wait_for("an answer, or a device that says it has failed", || {
                rig.take(REQUESTS)
                    .map(drop)
                    .or(rig.needs_reset().then_some(()))
            });
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        }
    }
}
