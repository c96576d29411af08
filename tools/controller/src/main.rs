//! `husk-controller` serves KubeVirt's API, and runs its VMs as the pods that `husk render` makes.
//!
//! All that it knows is in the cluster's objects, and no VM depends on it, so it can die at any time.
//! Every replica serves the aggregated API and the webhooks. The leader also reconciles.

// Objects, and the API server.
mod cluster;
mod kinds;
mod object;

// What any controller has.
mod jobs;
mod keys;
mod leader;
mod queue;
mod store;

// One VM.
mod exec;
mod pod;
mod report;
mod resolve;
mod rules;

mod install;
mod reconcile;
mod server;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use manifest::{DEFAULT_IMAGE, RenderOptions};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::cluster::{Cluster, NAME};
use crate::leader::Election;
use crate::object::Key;
use crate::reconcile::Reconciler;
use crate::server::Server;

/// How long requests are still served after SIGTERM, while the API server learns that we are going.
const SHUTDOWN_DELAY: Duration = Duration::from_secs(5);

/// Serves KubeVirt's API, and runs its VMs on Husk.
#[derive(Parser)]
#[command(name = "husk-controller", version)]
struct Args {
    /// Husk's image, for the VMs' pods
    #[arg(long, env = "HUSK_IMAGE", default_value = DEFAULT_IMAGE)]
    image: String,
    /// Mount containerDisks instead of copying them; the container runtime must support it
    #[arg(long)]
    image_volumes: bool,
    /// Leave the pods' user to the cluster, as OpenShift requires
    #[arg(long)]
    any_user: bool,
    /// The port of the aggregated API, the webhooks and /healthz
    #[arg(long, default_value_t = 8443)]
    port: u16,
    /// How long a watch may be silent or behind before /healthz fails
    #[arg(long, value_name = "DURATION", value_parser = parse_period, default_value = "2m")]
    stall_timeout: Duration,
    /// How often the serving certificate is replaced
    #[arg(long, value_name = "DURATION", value_parser = parse_period, default_value = "90d")]
    certificate_period: Duration,
}

fn parse_period(text: &str) -> Result<Duration, String> {
    let period = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let is_sensible = (4..=10 * 365 * 86400).contains(&period.as_secs());
    is_sensible
        .then_some(period)
        .ok_or("it must be from 4s to 10 years".into())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    if let Err(error) = run(Args::parse()).await {
        eprintln!("{NAME}: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

/// The parts live as long as the process, and every task refers to them.
fn forever<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

async fn run(args: Args) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let client = kube::Client::try_default()
        .await
        .context("cannot find a cluster")?;
    let namespace = client.default_namespace().to_owned();
    let cluster = forever(Cluster { client });
    install::define_resources(cluster).await?;

    let listener = match TcpListener::bind(("::", args.port)).await {
        Ok(listener) => Ok(listener),
        Err(_) => TcpListener::bind(("0.0.0.0", args.port)).await,
    };
    let listener = listener.with_context(|| format!("cannot listen on port {}", args.port))?;
    let options = RenderOptions {
        image: args.image,
        image_volumes: args.image_volumes,
        any_user: args.any_user,
    };
    let keys = keys::Keys::load(cluster, &namespace, args.certificate_period).await?;
    let reconciler = forever(Reconciler::new(
        cluster,
        options,
        keys.clone(),
        args.stall_timeout,
    ));
    let server = forever(Server::start(cluster, reconciler, namespace.clone(), keys).await?);
    tokio::spawn(server.serve(listener));
    tokio::spawn(server.keep_current(args.certificate_period));

    let host = std::env::var("HOSTNAME").unwrap_or_default();
    let identity = format!("{host}_{}", std::time::UNIX_EPOCH.elapsed()?.as_nanos());
    let election = Election {
        cluster,
        lease: Key::new(&namespace, NAME),
        identity,
    };
    let lead = async {
        election.win().await;
        tokio::select! {
            error = election.keep() => error,
            error = reconciler.run() => error,
        }
    };
    tokio::select! {
        error = lead => return Err(error),
        _ = terminate.recv() => reconciler.stop_jobs(),
    }
    election.resign().await;
    tokio::time::sleep(SHUTDOWN_DELAY).await;
    Ok(())
}
