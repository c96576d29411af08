//! What can be told about the host without starting a VM.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use runner::locate;
use rustix::thread::{CapabilitySet, capabilities};

use super::finding::{Diagnosis, ok, problem, warning};

/// The name and the outcome of each check.
pub fn check() -> Vec<(&'static str, Diagnosis)> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let has_module = |name: &str| Path::new("/sys/module").join(name).exists();
    vec![
        ("kvm", kvm_device()),
        (
            "kvm-kind",
            kvm_kind(
                &read("/proc/cpuinfo"),
                has_module("kvm_pvm"),
                Path::new(KVM).exists(),
            ),
        ),
        ("privileges", privileges(&read("/sys/kernel/security/lsm"))),
        (
            "tun",
            optional_device("/dev/net/tun", "tun", "guests get no network"),
        ),
        (
            "vhost-net",
            optional_device(
                "/dev/vhost-net",
                "vhost_net",
                "--network ...,vhost does not work",
            ),
        ),
        ("cgroups", cgroups(&read("/proc/self/mounts"))),
        (
            "l1tf",
            l1tf(read("/sys/devices/system/cpu/vulnerabilities/l1tf").trim()),
        ),
        ("programs", programs()),
        ("kernel", kernel()),
        (
            "passt",
            helper("passt", "--network user and -p do not work"),
        ),
        ("virtiofsd", helper("virtiofsd", "no folder can be shared")),
        ("firmware", firmware()),
        ("uefi", uefi()),
    ]
}

/// The versions and the processor, which a bug report needs.
pub fn describe() -> Diagnosis {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let is_model = |line: &&str| line.starts_with("model name");
    let model = (cpuinfo.lines().find(is_model)).and_then(|line| line.split_once(": "));
    ok(format!(
        "husk {} on Linux {}, with {} x {}",
        env!("CARGO_PKG_VERSION"),
        rustix::system::uname().release().to_string_lossy(),
        cpuinfo.lines().filter(is_model).count(),
        model.map_or("an unknown processor", |(_, name)| name),
    ))
}

const KVM: &str = "/dev/kvm";

fn open(path: &str) -> std::io::Result<File> {
    File::options().read(true).write(true).open(path)
}

fn kvm_device() -> Diagnosis {
    let Err(error) = open(KVM) else {
        return ok("/dev/kvm can be opened");
    };
    let finding = format!("cannot open {KVM}: {error}");
    match error.kind() {
        _ if launcher::LaunchMethod::from_environment().is_some() => {
            ok("husk-node provides KVM to this pod")
        }
        ErrorKind::PermissionDenied if !rustix::process::geteuid().is_root() => {
            let group = fs::metadata(KVM).map_or(0, |device| device.gid());
            let remedy = match group {
                0 => {
                    "run `sudo chgrp kvm /dev/kvm; sudo chmod 660 /dev/kvm` and join the group kvm"
                        .into()
                }
                _ => format!("run `sudo usermod -aG {group} $USER`, and log in again"),
            };
            problem(finding, remedy)
        }
        _ if launcher::in_pod() => problem(
            finding,
            "request the resource husk.io/kvm, or give the container `--device /dev/kvm`",
        ),
        _ => problem(
            finding,
            "run `sudo modprobe kvm_intel` or `kvm_amd`; if that fails, see kvm-kind",
        ),
    }
}

fn kvm_kind(cpuinfo: &str, has_pvm: bool, has_kvm: bool) -> Diagnosis {
    let flags = cpuinfo
        .lines()
        .find(|line| line.starts_with("flags"))
        .unwrap_or_default();
    let has = |flag| flags.split_whitespace().any(|found| found == flag);
    let extension = [("vmx", "Intel VT-x"), ("svm", "AMD-V")]
        .into_iter()
        .find(|(flag, _)| has(*flag));
    let nested = "turn on nested virtualization for this VM, or use a bare-metal machine";
    match extension {
        Some((_, name)) if !has_pvm && has("hypervisor") => {
            ok(format!("{name}, nested in another VM"))
        }
        Some((_, name)) if !has_pvm => ok(name),
        _ if has_pvm || has_kvm => problem(
            "KVM works in software here (PVM), which cannot boot a stock Linux kernel",
            nested,
        ),
        _ if has("hypervisor") => problem("this VM's processor has neither VT-x nor AMD-V", nested),
        _ => problem(
            "the processor offers neither VT-x nor AMD-V",
            "turn it on in the firmware's set-up",
        ),
    }
}

fn privileges(security_modules: &str) -> Diagnosis {
    let can_jail =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN));
    if can_jail || launcher::LaunchMethod::from_environment().is_some() {
        return ok("the VMM gets a full jail");
    }
    // The list is empty where securityfs is not mounted, which says nothing.
    if !security_modules.is_empty() && !security_modules.contains("landlock") {
        let remedy = "run as root, or add landlock to the kernel's lsm= parameter";
        return warning(
            "this user can make no jail, and the kernel has Landlock turned off",
            remedy,
        );
    }
    warning(
        "this user can make no jail, so only Landlock and seccomp confine the VMM",
        "run as root for a full jail",
    )
}

