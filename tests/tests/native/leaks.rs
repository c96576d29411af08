//! Many starts and stops leave no more behind than one does.

use std::fs;

use husk_tests::*;
use rustix::process::Signal;

use crate::jailer::Base;
use crate::stand_in::PodOnNode;

#[test]
fn five_hundred_boots_in_one_process_leak_nothing() {
    let netns = Netns::new();
    let mut vmm = Launch::new(Transport::Pci).netns(&netns).spawn();
    vmm.write("disk", &[0; 512]);
    vmm.add_drive("d", "disk", json!({}));
    vmm.api.put(
        "/network-interfaces/eth0",
        json!({"iface_id": "eth0", "host_dev_name": "made-by-vmm"}),
    );
    vmm.api
        .put("/vsock", json!({"guest_cid": 3, "uds_path": "v.sock"}));
    vmm.api
        .patch("/machine-config", json!({"on_reset": "Restart"}));
    vmm.boot_guest("block-info:0");
    let mut after = |boots| {
        (0..boots).for_each(|_| drop(vmm.result("block-info")));
        vmm.api.patch("/vm", json!({"state": "Paused"}));
        // A reset that the guest had asked for may still follow, and this waits behind it.
        vmm.api.patch("/vm", json!({"state": "Paused"}));
        let held = (
            vmm.status().list("fd").len(),
            vmm.status().threads().len(),
            vmm.status().read("maps").lines().count(),
        );
        vmm.api.patch("/vm", json!({"state": "Resumed"}));
        held
    };
    let (early, late) = (after(10), after(490));
    // A client's descriptor and thread, and the stacks that the C library keeps, come and go.
    assert!(
        late.0 <= early.0 + 2 && late.1 <= early.1 + 3 && late.2 <= early.2 + 20,
        "{early:?} became {late:?}"
    );
    vmm.api.action("PowerOff");
    assert_eq!(vmm.process.exit_code(), 4);
    assert!(!netns.shell("ip link").contains("made-by-vmm"));
}

/// Every other VM has a cgroup of its own, and the rest run in a pod, on its network. A third are
/// killed.
#[test]
fn five_hundred_jailed_starts_and_stops_leak_nothing() {
    let setup = PodOnNode::new("", "ip address add 10.1.0.2/24 dev eth0");
    let (base, parent, pod) = (Base::new(), Cgroup::new(), setup.pod.pid.to_string());
    let is_v1 = parent
        .folders
        .iter()
        .any(|folder| folder.starts_with("/sys/fs/cgroup/pids"));
    let version = if is_v1 { "1" } else { "2" };
    let in_cgroup = [
        "--cgroup-version",
        version,
        "--parent-cgroup",
        &parent.name,
        "--cgroup",
        "pids.max=99",
    ];
    let in_pod = ["--pod-pid", &pod, "--network", "tc"];
    let start_and_stop = |round: usize| {
        let flags = if round.is_multiple_of(2) {
            &in_cgroup[..]
        } else {
            &in_pod
        };
        let (mut jailer, vmm) = base.start(&mut base.jailer(flags));
        let api = Api {
            socket: base.root().join("run/firecracker.socket"),
        };
        fs::copy(test_guest(), base.root().join("guest")).unwrap();
        api.put(
            "/boot-source",
            json!({"kernel_image_path": "guest", "boot_args": "do=spin"}),
        );
        api.action("InstanceStart");
        jailer.stdout.expect("guest: ready");
        let inherited = vmm.list("fd").len();
        match round % 3 {
            0 => vmm.signal(Signal::KILL),
            _ => api.action("PowerOff"),
        }
        jailer.wait();
        run(&mut base.jailer(&["--cleanup"]));
        inherited
    };
    let left_behind = || {
        let folders = parent.folders.iter().chain(&setup.pod.cgroup.folders);
        let folders: Vec<_> = folders.map(|folder| folder.display().to_string()).collect();
        let (init, jails) = (ProcessStatus(setup.pod.pid), base.folder.path().display());
        wait_until("the pod's other processes to end", || {
            setup.pod.cgroup.processes().len() <= 3
        });
        (
            shell(&format!("find {} -type d; find {jails}", folders.join(" "))),
            shell(&format!("grep -c {jails} /proc/self/mountinfo || true")),
            init.read("mountinfo"),
            init.list("fd"),
            setup
                .pod
                .netns
                .shell("ip -brief link; tc qdisc; tc filter show dev eth0 ingress | wc -l"),
        )
    };
    let first = [0, 1].map(start_and_stop);
    let after_two = left_behind();
    for round in 2..500 {
        // The descriptors of the API's connections come and go.
        assert!(start_and_stop(round) <= first[round % 2] + 3);
    }
    assert_eq!(left_behind(), after_two);
}
