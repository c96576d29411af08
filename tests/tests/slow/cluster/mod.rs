//! Husk's image and install manifest on a real cluster. This runs under `tools/dev cluster`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use husk_tests::*;

const SENTINEL: &str = "/run/cluster-api/bootstrap-success.complete";

/// Runs kubectl with these words, none of which has a space.
#[track_caller]
fn kubectl(words: &str) -> String {
    run(Command::new("kubectl").args(words.split(' ')))
}

#[track_caller]
fn pipe(command: &mut Command, input: &str) -> String {
    let mut process = Process::spawn(command);
    process.send(input);
    process.stdin = None;
    let output = process.stdout.finish();
    assert_eq!(process.exit_code(), 0);
    output
}

/// The server refuses unknown fields by itself, and kubectl is slow to fetch the schemas.
fn apply(objects: &str) {
    pipe(
        Command::new("kubectl").args(["apply", "--server-side", "--validate=false", "-f", "-"]),
        objects,
    );
}

fn apply_rendered(manifest: &str, image: &str) {
    let mut render = Command::new(program("husk"));
    apply(&pipe(
        render.args(["render", "--image", image, "-"]),
        manifest,
    ));
}

/// Asks seldom, since each kubectl takes seconds from the cluster and its guest.
#[track_caller]
fn eventually(words: &str, expected: &str) {
    let deadline = Instant::now() + 2 * patience();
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
    serde_json::from_str(&kubectl("-n vms get pod web-0 -o json")).unwrap()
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
                kubectl -n husk-system logs ds/husk-node; kubectl -n vms logs --tail 30 web-0";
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
    apply(&manifest);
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

fn delete_and_find_nothing_left(uid: &str) {
    let mut console =
        Process::spawn(Command::new("kubectl").args(["-n", "vms", "logs", "-f", "web-0"]));
    console.stdout.expect("GRUB");
    kubectl("-n vms delete statefulset web");
    console.stdout.expect("reboot: Power down");
    let traces = format!(
        "set +e; pgrep -l -x husk-vmm; grep -F {uid} /proc/mounts; find /sys/fs/cgroup/kubepods -name '*{uid}*'; true"
    );
    wait_until("the node to be rid of the VM", || {
        thread::sleep(Duration::from_secs(2));
        !Path::new("/var/lib/kubelet/pods").join(uid).exists() && shell(&traces).is_empty()
    });
}

#[test]
fn a_kubevirt_manifest_runs_as_a_restricted_pod() {
    let started = Instant::now();
    let reached = |what: &str| eprintln!("{what} after {} s", started.elapsed().as_secs());
    let image = install();
    let _post_mortem = PostMortem;
    run(Command::new("cluster-node")
        .arg("load")
        .arg(fixture("test-images/cloud-disk.tar")));
    apply_rendered(include_str!("web.yaml"), &image);
    eventually("-n vms logs web-0", "GRUB: loading Linux");
    reached("the guest boots");
    let vmm = shell("pgrep -x husk-vmm");
    let uid = web_pod()["metadata"]["uid"].as_str().unwrap().to_owned();
    let process = shell(&format!("cat /proc/{vmm}/status /proc/{vmm}/cgroup"));
    for fact in [
        "Uid:\t107\t107",
        "CapPrm:\t0000000000000000",
        "Seccomp:\t2",
        &uid,
    ] {
        assert_contains(&process, fact);
    }

    // All this happens while the guest boots.
    apply(&include_str!("neighbours.yaml").replace("HUSK_IMAGE", &image));
    eventually("logs no-slot", "must request husk.io/kvm");
    restart_husk_node_and_the_kubelet(&image);
    reached("husk-node and the kubelet are back");

    eventually(
        "-n vms get pod web-0 -o jsonpath=ready={.status.containerStatuses[0].ready}",
        "ready=true",
    );
    reached("the pod is ready");
    kubectl(&format!(
        "-n vms exec web-0 -- husk probe --timeout 60 --file {SENTINEL} --equals success"
    ));
    let pod = web_pod();
    assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0);
    assert!(Path::new("/proc").join(&vmm).exists());
    assert_ssh_answers(pod["status"]["podIP"].as_str().unwrap(), 22);
    assert_ssh_answers("10.96.0.22", 2222);
    reached("the guest is reached");

    delete_and_find_nothing_left(&uid);
    reached("the VM is gone");
}