fn optional_device(path: &str, module: &str, consequence: &str) -> Diagnosis {
    match open(path) {
        Ok(_) => ok(format!("{path} can be opened")),
        Err(_) if launcher::LaunchMethod::from_environment().is_some() => {
            ok("up to husk-node on this pod's node")
        }
        Err(error) => {
            let remedy = match error.kind() {
                ErrorKind::PermissionDenied => format!("run as root, or get access to {path}"),
                _ => format!("run `sudo modprobe {module}`"),
            };
            warning(
                format!("cannot open {path}, so {consequence}: {error}"),
                remedy,
            )
        }
    }
}

fn cgroups(mounts: &str) -> Diagnosis {
    let has = |kind| {
        mounts
            .lines()
            .any(|line| line.split(' ').nth(2) == Some(kind))
    };
    match (has("cgroup"), has("cgroup2")) {
        (false, true) => ok("version 2"),
        (true, true) => ok("hybrid"),
        (true, false) => ok("version 1"),
        (false, false) => warning(
            "none is mounted, so the jailer cannot move a VMM into a pod's cgroup",
            "run `sudo mount -t cgroup2 none /sys/fs/cgroup`",
        ),
    }
}

fn l1tf(state: &str) -> Diagnosis {
    let risk = format!("a guest could read the host's memory ({state})");
    match state {
        "" => warning(
            "the kernel does not say whether it is affected",
            "mount /sys, or update the kernel",
        ),
        _ if state.starts_with("Vulnerable") || state.contains("VMX: vulnerable") => {
            warning(risk, "boot with l1tf=full and without mitigations=off")
        }
        _ if state.contains("SMT vulnerable") => warning(
            risk,
            "run `echo off | sudo tee /sys/devices/system/cpu/smt/control`, or boot with nosmt",
        ),
        _ => ok(state),
    }
}

fn programs() -> Diagnosis {
    let names = ["husk-vmm", "husk-jailer", "husk-agent", "husk-image"];
    let missing: Vec<_> = names
        .into_iter()
        .filter(|name| locate::program(name).is_err())
        .collect();
    let (finding, remedy) = (
        format!("missing: {}", missing.join(", ")),
        "install them beside husk, or on PATH",
    );
    match missing[..] {
        [] => ok("husk-vmm, husk-jailer, husk-agent and husk-image are installed"),
        ["husk-image"] => warning(finding + ", so --image does not work", remedy),
        ["husk-agent", ..] => warning(finding + ", so --image and --rootfs do not work", remedy),
        _ => problem(finding, remedy),
    }
}

fn kernel() -> Diagnosis {
    match locate::default_kernel() {
        Ok(path) => ok(path.display().to_string()),
        Err(error) => warning(
            "--image and --rootfs have no default kernel",
            format!("{error:#}"),
        ),
    }
}

fn helper(name: &str, consequence: &str) -> Diagnosis {
    match locate::helpers(name).first() {
        Some(path) => ok(path.display().to_string()),
        None => warning(
            format!("no {name}, so {consequence}"),
            format!("install the package {name} of Debian 13 or later, or Husk's tarball"),
        ),
    }
}

fn firmware() -> Diagnosis {
    match locate::bios() {
        Ok(path) => ok(path.display().to_string()),
        Err(_) => warning(
            "no SeaBIOS, so disks boot only with --kernel",
            "install the package seabios",
        ),
    }
}

fn uefi() -> Diagnosis {
    match runner::firmware::Ovmf::find(false) {
        Ok(build) => ok(build.code.display().to_string()),
        Err(_) => warning(
            "no OVMF, so nothing boots by UEFI",
            "install the package ovmf",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::super::finding::Level;
    use super::*;

    #[test]
    fn the_kind_of_kvm_is_told_from_the_flags() {
        assert_eq!(
            kvm_kind("flags\t: fpu svm hypervisor\n", false, true).1,
            "AMD-V, nested in another VM"
        );
        assert_eq!(
            kvm_kind("flags\t: vmx\nvmx flags\t: ept\n", false, true).1,
            "Intel VT-x"
        );
        assert!(
            kvm_kind("flags\t: fpu hypervisor\n", false, true)
                .1
                .contains("PVM")
        );
        assert!(
            kvm_kind("flags\t: fpu\n", false, false)
                .2
                .unwrap()
                .contains("firmware")
        );
    }

    #[test]
    fn l1tf_counts_a_sibling_thread_as_a_risk() {
        let level = |vmx| l1tf(&format!("Mitigation: PTE Inversion; VMX: {vmx}")).0;
        assert_eq!(
            level("conditional cache flushes, SMT vulnerable"),
            Level::Warning
        );
        assert_eq!(level("vulnerable"), Level::Warning);
        assert_eq!(level("conditional cache flushes, SMT disabled"), Level::Ok);
        assert_eq!(l1tf("Not affected").0, Level::Ok);
    }
}
