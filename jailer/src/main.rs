//! `husk-jailer` enters a pod, binds its network, drops every privilege and starts the VMM.
//!
//! It stays single-threaded throughout, because it forks, and because Linux changes namespaces and
//! credentials for the calling thread only.

mod args;
mod cgroup;
mod confine;
mod error;
mod launch;
mod network;
mod pod;
mod privileges;
mod procfs;
mod root;
mod spawn;
mod sys;

use std::path::Path;
use std::process::ExitCode;

use clap::Parser;
use clap::error::ErrorKind;

use crate::args::Args;

/// The release of Firecracker whose jailer this one stands in for.
const FIRECRACKER_LEVEL: &str = "1.16.0";

fn main() -> ExitCode {
    let started = confine::StartTime::now();
    let args = match Args::try_parse() {
        Ok(args) => args,
        // Firecracker's clients parse this line.
        Err(error) if error.kind() == ErrorKind::DisplayVersion && is_named("jailer") => {
            println!("Jailer v{FIRECRACKER_LEVEL}\n");
            return ExitCode::SUCCESS;
        }
        Err(error) => {
            let _ = error.print();
            return u8::from(error.use_stderr()).into();
        }
    };
    let result = if args.cleanup {
        launch::clean_up(&args).map(|()| 0)
    } else {
        launch::run(&args, started)
    };
    result.map(ExitCode::from).unwrap_or_else(|error| {
        eprintln!("husk-jailer: {error}");
        ExitCode::FAILURE
    })
}

fn is_named(name: &str) -> bool {
    let program = std::env::args_os().next().unwrap_or_default();
    Path::new(&program)
        .file_name()
        .is_some_and(|file| file.as_encoded_bytes().starts_with(name.as_bytes()))
}
