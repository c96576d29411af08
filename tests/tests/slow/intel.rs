//! Intel's side of KVM. These run under `tools/dev intel`, where only busybox is installed.

use std::fs::{self, File};
use std::path::Path;

use husk_tests::*;

/// It has a PMU, as servers do, so KVM lists MSRs that a guest's CPUID hides.
fn assert_in_the_intel_host() {
    let flags = fs::read_to_string("/proc/cpuinfo").unwrap();
    let is_intel_with_pmu = flags.contains(" vmx ") && flags.contains(" arch_perfmon ");
    assert!(
        is_intel_with_pmu,
        "this test must run under `tools/dev intel`"
    );
}

#[test]
fn a_command_runs_on_the_hosts_kernel_and_its_vm_is_moved_and_cloned() {
    assert_in_the_intel_host();
    let husk = Husk::new();
    husk.run("mkdir -p root/bin && cp /bin/busybox root/bin/");
    let run = "husk run --kernel /boot/vmlinuz-$(uname -r) --rootfs root";
    assert_contains(
        &husk.run(&format!("{run} -- busybox uname -a")),
        &shell("uname -r"),
    );

    let _original = husk.spawn(&format!("{run} --name original"));
    let exec = |name: &str, script: &str| {
        let line = format!("husk exec --name {name} -- busybox sh -c '{script}'");
        wait_for("the guest's agent", || {
            Some(husk.try_run(&line)).filter(|it| it.code == 0)
        })
        .stdout
    };
    exec("original", "echo remembered >/note");
    let mut target = husk.spawn(&format!("{run} --name moved --incoming unix:socket"));
    target.stderr.expect("is waiting");
    husk.run("husk migrate --name original unix:socket");
    assert_eq!(exec("moved", "busybox cat /note"), "remembered\n");
    husk.run("husk snapshot --name moved saved");
    let _clone = husk.spawn("husk run --name clone --from-snapshot saved");
    assert_eq!(exec("clone", "busybox cat /note"), "remembered\n");
}

/// The files were saved on this processor, and hold its value of IA32_PERF_CAPABILITIES. Their
/// memory is not kept, so the guests stay paused.
#[test]
fn state_files_of_version_1_load_and_can_be_saved_again() {
    assert_in_the_intel_host();
    let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/version-1");
    let hotplug = 128 << 20;
    let memory_sizes = [
        ("linux-pci", (96 << 20) + hotplug),
        ("linux-mmio", (96 << 20) + hotplug),
        ("firmware", (32 << 20) + (256 << 10) + hotplug),
    ];
    for (name, memory_len) in memory_sizes {
        let folder = scratch();
        let file = |name: &str| folder.path().join(name);
        fs::copy(format!("{fixtures}/{name}.state"), file("state")).unwrap();
        File::create(file("memory"))
            .unwrap()
            .set_len(memory_len)
            .unwrap();
        let snapshot = json!({"snapshot_path": file("state"), "mem_file_path": file("memory")});
        // The second round loads what the first has saved, which is version 2.
        for _ in 0..2 {
            let vmm = Vmm::spawn();
            for (name, mib) in [("disk", 1), ("pmem", 2), ("second", 3)] {
                File::create(vmm.path(name))
                    .unwrap()
                    .set_len(mib << 20)
                    .unwrap();
            }
            vmm.api.put("/snapshot/load", snapshot.clone());
            assert_eq!(vmm.api.get("/machine-config")["vcpu_count"], 2);
            let plugged = if name == "firmware" { 0 } else { 4 };
            assert_eq!(vmm.api.get("/hotplug/memory")["plugged_size_mib"], plugged);
            let drive = json!({"drive_id": "new", "path_on_host": "pmem", "is_root_device": false});
            vmm.api.request("PUT", "/drives/new", drive).fault();
            vmm.api.put("/snapshot/create", snapshot.clone());
        }
    }
}

