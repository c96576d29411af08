//! The guest agent. As process 1 it is the guest's init, and runs the agent as its child.

mod accounts;
mod commands;
mod connection;
mod error;
mod init;
mod mounts;
mod server;
mod sys;

use std::process::ExitCode;

use crate::server::Options;

const USAGE: &str = "\
Husk's guest agent. It speaks the QEMU guest agent's protocol on vsock port 703.
As process 1 it is also the guest's init.

Usage: husk-agent [OPTIONS]

Options:
      --disable <COMMANDS>  Refuse these commands, separated by commas [env: HUSK_AGENT_DISABLE]
      --unix <PATH>         Listen on a Unix socket instead of vsock
  -h, --help                Print help
  -V, --version             Print version";

fn main() -> ExitCode {
    if std::process::id() == 1 {
        init::run();
    }
    // This is how the kernel runs `modprobe`.
    let words = Vec::from_iter(std::env::args_os().skip(1));
    if let [quiet, separator, module] = &words[..]
        && (quiet.to_str(), separator.to_str()) == (Some("-q"), Some("--"))
    {
        let loaded = init::modules::load_on_request(&module.to_string_lossy());
        return loaded.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let options = match parse_options() {
        Ok(Some(options)) => options,
        Ok(None) => return ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("husk-agent: {message}\n\n{USAGE}");
            return ExitCode::from(2);
        }
    };
    let Err(error) = server::serve(options);
    eprintln!("husk-agent: {error}");
    ExitCode::FAILURE
}

/// Gives `None` when the command line asked only for some text.
fn parse_options() -> Result<Option<Options>, String> {
    let mut options = Options::default();
    // The kernel hands init the unknown `NAME=VALUE` words of its command line as variables.
    let mut disabled = std::env::var("HUSK_AGENT_DISABLE").unwrap_or_default();
    let mut words = std::env::args_os()
        .skip(1)
        .map(|word| word.to_string_lossy().into_owned());
    while let Some(word) = words.next() {
        let (flag, attached) = word
            .split_once('=')
            .map_or((&*word, None), |(f, v)| (f, Some(v)));
        let mut value = || {
            let value = attached.map(String::from).or_else(|| words.next());
            value.ok_or(format!("{flag} needs a value"))
        };
        match flag {
            "--disable" => disabled = format!("{disabled},{}", value()?),
            "--unix" => options.unix = Some(value()?.into()),
            init::UNDER_INIT_FLAG => options.under_init = true,
            "-h" | "--help" => {
                println!("{USAGE}");
                return Ok(None);
            }
            "-V" | "--version" => {
                println!("husk-agent {}", env!("CARGO_PKG_VERSION"));
                return Ok(None);
            }
            _ => return Err(format!("unknown argument {word:?}")),
        }
    }
    for name in disabled
        .split(',')
        .map(str::trim)
        .filter(|name| !name.is_empty())
    {
        // A misspelt name would leave enabled what someone meant to forbid.
        if commands::find(name).is_none() {
            return Err(format!("cannot disable {name:?}: there is no such command"));
        }
        options.disabled.push(name.into());
    }
    Ok(Some(options))
}
