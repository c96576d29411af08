//! `husk run` and the commands that control it, around a guest that has no agent.

use husk_tests::*;
use rustix::process::Signal;

const SHELL: &str = "husk run --kernel $GUEST --append do=shell";

fn start(husk: &Husk, options: &str) -> Process {
    let mut run = husk.spawn(&format!("{SHELL} {options}"));
    run.stdout.expect("guest: ready");
    run
}

fn vmm_of(run: &Process) -> ProcessStatus {
    ProcessStatus(ProcessStatus(run.id()).children().pop().unwrap())
}

#[test]
fn sigterm_without_an_agent_ends_at_the_grace_period_and_leaves_nothing() {
    let husk = Husk::new();
    let mut run = start(&husk, "--grace-period 3s");
    let vmm = vmm_of(&run);
    vmm.assert_unprivileged(65534);
    husk.run("husk pause");
    run.signal(Signal::TERM);
    run.stderr.expect("asking vm to shut down; it has 3s");
    run.signal(Signal::TERM);
    run.stderr.expect("vm is shutting down already");
    assert_eq!(run.exit_code(), 4);
    run.stderr.expect("at the end of its grace period");
    assert!(!vmm.is_alive());
    husk.assert_nothing_is_left();
}

#[test]
fn exit_statuses_tell_the_ends_apart() {
    let husk = Husk::new();
    husk.assert_exits(
        "husk run --kernel $GUEST --append do=pvpanic",
        3,
        "kernel panicked",
    );
    husk.assert_exits(
        "husk run --kernel missing",
        125,
        "cannot read missing: No such file",
    );
    husk.assert_exits("echo text >kernel; husk run --kernel kernel", 125, "kernel");
    husk.assert_exits("husk run --kernel $GUEST --uuid 12", 125, "uuid");
    husk.assert_exits("husk run --kernel $GUEST --network bridge", 125, "host");
    husk.assert_exits("husk run", 125, "nothing to boot");
    husk.assert_exits("husk run --kernel $GUEST --memory lots", 2, "such as 512M");
    husk.assert_exits(
        &format!("{SHELL} --agent-timeout 1 -- true"),
        125,
        "no agent started",
    );
    husk.assert_exits("husk run --kernel $GUEST -- true", 125, "| guest: ready");

    let mut run = start(&husk, "");
    // The guest can print before its start is answered, and a kill then is a failure of the set-up.
    // `husk run` tells of a reboot only once it is past that.
    husk.run("husk reboot --force");
    run.stderr.expect("is rebooting");
    vmm_of(&run).signal(Signal::KILL);
    assert_eq!(run.exit_code(), 1);
    run.stderr.expect("SIGKILL");
    husk.assert_nothing_is_left();
}

