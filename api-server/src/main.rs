//! `husk-vmm`: one VM, behind a REST API on a Unix socket.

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
use vmm::{Control, Error, Exit, Host};

use args::{Args, Command};
use http::Server;
use routes::Api;

/// The release of Firecracker whose API this is.
const API_LEVEL: &str = "1.16.0";
const VERSION: &str = env!("CARGO_PKG_VERSION");

const MAX_FILE_LEN: u64 = 16 << 20;
/// How long the last answers and events get to reach their clients.
const FAREWELL: Duration = Duration::from_secs(1);

fn main() {
    let exit = match args::parse(std::env::args_os()) {
        Ok(Command::Run(args)) => run(*args).unwrap_or_else(|exit| exit),
        Ok(Command::Print(text)) => return drop(writeln!(std::io::stdout(), "{text}")),
        Ok(Command::DescribeSnapshot(path)) => match describe_snapshot(&path) {
            Ok(version) => return drop(writeln!(std::io::stdout(), "v{version}.0.0")),
            Err(error) => Exit::new(ExitReason::Failure, format_args!("{path:?}: {error}")),
        },
        Err(error) => Exit::new(
            ExitReason::BadArguments,
            format_args!("{error}; see --help"),
        ),
    };
    logger::last_words(&exit);
    exit.end_process();
}

fn describe_snapshot(path: &str) -> vmm::Result<u32> {
    vmm::snapshot_version(&File::open(path)?)
}

/// An error is an exit that came before the VM ran.
fn run(args: Args) -> Result<Exit, Exit> {
    let failure = |error| Exit::new(ExitReason::Failure, error);
    let bad_configuration = |error| Exit::new(ExitReason::BadConfiguration, error);
    let bad_arguments = |error| Exit::new(ExitReason::BadArguments, error);

    let host = adopt_descriptors(&args).map_err(bad_arguments)?;
    logger::install(&args.id, args.json_logs);
    let config = args
        .config_file
        .as_deref()
        .map(|path| read_json(path, spec::parse_config))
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
    args.metrics
        .iter()
        .try_for_each(|metrics| api.apply_metrics(&mut control, metrics))
        .map_err(bad_arguments)?;
    if let Some(document) = metadata {
        vmm::lock(api.vm.mmds())
            .put(document)
            .map_err(|error| bad_configuration(Error::new(error)))?;
    }
    let listener = args
        .api_socket
        .as_ref()
        .map(|path| control.host().listen_for_good(path));
    let listener = listener.transpose().map_err(failure)?;
    if args.landlock {
        sandbox::restrict_files().map_err(failure)?;
    }

    // This thread comes before the control thread's filter, which it must not inherit. It answers
    // only once every other thread is confined.
    let server = Arc::new(Server::new(args.max_body_len));
    let (open, opened) = mpsc::channel();
    let boots_at_once = config.is_some();
    let has_metrics = args.metrics.is_some()
        || config
            .as_ref()
            .is_some_and(|config| config.metrics.is_some());
    let has_api_thread = listener.is_some() || has_metrics;
    if has_api_thread {
        let (api, server) = (api.clone(), server.clone());
        let head_start = boots_at_once.then(|| control.host().head_start());
        let serve = move || {
            head_start.into_iter().for_each(|work| work());
            // Loading a filter takes a CPU that the boot has better use for.
            if boots_at_once && opened.recv().is_err() {
                return;
            }
            if let Err(error) = seccomp.confine(Filter::Api) {
                return api.vm.end(failure(error));
            }
            if boots_at_once || opened.recv().is_ok() {
                api.flush_metrics_regularly();
                api.agent.await_knocks(&api.vm);
                // This thread is the last to settle.
                if boots_at_once {
                    resident::release_start_up_memory();
                }
                listener
                    .into_iter()
                    .for_each(|listener| server.serve(&listener, &api));
            }
        };
        thread::Builder::new()
            .name("api".into())
            .spawn(serve)
            .map_err(|error| failure(error.into()))?;
    }
    seccomp.confine(Filter::Control).map_err(failure)?;
    match config {
        Some(config) => api
            .replace_config(&mut control, config)
            .and_then(|()| control.start())
            .map_err(bad_configuration)?,
        None => control.host().head_start()(),
    }
    let _ = open.send(());
    if !has_api_thread {
        resident::release_start_up_memory();
    }

    let exit = control.run();
    api.flush_metrics();
    server.wait_until_idle(FAREWELL);
    Ok(exit)
}

/// Must come before anything else opens a descriptor.
fn adopt_descriptors(args: &Args) -> vmm::Result<Host> {
    let mut host = Host::default();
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
