//! What only a host with controllers in its version 2 hierarchy can show.

use std::fs;

use husk_tests::*;

#[test]
fn a_cgroup_that_passes_controllers_to_its_children() {
    let pod = Pod::idle();
    let outer = &pod.cgroup.folders[0];
    let enable = "echo +memory >cgroup.subtree_control";
    assert!(
        outer.parent() == Some("/sys/fs/cgroup".as_ref()),
        "this test needs a host with cgroup version 2 alone"
    );
    // As systemd does in a container: the processes move down, and the cgroup becomes a parent.
    shell(&format!(
        "cd /sys/fs/cgroup; {enable}; cd {}; mkdir init; for pid in $(cat cgroup.procs); do echo $pid >init/cgroup.procs; done; {enable}",
        pod.cgroup.name
    ));

    let in_pod = Launch::default()
        .jailed(&["--pod-pid", &pod.pid.to_string()])
        .spawn();
    in_pod.status().assert_in_pod_of(ProcessStatus(pod.pid));
    for setting in [&[][..], &["--cgroup", "memory.max=1073741824"]] {
        let below = Launch::default()
            .jailed(
                &[
                    &["--cgroup-version", "2", "--parent-cgroup", &pod.cgroup.name],
                    setting,
                ]
                .concat(),
            )
            .spawn();
        assert_eq!(
            below.status().read("cgroup"),
            format!("0::/{}/test\n", pod.cgroup.name)
        );
    }
    assert_eq!(
        fs::read_to_string(outer.join("test/memory.max")).unwrap(),
        "1073741824\n"
    );
}

#[test]
fn a_jailer_in_a_cgroup_namespace_of_its_own_finds_the_pod() {
    let (pod, container, jails) = (Pod::idle(), Cgroup::new(), scratch());
    shell(&format!(
        "{}unshare --cgroup {} --id vm --uid 107 --gid 107 --exec-file {} --chroot-base-dir {} --pod-pid {} --daemonize",
        container.join_script(),
        program("husk-jailer").display(),
        program("husk-vmm").display(),
        jails.path().display(),
        pod.pid
    ));
    let pid = fs::read_to_string(jails.path().join("husk-vmm/vm/root/husk-vmm.pid")).unwrap();
    ProcessStatus(pid.parse().unwrap()).assert_in_pod_of(ProcessStatus(pod.pid));
}
