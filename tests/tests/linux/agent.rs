//! The `husk` command against the two agents: `husk-agent`, and Debian's `qemu-guest-agent`.

use std::io::{Read, Write};
use std::net::TcpStream;

use husk_tests::*;
use rustix::process::Signal;

use crate::run::{SMALL, greeting, pod_on, with_root};

const SENTINEL: &str =
    "husk probe --timeout 2m --file /run/cluster-api/bootstrap-success.complete --equals success";

fn wait_for_agent(husk: &Husk) {
    husk.run("husk probe --ping --wait --timeout 5m");
}

fn api(husk: &Husk) -> Api {
    Api {
        socket: husk.path("run/vm/api.sock"),
    }
}

/// What works alike with both agents.
fn check_common(husk: &Husk, agent: &str) {
    // `husk status` gives the agent 5 s, which a guest that is still booting may exceed.
    let status = wait_for("the agent's name", || {
        Some(husk.json("husk status --json")).filter(|it| it["agent"]["agent"].is_string())
    });
    assert_eq!(status["agent"]["agent"], agent, "{status:#}");
    let info = api(husk).get("/agent/info?timeout_ms=120000");
    assert_eq!(info["os"]["id"], "busybox", "{info:#}");
    assert_eq!(
        info["interfaces"][0]["ip-addresses"][0]["ip-address"],
        "127.0.0.1"
    );

    let exec = husk.try_run(
        r#"echo in | husk exec -i -e A=b sh -c 'cat; echo "$1" $A >&2; exit 3' sh '$(x) ;'"#,
    );
    assert_eq!(
        (exec.code, &*exec.stdout, &*exec.stderr),
        (3, "in\n", "$(x) ; b\n")
    );
    husk.assert_exits("husk exec sh -c 'kill -9 $$'", 137, "");
    husk.assert_exits("husk exec nothing", 127, "nothing");
    let killed = api(husk)
        .request(
            "PUT",
            "/agent/exec",
            json!({ "command": ["sh", "-c", "kill $$"] }),
        )
        .json();
    assert_eq!(
        (&killed["success"], &killed["signal"]),
        (&json!(false), &json!(15))
    );
    let slow = api(husk).request(
        "PUT",
        "/agent/exec?timeout_ms=3000",
        json!({ "command": ["sleep", "30"] }),
    );
    assert_eq!(slow.status, 504);

    husk.assert_exits(SENTINEL, 1, "No such file");
    let mut waiting = husk.spawn(&format!("{SENTINEL} --wait 5m"));
    husk.run("husk exec sh -c 'mkdir /run/cluster-api; echo failure >/run/cluster-api/bootstrap-success.complete'");
    husk.assert_exits(SENTINEL, 1, "holds \"failure\\n\"");
    husk.run("echo success | husk cp - :/run/cluster-api/bootstrap-success.complete");
    assert_eq!(waiting.exit_code(), 0);
    husk.assert_exits(
        "husk probe --timeout 2m -- sh -c 'echo why >&2; exit 1'",
        1,
        "status 1: why",
    );

    std::fs::write(husk.path("data"), random_bytes(2, 600_000)).unwrap();
    husk.run(
        "mkdir -p tree/empty; cp data 'tree/a b&c%'; chmod 750 tree/a*; ln -s nowhere tree/link
         husk cp tree :/tmp; husk cp vm:/tmp/tree back; diff -r --no-dereference tree back",
    );
    assert_eq!(husk.run("husk exec stat -c %a '/tmp/tree/a b&c%'"), "750");
    husk.assert_exits("husk cp :/nothing data", 1, "No such file");
    husk.assert_exits("husk cp data :/dev/full", 1, "No space left");
    husk.run("cmp data tree/a*");
    check_copies_keep_attributes(husk);
}

