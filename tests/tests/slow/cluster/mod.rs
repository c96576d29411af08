//! Husk's image and install manifest on a real cluster. This runs under `tools/dev cluster`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use husk_tests::*;

const SENTINEL: &str = "/run/cluster-api/bootstrap-success.complete";

#[track_caller]
fn pipe(command: &mut Command, input: &str) -> String {
    let mut process = Process::spawn(command);
    process.send(input);
    process.stdin = None;
    let output = process.stdout.finish();
    assert_eq!(process.exit_code(), 0);
    output
}

fn apply_rendered(manifest: &str, image: &str) {
    let mut render = Command::new(program("husk"));
    kubectl_apply(&pipe(
        render.args(["render", "--namespace", "vms", "--image", image, "-"]),
        manifest,
    ));
}

/// Asks seldom, since each kubectl takes seconds from the cluster and its guest.
#[track_caller]
fn eventually(words: &str, expected: &str) {
    let deadline = Instant::now() + 2 * wait_timeout();
    loop {
        let output = Command::new("kubectl")
            .args(words.split(' '))
            .output()
            .unwrap();
        if String::from_utf8_lossy(&output.stdout).contains(expected) {
            return;
        }
        assert!(
            Instant::now() < deadline,
            "no {expected:?} from kubectl {words}: {output:?}"
        );
        thread::sleep(Duration::from_secs(10));
    }
}

fn web_pod() -> Value {
    let list = kubectl("-n vms get pod -l husk.io/vm=web -o json");
    let list: Value = serde_json::from_str(&list).unwrap();
    let mut pods = list["items"].as_array().unwrap().iter();
    let pod = pods.find(|pod| pod["metadata"]["deletionTimestamp"].is_null());
    pod.unwrap().clone()
}

fn name_of(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap()
}

fn assert_ssh_answers(address: &str, port: u16) {
    let script = format!("(sleep 10; echo) | timeout 60 nc {address} {port} | head -n 1");
    wait_until(&format!("the guest's sshd at {address}:{port}"), || {
        let mut client = Command::new("kubectl");
        run(client.args(["exec", "client", "--", "sh", "-c", &script])).starts_with("SSH-2.0")
    });
}

/// Prints the cluster's state if the test fails.
struct PostMortem;

impl Drop for PostMortem {
    fn drop(&mut self) {
        if thread::panicking() {
            let script = "kubectl get pods -A; kubectl get events -A | tail -n 25; \
                kubectl -n husk-system logs ds/husk-node; kubectl -n vms logs --tail 30 replicaset/web";
            let _ = Command::new("sh").args(["-c", script]).status();
        }
    }
}

/// Installs Husk on a node that lacks `/dev/kvm`, and returns the name of its image.
fn install() -> String {
    let needs = "this test needs a cluster and the package: run `tools/dev test --all cluster`";
    assert!(
        env::var_os("HUSK_NESTED").is_some() && env::var_os("KUBECONFIG").is_some(),
        "{needs}"
    );
    let package = PathBuf::from(env::var_os("HUSK_PACKAGE_DIR").expect(needs));
    let manifest = fs::read_to_string(package.join("install.yaml")).unwrap();
    fs::remove_file("/dev/kvm").unwrap();
    let policy = fs::read_to_string(package.join("datavolumes.yaml")).unwrap();
    kubectl_apply(&[include_str!("cdi.yaml"), &policy, &manifest].join("---\n"));
    let mut lines = manifest.lines().map(str::trim);
    lines
        .find_map(|line| line.strip_prefix("image: "))
        .unwrap()
        .to_owned()
}

fn restart_husk_node_and_the_kubelet(image: &str) {
    apply_rendered(include_str!("blank.yaml"), image);
    eventually(
        "-n vms get pod blank-0 -o jsonpath={..terminated}",
        "no drive is bootable",
    );
    kubectl("-n husk-system delete pod --all");
    run(Command::new("cluster-node").arg("restart-kubelet"));
    // Only the blank VM starts, with the secret that the earlier husk-node gave it.
    eventually("-n husk-system logs ds/husk-node", "started a VM");
    kubectl("-n vms scale statefulset blank --replicas 0");
    eventually(
        r"get node node -o jsonpath={.status.allocatable.husk\.io/kvm}",
        "256",
    );
}

/// Gives the node a file system, a block device and a folder, for the volumes of `claims.yaml`.
fn make_volumes() {
    shell(
        "modprobe -a loop ext4; mkdir -p /run/volumes/files /run/volumes/uefi; cd /run/volumes
         truncate -s 32M files.img block.img; mke2fs -qt ext4 files.img; mount -o loop files.img files
         ln -s $(losetup --find --show block.img) block",
    );
}

