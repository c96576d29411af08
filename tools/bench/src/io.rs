//! Network and vsock workloads.

use std::io::{Read, Write};
use std::net::UdpSocket;
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use husk_tests::{Netns, run, scratch};

use crate::peer::{GUEST_MAC, GuestConfig, Peer, PeerKind};
use crate::process::VmmProcess;
use crate::report::Direction::{HigherIsBetter, LowerIsBetter};
use crate::{Bench, Sample};

pub const GIB: f64 = (1u64 << 30) as f64;
const LARGE_DATAGRAM: usize = 60_000;

/// Requests a second, and the CPU time of each.
pub struct Rate(f64, f64);

impl Rate {
    pub fn scaled(self, factor: f64) -> Sample {
        Sample(self.0 * factor, Some(self.1))
    }

    pub fn microseconds(self) -> Sample {
        Sample(1e6 / self.0, Some(self.1))
    }
}

/// Times the guest from its `go` to its result.
pub fn time(vmm: &mut VmmProcess, requests: usize) -> Rate {
    let started = vmm.wait_for_output("go\n");
    let elapsed = vmm.wait_for_output("bench-") - started;
    Rate(
        requests as f64 / elapsed.as_secs_f64(),
        vmm.vmm_cpu_time().as_secs_f64() * 1e6 / requests as f64,
    )
}

pub fn all(bench: &mut Bench) {
    network(bench);
    for (direction, sending) in [("from", true), ("to", false)] {
        bench.measure(
            &format!("vsock {direction} the guest"),
            "GiB/s",
            HigherIsBetter,
            1,
            |peer| vsock(peer, sending),
        );
    }
}

/// A namespace with `tap0`, which is 10.0.0.1 and knows the guest as 10.0.0.2.
pub fn netns_with_tap() -> Netns {
    let netns = Netns::new();
    let lines = format!(
        "tuntap add tap0 mode tap
        link set tap0 address 06:00:00:00:00:01 mtu 65000 addrgenmode none
        link set tap0 up
        address add 10.0.0.1/24 dev tap0
        neighbour add 10.0.0.2 lladdr {GUEST_MAC} dev tap0"
    );
    // The Intel host's shell would run BusyBox's own `ip`, which makes no taps.
    for line in lines.lines() {
        netns.enter(|| run(Command::new("ip").args(line.split_whitespace())));
    }
    netns
}

/// Runs `work` with a VM on a tap in a namespace of its own, and a socket on the tap's port 9.
fn on_tap<T>(
    peer: &Peer,
    command: &str,
    work: impl FnOnce(&mut VmmProcess, &UdpSocket, &Netns) -> T,
) -> Option<T> {
    let guest = GuestConfig {
        network: true,
        ..GuestConfig::bare_metal(&format!("{command} spin"))
    };
    let (folder, netns) = (scratch(), netns_with_tap());
    let mut command = peer.unless_io_uring()?.command(&guest, folder.path());
    let socket = netns.enter(|| UdpSocket::bind("10.0.0.1:9").unwrap());
    socket.connect("10.0.0.2:9").unwrap();
    socket
        .set_read_timeout(Some(husk_tests::wait_timeout()))
        .unwrap();
    let mut vmm = netns.enter(|| VmmProcess::spawn(&mut command));
    Some(work(&mut vmm, &socket, &netns))
}

