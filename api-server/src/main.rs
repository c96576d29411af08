//! `husk-vmm`: one VM, behind a REST API on a Unix socket.

mod api_thread;
mod args;
mod logger;
mod metrics;
mod routes;
mod sandbox;
mod sys;

use std::fs::File;
use std::io::{Read, Write};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use husk_vmm::{agent, http};
use spec::{ExitReason, ParseError};
use vmm::seccomp::{Filter, Seccomp};
use vmm::{Control, Error, Exit, HostResources};

use api_thread::ApiThread;
use args::{Args, Command};
use http::Server;
use routes::Api;

/// The release of Firecracker whose API this is.
const API_LEVEL: &str = "1.16.0";
const VERSION: &str = env!("CARGO_PKG_VERSION");

const MAX_FILE_LEN: u64 = 16 << 20;
/// How long the last answers and events get to reach their clients.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

fn main() {
    let exit = match args::parse(std::env::args_os()) {
        Ok(Command::Run(args)) => run(*args).unwrap_or_else(|exit| exit),
        Ok(Command::Print(text)) => return drop(writeln!(std::io::stdout(), "{text}")),
        Ok(Command::DescribeSnapshot(path)) => match describe_snapshot(&path) {
            Ok(version) => return drop(writeln!(std::io::stdout(), "v{version}.0.0")),
            Err(error) => Exit::new(ExitReason::Failure, format_args!("{path:?}: {error}")),
        },
        Ok(Command::DescribeCpu) => match HostResources::default().describe_cpu() {
            Ok(cpu) => return drop(writeln!(std::io::stdout(), "{}", serde_json::json!(cpu))),
            Err(error) => Exit::new(ExitReason::Failure, error),
        },
        Err(error) => Exit::new(
            ExitReason::BadArguments,
            format_args!("{error}; see --help"),
        ),
    };
    logger::log_exit(&exit);
    exit.end_process();
}

fn describe_snapshot(path: &str) -> vmm::Result<u32> {
    vmm::snapshot_version(&File::open(path)?)
}

/// Sets the process up and runs the VM to its end. `Err` means that the setup failed.
fn run(args: Args) -> Result<Exit, Exit> {
    let failure = |error| Exit::new(ExitReason::Failure, error);
    let bad_configuration = |error| Exit::new(ExitReason::BadConfiguration, error);
    let bad_arguments = |error| Exit::new(ExitReason::BadArguments, error);

    let host = adopt_descriptors(&args).map_err(bad_arguments)?;
    logger::install(&args.id, args.json_logs);
    let config = args
        .config_file
        .as_deref()
        .map(read_config)
        .transpose()
        .map_err(bad_configuration)?;
    let metadata = args
        .metadata
        .as_deref()
        .map(|path| read_json(path, spec::parse))
        .transpose()
        .map_err(bad_configuration)?;

    sandbox::prepare_process().map_err(failure)?;
    let seccomp = if args.seccomp {
        Seccomp::on().map_err(failure)?
    } else {
        Seccomp::OFF
    };
    let options = vmm::Options {
        pci: args.pci,
        seccomp,
        mmds_size_limit: args.mmds_size_limit,
    };
    let mut control = Control::new(options, host).map_err(failure)?;
    let api = Arc::new(Api::new(control.handle(), &args));
    api.apply_logger(&mut control, &args.logger)
        .map_err(bad_arguments)?;
    if let Some(metrics) = &args.metrics {
        api.apply_metrics(&mut control, metrics)
            .map_err(bad_arguments)?;
    }
    if let Some(document) = metadata {
        vmm::lock(api.vm.mmds())
            .put(document)
            .map_err(|error| bad_configuration(Error::new(error)))?;
    }
    let mut listen = |path: &Option<String>| {
        let listen = |path| control.host().listen_persistent(path);
        path.as_deref().map(listen).transpose().map_err(failure)
    };
    let (listener, metrics_listener) = (listen(&args.api_socket)?, listen(&args.metrics_socket)?);
    if args.landlock {
        enter_landlock(control.host()).map_err(failure)?;
    }

    let server = Arc::new(Server::new(args.max_body_len));
    let (set_ready, ready) = mpsc::channel();
    let has_metrics = args.metrics.is_some()
        || config
            .as_ref()
            .is_some_and(|config| config.metrics.is_some());
    let has_api_thread = listener.is_some() || metrics_listener.is_some() || has_metrics;
    // A thread inherits its parent's seccomp filter, so this one starts before the control
    // thread's filter is loaded.
    if has_api_thread {
        let thread = ApiThread {
            api: api.clone(),
            server: server.clone(),
            listener,
            metrics_listener,
            seccomp,
            ready,
        };
        let builder = thread::Builder::new().name("api".into());
        let spawned = if config.is_some() {
            let prefetch_cpuid = control.host().prefetch_cpuid();
            builder.spawn(move || {
                prefetch_cpuid();
                thread.run_after_boot();
            })
        } else {
            builder.spawn(move || thread.run_without_vm())
        };
        spawned.map_err(|error| failure(error.into()))?;
    }
    seccomp.confine(Filter::Control).map_err(failure)?;
    let is_configured = config.is_some();
    if let Some(config) = config {
        api.replace_config(&mut control, config)
            .and_then(|()| control.start())
            .map_err(bad_configuration)?;
    }
    let _ = set_ready.send(());
    if !is_configured {
        control.host().prepare_start();
    }

    let exit = control.run();
    api.flush_metrics();
    server.wait_until_idle(DRAIN_TIMEOUT);
    Ok(exit)
}

/// Gives up the right to open files.
fn enter_landlock(host: &mut HostResources) -> vmm::Result<()> {
    // A snapshot reads this file, and could not open it afterwards.
    if let Ok(summary) = File::open(spec::MEMORY_SUMMARY) {
        host.lend(spec::MEMORY_SUMMARY.into(), vec![summary.into()])?;
    }
    sandbox::restrict_files()
}

/// Takes over the descriptors that the command line names. It must come before anything else opens
/// a descriptor, which could get one of their numbers.
fn adopt_descriptors(args: &Args) -> vmm::Result<HostResources> {
    let mut host = HostResources::default();
    for (name, numbers) in &args.descriptors {
        let adopt = |number: &i32| {
            sys::adopt(*number)
                .ok_or_else(|| Error::new(format_args!("descriptor {number} is not open")))
        };
        host.lend(
            name.clone(),
            numbers.iter().map(adopt).collect::<Result<_, _>>()?,
        )?;
    }
    Ok(host)
}

fn read_config(path: &str) -> vmm::Result<spec::VmConfig> {
    let (config, warnings) = read_json(path, spec::parse_config_file)?;
    for warning in warnings {
        log::warn!("{path:?}: {warning}");
    }
    Ok(config)
}

fn read_json<T>(path: &str, parse: fn(&[u8]) -> Result<T, ParseError>) -> vmm::Result<T> {
    let named = |error: &dyn std::fmt::Display| Error::new(format_args!("{path:?}: {error}"));
    let mut text = Vec::with_capacity(4096);
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_LEN + 1).read_to_end(&mut text))
        .map_err(|error| named(&error))?;
    if text.len() as u64 > MAX_FILE_LEN {
        return Err(named(&"it is larger than 16 MiB"));
    }
    parse(&text).map_err(|error| named(&error))
}
