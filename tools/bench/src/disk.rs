//! Disk workloads, on raw files and on qcow2 images. Each page of a disk starts with its offset.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use husk_tests::{Value, fixture, scratch, shell};

use crate::Bench;
use crate::io::{GIB, Rate, time};
use crate::peer::{GuestConfig, Peer, PeerKind};
use crate::process::VmmProcess;
use crate::report::Direction::{HigherIsBetter, LowerIsBetter};
use crate::report::Row;

const PAGE: usize = 4096;
const LARGE: usize = 256 << 10;
const THOUSANDS: f64 = 1e-3;

/// The order of a workload's requests, numbered as the guest has them.
#[derive(Clone, Copy)]
enum Order {
    Sequential,
    Random,
    /// Two sequential readers, one in each half of the disk, take turns.
    Interleaved,
}

/// What the guest does to its disk.
#[derive(Clone, Copy)]
struct Workload {
    writes: bool,
    order: Order,
    len: usize,
    depth: usize,
    count: usize,
}

impl Workload {
    const fn reads(order: Order, len: usize, depth: usize, count: usize) -> Self {
        Self {
            writes: false,
            order,
            len,
            depth,
            count,
        }
    }

    const fn writes(order: Order, len: usize, depth: usize, count: usize) -> Self {
        Self {
            writes: true,
            order,
            len,
            depth,
            count,
        }
    }

    fn guest(self, command: &str, disk: &Path) -> GuestConfig {
        let Self {
            writes,
            order,
            len,
            depth,
            count,
        } = self;
        let (writes, order) = (u8::from(writes), order as u8);
        GuestConfig::bare_metal(&format!(
            "{command}:{writes}:{order}:{len}:{depth}:{count} spin"
        ))
        .with_disk(disk)
    }

    fn run(self, peer: &Peer, disk: &Path) -> Rate {
        self.run_guest(peer, &self.guest("bench-block", disk))
    }

    fn run_guest(self, peer: &Peer, guest: &GuestConfig) -> Rate {
        let folder = scratch();
        time(
            &mut VmmProcess::spawn(&mut peer.command(guest, folder.path())),
            self.count,
        )
    }
}

pub fn all(bench: &mut Bench) {
    raw(bench);
    compressed(bench);
    large_images(bench);
}

/// Page by page, as a guest would have written it: the size of the cache's folios follows.
fn write_pages(file: &File, pages: impl Iterator<Item = (u64, u64)>, contents: &[u8]) {
    for ((offset, place), content) in pages.zip(contents.chunks_exact(PAGE).cycle()) {
        let page = [&offset.to_le_bytes(), &content[8..]].concat();
        file.write_all_at(&page, place).unwrap();
    }
    file.sync_all().unwrap();
}

fn fill(path: &Path, len: u64, contents: &[u8]) -> File {
    let file = File::create_new(path).unwrap();
    write_pages(&file, (0..len).step_by(PAGE).map(|at| (at, at)), contents);
    file
}

fn raw(bench: &mut Bench) {
    use Order::{Random, Sequential};
    const LEN: u64 = 256 << 20;
    const RATE: u64 = 50 << 20;
    let folder = scratch();
    let path = folder.path().join("disk");
    let file = fill(&path, LEN, &[0; PAGE]);
    let deep_reads = Workload::reads(Random, PAGE, 32, 200_000);
    for (name, workload) in [
        ("4 KiB random reads, depth 32", deep_reads),
        (
            "4 KiB random reads, depth 1",
            Workload::reads(Random, PAGE, 1, 20_000),
        ),
        (
            "256 KiB sequential reads",
            Workload::reads(Sequential, LARGE, 8, 12_000),
        ),
        (
            "4 KiB random writes, depth 32",
            Workload::writes(Random, PAGE, 32, 30_000),
        ),
        (
            "256 KiB sequential writes",
            Workload::writes(Sequential, LARGE, 8, 2_000),
        ),
    ] {
        let (unit, factor) = match workload.len {
            PAGE => ("thousand/s", THOUSANDS),
            len => ("GiB/s", len as f64 / GIB),
        };
        bench.measure(name, unit, HigherIsBetter, 1, |peer| {
            file.write_all_at(&[0; 8], 8).unwrap();
            let rate = workload.run(peer, &path);
            let mut mark = [0; 8];
            file.read_exact_at(&mut mark, 8).unwrap();
            let name = peer.name();
            assert_eq!(
                mark == [0xff; 8],
                workload.writes,
                "{name}: the disk is not as the guest left it"
            );
            Some(rate.scaled(factor))
        });
    }
    let name = "4 KiB random reads that miss the page cache, depth 32";
    bench.measure(name, "thousand/s", HigherIsBetter, 1, |peer| {
        file.sync_all().unwrap();
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        Some(
            Workload::reads(Random, PAGE, 32, 5_000)
                .run(peer, &path)
                .scaled(THOUSANDS),
        )
    });
    // This brings the file back into the page cache.
    fs::read(&path).unwrap();
    let name = "SCSI: 4 KiB random reads, depth 32";
    bench.measure(name, "thousand/s", HigherIsBetter, 1, |peer| {
        let guest = GuestConfig {
            scsi: true,
            ..deep_reads.guest(&format!("bench-scsi:{LEN}"), &path)
        };
        Some(
            deep_reads
                .run_guest(peer.if_husk_or_qemu()?, &guest)
                .scaled(THOUSANDS),
        )
    });
    let name = "Reads under a limit of 50 MiB/s";
    bench.measure(name, "MiB/s", LowerIsBetter, 1, |peer| {
        let workload = Workload::reads(Sequential, 64 << 10, 4, 1_600);
        let guest = GuestConfig {
            disk_rate: Some(RATE),
            ..workload.guest("bench-block", &path)
        };
        (peer.kind == PeerKind::Husk).then(|| workload.run_guest(peer, &guest).scaled(1.0 / 16.0))
    });
}