/// This processor has AVX-512, which the template hides. Linux compares the size of the XSAVE area
/// with the features that are left, and goes without XSAVE if they disagree.
#[test]
fn linux_keeps_xsave_under_a_static_template_and_after_a_restore() {
    assert_in_the_intel_host();
    assert_contains(&fs::read_to_string("/proc/cpuinfo").unwrap(), " avx512f ");
    let husk = Husk::new();
    let init = "#!/busybox sh\n/busybox mount -t proc proc /proc\necho guest: ready
        while read _; do /busybox grep ^flags /proc/cpuinfo; done";
    fs::write(husk.path("init"), init).unwrap();
    husk.run(
        "mkdir proc; cp /bin/busybox .; chmod +x init
         printf '%s\\n' init busybox proc | cpio -o -H newc >initrd",
    );
    let assert_flags = |vmm: &mut Vmm| {
        vmm.process.send("\n");
        let flags = vmm.process.stdout.line_after("flags");
        let has = |flag| flags.split_whitespace().any(|word| word == flag);
        assert!(has("xsave") && has("avx2") && !has("avx512f"), "{flags}");
    };

    let mut vmm = Vmm::spawn();
    vmm.api
        .patch("/machine-config", json!({"cpu_template": "T2S"}));
    let kernel = format!("/boot/vmlinuz-{}", shell("uname -r"));
    vmm.boot_kernel(kernel.as_ref(), Some(&husk.path("initrd")), "");
    assert_flags(&mut vmm);

    let snapshot =
        json!({"snapshot_path": husk.path("state"), "mem_file_path": husk.path("memory")});
    vmm.api.patch("/vm", json!({"state": "Paused"}));
    vmm.api.put("/snapshot/create", snapshot.clone());
    let mut clone = Vmm::spawn();
    clone.api.put("/snapshot/load", snapshot);
    clone.api.patch("/vm", json!({"state": "Resumed"}));
    assert_flags(&mut clone);
}

// What comes before each of these numbers in a state file's CBOR.
const TSC_KHZ: &[u8] = b"tsc_khz";
const ARCH_CAPABILITIES: &[u8] = b"\x82\x19\x01\x0a";

/// Changes the low 32 bits of a field of each vCPU in a state file, and gives their new values.
fn edit_vcpus(file: &Path, field: &[u8], change: fn(u32) -> u32) -> Vec<u32> {
    let mut bytes = fs::read(file).unwrap();
    let places = Vec::from_iter((0..bytes.len()).filter(|at| bytes[*at..].starts_with(field)));
    assert!(!places.is_empty());
    let values = Vec::from_iter(places.into_iter().map(|at| {
        // CBOR's heads 0x1a and 0x1b come before numbers of 4 and 8 bytes.
        let (head, rest) = bytes[at + field.len()..].split_first_mut().unwrap();
        let number = rest[..1 << (*head - 0x18)].last_chunk_mut().unwrap();
        *number = change(u32::from_be_bytes(*number)).to_be_bytes();
        u32::from_be_bytes(*number)
    }));
    let checksum = crc32fast::hash(&bytes[24..]);
    bytes[20..24].copy_from_slice(&checksum.to_le_bytes());
    fs::write(file, bytes).unwrap();
    values
}

/// KVM keeps vCPUs in step only on a host whose own TSC is stable, as this one's always is.
#[test]
fn restored_and_added_vcpus_are_alike_even_if_the_guest_comes_from_another_processor() {
    assert_in_the_intel_host();
    let vmm = Vmm::spawn();
    let kernel = format!("/boot/vmlinuz-{}", shell("uname -r"));
    vmm.api.patch(
        "/machine-config",
        json!({"vcpu_count": 2, "max_vcpu_count": 3}),
    );
    vmm.api
        .put("/boot-source", json!({"kernel_image_path": kernel}));
    vmm.api
        .put("/actions", json!({"action_type": "InstanceStart"}));
    vmm.api.patch("/vm", json!({"state": "Paused"}));
    let snapshot = json!({"snapshot_path": vmm.path("state"), "mem_file_path": vmm.path("memory")});
    vmm.api.put("/snapshot/create", snapshot.clone());
    // That processor was a quarter slower, and gave one assurance less.
    edit_vcpus(&vmm.path("state"), TSC_KHZ, |khz| khz / 4 * 3);
    let told = edit_vcpus(&vmm.path("state"), ARCH_CAPABILITIES, |bits| {
        bits & (bits - 1)
    });

    let moved = Vmm::spawn();
    moved.api.put("/snapshot/load", snapshot);
    moved.api.patch("/machine-config", json!({"vcpu_count": 3}));
    let offsets = moved.tsc_offsets();
    assert_eq!(offsets, [offsets[0]; 3]);
    let again =
        json!({"snapshot_path": moved.path("state"), "mem_file_path": moved.path("memory")});
    moved.api.put("/snapshot/create", again);
    assert_eq!(
        edit_vcpus(&moved.path("state"), ARCH_CAPABILITIES, |bits| bits),
        [told[0]; 3]
    );
}
