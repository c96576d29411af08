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
