//! `husk-node` offers a node's KVM to the kubelet, and starts the jailer for pods that hold a slot.
//!
//! It keeps nothing in memory that a VM depends on, so it can restart at any time.

mod files;
mod health;
mod host;
mod kubelet;
mod listener;
mod messages;
mod metrics;
mod plugin;
mod secrets;
mod slots;
mod state;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::{Parser, Subcommand, value_parser};
use tokio::signal::unix::{SignalKind, signal};

use crate::files::at;
use crate::host::NodeEnvironment;
use crate::listener::{Jailer, LaunchListener};
use crate::metrics::Exporter;
use crate::plugin::DevicePlugin;
use crate::state::StateDir;

const HEALTH_CHECK_PERIOD: Duration = Duration::from_secs(5);

/// Offers this node's KVM to Kubernetes as husk.io/kvm, and starts VMs for the pods that get it.
#[derive(Parser)]
#[command(name = "husk-node", version)]
struct Args {
    /// How many VMs the node may run
    #[arg(long, default_value_t = 256, value_parser = value_parser!(u16).range(1..))]
    slots: u16,
    /// Holds the secrets and the pods' socket. In a container, its path must be the node's
    #[arg(
        long,
        value_name = "DIR",
        default_value = "/var/lib/husk",
        global = true
    )]
    state_dir: PathBuf,
    /// Where the kubelet's device-plugins and pod-resources folders are
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// Serve the metrics of the node's VMs on this TCP port, for Prometheus
    #[arg(long, value_name = "PORT")]
    metrics_port: Option<u16>,
    /// Where the node's /dev is mounted
    #[arg(long, value_name = "DIR", default_value = "/dev")]
    host_dev: PathBuf,
    /// Offer slots although a guest could read the node's memory through L1TF
    #[arg(long)]
    allow_l1tf: bool,
    /// Offer slots on a KVM without hardware virtualization, such as PVM
    #[arg(long)]
    allow_software_kvm: bool,
    /// Give pods none of /dev/kvm, /dev/net/tun and /dev/vhost-net; `husk run` does not need them
    #[arg(long)]
    no_pod_devices: bool,
    /// Leave VMMs this program's AppArmor profile or SELinux context, and not their pods'
    #[arg(long)]
    keep_label: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Succeed if the running husk-node is registered with the kubelet and answers pods
    Check,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let result = match args.command {
        Some(Command::Check) => health::check(&args.state_dir).map(|report| println!("{report}")),
        None => tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .and_then(|runtime| runtime.block_on(run(args))),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("husk-node: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(args: Args) -> io::Result<()> {
    let state = Arc::new(StateDir::claim(&std::path::absolute(&args.state_dir)?)?);
    let jailer = Jailer {
        program: sibling("husk-jailer")?,
        vmm: sibling("husk-vmm")?,
        keep_label: args.keep_label,
    };
    let listener = LaunchListener::open(Arc::clone(&state), jailer)?;
    let host = NodeEnvironment {
        sys: "/sys".into(),
        cpuinfo: "/proc/cpuinfo".into(),
        node_dev: args.host_dev,
        own_dev: "/dev".into(),
        allow_l1tf: args.allow_l1tf,
        allow_software_kvm: args.allow_software_kvm,
    };
    let plugin = Arc::new(DevicePlugin::new(
        host,
        Arc::clone(&state),
        args.slots,
        !args.no_pod_devices,
    ));
    let socket = args.kubelet_dir.join("device-plugins/husk-kvm.sock");

    let health_checks = async {
        loop {
            plugin.check_health();
            tokio::time::sleep(HEALTH_CHECK_PERIOD).await;
        }
    };
    let exporter = Exporter::new(Arc::clone(&state), args.kubelet_dir.join("pod-resources"));
    let metrics = async {
        match args.metrics_port {
            Some(port) => exporter.serve(port).await,
            None => std::future::pending().await,
        }
    };
    let mut terminate = signal(SignalKind::terminate())?;
    let result = tokio::select! {
        biased;
        () = health_checks => Ok(()),
        result = kubelet::serve(&plugin, &socket) => result,
        result = health::serve(&plugin, &state) => result,
        result = metrics => result,
        _ = terminate.recv() => Ok(()),
        result = tokio::signal::ctrl_c() => result,
    };
    listener.close();
    result.and(files::remove(&socket))
}

/// The jailer and the VMM are installed beside this program, so all three are of one version.
fn sibling(name: &str) -> io::Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name(name);
    path.metadata().map_err(at(&path))?;
    Ok(path)
}
