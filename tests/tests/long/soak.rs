//! Linux runs on four vCPUs that really run at once, while it is paused, saved, moved and changed.

use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use husk_tests::*;

use crate::{LINUX, with_root};

const DISKS: &str = "vda vdb vdc";
const MACHINE: &str = "--cpus 4 -m 192 --max-memory 448M --disk raw,create,size=4M \
                       --disk shared.qcow2,create,size=4M --disk base";

/// The VM, and the host that it moves about on.
struct Soak {
    run: Process,
    moves: usize,
    netns: Netns,
    husk: Husk,
}

/// A host at 10.0.0.1, with a tap for the source of a migration and one for its target.
fn new_host() -> Netns {
    let netns = Netns::new();
    netns.shell(
        "ip link add br0 address 02:00:00:00:00:01 up type bridge; ip address add 10.0.0.1/24 dev br0
         for tap in tap0 tap1; do ip tuntap add $tap mode tap multi_queue; ip link set $tap master br0 up; done",
    );
    netns
}

/// The network device alternates in twos between vhost-net and user space.
fn network(moves: usize) -> String {
    let vhost = ["", ",vhost"][moves / 2 % 2];
    format!("--network tap=tap{},queues=2{vhost}", moves % 2)
}

fn spawn(husk: &Husk, netns: &Netns, moves: usize, more: &str) -> Process {
    let flags = format!("--name vm{moves} {MACHINE} {} {more}", network(moves));
    netns.enter(|| husk.spawn(&format!("husk {LINUX} {flags}")))
}

/// A script that waits until each disk has been checked afresh, and prints all that has gone wrong.
fn health_check() -> String {
    format!(
        "cd /tmp; for lap in 1 2; do rm -f *.laps
           for disk in {DISKS}; do until [ -e $disk.laps ]; do sleep 0.5; done; done; done
         cat faults; dmesg | grep -E \"BUG|Oops|I/O error\" || true"
    )
}

impl Soak {
    fn start() -> Self {
        let (husk, netns) = (with_root(), new_host());
        fs::write(husk.path("root/workload"), WORKLOAD).unwrap();
        husk.run("truncate -s 4M base; seq 9999 >added; truncate -s 1M added");
        let run = spawn(&husk, &netns, 0, "");
        husk.run("husk probe --ping --wait 5m");
        let soak = Self {
            run,
            moves: 0,
            netns,
            husk,
        };
        soak.exec(&format!(
            "setsid sh /workload 0.3 {DISKS} </dev/null >/dev/null 2>&1 &"
        ));
        soak
    }

    #[track_caller]
    fn command(&self, verb: &str, words: &str) -> String {
        (self.husk).run(&format!("husk {verb} --name vm{} {words}", self.moves))
    }

    #[track_caller]
    fn exec(&self, script: &str) -> String {
        self.command("exec", &format!("-- sh -ec '{script}'"))
    }

    fn pause(&mut self) {
        for _ in 0..5 {
            self.command("pause", "");
            self.command("resume", "");
        }
    }

    fn migrate(&mut self) {
        let incoming = "--incoming unix:socket";
        let mut target = spawn(&self.husk, &self.netns, self.moves + 1, incoming);
        target.stderr.expect("is waiting");
        self.command("migrate", "--max-downtime 5s unix:socket");
        assert_eq!(self.run.exit_code(), 0);
        (self.run, self.moves) = (target, self.moves + 1);
    }

    fn plug_a_disk(&mut self) {
        self.command("attach", "--disk added --id added");
        // Linux makes the device file a moment before it can be opened.
        let script =
            "until head -c 1 /dev/vdd >/dev/null 2>&1; do sleep 0.5; done; md5sum </dev/vdd";
        assert_eq!(self.exec(script), self.husk.run("md5sum <added"));
        self.command("detach", "--timeout 4m added");
    }

    fn resize(&mut self) {
        for mib in [320, 192] {
            self.command("resize", &format!("--timeout 4m --memory {mib}M"));
        }
    }

    /// The workload carries on in the clone, so it checks that memory and disks are of one moment.
    fn run_a_clone(&mut self) {
        self.command("snapshot", "saved");
        let (network, script) = (network(self.moves), health_check());
        let clone = format!("husk run --from-snapshot saved {network} -- sh -ec '{script}'");
        assert_eq!(new_host().enter(|| self.husk.run(&clone)), "");
    }

    fn change_until(&mut self, end: Instant, has_traffic: impl Fn() -> bool) {
        type Operation = fn(&mut Soak);
        let operations: [(&str, Operation); 5] = [
            ("pause", Self::pause),
            ("migrate", Self::migrate),
            ("plug a disk", Self::plug_a_disk),
            ("resize", Self::resize),
            ("clone", Self::run_a_clone),
        ];
        let steps = operations.iter().cycle().zip(1..);
        for ((name, operation), number) in steps.take_while(|_| Instant::now() < end) {
            let began = Instant::now();
            operation(self);
            assert_eq!(self.exec(&health_check()), "", "after step {number}");
            assert!(has_traffic(), "the connection broke in step {number}");
            eprintln!("step {number}: {name}, in {:.1?}", began.elapsed());
        }
    }
}

#[test]
fn linux_keeps_its_memory_disks_and_connection_on_vcpus_that_run_at_once() {
    let processors = thread::available_parallelism().unwrap().get();
    assert!(
        processors > 1,
        "this needs two processors: run `tools/dev long soak`"
    );
    let minutes = env::var("HUSK_SOAK_MINUTES").map_or(30, |it| it.parse().unwrap());
    let mut soak = Soak::start();
    let stream = wait_for("the echo server", || {
        soak.netns.enter(|| TcpStream::connect("10.0.0.9:7").ok())
    });
    stream.set_read_timeout(Some(wait_timeout())).unwrap();

    let (end, is_done) = (
        Instant::now() + Duration::from_mins(minutes),
        AtomicBool::new(false),
    );
    thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            for seed in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                echo_through(&stream, &random_bytes(seed, 20_000));
                thread::sleep(Duration::from_millis(250));
            }
        });
        let soak = &mut soak;
        let changes = scope.spawn(move || soak.change_until(end, || !traffic.is_finished()));
        let outcome = changes.join();
        is_done.store(true, Ordering::Relaxed);
        if outcome.is_err() {
            // Or else the traffic would wait minutes for a guest that has gone.
            stream.shutdown(Shutdown::Both).unwrap();
        }
        outcome.unwrap();
    });
    assert_eq!(soak.exec("nproc"), "4");
    soak.command("stop", "--force");
    assert_eq!(soak.run.exit_code(), 4);
    soak.husk.run("qemu-img check shared.qcow2");
    soak.husk.assert_nothing_is_left();
}
