//! Disk, network and vsock workloads.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::UdpSocket;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use husk_tests::{Netns, scratch};

use crate::peer::{GUEST_MAC, Guest, Kind, Peer};
use crate::report::Better::{Higher, Lower};
use crate::running::Running;
use crate::{Bench, Sample};

const PAGE: usize = 4096;
const DISK_LEN: usize = 256 << 20;
const GIB: f64 = (1u64 << 30) as f64;
const LARGE_DATAGRAM: usize = 60_000;

/// Requests a second, and the CPU time of each.
struct Rate(f64, f64);

impl Rate {
    fn scaled(self, factor: f64) -> Sample {
        Sample(self.0 * factor, Some(self.1))
    }

    fn microseconds(self) -> Sample {
        Sample(1e6 / self.0, Some(self.1))
    }
}

/// Times the guest from its `go` to its result.
fn time(vmm: &mut Running, requests: usize) -> Rate {
    let began = vmm.until("go\n");
    let elapsed = vmm.until("bench-") - began;
    Rate(
        requests as f64 / elapsed.as_secs_f64(),
        vmm.own_cpu_time().as_secs_f64() * 1e6 / requests as f64,
    )
}

pub fn all(bench: &mut Bench) {
    disk(bench);
    network(bench);
    for (direction, sending) in [("from", true), ("to", false)] {
        bench.measure(
            &format!("vsock {direction} the guest"),
            "GiB/s",
            Higher,
            1,
            |peer| vsock(peer, sending),
        );
    }
}

/// Each page starts with its offset.
fn fill(path: &Path) -> File {
    let mut data = vec![0; DISK_LEN];
    data.chunks_mut(PAGE)
        .zip((0u64..).step_by(PAGE))
        .for_each(|(page, offset)| page[..8].copy_from_slice(&offset.to_le_bytes()));
    // Page by page, as a guest would have written it: the size of the cache's folios follows.
    let mut file = File::options()
        .read(true)
        .write(true)
        .create_new(true)
        .open(path)
        .unwrap();
    data.chunks(PAGE)
        .for_each(|page| file.write_all(page).unwrap());
    file.sync_all().unwrap();
    file
}

fn disk(bench: &mut Bench) {
    const RATE: u64 = 50 << 20;
    let (folder, thousands) = (scratch(), 1e-3);
    let path = folder.path().join("disk");
    let file = fill(&path);
    let run = |peer: &Peer, shape: [usize; 5], disk_rate| {
        let command = format!(
            "bench-block:{} spin",
            shape.map(|number| number.to_string()).join(":")
        );
        let guest = Guest {
            disk_rate,
            ..Guest::bare(&command).with_disk(&path)
        };
        time(
            &mut Running::spawn(&mut peer.command(&guest, scratch_for(&folder))),
            shape[4],
        )
    };
    let large = 256 << 10;
    let workloads = [
        (
            "4 KiB random reads, depth 32",
            "thousand/s",
            thousands,
            [0, 1, PAGE, 32, 200_000],
        ),
        (
            "4 KiB random reads, depth 1",
            "thousand/s",
            thousands,
            [0, 1, PAGE, 1, 20_000],
        ),
        (
            "256 KiB sequential reads",
            "GiB/s",
            large as f64 / GIB,
            [0, 0, large, 8, 12_000],
        ),
        (
            "4 KiB random writes, depth 32",
            "thousand/s",
            thousands,
            [1, 1, PAGE, 32, 30_000],
        ),
        (
            "256 KiB sequential writes",
            "GiB/s",
            large as f64 / GIB,
            [1, 0, large, 8, 2_000],
        ),
    ];
    for (name, unit, factor, shape) in workloads {
        bench.measure(name, unit, Higher, 1, |peer| {
            file.write_all_at(&[0; 8], 8).unwrap();
            let rate = run(peer, shape, None);
            let mut first = [0; 16];
            file.read_exact_at(&mut first, 0).unwrap();
            assert_eq!(
                first[8..] == [0xff; 8],
                shape[0] == 1,
                "{}: the disk is not as the guest left it",
                peer.name()
            );
            Some(rate.scaled(factor))
        });
    }
    bench.measure(
        "4 KiB random reads that miss the page cache, depth 32",
        "thousand/s",
        Higher,
        1,
        |peer| {
            file.sync_all().unwrap();
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
            Some(run(peer, [0, 1, PAGE, 32, 5_000], None).scaled(thousands))
        },
    );
    bench.measure(
        "Reads under a limit of 50 MiB/s",
        "MiB/s",
        Lower,
        1,
        |peer| {
            (peer.kind == Kind::Husk)
                .then(|| run(peer, [0, 0, 64 << 10, 4, 1_600], Some(RATE)).scaled(1.0 / 16.0))
        },
    );
}