/// Runs a script in the guest.
#[track_caller]
fn in_guest(pod: &str, script: &str) -> String {
    let mut command = Command::new("kubectl");
    command.args([
        "-n", "vms", "exec", pod, "--", "husk", "exec", "--", "sh", "-ec", script,
    ]);
    run(&mut command)
}

fn wait_until_ready(pod: &str) {
    eventually(
        &format!("-n vms get pod {pod} -o jsonpath=ready={{.status.containerStatuses[0].ready}}"),
        "ready=true",
    );
}

fn assert_vmm_is_confined(vmm: &str, pod_uid: &str) {
    let process = shell(&format!("cat /proc/{vmm}/status /proc/{vmm}/cgroup"));
    for fact in [
        "Uid:\t107\t107",
        "CapPrm:\t0000000000000000",
        "Seccomp:\t2",
        pod_uid,
    ] {
        assert_contains(&process, fact);
    }
    let parent = ProcessStatus(vmm.parse().unwrap()).field("PPid");
    let devices = ProcessStatus(parent.parse().unwrap()).list("root/dev");
    assert!(
        devices.contains(&"null".into()) && !devices.contains(&"kvm".into()),
        "{devices:?}"
    );
}

fn a_vm_waits_for_its_import(image: &str) {
    apply_rendered(include_str!("imported.yaml"), image);
    eventually(
        "-n vms get events",
        "until the DataVolume imported has been imported",
    );
    kubectl(r#"-n vms patch datavolume imported --type merge -p {"status":{"phase":"Succeeded"}}"#);
    eventually(
        "-n vms get pod imported-0 -o jsonpath={.status.qosClass}",
        "Guaranteed",
    );
    kubectl("-n vms delete statefulset imported");
}

/// What the guest must find the same in each of its pods.
const IDENTITY: &str = "cat /sys/class/net/enp1s0/address /sys/class/dmi/id/product_uuid";

fn assert_guest_is_as_asked(pod: &str) {
    let seen = in_guest(
        pod,
        "cat /home/debian/.ssh/authorized_keys; ip -o address show enp1s0; uname -n
         ls -d /sys/firmware/efi
         mount -r LABEL=cfgdata /mnt; echo namespace: $(cat /mnt/namespace)
         mount -t virtiofs settings /media; cat /media/mode; blkid /dev/sr*",
    );
    for fact in [
        "from-secret",
        "inet 10.0.2.2/24",
        "www",
        "/sys/firmware/efi",
        "namespace: vms",
        "from-config-map",
        "cidata",
    ] {
        assert_contains(&seen, fact);
    }
    eventually(
        &format!("-n vms exec {pod} -- husk cp :/var/backups/.ssh/authorized_keys -"),
        "from-secret",
    );
}

fn assert_metrics_are_served(pod: &str) {
    let node = kubectl("-n husk-system get pod -o jsonpath={.items[0].status.podIP}");
    // A VMM that takes over 3 s to answer is reported as down, as an emulated one may.
    let page = wait_for("a page on which the VM is up", || {
        let page = shell(&format!(
            "curl -fsS --noproxy '*' http://{node}:9703/metrics"
        ));
        let is_up =
            |line: &str| line.starts_with("husk_up{") && line.contains(pod) && line.ends_with(" 1");
        page.lines().any(is_up).then_some(page)
    });
    for (name, label) in [
        ("husk_up", ""),
        ("husk_vcpu_seconds_total", ""),
        ("husk_memory_resident_bytes", ""),
        ("husk_disk_bytes_total", r#"disk="disk1",operation="write""#),
        (
            "husk_disk_seconds_total",
            r#"disk="disk0",operation="read""#,
        ),
        ("husk_network_transmit_bytes_total", ""),
    ] {
        let start = format!(r#"{name}{{namespace="vms",pod="{pod}","#);
        let line = page
            .lines()
            .find(|line| line.starts_with(&start) && line.contains(label));
        assert!(
            line.is_some_and(|line| !line.ends_with(" 0")),
            "{name}: {page}"
        );
    }
}

/// Runs the commands in the pod's annotations, as Velero does.
fn run_backup_hooks(pod: &Value) {
    for (when, expected) in [("pre", "has frozen"), ("post", "has thawed")] {
        let hook = &pod["metadata"]["annotations"][format!("{when}.hook.backup.velero.io/command")];
        let words: Vec<String> = serde_json::from_str(hook.as_str().unwrap()).unwrap();
        let said = shell(&format!(
            "kubectl -n vms exec {} -- {} 2>&1",
            name_of(pod),
            words.join(" ")
        ));
        assert_contains(&said, expected);
    }
}

/// Deletes the pod, and waits for the guest to shut down and for the node to be rid of it.
fn delete_and_find_nothing_left(pod: &Value) {
    let (name, uid) = (name_of(pod), pod["metadata"]["uid"].as_str().unwrap());
    let vmm = shell("pgrep -x husk-vmm");
    let mut console =
        Process::spawn(Command::new("kubectl").args(["-n", "vms", "logs", "-f", name]));
    console.stdout.expect("GRUB");
    kubectl(&format!("-n vms delete pod {name} --wait=false"));
    console.stdout.expect("reboot: Power down");
    let traces = format!(
        "set +e; ps -o comm= {vmm}; grep -F {uid} /proc/mounts; find /sys/fs/cgroup/kubepods -name '*{uid}*'; true"
    );
    wait_until("the node to be rid of the VM", || {
        thread::sleep(Duration::from_secs(2));
        !Path::new("/var/lib/kubelet/pods").join(uid).exists() && shell(&traces).is_empty()
    });
}

#[test]
fn a_kubevirt_manifest_runs_as_a_restricted_pod_and_keeps_its_data_in_the_next() {
    let started = Instant::now();
    let reached = |what: &str| eprintln!("{what} after {} s", started.elapsed().as_secs());
    let image = install();
    let _post_mortem = PostMortem;
    run(Command::new("cluster-node")
        .arg("load")
        .arg(fixture("test-images/cloud-disk.tar")));
    make_volumes();
    let manifest = [include_str!("web.yaml"), include_str!("claims.yaml")].join("---\n");
    apply_rendered(&manifest, &image);
    eventually("-n vms logs replicaset/web", "GRUB: loading Linux");
    reached("the guest boots");
    let (vmm, pod) = (shell("pgrep -x husk-vmm"), web_pod());
    assert_vmm_is_confined(&vmm, pod["metadata"]["uid"].as_str().unwrap());

    // All this happens while the guest boots.
    kubectl_apply(&include_str!("neighbours.yaml").replace("HUSK_IMAGE", &image));
    eventually("logs no-slot", "must request husk.io/kvm");
    restart_husk_node_and_the_kubelet(&image);
    reached("husk-node and the kubelet are back");
    a_vm_waits_for_its_import(&image);
    // This must not stop a VM that is run by hand.
    apply_rendered(&manifest, &image);

    let (name, address) = (name_of(&pod), pod["status"]["podIP"].as_str().unwrap());
    wait_until_ready(name);
    reached("the pod is ready");
    kubectl(&format!(
        "-n vms exec {name} -- husk probe --timeout 60 --file {SENTINEL} --equals success"
    ));
    assert_eq!(
        web_pod()["status"]["containerStatuses"][0]["restartCount"],
        0
    );
    assert!(Path::new("/proc").join(&vmm).exists());
    assert_ssh_answers(address, 22);
    let status = kubectl(&format!("-n vms exec {name} -- husk status --json"));
    assert_eq!(
        status.parse::<Value>().unwrap()["addresses"],
        json!([address])
    );
    // The cluster's DNS makes www.peers.vms.svc of this.
    eventually(
        "-n vms get endpointslices -l kubernetes.io/service-name=peers -o jsonpath={..hostname}",
        "www",
    );
    let write = "for disk in sda vdb; do echo kept on $disk | dd of=/dev/$disk conv=fsync status=none; done";
    let identity = in_guest(name, &format!("{write}; {IDENTITY}"));
    assert_metrics_are_served(name);
    run_backup_hooks(&pod);
    reached("the guest is reached");

    let disk_size = || fs::metadata("/run/volumes/files/disk.img").unwrap().len() >> 20;
    assert!((16..32).contains(&disk_size()), "{} MiB", disk_size());
    shell(
        "cd /run/volumes; truncate -s 64M files.img; device=$(losetup -nO NAME -j files.img)
         losetup -c $device; resize2fs $device",
    );
    delete_and_find_nothing_left(&pod);
    // The next pod was made at once, and had to wait for that one.
    eventually("-n vms get events", "anti-affinity");
    reached("the first pod is gone");
    wait_until_ready(name_of(&web_pod()));
    let next = web_pod();
    assert_eq!(next["status"]["containerStatuses"][0]["restartCount"], 0);
    assert_ssh_answers("10.96.0.22", 2222);
    assert_eq!(
        in_guest(
            name_of(&next),
            &format!("head -qn1 /dev/sda /dev/vdb; {IDENTITY}")
        ),
        format!("kept on sda\nkept on vdb\n{identity}")
    );
    assert!((33..64).contains(&disk_size()), "{} MiB", disk_size());
    assert!(fs::metadata("/run/volumes/uefi/vars.fd").unwrap().len() > 0);
    reached("the next pod has the data");
    assert_guest_is_as_asked(name_of(&next));
}
