//! Runs Husk and its peers in turn, on the same guest and files. `docs/performance.md` has the method.

mod footprint;
mod io;
mod peer;
mod report;
mod running;
mod start;

use std::fs;
use std::path::PathBuf;

use clap::Parser;

use peer::{Kind, Peer};
use report::{Better, Row};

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
    /// Measure Linux's boot instead, which needs standard KVM.
    #[arg(long)]
    linux: bool,
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Draw the ratios as SVG.
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

pub struct Bench {
    options: Options,
    peers: Vec<Peer>,
    rows: Vec<Row>,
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
        better: Better,
        repeats: u16,
        run: impl Fn(&Peer) -> Option<Sample>,
    ) {
        if !self.wants(name) {
            return;
        }
        let mut row = Row::new(name, unit, better);
        let mut order = Vec::from_iter(&self.peers);
        for _ in 0..self.options.rounds * repeats {
            for peer in &order {
                if let Some(sample) = run(peer) {
                    row.add(peer.name(), sample);
                }
            }
            // Otherwise each would always inherit the same peer's leavings in the caches.
            order.reverse();
        }
        eprintln!("{}", row.summary());
        self.rows.push(row);
    }
}

fn main() {
    let options = Options::parse();
    let mut peers = vec![Peer::new(
        Kind::Husk,
        husk_tests::program("husk-vmm"),
        Some(husk_tests::program("husk-jailer")),
    )];
    if let Some(program) = &options.firecracker {
        for io_uring in [false, true] {
            peers.push(Peer::new(
                Kind::Firecracker { io_uring },
                program.clone(),
                options.jailer.clone(),
            ));
        }
    }
    peers.extend(
        options
            .cloud_hypervisor
            .clone()
            .map(|program| Peer::new(Kind::CloudHypervisor, program, None)),
    );
    peers.push(Peer::new(Kind::Qemu, "qemu-system-x86_64".into(), None));

    let mut bench = Bench {
        options,
        peers,
        rows: Vec::new(),
    };
    if bench.options.linux {
        start::linux(&mut bench);
    } else {
        start::all(&mut bench);
        footprint::all(&mut bench);
        io::all(&mut bench);
    }
    print!("{}", report::table(&bench.rows));
    if let Some(path) = &bench.options.json {
        fs::write(path, report::json(&bench.rows)).expect("the JSON file can be written");
    }
    if let Some(path) = &bench.options.chart {
        fs::write(path, report::chart(&bench.rows)).expect("the chart can be written");
    }
}