/// The folder, without the socket that the last VMM left in it.
fn scratch_for(folder: &husk_tests::TempDir) -> &Path {
    let _ = fs::remove_file(folder.path().join("api.sock"));
    folder.path()
}

/// Runs `work` with a VM on a tap in a namespace of its own, and a socket on the tap's port 9.
fn on_tap<T>(
    peer: &Peer,
    command: &str,
    work: impl FnOnce(&mut Running, &UdpSocket, &Netns) -> T,
) -> Option<T> {
    let guest = Guest {
        network: true,
        ..Guest::bare(&format!("{command} spin"))
    };
    let (folder, netns) = (scratch(), Netns::new());
    let mut command = peer.unless_variant()?.command(&guest, folder.path());
    netns.shell(&format!(
        "ip tuntap add tap0 mode tap
        ip link set tap0 address 06:00:00:00:00:01 mtu 65000 addrgenmode none
        ip link set tap0 up
        ip address add 10.0.0.1/24 dev tap0
        ip neighbour add 10.0.0.2 lladdr {GUEST_MAC} dev tap0"
    ));
    let socket = netns.enter(|| UdpSocket::bind("10.0.0.1:9").unwrap());
    socket.connect("10.0.0.2:9").unwrap();
    socket
        .set_read_timeout(Some(husk_tests::patience()))
        .unwrap();
    let mut vmm = netns.enter(|| Running::spawn(&mut command));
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
        bench.measure(&format!("{name} from the guest"), unit, Higher, 1, |peer| {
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
        });
        bench.measure(&format!("{name} to the guest"), unit, Higher, 1, |peer| {
            on_tap(
                peer,
                &format!("bench-receive:{len}:{count}"),
                |vmm, socket, _| {
                    vmm.until("ready");
                    let done = AtomicBool::new(false);
                    thread::scope(|scope| {
                        scope.spawn(|| flood(socket, len, &done));
                        let rate = time(vmm, count);
                        done.store(true, Ordering::Relaxed);
                        rate.scaled(factor)
                    })
                },
            )
        });
    }
    const TRIPS: usize = 10_000;
    bench.measure("Round trip from the guest", "µs", Lower, 1, |peer| {
        on_tap(peer, &format!("bench-ping:{TRIPS}"), |vmm, _, _| {
            time(vmm, TRIPS).microseconds()
        })
    });
    bench.measure("Round trip from the host", "µs", Lower, 1, |peer| {
        on_tap(peer, "bench-echo", |vmm, socket, _| {
            vmm.until("go\n");
            // A peer may still be bringing its side of the link up.
            thread::sleep(Duration::from_millis(100));
            let began = Instant::now();
            for trip in 0..TRIPS {
                let mut echo = [0; 8];
                socket
                    .send(&trip.to_le_bytes())
                    .and_then(|_| socket.recv(&mut echo))
                    .unwrap();
                assert_eq!(echo, trip.to_le_bytes());
            }
            let cpu = vmm.own_cpu_time().as_secs_f64() * 1e6 / TRIPS as f64;
            Rate(TRIPS as f64 / began.elapsed().as_secs_f64(), cpu).microseconds()
        })
    });
}

/// Sends until the guest has had enough, or for too long. It gives way now and then, as a tap drops
/// what it cannot hold rather than make its sender wait.
fn flood(socket: &UdpSocket, len: usize, done: &AtomicBool) {
    let (mut datagram, began) = (vec![0; len], Instant::now());
    while !done.load(Ordering::Relaxed) && began.elapsed() < husk_tests::patience() {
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
    let guest = Guest {
        vsock: true,
        ..Guest::bare(&format!("bench-vsock:{}:{MIB} spin", u8::from(sending)))
    };
    let mut command = peer
        .unless_variant()
        .filter(|peer| peer.kind != Kind::Qemu)?
        .command(&guest, folder.path());
    let listener = UnixListener::bind(folder.path().join("vsock_9")).unwrap();
    let mut vmm = Running::spawn(&mut command);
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