/// With the stock agent, only a new folder goes through `tar`, and none from /proc.
fn check_copies_keep_attributes(husk: &Husk) {
    let list = |folder: &str| {
        husk.run(&format!(
            "cd {folder}; find . -printf '%p %m %Ts\\n' | sort"
        ))
    };
    husk.run(
        "mkdir -p small/private; echo key >small/private/key; chmod 700 small/private; chmod 640 small/private/key
         touch -d @1000000000 small/private/key small/private; touch -d @1100000000 small
         husk cp small :/tmp; husk cp :/tmp/small small-back
         husk exec mkdir /tmp/merged; husk cp small/. :/tmp/merged; husk cp :/tmp/merged/private private-back
         husk cp small/private/key :/tmp/key; husk cp :/tmp/key key-back; husk cp :/proc/sys/kernel/random random",
    );
    assert_eq!(list("small-back"), list("small"));
    assert_eq!(list("private-back"), list("small/private"));
    assert_eq!(husk.run("stat -c '%a %Y' key-back"), "640 1000000000");
    assert_eq!(
        husk.run("stat -c %a random; wc -c <random/boot_id"),
        "555\n37"
    );
}

/// An agent that stops answering holds up nothing else, and is in step again when it comes back.
fn check_silence(husk: &Husk, run: &mut Process, stop: &str) {
    run.send(&format!("{stop}\n"));
    wait_until("silence", || {
        husk.try_run("husk probe --timeout 2 --ping").code == 3
    });
    let mut stuck = husk.spawn("husk exec echo late");
    assert_eq!(api(husk).get("/")["state"], "Running");
    husk.assert_exits("husk probe --timeout 1 --file /etc/passwd", 3, "agent");
    run.send("\n");
    assert_eq!((stuck.exit_code(), &*stuck.stdout.finish()), (0, "late\n"));
}

#[test]
fn husk_agent_serves_every_command() {
    let husk = with_root();
    husk.run("truncate -s 16M data.raw; mke2fs -qt ext4 data.raw; mkdir root/mnt root/run");
    let disabled = "HUSK_AGENT_DISABLE=guest-get-users";
    let mut run = husk.spawn(&format!(
        "{SMALL} --name vm --disk data.raw,write,serial=mine --append 'quiet {disabled}'"
    ));
    wait_for_agent(&husk);
    check_common(&husk, "husk-agent");
    let api = api(&husk);
    let users = api.request("GET", "/agent/info/users", Value::Null);
    assert_eq!(
        (users.status, &users.json()["kind"]),
        (403, &json!("disabled"))
    );

    assert_eq!(
        husk.run("husk exec -u nobody sh -c 'id -u; echo $USER'"),
        "65534\nnobody"
    );
    assert_eq!(husk.run("husk exec yes | head -n 1"), "y");
    husk.assert_exits("husk exec --timeout 2 sleep 777", 124, "did not finish");
    // A shell runs a trap only between commands, and the signal can come just before a long sleep.
    let mut sleeper =
        husk.spawn("husk exec sh -c 'trap \"exit 5\" INT; echo up; while :; do sleep 0.2; done'");
    sleeper.stdout.expect("up");
    sleeper.signal(Signal::INT);
    assert_eq!(sleeper.exit_code(), 5);
    husk.run("husk exec sh -c '(true &) </dev/null'");
    let gone = "husk exec sh -c '! pidof sleep && ! grep -s \"^State:.Z\" /proc/*/status'";
    wait_until("init to reap everything", || husk.try_run(gone).code == 0);

    let mut shell = Terminal::open(
        &husk,
        "husk exec -it sh -c 'trap \"stty size\" WINCH; stty size; while :; do sleep 0.2; done'",
    );
    shell.screen.expect("30 100");
    shell.resize(50, 132);
    shell.screen.expect("50 132");
    shell.press("\x03");
    assert_eq!(shell.exit_code(), Some(130));

    let _server = husk.spawn("husk exec nc -ll -p 7 -e cat");
    let netns = Netns::new();
    let mut forward = netns.enter(|| husk.spawn("husk port-forward :7 :9"));
    let [open, closed] = [(); 2].map(|()| {
        forward
            .stdout
            .line_after("from ")
            .split(' ')
            .next()
            .unwrap()
            .to_owned()
    });
    let connect = |address: &str| netns.enter(|| TcpStream::connect(address).unwrap());
    let echo = wait_for("the guest's server", || {
        let mut echo = connect(&open);
        echo.write_all(b"?")
            .and_then(|()| echo.read_exact(&mut [0]))
            .ok()
            .map(|()| echo)
    });
    echo_through(&echo, &random_bytes(3, 2 << 20));
    drop(connect(&closed));
    forward.stderr.expect("127.0.0.1:9: Connection refused");

    api.put(
        "/agent/time",
        json!({ "time": 1_000_000_000_000_000_000_u64 }),
    );
    assert_eq!(husk.run("husk exec date -u +%F"), "2001-09-09");
    husk.run("husk exec mount /dev/vda /mnt");
    let mounted = &api.get("/agent/info/filesystems")[0];
    assert_eq!(
        (&mounted["mountpoint"], &mounted["disk"][0]["serial"]),
        (&json!("/mnt"), &json!("mine"))
    );
    let freeze = |state| {
        api.request("PUT", "/agent/filesystems", json!({ "state": state }))
            .json()["count"]
            .clone()
    };
    assert_eq!(freeze("frozen"), 1);
    husk.assert_exits("husk probe -- true", 4, "frozen");
    husk.run("husk probe --pass-if-paused -- true");
    assert_eq!(freeze("thawed"), 1);
    husk.assert_exits("husk freeze", 0, "has frozen 1 file systems");
    husk.assert_exits("husk freeze", 0, "frozen already");
    husk.assert_exits("husk thaw", 0, "has thawed 1 file systems");
    // Nobody thaws it this time.
    husk.run("husk freeze --thaw-after 1s");
    wait_until("the deadline", || {
        husk.try_run("husk exec touch /mnt/thawed").code == 0
    });

    let mut keeper = husk.spawn("husk exec sh -c 'echo up; exec </dev/console; read -r line; $line $PPID; read -r _; kill -CONT $PPID'");
    keeper.stdout.expect("up");
    check_silence(&husk, &mut run, "kill -STOP");
    // Init starts a new agent.
    husk.try_run("husk exec sh -c 'kill -9 $PPID'");
    wait_for_agent(&husk);

    let mut events = husk.spawn("husk events");
    husk.run("husk exec sh -c 'echo kept >/mnt/note'; husk reboot");
    events.stdout.expect(" rebooted");
    events
        .stdout
        .expect(" agent_connected agent=\"husk-agent\"");
    husk.assert_exits(SENTINEL, 1, "No such file");
    assert_eq!(
        husk.run("husk exec sh -c 'mount /dev/vda /mnt; cat /mnt/note'"),
        "kept"
    );
    husk.assert_exits("husk stop --grace-period 5m", 0, "vm has shut down");
    assert_eq!((run.exit_code(), forward.exit_code()), (0, 1));
    assert!(
        !husk
            .run("e2fsck -fn data.raw; dumpe2fs -h data.raw")
            .contains("needs_recovery")
    );
    husk.assert_nothing_is_left();
}

