//! Linux moves between two hosts, and checks that it has noticed nothing.

use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use husk_tests::*;

use crate::run::with_root;

/// A switch with the address 10.0.0.1, and two hosts on it that each bridge their `tap0` to it.
fn network() -> (Netns, [Netns; 2]) {
    let new_host = |number: usize| {
        let host = Netns::new();
        host.shell(&format!(
            "ip link add br0 address 02:00:00:00:00:0{number} up type bridge
             ip address add 10.0.0.{number}/24 dev br0"
        ));
        host
    };
    let (switch, hosts) = (new_host(1), [2, 3].map(new_host));
    for (index, host) in hosts.iter().enumerate() {
        switch.shell(&format!(
            "ip link add port{index} master br0 up type veth peer name uplink netns {}",
            host.path().display()
        ));
        host.shell(
            "ip tuntap add tap0 mode tap
             ip link set tap0 master br0 up; ip link set uplink master br0 up",
        );
    }
    (switch, hosts)
}

#[test]
fn linux_moves_20_times_and_keeps_its_memory_disks_clock_and_connections() {
    let (husk, (switch, hosts)) = (with_root(), network());
    std::fs::write(husk.path("workload"), WORKLOAD).unwrap();
    husk.run("cp workload root; truncate -s 4M base; seq 99 >key");
    // In fours: from vhost-net to the same, to user space, to the same, and back.
    let start = |number: usize, more: &str| {
        let vhost = [",vhost", ""][number / 2 % 2];
        hosts[number % 2].enter(|| {
            husk.spawn(&format!(
                "husk run --name vm{number} --kernel $FIXTURES/small-kernel/vmlinux --append quiet \
                 --rootfs root --cpus 2 -m 128 --max-memory 256M --network tap=tap0{vhost} \
                 --disk shared.qcow2,create,size=4M --disk base {more}"
            ))
        })
    };
    let exec = |script: &str| husk.run(&format!("husk exec -- sh -ec '{script}'"));
    let mut source = start(0, "--cpu-model x86-64-v2");
    husk.run("husk probe --ping --wait --timeout 5m; husk resize --memory 160M");
    exec(
        "setsid sh /workload 1 vda vdb </dev/null >/dev/null 2>&1 & until [ -e /tmp/vdb.laps ]; do sleep 0.1; done",
    );
    let stream = wait_for("the echo server", || {
        switch.enter(|| TcpStream::connect("10.0.0.9:7").ok())
    });
    stream.set_read_timeout(Some(wait_timeout())).unwrap();
    // How far the guest's clock is ahead, at least and at most.
    let clock_lead = || {
        let now = || UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
        let (before, guest) = (now(), exec("date +%s").parse::<i64>().unwrap());
        guest - now() - 1..=guest - before + 1
    };
    let first_lead = clock_lead();

    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            for seed in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                echo_through(&stream, &random_bytes(seed, 20_000));
                thread::sleep(Duration::from_millis(250));
            }
        });
        let moves = scope.spawn(|| {
            let mut uptime = 0.0;
            for number in 1..=20 {
                let address = format!(
                    "10.0.0.{}:{} --migration-key key",
                    2 + number % 2,
                    4000 + number
                );
                let mut target = start(number, &format!("--incoming {address}"));
                target.stderr.expect("is waiting");
                let migrate = format!(
                    "husk migrate --name vm{} --max-downtime 5s {address}",
                    number - 1
                );
                hosts[1 - number % 2].enter(|| husk.run(&migrate));
                assert_eq!(source.exit_code(), 0);
                source = target;
                let later = exec("cut -d\" \" -f1 /proc/uptime").parse::<f64>().unwrap();
                assert!(later > uptime && !traffic.is_finished(), "move {number}");
                eprintln!("move {number} at {later} s");
                uptime = later;
            }
            traffic
        });
        let moves = moves.join();
        is_done.store(true, Ordering::Relaxed);
        moves.unwrap().join().unwrap();
    });
    echo_through(&stream, &random_bytes(0, 50_000));
    exec("cd /tmp; rm *.laps; until [ -e vda.laps ] && [ -e vdb.laps ]; do sleep 0.1; done");
    assert_eq!(exec("cat /tmp/faults; nproc"), "2");
    assert_eq!(husk.json("husk status --json")["memory_mib"], 160);
    let flags = exec("grep -m1 ^flags /proc/cpuinfo");
    assert!(
        flags.contains(" sse4_2 ") && !flags.contains(" bmi2 "),
        "{flags}"
    );
    let lead = clock_lead();
    assert!(
        lead.end() >= first_lead.start() && first_lead.end() >= lead.start(),
        "the clock has drifted from {first_lead:?} to {lead:?}"
    );
    eprintln!("{}", exec("dmesg | grep clocksource"));
    // A new generation id would make Linux reseed.
    assert_eq!(
        exec("dmesg | grep -E \"BUG|Call Trace|reseeded\" || true"),
        ""
    );
    husk.run("husk stop --force; qemu-img check shared.qcow2");
}
