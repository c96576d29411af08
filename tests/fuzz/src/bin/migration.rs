//! A real migration's stream, edited, and given to a receiver that builds the machine on KVM.
#![no_main]

use std::cell::RefCell;
use std::fs;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;

use husk_rig::{Edit, edit};
use serde_json::{from_value, json};
use spec::{MigrationReceive, MigrationSend};
use vmm::seccomp::Seccomp;
use vmm::{Control, HostResources, Options};

const STATE_HEADER_LEN: usize = 24;

/// A VMM with a small VM configured. `tools/dev fuzz` has put a kernel in the working folder.
fn configure(control: &mut Control, disk: &str) {
    fs::write(disk, [7; 8192]).unwrap();
    let config = json!({
        "boot-source": {"kernel_image_path": "idle.elf"},
        "machine-config": {"vcpu_count": 1, "mem_size_mib": 16},
        "drives": [{"drive_id": "disk", "is_root_device": false, "path_on_host": disk}],
        "serial": {"serial_out_path": "/dev/null"},
    });
    let set = |old: &mut _| {
        *old = from_value(config).unwrap();
        Ok(())
    };
    control.configure(set).unwrap();
}

fn new_control() -> Control {
    let options = Options {
        pci: true,
        seccomp: Seccomp::OFF,
        mmds_size_limit: 1024,
    };
    Control::new(options, HostResources::default()).unwrap()
}

/// Has `target` take the stream whose other end `feed` is given.
fn receive<T: Send>(target: &mut Control, feed: impl FnOnce(&UnixStream) -> T + Send) -> (bool, T) {
    target.forget_machine();
    configure(target, "target.raw");
    let (near, far) = UnixStream::pair().unwrap();
    target.lend("link".into(), vec![far.into()], None).unwrap();
    let request = MigrationReceive {
        connection: "link".into(),
        copy_drives: vec!["disk".into()],
    };
    thread::scope(|scope| {
        let fed = scope.spawn(|| feed(&near));
        (target.receive_now(&request).is_ok(), fed.join().unwrap())
    })
}

/// Records what a real source says to a real target.
fn record() -> (Control, Vec<u8>) {
    let (near, far) = UnixStream::pair().unwrap();
    thread::spawn(move || {
        let mut source = new_control();
        configure(&mut source, "source.raw");
        source.start().unwrap();
        source.pause("").unwrap();
        source.lend("link".into(), vec![far.into()], None).unwrap();
        source
            .send_migration(MigrationSend::new("link".into()))
            .unwrap();
        source.run();
    });
    let mut target = new_control();
    let (is_whole, stream) = receive(&mut target, |to_target| {
        thread::scope(|scope| {
            scope.spawn(|| {
                let _ = io::copy(&mut { to_target }, &mut &near);
                near.shutdown(Shutdown::Both)
            });
            let (mut stream, mut chunk) = (Vec::new(), [0; 4096]);
            while let Ok(len @ 1..) = (&near).read(&mut chunk) {
                stream.extend(&chunk[..len]);
                let _ = { to_target }.write_all(&chunk[..len]);
            }
            stream
        })
    });
    assert!(is_whole);
    (target, stream)
}

/// Gives each state file in the stream the checksum that fits it, so that edits get past that.
fn mend_checksums(stream: &mut [u8]) {
    for start in 0..stream.len().saturating_sub(STATE_HEADER_LEN) {
        let (header, rest) = stream[start..].split_at_mut(STATE_HEADER_LEN);
        if header.starts_with(b"HUSKSNAP")
            && let len = u32::from_le_bytes(header[16..20].try_into().unwrap())
            && let Some(payload) = rest.get(..len as usize)
        {
            header[20..].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
        }
    }
}

thread_local! {
    static TARGET: RefCell<(Control, Vec<u8>)> = RefCell::new(record());
}

libfuzzer_sys::fuzz_target!(|edits: Vec<Edit>| {
    TARGET.with_borrow_mut(|(target, original)| {
        let mut stream = original.clone();
        edit(&mut stream, &edits);
        mend_checksums(&mut stream);
        let (is_whole, _) = receive(target, |mut link| {
            let _ = link.write_all(&stream);
            link.shutdown(Shutdown::Write)
        });
        assert!(is_whole || !edits.is_empty());
    });
});