fn network(bench: &mut Bench) {
    let shapes = [
        ("Small packets", "thousand/s", 1e-3, 18, 100_000),
        (
            "Bulk traffic",
            "GiB/s",
            LARGE_DATAGRAM as f64 / GIB,
            LARGE_DATAGRAM,
            20_000,
        ),
    ];
    for (name, unit, factor, len, count) in shapes {
        bench.measure(
            &format!("{name} from the guest"),
            unit,
            HigherIsBetter,
            1,
            |peer| {
                on_tap(
                    peer,
                    &format!("bench-send:{len}:{count}"),
                    |vmm, socket, netns| {
                        let rate = time(vmm, count);
                        assert_eq!(socket.recv(&mut [0; 65_536]).unwrap(), len);
                        let statistics: husk_tests::Value = netns
                            .shell("ip -json -stats link show tap0")
                            .parse()
                            .unwrap();
                        assert_eq!(
                            statistics[0]["stats64"]["rx"]["packets"],
                            count,
                            "{} lost frames",
                            peer.name()
                        );
                        rate.scaled(factor)
                    },
                )
            },
        );
        bench.measure(
            &format!("{name} to the guest"),
            unit,
            HigherIsBetter,
            1,
            |peer| {
                on_tap(
                    peer,
                    &format!("bench-receive:{len}:{count}"),
                    |vmm, socket, _| {
                        vmm.wait_for_output("ready");
                        let done = AtomicBool::new(false);
                        thread::scope(|scope| {
                            scope.spawn(|| flood(socket, len, &done));
                            let rate = time(vmm, count);
                            done.store(true, Ordering::Relaxed);
                            rate.scaled(factor)
                        })
                    },
                )
            },
        );
    }
    const TRIPS: usize = 10_000;
    bench.measure(
        "Round trip from the guest",
        "µs",
        LowerIsBetter,
        1,
        |peer| {
            on_tap(peer, &format!("bench-ping:{TRIPS}"), |vmm, _, _| {
                time(vmm, TRIPS).microseconds()
            })
        },
    );
    bench.measure("Round trip from the host", "µs", LowerIsBetter, 1, |peer| {
        on_tap(peer, "bench-echo", |vmm, socket, _| {
            vmm.wait_for_output("go\n");
            // A peer may still be bringing its side of the link up.
            thread::sleep(Duration::from_millis(100));
            let started = Instant::now();
            for trip in 0..TRIPS {
                let mut echo = [0; 8];
                socket
                    .send(&trip.to_le_bytes())
                    .and_then(|_| socket.recv(&mut echo))
                    .unwrap();
                assert_eq!(echo, trip.to_le_bytes());
            }
            let cpu = vmm.vmm_cpu_time().as_secs_f64() * 1e6 / TRIPS as f64;
            Rate(TRIPS as f64 / started.elapsed().as_secs_f64(), cpu).microseconds()
        })
    });
}

/// Sends until the guest has had enough, or for too long. It gives way now and then, as a tap drops
/// what it cannot hold rather than make its sender wait.
fn flood(socket: &UdpSocket, len: usize, done: &AtomicBool) {
    let (mut datagram, started) = (vec![0; len], Instant::now());
    while !done.load(Ordering::Relaxed) && started.elapsed() < husk_tests::wait_timeout() {
        for stamp in 0..=u8::MAX {
            (datagram[0], datagram[len - 1]) = (stamp, stamp);
            let _ = socket.send(&datagram);
        }
        thread::yield_now();
    }
}

/// QEMU has vsock only through the host kernel's own.
fn vsock(peer: &Peer, sending: bool) -> Option<Sample> {
    const MIB: usize = 512;
    const PERIOD: usize = 251;
    let folder = scratch();
    let guest = GuestConfig {
        vsock: true,
        ..GuestConfig::bare_metal(&format!("bench-vsock:{}:{MIB} spin", u8::from(sending)))
    };
    let mut command = peer
        .unless_io_uring()
        .filter(|peer| peer.kind != PeerKind::Qemu)?
        .command(&guest, folder.path());
    let listener = UnixListener::bind(folder.path().join("vsock_9")).unwrap();
    let mut vmm = VmmProcess::spawn(&mut command);
    let host = thread::spawn(move || {
        let (mut stream, mut moved) = (listener.accept().unwrap().0, 0);
        let mut chunk: Vec<_> = (0..512 * PERIOD)
            .map(|position| (position % PERIOD) as u8)
            .collect();
        while let Ok(len @ 1..) = if sending {
            stream.read(&mut chunk)
        } else {
            stream.write_all(&chunk).map(|()| chunk.len())
        } {
            assert!(
                [0, len - 1]
                    .iter()
                    .all(|at| usize::from(chunk[*at]) == (moved + at) % PERIOD),
                "the data is wrong"
            );
            moved += len;
        }
    });
    let rate = time(&mut vmm, MIB);
    drop(vmm);
    host.join().unwrap();
    Some(rate.scaled(1.0 / 1024.0))
}
