//! A KVM that is missing, forbidden, or cannot run the guest.

use std::fs;
use std::process::Command;

use husk_tests::*;

use crate::jailer::{Base, refusal, wrapped};

/// Runs `command` with a `/dev` of its own, which `prepare` fills.
fn with_dev(prepare: &str, command: &Command) -> Command {
    wrapped(
        &["unshare", "--mount"],
        &format!(r#"mount -t tmpfs dev /dev; mknod /dev/null c 1 3; {prepare}; exec "$@""#),
        command,
    )
}

#[test]
fn the_vmm_says_whether_kvm_is_missing_or_forbidden() {
    let folder = scratch();
    let config = json!({"boot-source": {"kernel_image_path": test_guest()}, "drives": []});
    fs::write(folder.path().join("vm.json"), config.to_string()).unwrap();
    let mut vmm = Command::new("setpriv");
    vmm.arg("--bounding-set=-dac_override")
        .arg(program("husk-vmm"));
    vmm.args(["--no-api", "--config-file"])
        .arg(folder.path().join("vm.json"));
    for (prepare, cause) in [
        ("true", "KVM is missing: turn on"),
        (
            "mknod -m 0 /dev/kvm c 10 232",
            "forbidden to this user: join",
        ),
        ("touch /dev/kvm", "is not KVM"),
    ] {
        let mut process = Process::spawn(&mut with_dev(prepare, &vmm));
        assert_ne!(process.exit_code(), 0);
        assert_contains(&process.stderr.finish(), cause);
    }
}

#[test]
fn the_jailer_says_that_kvm_is_missing() {
    let (pod, base) = (Pod::idle(), Base::new());
    let jailer = base.jailer(&["--pod-pid", &pod.pid.to_string()]);
    assert_contains(&refusal(&mut with_dev("true", &jailer)), "KVM is missing");
}

#[test]
fn linux_boots_or_the_error_blames_software_kvm() {
    let mut vmm = Vmm::spawn();
    let (kernel, initrd) = (
        fixture("small-kernel/vmlinux"),
        fixture("busybox/initramfs.cpio"),
    );
    vmm.api.put("/boot-source", json!({"kernel_image_path": kernel, "initrd_path": initrd, "boot_args": "console=ttyS0 quiet -- true"}));
    vmm.api.action("InstanceStart");
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap();
    if cpuinfo
        .split_whitespace()
        .any(|flag| flag == "vmx" || flag == "svm")
    {
        assert_eq!(vmm.process.exit_code(), 0);
    } else {
        assert_eq!(vmm.process.exit_code(), 1);
        assert_contains(&vmm.process.stderr.finish(), "PVM");
    }
}
