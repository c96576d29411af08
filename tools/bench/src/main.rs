//! Runs Husk and its peers in turn, on the same guest and files. `docs/performance.md` has the method.

mod controller;
mod disk;
mod footprint;
mod io;
mod linux_io;
mod linux_start;
mod migration;
mod peer;
mod process;
mod report;
mod start;

use std::fs;
use std::path::PathBuf;

use clap::Parser;

use peer::{Peer, PeerKind};
use report::{Direction, Row};

/// Measures Husk beside QEMU, and beside the other peers whose programs are given.
#[derive(Parser)]
struct Options {
    #[arg(long, value_name = "PROGRAM")]
    firecracker: Option<PathBuf>,
    /// Firecracker's jailer.
    #[arg(long, value_name = "PROGRAM", requires = "firecracker")]
    jailer: Option<PathBuf>,
    #[arg(long, value_name = "PROGRAM")]
    cloud_hypervisor: Option<PathBuf>,
    /// How often each peer runs each workload. Start times are taken five times as often.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Take only the measures whose names contain one of these.
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Take the measures with Linux guests instead, which need standard KVM.
    #[arg(long)]
    linux: bool,
    /// Measure the controller instead, with this many VMs.
    #[arg(long, value_name = "VMS")]
    controller: Option<u32>,
    /// Debian's kernel, if not the fixture's copy.
    #[arg(long, value_name = "FILE", requires = "linux")]
    stock_kernel: Option<PathBuf>,
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Draw the ratios as SVG.
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

/// One run of the benchmark: the VMMs to compare, and the results so far.
pub struct Bench {
    options: Options,
    peers: Vec<Peer>,
    rows: Vec<Row>,
    /// Rows that set Husk against something that is no VMM, or against itself.
    comparisons: Vec<Row>,
}

/// One run's figure, and the CPU time of the VMM's own threads for each request, in microseconds.
pub struct Sample(f64, Option<f64>);

impl Bench {
    fn wants(&self, name: &str) -> bool {
        self.options.only.is_empty() || self.options.only.iter().any(|text| name.contains(text))
    }

    /// Peers take turns, so that a change in the machine's load hits them alike. `run` returns
    /// `None` for a peer that cannot do it.
    fn measure(
        &mut self,
        name: &str,
        unit: &'static str,
        direction: Direction,
        repeats: u16,
        run: impl Fn(&Peer) -> Option<Sample>,
    ) {
        let run = |peer: &Peer| run(peer).map(|sample| [sample]);
        self.measure_together([Row::new(name, unit, direction)], repeats, run);
    }

    /// As `measure`, for a workload that gives a figure for each of several rows.
    fn measure_together<const N: usize>(
        &mut self,
        mut rows: [Row; N],
        repeats: u16,
        run: impl Fn(&Peer) -> Option<[Sample; N]>,
    ) {
        if !rows.iter().any(|row| self.wants(&row.name)) {
            return;
        }
        let mut order = Vec::from_iter(&self.peers);
        for _ in 0..self.options.rounds * repeats {
            for peer in &order {
                for (row, sample) in rows.iter_mut().zip(run(peer).into_iter().flatten()) {
                    row.add(peer.name(), sample);
                }
            }
            // Otherwise each peer would always find the caches as the same other peer left them.
            order.reverse();
        }
        for row in rows {
            eprintln!("{}", row.summary());
            self.rows.push(row);
        }
    }

    /// Takes `subject` and the named baseline in turn.
    fn compare(
        &mut self,
        mut row: Row,
        repeats: u16,
        subject: impl Fn() -> Sample,
        (name, baseline): (&'static str, impl Fn() -> Sample),
    ) {
        if !self.wants(&row.name) {
            return;
        }
        for _ in 0..self.options.rounds * repeats {
            row.add(report::HUSK, subject());
            row.add(name, baseline());
        }
        eprintln!("{}", row.summary());
        self.comparisons.push(row);
    }

    fn husk(&self) -> Peer {
        self.peers[0].clone()
    }
}

fn main() {
    let options = Options::parse();
    if let Some(count) = options.controller {
        return controller::run(count);
    }
    let mut peers = vec![Peer::new(
        PeerKind::Husk,
        husk_tests::program("husk-vmm"),
        Some(husk_tests::program("husk-jailer")),
    )];
    if let Some(program) = &options.firecracker {
        for io_uring in [false, true] {
            peers.push(Peer::new(
                PeerKind::Firecracker { io_uring },
                program.clone(),
                options.jailer.clone(),
            ));
        }
    }
    peers.extend(
        options
            .cloud_hypervisor
            .clone()
            .map(|program| Peer::new(PeerKind::CloudHypervisor, program, None)),
    );
    peers.push(Peer::new(PeerKind::Qemu, "qemu-system-x86_64".into(), None));

    let mut bench = Bench {
        options,
        peers,
        rows: Vec::new(),
        comparisons: Vec::new(),
    };
    if bench.options.linux {
        linux_start::all(&mut bench);
        linux_io::all(&mut bench);
    } else {
        start::all(&mut bench);
        footprint::all(&mut bench);
        disk::all(&mut bench);
        io::all(&mut bench);
        migration::all(&mut bench);
    }
    print!("{}", report::table(&bench.rows));
    print!("\n{}", report::comparisons(&bench.comparisons));
    if let Some(path) = &bench.options.json {
        let rows = bench.rows.iter().chain(&bench.comparisons);
        fs::write(path, report::json(rows)).expect("the JSON file can be written");
    }
    if let Some(path) = &bench.options.chart {
        fs::write(path, report::chart(&bench.rows)).expect("the chart can be written");
    }
}
