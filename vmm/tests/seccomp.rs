//! Every thread's filter ends the process on a call that the thread has no business making.

use std::env;
use std::process::Command;

use devices::platform::Role;
use husk_vmm_core::seccomp::{Filter, Seccomp};
use rustix::net::{AddressFamily, SocketType};

const FILTERS: [Filter; 8] = [
    Filter::Api,
    Filter::Control,
    Filter::Vcpu,
    Filter::Worker(Role::Device),
    Filter::Worker(Role::Disk),
    Filter::Worker(Role::Memory),
    Filter::Worker(Role::Net),
    Filter::Worker(Role::Socket),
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
        let may_open = matches!(filter, Filter::Control);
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
            let code = status.code().unwrap_or(FORBIDDEN);
            assert_eq!(
                code,
                if allowed { 42 } else { FORBIDDEN },
                "{filter:?} and {call}"
            );
        }
    }
}
