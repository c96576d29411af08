//! Whether this node can run VMs, and with which devices.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

/// Each device's name in sysfs, and its path under `/dev`.
const DEVICES: [(&str, &str); 3] = [
    ("kvm", "kvm"),
    ("tun", "net/tun"),
    ("vhost-net", "vhost-net"),
];

/// Where to find the node's devices and settings, and which of its shortcomings are accepted.
pub struct NodeEnvironment {
    pub sys: PathBuf,
    pub cpuinfo: PathBuf,
    /// Where the container runtime looks for devices.
    pub node_dev: PathBuf,
    /// Where the jailer looks for them. In a container this `/dev` is a copy, which does not get the
    /// devices that appear later.
    pub own_dev: PathBuf,
    pub allow_l1tf: bool,
    pub allow_software_kvm: bool,
}

impl NodeEnvironment {
    /// Makes the device nodes that are missing, and says why no VM can run, if none can.
    pub fn check_health(&self) -> Result<(), String> {
        let made = DEVICES.map(|(name, path)| {
            self.make_node(name, &self.node_dev.join(path))
                .and(self.make_node(name, &self.own_dev.join(path)))
        });
        if !self.sys.join("class/misc/kvm").exists() {
            return Err(
                "the kernel has no KVM; turn on virtualization in the firmware, or nested \
                virtualization for this machine, and load kvm_intel or kvm_amd"
                    .to_owned(),
            );
        }
        if let [Err(error), ..] = made {
            return Err(format!("/dev/kvm is missing, and cannot be made: {error}"));
        }
        let kvm = File::options()
            .read(true)
            .write(true)
            .open(self.own_dev.join("kvm"));
        kvm.map_err(|error| format!("/dev/kvm cannot be opened: {error}"))?;

        if !self.allow_software_kvm && !self.has_hardware_virtualization() {
            return Err(
                "the processor has neither VT-x nor AMD-V, so this KVM cannot boot stock \
                kernels; --allow-software-kvm accepts that"
                    .to_owned(),
            );
        }
        let l1tf = self.sys.join("devices/system/cpu/vulnerabilities/l1tf");
        let l1tf = fs::read_to_string(l1tf).unwrap_or_default();
        if !self.allow_l1tf && l1tf.to_lowercase().contains("vulnerable") {
            return Err(format!(
                "the node is vulnerable to L1TF ({}); turn off SMT, or accept that with --allow-l1tf",
                l1tf.trim()
            ));
        }
        Ok(())
    }

    /// The devices that the node has, as paths on the node.
    pub fn devices(&self) -> Vec<String> {
        let present = DEVICES
            .iter()
            .filter(|(_, path)| self.node_dev.join(path).exists());
        present.map(|(_, path)| format!("/dev/{path}")).collect()
    }

    fn has_hardware_virtualization(&self) -> bool {
        let cpuinfo = fs::read_to_string(&self.cpuinfo).unwrap_or_default();
        cpuinfo
            .split_whitespace()
            .any(|flag| flag == "vmx" || flag == "svm")
    }

    fn make_node(&self, name: &str, path: &Path) -> io::Result<()> {
        if path.exists() {
            return Ok(());
        }
        let numbers = fs::read_to_string(self.sys.join(format!("class/misc/{name}/dev")))?;
        let parse =
            |(major, minor): (&str, &str)| Some(makedev(major.parse().ok()?, minor.parse().ok()?));
        let device = numbers.trim().split_once(':').and_then(parse);
        let device = device.ok_or_else(|| io::Error::other("sysfs gives no device number"))?;
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder)?;
        }
        let mode = Mode::RUSR | Mode::WUSR;
        Ok(mknodat(CWD, path, FileType::CharacterDevice, mode, device)?)
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    const L1TF: &str = "sys/devices/system/cpu/vulnerabilities/l1tf";

    fn write(root: &Path, path: &str, text: &str) {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// A healthy node under `root`, with plain files for KVM and tun.
    pub fn healthy_host(root: &Path) -> NodeEnvironment {
        write(root, "sys/class/misc/kvm/dev", "10:232\n");
        write(root, L1TF, "Not affected\n");
        write(root, "cpuinfo", "flags\t: fpu vmx sse\n");
        write(root, "dev/kvm", "");
        write(root, "dev/net/tun", "");
        NodeEnvironment {
            sys: root.join("sys"),
            cpuinfo: root.join("cpuinfo"),
            node_dev: root.join("dev"),
            own_dev: root.join("dev"),
            allow_l1tf: false,
            allow_software_kvm: false,
        }
    }

    #[test]
    fn l1tf_is_refused_unless_mitigated_or_allowed() {
        let root = tempfile::tempdir().unwrap();
        let mut host = healthy_host(root.path());
        let flushing = "Mitigation: PTE Inversion; VMX: conditional cache flushes";
        write(root.path(), L1TF, &format!("{flushing}, SMT disabled\n"));
        assert_eq!(host.check_health(), Ok(()));
        write(root.path(), L1TF, &format!("{flushing}, SMT vulnerable\n"));
        assert!(host.check_health().unwrap_err().contains("--allow-l1tf"));
        host.allow_l1tf = true;
        assert_eq!(host.check_health(), Ok(()));
    }

    #[test]
    fn a_node_without_usable_kvm_says_why() {
        let root = tempfile::tempdir().unwrap();
        let host = healthy_host(root.path());
        write(root.path(), "cpuinfo", "flags\t: fpu sse\n");
        assert!(
            host.check_health()
                .unwrap_err()
                .contains("neither VT-x nor AMD-V")
        );
        fs::remove_dir_all(root.path().join("sys/class")).unwrap();
        assert!(host.check_health().unwrap_err().contains("has no KVM"));
    }
}
