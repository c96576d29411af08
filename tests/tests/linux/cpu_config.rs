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
