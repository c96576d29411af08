//! A snapshot's state, edited and given a checksum that fits, and then restored on KVM.
#![no_main]

use std::cell::RefCell;
use std::fs;

use husk_rig::{Edit, edit};
use serde_json::{from_value, json};
use vmm::seccomp::Seccomp;
use vmm::{Control, HostResources, Options};

const HEADER_LEN: usize = 24;

/// Saves a small VM in the working folder, where `tools/dev fuzz` has put a kernel.
fn prepare() -> (Control, Vec<u8>) {
    let options = Options {
        pci: true,
        seccomp: Seccomp::OFF,
        mmds_size_limit: 0,
    };
    let mut control = Control::new(options, HostResources::default()).unwrap();
    let config = json!({
        "boot-source": {"kernel_image_path": "idle.elf"},
        "machine-config": {"vcpu_count": 1, "mem_size_mib": 16},
        "memory-hotplug": {"total_size_mib": 128},
        "serial": {"serial_out_path": "/dev/null"},
    });
    let set = |old: &mut _| {
        *old = from_value(config).unwrap();
        Ok(())
    };
    let request = json!({"snapshot_path": "state", "mem_file_path": "memory"});
    let saved = control
        .configure(set)
        .and_then(|()| control.start())
        .and_then(|()| control.pause(""))
        .and_then(|()| {
            control
                .create_snapshot(&from_value(request).unwrap())?
                .wait()
        });
    saved.unwrap();
    (control, fs::read("state").unwrap())
}

thread_local! {
    static VM: RefCell<(Control, Vec<u8>)> = RefCell::new(prepare());
}

libfuzzer_sys::fuzz_target!(|edits: Vec<Edit>| {
    VM.with_borrow_mut(|(control, original)| {
        // The configuration comes first. It is left alone, since its paths would be opened.
        let config_len = original[HEADER_LEN..]
            .windows(8)
            .position(|next_id| next_id == b"\x67hotplug");
        let (fixed, rest) = original.split_at(HEADER_LEN + config_len.unwrap());
        let mut rest = rest.to_vec();
        edit(&mut rest, &edits);
        let payload = [&fixed[HEADER_LEN..], &rest].concat();
        let sums = [payload.len() as u32, crc32fast::hash(&payload)].map(u32::to_le_bytes);
        fs::write(
            "edited",
            [&fixed[..16], sums.as_flattened(), &payload].concat(),
        )
        .unwrap();

        control.forget_machine();
        let request = json!({"snapshot_path": "edited", "mem_file_path": "memory"});
        let loaded = control.load_snapshot(&from_value(request).unwrap());
        assert!(loaded.is_ok() || !edits.is_empty(), "{loaded:?}");
    });
});