#[test]
fn a_hundred_mebibytes_cross_intact_both_ways() {
    let husk = with_root();
    std::fs::write(husk.path("big"), random_bytes(4, 100 << 20)).unwrap();
    let _run = husk.spawn(&format!("{SMALL} --append quiet"));
    wait_for_agent(&husk);
    husk.run("husk cp big :/big");
    assert_eq!(husk.run("husk exec stat -c %s /big"), "104857600");
    husk.run("husk cp :/big back; cmp big back");
}

#[test]
fn folders_are_copied_with_no_programs_in_the_guest() {
    let husk = Husk::with(&["small-kernel"]);
    husk.run("mkdir -p root tree/a/b; for n in $(seq 300); do echo $n >tree/a/$n; done; ln -s a tree/link");
    let _run = husk.spawn(&format!("{SMALL} --append quiet"));
    wait_for_agent(&husk);
    husk.assert_exits("husk exec mkdir /x", 127, "mkdir");
    husk.run(
        "husk cp tree :/new/place; husk cp :/new/place back; diff -r --no-dereference tree back",
    );
    husk.assert_exits("husk cp :/dev devices", 0, "left out \"dev/null\"");
}

#[test]
fn the_stock_agent_serves_the_same_commands() {
    let husk = Husk::with(&["small-kernel", "qemu-agent"]);
    let disk = "--disk $FIXTURES/qemu-agent/root.ext4";
    let mut run = husk.spawn(&format!("husk run --name vm --kernel $FIXTURES/small-kernel/vmlinux {disk} --append quiet --grace-period 5m"));
    let mut events = wait_for("the VM", || {
        husk.path("run/vm/api.sock")
            .exists()
            .then(|| husk.spawn("husk events"))
    });
    events
        .stdout
        .expect(" agent_connected agent=\"qemu-guest-agent\"");
    check_common(&husk, "qemu-guest-agent");
    husk.assert_exits("husk exec -t sh", 125, "needs husk-agent");
    husk.assert_exits("husk port-forward :7", 1, "needs husk-agent");
    check_silence(
        &husk,
        &mut run,
        "killall -STOP qemu-ga; read -r _; killall -CONT qemu-ga",
    );

    // Without acpid, only the agent can shut the guest down.
    // SIGTERM would not end an agent that is blocked in an answer which the host gave up on.
    run.send("killall -KILL acpid qemu-ga; while pidof qemu-ga; do sleep 1; done\n");
    run.send("qemu-ga -p /dev/vport*p* -t /run --block-rpcs guest-exec &\n");
    wait_until("the restricted agent", || {
        husk.try_run("husk probe -- true").code == 4
    });
    husk.assert_exits("husk exec true", 125, "has disabled guest-exec");
    run.signal(Signal::TERM);
    assert_eq!(run.exit_code(), 0);
    run.stdout.expect("guest: shutting down");
}

