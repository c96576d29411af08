//! Sends a VM to a target that waits for it.

use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use spec::{Event, EventKind, MigrationSend, MigrationStatus};

use super::tunnel::Tunnel;
use super::{Address, Key};
use crate::facts::Facts;
use crate::registry::{State, Vm};

/// A script may have started the target only a moment ago.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A migration that this process has begun. Over TCP it carries the stream, and so has to live
/// until the end.
pub struct Outgoing {
    job_id: u64,
    events: Box<dyn Iterator<Item = Event>>,
}

impl Outgoing {
    /// `limits` is the request for the VMM, whose `connection` is filled in here.
    pub fn begin(vm: &Vm, to: &Address, key: Option<&Key>, limits: MigrationSend) -> Result<Self> {
        let state = vm.settled_state();
        if !matches!(state, State::Running | State::Paused) {
            return Err(vm.wrong_state("migrated", state));
        }
        ensure!(
            !Facts::of(vm).has_command,
            "{} runs a command, whose input and output cannot move with it",
            vm.name
        );
        let socket = connect(to, key).with_context(|| format!("cannot use the target {to}"))?;
        let request = MigrationSend {
            connection: to.to_string(),
            ..limits
        };
        let events = Box::new(vm.api.events()?);
        vm.api.lend(&request.connection, &[socket.as_fd()])?;
        let begun = vm.api.put("/migration/send", &request);
        let status: MigrationStatus = begun
            .inspect_err(|_| drop(vm.api.close_lent(&request.connection)))?
            .json()?;
        Ok(Self {
            job_id: status.job_id,
            events,
        })
    }

    /// Reports the migration's progress until it has ended, and gives its last status.
    pub fn follow(self, mut report: impl FnMut(&MigrationStatus)) -> Result<MigrationStatus> {
        let own = self.events.filter_map(|event| match event.kind {
            EventKind::Migration(status) if status.job_id == self.job_id => Some(status),
            _ => None,
        });
        let last = own.inspect(&mut report).find(|it| !it.phase.is_active());
        last.context(
            "the source's VMM has died; `husk status` on the target tells if it has the VM",
        )
    }
}

fn connect(address: &Address, key: Option<&Key>) -> Result<UnixStream> {
    let address = match address {
        Address::Unix(path) => return Ok(retry(|| socket_path::connect(path))?),
        Address::Tcp(address) => address,
    };
    let key = key.context("TCP needs its key, in HUSK_MIGRATION_KEY or --migration-key")?;
    let tunnel = Tunnel::to_target(retry(|| connect_tcp(address))?, key)?;
    let (near, far) = UnixStream::pair()?;
    thread::spawn(move || tunnel.relay(&near));
    Ok(far)
}

fn connect_tcp(address: &str) -> io::Result<TcpStream> {
    let mut outcome = Err(ErrorKind::HostUnreachable.into());
    for address in address.to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    }
    outcome
}

fn retry<T>(connect: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let began = Instant::now();
    loop {
        match connect() {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused
                ) && began.elapsed() < CONNECT_TIMEOUT =>
            {
                thread::sleep(Duration::from_millis(10));
            }
            outcome => return outcome,
        }
    }
}
