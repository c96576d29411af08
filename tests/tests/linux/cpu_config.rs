//! CPU templates. They need standard KVM: under PVM, a guest's CPUID goes to the real processor.

use husk_tests::*;

#[test]
fn a_cpu_template_changes_what_the_guest_sees() {
    let mut vmm = Launch::default().spawn();
    let change = |leaf: &str| json!({"cpuid_modifiers": [{"leaf": leaf, "subleaf": "0", "flags": 0, "modifiers": [{"register": "ebx", "bitmap": format!("0b{:032b}", 0x4855_534b)}]}]});
    vmm.api
        .put("/boot-source", json!({"kernel_image_path": test_guest()}));
    vmm.api.put("/cpu-config", change("0x12345"));
    assert_contains(
        &vmm.api
            .request("PUT", "/actions", json!({"action_type": "InstanceStart"}))
            .fault(),
        "no CPUID leaf 0x12345",
    );
    vmm.api.put("/cpu-config", change("0x40000000"));
    vmm.boot_guest("cpuid:0x40000000:0");
    assert_eq!(vmm.result("cpuid").split(' ').nth(1), Some("4855534b"));
}

#[test]
fn memory_beyond_the_guests_address_bits_is_refused() {
    let vmm = Launch::default().spawn();
    let bits = json!({"register": "eax", "bitmap": format!("0b{:08b}xxxxxxxx{:08b}", 0, 36)});
    let leaf = json!({"leaf": "0x80000008", "subleaf": "0", "flags": 0, "modifiers": [bits]});
    vmm.api
        .put("/cpu-config", json!({"cpuid_modifiers": [leaf]}));
    vmm.api
        .put("/boot-source", json!({"kernel_image_path": test_guest()}));
    let start = |gib: u32| {
        vmm.api
            .patch("/machine-config", json!({"mem_size_mib": gib << 10}));
        vmm.api
            .request("PUT", "/actions", json!({"action_type": "InstanceStart"}))
    };
    // The hole below 4 GiB takes addresses too.
    assert_contains(&start(64).fault(), "has 36 address bits");
    assert_eq!(start(63).status, 204);
}

#[test]
fn a_cpu_template_changes_a_model_specific_register() {
    const MICROCODE_REVISION: &str = "0x8b";
    let mut vmm = Launch::default().spawn();
    // AMD keeps the revision in the lower half, and Intel in the upper.
    let bitmap = format!("0b{0:032b}{0:032b}", 0x4855_534b);
    vmm.api.put(
        "/cpu-config",
        json!({"msr_modifiers": [{"addr": MICROCODE_REVISION, "bitmap": bitmap}]}),
    );
    vmm.boot_linux("");
    assert_contains(&vmm.shell("grep microcode /proc/cpuinfo"), "0x4855534b");
}

#[test]
fn linux_boots_under_the_static_templates_and_sees_what_they_leave() {
    for (template, model) in [("C3", 62), ("T2S", 63), ("T2CL", 63)] {
        let mut vmm = Launch::default().spawn();
        vmm.api
            .patch("/machine-config", json!({"cpu_template": template}));
        // The nested host's emulator hides a guest's XSETBV from KVM, which breaks XSAVE there.
        let is_emulated = std::env::var_os("HUSK_NESTED").is_some();
        vmm.boot_linux(if is_emulated { "noxsave" } else { "" });
        let cpuinfo = vmm.shell("cat /proc/cpuinfo");
        assert_contains(&cpuinfo, &format!("model\t\t: {model}"));
        let has = |flag| cpuinfo.split_whitespace().any(|word| word == flag);
        assert!(has("sse4_2") && !has("adx") && !has("pdpe1gb"), "{cpuinfo}");
        assert_eq!(has("bmi2"), template != "C3", "{cpuinfo}");
    }
}

/// While the PIT re-injects ticks, KVM keeps AVIC off. Intel's APICv does not mind.
#[test]
fn the_pit_stops_reinjecting_on_amd_alone() {
    let husk = Husk::new();
    let boot = json!({"boot-source": {"kernel_image_path": test_guest(), "boot_args": "do=spin"}});
    std::fs::write(husk.path("vm.json"), boot.to_string()).unwrap();
    // In one file for all threads, strace splits a call's line when another thread makes one.
    let calls = husk.run(
        "strace -ff -o calls -e ioctl husk-vmm --no-api --config-file vm.json >out & until grep -q ready out; do sleep 0.2; done
         sleep 3; kill $(cat /proc/$!/task/$!/children); wait; cat calls.* | grep -c 'KVM_REINJECT_CONTROL.* = 0' || true",
    );
    assert_eq!(calls, shell("grep -cm1 -w svm /proc/cpuinfo || true"));
}
