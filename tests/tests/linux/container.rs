//! Pods made by `runc`, with networks from the CNI project's plugins.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use husk_tests::*;

const SECRET: &str = "open-sesame-4711";

/// A network namespace that plays the node, and its CNI network.
pub struct Node {
    pub netns: Netns,
    plugin: &'static str,
    state: TempDir,
}

impl Node {
    pub fn new(plugin: &'static str) -> Self {
        let netns = Netns::new();
        netns.shell("sysctl -q net.ipv6.conf.default.accept_dad=0 net.ipv6.conf.all.accept_dad=0");
        Self {
            netns,
            plugin,
            state: scratch(),
        }
    }

    /// Starts a dual-stack container that has runc's default device rules, which forbid KVM.
    pub fn start_container(&self) -> Container {
        let bundle = scratch();
        let uuid = fs::read_to_string("/proc/sys/kernel/random/uuid")
            .unwrap()
            .trim()
            .to_owned();
        let namespaces =
            ["pid", "network", "ipc", "uts", "mount", "cgroup"].map(|kind| json!({"type": kind}));
        let config = json!({
            "ociVersion": "1.0.2",
            "hostname": "pod",
            "root": {"path": fixture("busybox/root"), "readonly": true},
            "process": {
                "args": ["/bin/sh", "-c", "echo started; sleep 100000 & wait"],
                "cwd": "/",
                "user": {"uid": JAIL_USER, "gid": JAIL_USER},
                "env": ["PATH=/bin", format!("HUSK_VM_UUID={uuid}"), format!("HUSK_SECRET={SECRET}")],
            },
            "mounts": [{"destination": "/proc", "type": "proc", "source": "proc"}, {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"}],
            "linux": {
                "namespaces": namespaces,
                "cgroupsPath": format!("/husk-test-{uuid}"),
                "resources": {"devices": [{"allow": false, "access": "rwm"}], "memory": {"limit": 1 << 30}},
            },
        });
        fs::write(bundle.path().join("config.json"), config.to_string()).unwrap();
        let mut process = Process::spawn(runc(&bundle).args(["run", "--pid-file", "pid", "pod"]));
        process.stdout.expect("started");
        let pid = wait_for("the container's pid", || {
            fs::read_to_string(bundle.path().join("pid"))
                .ok()?
                .parse()
                .ok()
        });
        let netns = Netns::open(format!("/proc/{pid}/ns/net"));
        let mut container = Container {
            process,
            pid,
            netns,
            uuid,
            addresses: Vec::new(),
            bundle,
        };
        container.addresses = self.connect(&container);
        container
    }

    fn connect(&self, container: &Container) -> Vec<String> {
        let ipam = json!({
            "type": "host-local",
            "dataDir": self.state.path(),
            "ranges": [[{"subnet": "10.22.0.0/24"}], [{"subnet": "fd22::/64"}]],
            "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
        });
        let config = json!({"cniVersion": "1.0.0", "name": "pods", "type": self.plugin, "isGateway": true, "ipam": ipam});
        let mut plugin = Command::new(format!("/usr/lib/cni/{}", self.plugin));
        plugin.envs([
            ("CNI_COMMAND", "ADD"),
            ("CNI_PATH", "/usr/lib/cni"),
            ("CNI_IFNAME", "eth0"),
            ("CNI_CONTAINERID", &container.uuid),
        ]);
        let mut plugin = self
            .netns
            .enter(|| Process::spawn(plugin.env("CNI_NETNS", container.netns.path())));
        plugin
            .stdin
            .take()
            .unwrap()
            .write_all(config.to_string().as_bytes())
            .unwrap();
        assert_eq!(plugin.exit_code(), 0);
        let result: Value = serde_json::from_str(&plugin.stdout.finish()).unwrap();
        let address = |ip: &Value| {
            ip["address"]
                .as_str()
                .unwrap()
                .split('/')
                .next()
                .unwrap()
                .to_owned()
        };
        result["ips"]
            .as_array()
            .unwrap()
            .iter()
            .map(address)
            .collect()
    }
}

fn runc(bundle: &TempDir) -> Command {
    let mut runc = Command::new("runc");
    runc.current_dir(bundle)
        .arg("--root")
        .arg(bundle.path().join("state"));
    runc
}

/// A running container that stands in for a pod.
pub struct Container {
    process: Process,
    pub pid: u32,
    pub netns: Netns,
    pub uuid: String,
    /// IPv4, then IPv6.
    pub addresses: Vec<String>,
    bundle: TempDir,
}

impl Container {
    /// Has the jailer find this container by its UUID and secret.
    pub fn launch(&self, network: &str) -> Vmm {
        let secret = self.bundle.path().join("secret");
        fs::write(&secret, SECRET).unwrap();
        let flags = [
            "--pod-uuid",
            &self.uuid,
            "--secret-file",
            secret.to_str().unwrap(),
            "--network",
            network,
        ];
        Launch::new(Transport::Pci).jailed(&flags).spawn()
    }

    /// The container's cgroup in every hierarchy.
    pub fn cgroups(&self) -> Vec<PathBuf> {
        shell(&format!(
            "find /sys/fs/cgroup -maxdepth 2 -name husk-test-{}",
            self.uuid
        ))
        .lines()
        .map(Into::into)
        .collect()
    }

    pub fn delete(&mut self) {
        // The `runc run` in front removes the container when it ends, and this races with it.
        let _ = runc(&self.bundle)
            .args(["delete", "--force", "pod"])
            .output();
        self.process.wait();
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        self.delete();
    }
}