#[test]
fn messages_give_the_true_state() {
    let husk = Husk::new();
    husk.assert_exits("husk stop --name web", 1, "no VM named web is running");
    let mut run = start(&husk, "--name web --cpus 2 --memory 64");
    husk.await_running("web");
    husk.assert_exits(
        &format!("{SHELL} --name web"),
        125,
        &format!("(process {}), and it is running", run.id()),
    );
    husk.assert_exits("husk resume", 0, "web is running already");
    husk.assert_exits("husk pause", 0, "web is paused");
    husk.assert_exits("husk pause", 0, "web is paused already");
    husk.assert_exits("husk reboot", 1, "cannot be rebooted: it is paused");
    husk.assert_exits("husk exec true", 125, "paused");
    assert_contains(&husk.run("husk list"), "web   paused  2      64 MiB");
    husk.assert_exits("husk resume", 0, "web is running");
    husk.assert_exits("husk probe --ping", 3, "no agent is running");
    let status = husk.json("husk status --json");
    assert_eq!(
        (&status["state"], &status["pid"]),
        (&json!("running"), &json!(run.id()))
    );
    assert_eq!(
        (&status["health"]["healthy"], &status["agent"]["connected"]),
        (&json!(true), &json!(false))
    );

    let _others = [start(&husk, ""), start(&husk, "")];
    husk.assert_exits("husk status", 1, "several VMs are running (vm, vm-2, web)");
    let mut events = husk.spawn("husk events --name web --json");
    events.stdout.expect("resumed");
    husk.assert_exits(
        "husk stop --name web --grace-period 0.2",
        0,
        "did not shut down in time",
    );
    assert_eq!((run.exit_code(), events.exit_code()), (4, 0));
    events.stdout.expect(r#""reason":"forced_stop""#);
    husk.assert_exits(
        "husk stop --name web",
        1,
        "no VM named web is running; these are: vm, vm-2",
    );
    husk.assert_exits("husk probe --name web --ping", 3, "no VM named web");
}

#[test]
fn a_reboot_stays_in_the_same_process_and_a_kill_takes_the_vmm_along() {
    let husk = Husk::new();
    let mut run = start(&husk, "--name web");
    let vmm = vmm_of(&run);
    // The guest resets itself when its shell ends.
    run.send("\n");
    run.stdout.expect("guest: ready");
    husk.run("husk reboot --force");
    run.stdout.expect("guest: ready");
    assert_eq!(vmm_of(&run).0, vmm.0);

    run.signal(Signal::KILL);
    wait_until("the VMM to die", || !vmm.is_alive());
    assert_eq!(husk.json("husk list --json"), json!([]));
    let _again = start(&husk, "--name web");
    husk.run("husk stop --force");
    husk.assert_nothing_is_left();
}

#[test]
fn the_console_has_a_history_and_can_be_left_and_the_terminal_is_restored() {
    let husk = Husk::new();
    let mut run = Terminal::open(&husk, &format!("{SHELL} --grace-period 1h"));
    run.screen.expect("guest: ready");
    wait_until("raw mode", || !run.is_restored());
    run.press("rng:1\n");
    run.screen.expect("rng: ");

    let mut console = Terminal::open(&husk, "husk console");
    console.screen.expect("rng: ");
    console.press("serial-flood:100\n");
    run.screen.expect("serial-flood: ok");
    console.press("\x1d");
    assert_eq!(console.exit_code(), Some(0));
    let history = husk.run("husk console --history");
    assert!(history.len() <= 64 << 10 && history.ends_with("serial-flood: ok"));

    let mut killed = Terminal::open(&husk, "husk console");
    killed.screen.expect("attached");
    ProcessStatus(killed.id()).signal(Signal::TERM);
    assert_eq!(killed.exit_code(), Some(143));

    run.press("\x1d");
    run.screen.expect("asking vm to shut down");
    run.press("\x1d");
    assert_eq!(run.exit_code(), Some(4));
}

#[test]
fn an_idle_supervisor_never_wakes() {
    let husk = Husk::new();
    let run = start(&husk, "");
    let switches = || -> Vec<_> {
        let threads = ProcessStatus(run.id()).threads().into_iter();
        // A thread that helped with the start may end meanwhile.
        threads
            .filter_map(|thread| std::fs::read_to_string(format!("/proc/{}/status", thread.0)).ok())
            .filter_map(|status| {
                Some(
                    status
                        .lines()
                        .find(|it| it.starts_with("voluntary_"))?
                        .to_owned(),
                )
            })
            .collect()
    };
    wait_until("three quiet seconds", || {
        let before = switches();
        std::thread::sleep(std::time::Duration::from_secs(3));
        before == switches()
    });
}

#[test]
fn a_pod_without_capabilities_waits_for_the_jailer() {
    let husk = Husk::new();
    let launcher =
        "setpriv --bounding-set -all --inh-caps -all husk run --kernel $GUEST --network none";
    let waiting = || {
        let line = format!("exec {launcher} --append do=shell --pod-socket pod.sock");
        let pod = Pod::run(Netns::new(), &mut husk.command(&line));
        wait_until("the launcher's socket", || husk.path("pod.sock").exists());
        pod
    };
    let mut pod = waiting();
    assert_contains(&husk.run("husk list"), "starting");
    husk.assert_exits("husk stop", 0, "was still starting");
    assert_eq!(pod.process.exit_code(), 143);
    assert!(!husk.path("pod.sock").exists());

    let mut pod = waiting();
    husk.run("husk-jailer --pod-socket pod.sock --exec-file \"$(command -v husk-vmm)\" --uid 107 --gid 107");
    pod.process.stdout.expect("guest: ready");
    pod.process.send("pvpanic\n");
    assert_eq!(pod.process.exit_code(), 3);
    husk.assert_nothing_is_left();
}

#[test]
fn doctor_and_completions_describe_this_host_and_this_program() {
    let husk = Husk::new();
    let doctor = husk.try_run("husk doctor --json");
    let findings: Vec<Value> = serde_json::from_str(&doctor.stdout).unwrap();
    let level = |check| {
        &findings
            .iter()
            .find(|finding| finding["check"] == check)
            .unwrap()["level"]
    };
    assert_eq!([level("kvm"), level("programs")], ["ok", "ok"]);
    assert_eq!(doctor.code == 1, level("kvm-kind") == "problem");
    assert!(
        findings
            .iter()
            .all(|finding| (finding["level"] == "ok") == finding["remedy"].is_null())
    );
    assert_contains(&husk.run("husk completions bash"), "port-forward");
}