fn compressed(bench: &mut Bench) {
    const LEN: usize = 64 << 20;
    const CLUSTER: usize = 64 << 10;
    let folder = scratch();
    let image = LazyLock::new(|| {
        // Programs and libraries, which is what a cloud image mostly holds.
        let contents = fs::read(fixture("small-kernel/vmlinux")).unwrap();
        let pages = contents
            .chunks_exact(PAGE)
            .filter(|page| page[..64] != [page[0]; 64]);
        fill(
            &folder.path().join("disk"),
            LEN as u64,
            &Vec::from_iter(pages).concat(),
        );
        qemu_img(
            folder.path(),
            "convert -c -O qcow2 -o compression_type=zstd disk disk.qcow2",
        );
        folder.path().join("disk.qcow2")
    });
    bench.measure(
        "qcow2: reads of zstd clusters",
        "GiB/s",
        HigherIsBetter,
        1,
        |peer| {
            let workload = Workload::reads(Order::Sequential, CLUSTER, 4, 4 * LEN / CLUSTER);
            Some(
                workload
                    .run(peer.if_husk_or_qemu()?, &image)
                    .scaled(CLUSTER as f64 / GIB),
            )
        },
    );
    let husk = bench.husk();
    let time = |order| {
        Workload::reads(order, PAGE, 2, 2 * LEN / PAGE)
            .run(&husk, &image)
            .microseconds()
    };
    let row = Row::new(
        "qcow2: a 4 KiB read by one of two readers of zstd clusters",
        "µs",
        LowerIsBetter,
    );
    bench.compare(
        row,
        1,
        || time(Order::Interleaved),
        ("One reader", || time(Order::Sequential)),
    );
}

const SCATTERED: Workload = Workload::reads(Order::Random, PAGE, 32, 100_000);

fn large_images(bench: &mut Bench) {
    let (folder, husk) = (scratch(), bench.husk());
    let [raw, image] = ["raw", "qcow2"].map(|format| {
        let folder = folder.path();
        LazyLock::new(move || sparse_disk(folder, format, 64))
    });
    let time = |disk: &Path| SCATTERED.run(&husk, disk).microseconds();
    let row = Row::new("qcow2: a random 4 KiB read in 64 GiB", "µs", LowerIsBetter);
    bench.compare(row, 1, || time(&image), ("A raw disk", || time(&raw)));
    let image = LazyLock::new(|| sparse_disk(folder.path(), "qcow2", 1024));
    bench.measure(
        "qcow2: random 4 KiB reads in 1 TiB",
        "thousand/s",
        HigherIsBetter,
        1,
        |peer| {
            Some(
                SCATTERED
                    .run(peer.if_husk_or_qemu()?, &image)
                    .scaled(THOUSANDS),
            )
        },
    );
}

/// A disk with all its tables, but with data only in the pages that [`SCATTERED`] reads.
fn sparse_disk(folder: &Path, format: &str, gib: u64) -> PathBuf {
    /// The guest's step from one random request to the next, in requests.
    const STRIDE: u64 = 0x9e37_79b1;
    let name = format!("{gib}.{format}");
    let options = if format == "raw" { "off" } else { "metadata" };
    qemu_img(
        folder,
        &format!("create -f {format} -o preallocation={options} {name} {gib}G"),
    );
    let map: Value = qemu_img(folder, &format!("map --output=json {name}"))
        .parse()
        .unwrap();
    let extent = |it: &Value| ["start", "offset"].map(|field| it[field].as_u64().unwrap());
    let extents = Vec::from_iter(map.as_array().unwrap().iter().map(extent));
    let page = |number: u64| {
        let offset = number * STRIDE * PAGE as u64 % (gib << 30);
        let [start, place] = extents[extents.partition_point(|[start, _]| *start <= offset) - 1];
        (offset, place + offset - start)
    };
    let path = folder.join(name);
    let file = File::options().write(true).open(&path).unwrap();
    write_pages(&file, (0..SCATTERED.count as u64).map(page), &[0; PAGE]);
    path
}

fn qemu_img(folder: &Path, words: &str) -> String {
    shell(&format!("cd {}; qemu-img {words}", folder.display()))
}
