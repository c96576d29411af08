//! Husk's image, `install.yaml` and `controller.yaml` on a cluster, with real guests.
//! `tools/dev two-nodes` runs this.

#[path = "../slow/kubevirt_api/mod.rs"]
mod kubevirt_api;

use std::io::Read;
use std::net::TcpStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use husk_tests::*;

use crate::kubevirt_api::{CLUSTER_API_MACHINE, Namespace, condition, virtual_machine};

const SERVICE_ADDRESS: &str = "10.96.0.80";

fn install() {
    let needs = "this test needs two nodes and the package: run `tools/dev two-nodes`";
    let package = PathBuf::from(env::var_os("HUSK_PACKAGE_DIR").expect(needs));
    for file in ["install.yaml", "controller.yaml"] {
        kubectl_apply(&fs::read_to_string(package.join(file)).unwrap());
    }
    kubectl("-n husk-controller rollout status deployment/husk-controller --timeout 10m");
    wait_until("the aggregated API", Controller::is_serving);
}

/// Prints what the controllers have said if the test fails.
struct PostMortem;

impl Drop for PostMortem {
    fn drop(&mut self) {
        if thread::panicking() {
            for pods in [
                "husk-controller -l app.kubernetes.io/name",
                "vms -l husk.io/vm",
            ] {
                let logs = try_kubectl(
                    &format!("logs --prefix --tail 25 --ignore-errors -n {pods}"),
                    "",
                );
                eprintln!("{}", logs.unwrap_or_else(|error| error));
            }
        }
    }
}

/// The guest's uptime, asked through its Service.
fn uptime() -> Option<f64> {
    let timeout = Duration::from_secs(5);
    let mut stream =
        TcpStream::connect_timeout(&format!("{SERVICE_ADDRESS}:80").parse().unwrap(), timeout)
            .ok()?;
    stream.set_read_timeout(Some(timeout)).unwrap();
    let mut text = String::new();
    stream.read_to_string(&mut text).ok()?;
    text.split(' ').next()?.parse().ok()
}

fn create_web(vms: &Namespace) {
    let mut web = virtual_machine("web", "Manual");
    let spec = &mut web["spec"]["template"]["spec"];
    spec["evictionStrategy"] = json!("LiveMigrate");
    spec["domain"]["memory"]["maxGuest"] = json!("256Mi");
    spec["volumes"] = json!([{"name": "scratch", "emptyDisk": {"capacity": "1Mi"}}]);
    vms.apply(web);
    let spec = json!({"clusterIP": SERVICE_ADDRESS, "selector": {"vmi.kubevirt.io/id": "web"}, "ports": [{"port": 80}]});
    vms.apply(
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": spec}),
    );
    vms.put("vm/web/start", json!({"paused": true})).unwrap();
    vms.wait_status("web", "Paused");
    vms.put("vmi/web/unpause", json!({})).unwrap();
}

fn use_the_subresources(vms: &Namespace) {
    vms.add_users();
    assert_eq!(vms.open("vmi/web/console", "viewer").err(), Some(403));
    in_guest(vms, "echo kept | dd of=/dev/vda conv=fsync");
    let mut screen = vms.open("vmi/web/vnc", "editor").unwrap();
    screen.expect("RFB 003");
    screen.close();
    vms.open("vm/web/portforward/80", "editor")
        .unwrap()
        .expect(".");

    let instance = vms.wait_condition("vmi/web", "AgentConnected", "True");
    assert!(
        instance["status"]["interfaces"][0]["mac"].is_string(),
        "{instance}"
    );
    assert_contains(
        &kubectl(&format!(
            "get --raw {}",
            vms.subresource("vmi/web/guestosinfo")
        )),
        "kernelRelease",
    );
    for action in ["freeze", "unfreeze", "pause"] {
        vms.put(&format!("vmi/web/{action}"), json!({})).unwrap();
    }
    assert_contains(
        &vms.put("vmi/web/pause", json!({})).unwrap_err(),
        "already paused",
    );
    vms.wait_status("web", "Paused");
    vms.put("vmi/web/unpause", json!({})).unwrap();
    vms.wait_status("web", "Running");
}

fn grow(vms: &Namespace) {
    let domain = json!({"cpu": {"sockets": 2}, "memory": {"guest": "256Mi"}});
    vms.patch(
        "vm/web",
        json!({"spec": {"template": {"spec": {"domain": domain}}}}),
    );
    vms.wait_until("vmi/web", "grown", |instance| {
        let changes = ["HotVCPUChange", "HotMemoryChange"];
        instance["spec"]["domain"]["memory"]["guest"] == "256Mi"
            && changes.iter().all(|it| condition(instance, it).is_null())
    });
    assert_grown(vms);
}

fn assert_grown(vms: &Namespace) {
    in_guest(vms, "test $(nproc) = 2");
    in_guest(vms, "awk '/MemTotal/ { exit $2 < 200000 }' /proc/meminfo");
}