#[test]
fn a_clone_with_the_stock_agent_gets_the_time_and_its_pods_address() {
    let (husk, node) = (Husk::with(&["small-kernel", "qemu-agent"]), Netns::new());
    let machine = "--kernel $FIXTURES/small-kernel/vmlinux --disk $FIXTURES/qemu-agent/root.ext4";
    let mut first = pod_on(
        &node,
        2,
        &husk,
        &format!("husk run {machine} -m 128 --append quiet"),
    );
    wait_for_agent(&husk);
    first
        .process
        .send("udhcpc -q -n -O staticroutes; date -s 2001-01-01; nc -ll -p 80 -e date +%s\n");
    assert!(greeting(&node, 2).starts_with("978"));
    husk.run("husk snapshot --stop saved");
    assert_eq!(first.process.exit_code(), 4);

    let _clone = pod_on(&node, 3, &husk, "husk run --from-snapshot saved");
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    assert!(now.abs_diff(greeting(&node, 3).trim().parse().unwrap()) < 600);
}

#[test]
fn on_a_disk_husk_agent_can_be_init_or_a_service() {
    let husk = Husk::with(&["small-kernel", "busybox"]);
    husk.run(
        "cp -a $FIXTURES/busybox/root/. root; cp $(command -v husk-agent) root/etc/services.d/
         mke2fs -qt ext4 -d root root.ext4 64M",
    );
    let line = "husk run --name vm --kernel $FIXTURES/small-kernel/vmlinux --disk root.ext4,write";
    let mut run = husk.spawn(&format!(
        "{line} --agent-network --append 'quiet init=/etc/services.d/husk-agent'"
    ));
    husk.run("husk probe --wait 5m --file /proc/sys/kernel/hostname --equals vm");
    husk.run("husk exec sh -c 'echo kept >/note; touch /run/gone; (trap \"\" TERM; exec sleep 999) >/log 2>&1 &'");
    api(&husk).action("SendCtrlAltDel");
    run.stderr.expect("vm is rebooting");
    wait_for_agent(&husk);
    assert_eq!(
        husk.run("husk exec sh -c 'cat /note; ls /run; dmesg | grep -c recovery; true'"),
        "kept\n0"
    );
    husk.try_run("husk exec poweroff");
    assert_eq!(run.exit_code(), 0);
    assert!(
        !husk
            .run("e2fsck -fn root.ext4; dumpe2fs -h root.ext4")
            .contains("needs_recovery")
    );

    // Without acpid, only the agent can shut the guest down.
    let outcome = husk.try_run(&format!(
        "{line} --grace-period 5m -- sh -c 'killall acpid; cat /note'"
    ));
    assert_eq!(
        (outcome.code, &*outcome.stdout, &*outcome.stderr),
        (0, "kept\n", "")
    );
}
