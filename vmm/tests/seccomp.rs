//! Every thread's filter ends the process on a call that the thread has no business making.

use std::env;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use devices::thread::ThreadRole;
use husk_vmm_core::seccomp::{Filter, Seccomp};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::Signal;

const FILTERS: [Filter; 13] = [
    Filter::Api,
    Filter::Control,
    Filter::Migration,
    Filter::Snapshot,
    Filter::Timer,
    Filter::Vcpu,
    Filter::VcpuWithChipset,
    Filter::Worker(ThreadRole::Vnc),
    Filter::Worker(ThreadRole::Device),
    Filter::Worker(ThreadRole::Disk),
    Filter::Worker(ThreadRole::Memory),
    Filter::Worker(ThreadRole::Net),
    Filter::Worker(ThreadRole::Socket),
];

const FORBIDDEN: i32 = 148;

fn attempt(call: &str) {
    match call {
        "write" => {
            drop(rustix::io::write(rustix::stdio::stderr(), b"").map_err(std::io::Error::from))
        }
        "ioctl" => {
            drop(rustix::io::ioctl_fionread(rustix::stdio::stdin()).map_err(std::io::Error::from))
        }
        "inet" => drop(rustix::net::socket(
            AddressFamily::INET,
            SocketType::STREAM,
            None,
        )),
        "spawn" => drop(Command::new("/bin/true").status()),
        "open" => drop(std::fs::File::open("/")),
        _ => panic!("there is no call {call}"),
    }
}

/// It runs itself again for each case, since a filter cannot be taken off.
#[test]
fn a_forbidden_call_ends_the_process() {
    if let Ok(case) = env::var("SECCOMP_CASE") {
        let (filter, call) = case.split_once(' ').unwrap();
        Seccomp::on()
            .unwrap()
            .confine(FILTERS[filter.parse::<usize>().unwrap()])
            .unwrap();
        attempt(call);
        std::process::exit(42);
    }
    for (index, filter) in FILTERS.iter().enumerate() {
        let may_open = matches!(filter, Filter::Control | Filter::Snapshot);
        for (call, allowed) in [
            ("write", true),
            ("ioctl", false),
            ("inet", false),
            ("spawn", false),
            ("open", may_open),
        ] {
            let mut child = Command::new(env::current_exe().unwrap());
            let status = child
                .env("SECCOMP_CASE", format!("{index} {call}"))
                .output()
                .unwrap()
                .status;
            // The C library blocks all signals around a spawn, and the kernel then ends the process itself.
            let was_killed = call == "spawn" && status.signal() == Some(Signal::SYS.as_raw());
            let code = if was_killed {
                Some(FORBIDDEN)
            } else {
                status.code()
            };
            assert_eq!(
                code,
                Some(if allowed { 42 } else { FORBIDDEN }),
                "{filter:?} and {call}: {status}"
            );
        }
    }
}