/// Runs a line that must succeed, on the console, which also shows its history.
#[track_caller]
fn in_guest(vms: &Namespace, line: &str) {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let number = COUNT.fetch_add(1, Ordering::Relaxed);
    let mut console = vms.open("vmi/web/console", "editor").unwrap();
    console.send(&format!("{line}; echo \"status $? of {number}.\"\n"));
    let seen = console.expect(&format!(" of {number}."));
    assert_contains(&seen, &format!("status 0 of {number}."));
}

/// The other node is still cordoned, so the pod with the claim must fit beside a migration's target.
fn add_and_remove_a_volume(vms: &Namespace) {
    // Every user can write to this folder of the node.
    let (size, modes) = (json!({"storage": "4Mi"}), json!(["ReadWriteOnce"]));
    let volume = json!({"capacity": size, "accessModes": modes, "hostPath": {"path": "/dev/shm"}});
    let claim = json!({"resources": {"requests": size}, "accessModes": modes});
    for (kind, spec) in [
        ("PersistentVolume", volume),
        ("PersistentVolumeClaim", claim),
    ] {
        vms.apply(
            json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "data"}, "spec": spec}),
        );
    }
    vms.add_volume("web", "data");
    vms.wait_condition("vmi/web", "LiveMigratable", "False");
    in_guest(
        vms,
        "until test -b /dev/vdb; do sleep 1; done; test $(cat /sys/block/vdb/size) = 8192",
    );

    vms.put("vm/web/removevolume", json!({"name": "data"}))
        .unwrap();
    vms.wait_condition("vmi/web", "LiveMigratable", "True");
    in_guest(vms, "test ! -e /dev/vdb");
    assert!(condition(&vms.get("vm/web"), "RestartRequired").is_null());
}

/// The drain evicts a controller too.
fn drain_while_a_client_asks(vms: &Namespace) {
    let node = vms.get("vmi/web")["status"]["nodeName"]
        .as_str()
        .unwrap()
        .to_owned();
    let (mut answers, is_drained) = (vec![wait_for("the guest", uptime)], AtomicBool::new(false));
    let started = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| {
            let drain =
                format!("drain {node} --ignore-daemonsets --delete-emptydir-data --timeout 10m");
            let drained = try_kubectl(&drain, "");
            is_drained.store(true, Ordering::Relaxed);
            drained.unwrap();
        });
        while !is_drained.load(Ordering::Relaxed) {
            answers.extend(uptime());
            thread::sleep(Duration::from_secs(1));
        }
    });
    answers.push(wait_for("the guest on the other node", uptime));
    let gap = answers
        .windows(2)
        .map(|pair| pair[1] - pair[0])
        .fold(0.0, f64::max);
    eprintln!(
        "{} answers in {:?}, at most {gap:.1} s apart",
        answers.len(),
        started.elapsed()
    );
    assert!(answers.len() > 2 && answers.is_sorted(), "{answers:?}");
    vms.wait_until("vmi/web", "moved", |instance| {
        instance["status"]["nodeName"] != node.as_str()
    });
    assert_eq!(
        vms.kubectl("get vmim -o jsonpath={..status.phase}"),
        "Succeeded"
    );
}

#[test]
fn kubevirts_clients_run_vms_and_a_drain_moves_one() {
    let started = Instant::now();
    let reached = |what: &str| eprintln!("{what} after {} s", started.elapsed().as_secs());
    let _post_mortem = PostMortem;
    install();
    reached("the controller serves");
    let vms = Namespace::new("vms");
    create_web(&vms);
    let (mut ansible, _home) = vms.spawn_ansible();
    vms.wait_condition("vm/web", "Ready", "True");
    wait_for("the guest", uptime);
    reached("the guest answers");
    use_the_subresources(&vms);
    grow(&vms);
    assert_eq!(ansible.exit_code(), 0);
    assert_eq!(
        vms.get("vm/ansible")["status"]["printableStatus"],
        "Stopped"
    );
    reached("the subresources and Ansible are done");

    drain_while_a_client_asks(&vms);
    reached("the guest has moved");
    add_and_remove_a_volume(&vms);
    reached("a volume has come and gone");
    assert_grown(&vms);
    in_guest(&vms, "head -n 1 /dev/vda | grep kept");
    let mut console = vms.open("vmi/web/console", "editor").unwrap();
    console.send("poweroff\n");
    vms.wait("vmi/web", "/status/phase", "Succeeded");

    vms.apply(CLUSTER_API_MACHINE);
    let machine = vms.wait_condition("vmi/machine", "Ready", "True");
    assert_contains(
        machine["status"]["interfaces"][0]["ipAddress"]
            .as_str()
            .unwrap(),
        "10.244.",
    );
    reached("Cluster API's machine is ready");
    let pod = vms.kubectl("get pod -l kubevirt.io/vm=machine -o name");
    let sentinel = "/run/cluster-api/bootstrap-success.complete";
    let probe = format!("exec {pod} -- husk probe --file {sentinel} --wait 2m");
    wait_until("the sentinel", || vms.try_kubectl(&probe, "").is_ok());
    reached("it has run its bootstrap data");
    assert_eq!(vms.get("vm/web")["status"]["printableStatus"], "Stopped");
}
