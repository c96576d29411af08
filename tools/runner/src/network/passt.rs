//! Starts passt, which carries the guest's TCP, UDP and DNS on ordinary sockets of the host.

use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::net::{IpAddr, Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use launcher::Mac;

use super::port::PublishedPort;
use super::relay;
use crate::locate;
use crate::text::sanitize;

/// These are the addresses that QEMU's user network has made familiar.
pub const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
/// Queries to this address go to the host's resolver, even one on its loopback.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);
pub const PREFIX_LEN: u8 = 24;

const NEEDED: &str = "--network user needs passt 2025_05_03 or later, as in Debian 13";
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// What passt is to do for one guest.
pub struct Passt<'a> {
    pub guest_mac: Mac,
    pub mtu: u32,
    pub ports: &'a [PublishedPort],
    /// What DHCP announces. With none, passt works that out from the host's `resolv.conf`.
    pub dns_servers: &'a [IpAddr],
    /// What [`RESOLVER`] stands for, if not the host's first server.
    pub resolver: Option<Ipv4Addr>,
    pub host_loopback: bool,
}

impl Passt<'_> {
    /// Gives the connection to it, once it listens on the ports. It ends when that is closed.
    pub fn start(&self) -> Result<UnixStream> {
        self.ports.iter().try_for_each(ensure_free)?;
        // Where AppArmor keeps user namespaces for the distribution's own passt, ours cannot
        // confine itself. Elsewhere the distribution's may be too old.
        let mut first_error = None;
        for program in locate::helpers("passt") {
            match self.start_program(&program) {
                Ok(connection) => return Ok(connection),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        let missing = || anyhow!("{NEEDED}; install it, or give --network none");
        Err(first_error.unwrap_or_else(missing))
    }

    fn start_program(&self, program: &Path) -> Result<UnixStream> {
        let ((ours, theirs), (log, log_writer)) = (UnixStream::pair()?, io::pipe()?);
        let mut child = (self.command(program).stdin(OwnedFd::from(theirs)))
            .stdout(log_writer.try_clone()?)
            .stderr(log_writer)
            .spawn()
            .with_context(|| format!("cannot run {}", program.display()))?;
        if let Err(error) = self.greet(&ours) {
            let _ = child.kill();
            child.wait()?;
            let (said, program) = (read_log(log), program.display());
            if said.is_usage {
                bail!("{NEEDED}, and {program} is older");
            }
            let cause = said.last_line.unwrap_or(error.to_string());
            bail!("{program} did not start: {cause}");
        }
        thread::spawn(move || follow(child, log));
        Ok(ours)
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        // In a group of its own it does not get the terminal's Ctrl-C, and outlasts the guest.
        command.env_clear().process_group(0);
        command.args(["--foreground", "--quiet", "--ipv4-only", "--fd=0"]);
        // It copies from this interface what it is not told. Naming one spares it a default route.
        command.args([
            "--interface=lo".into(),
            format!("--address={GUEST}"),
            format!("--netmask={PREFIX_LEN}"),
            format!("--gateway={GATEWAY}"),
            format!("--mtu={}", self.mtu),
            format!("--dns-forward={RESOLVER}"),
            match self.host_loopback {
                true => format!("--map-host-loopback={GATEWAY}"),
                false => "--map-host-loopback=none".into(),
            },
        ]);
        command.args(self.resolver.map(|host| format!("--dns-host={host}")));
        command.args(self.dns_servers.iter().map(|it| format!("--dns={it}")));
        for PublishedPort {
            host,
            guest,
            is_udp,
        } in self.ports
        {
            let protocol = if *is_udp { "udp" } else { "tcp" };
            let (address, port) = (host.ip(), host.port());
            command.arg(format!("--{protocol}-ports={address}/{port}:{guest}"));
        }
        command
    }

    /// Asks for the gateway's MAC in the guest's name. The answer shows that passt is ready, and
    /// the question tells it where to send a connection that comes before the guest has spoken.
    fn greet(&self, connection: &UnixStream) -> io::Result<()> {
        const ARP_REQUEST_FOR_IPV4: [u8; 10] = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
        let (mac, broadcast, unknown) = (&self.guest_mac.0[..], &[0xff; 6], &[0; 6]);
        let (sender, target) = (&GUEST.octets(), &GATEWAY.octets());
        let frame = [
            broadcast,
            mac,
            &ARP_REQUEST_FOR_IPV4,
            mac,
            sender,
            unknown,
            target,
        ];
        connection.set_read_timeout(Some(START_TIMEOUT))?;
        relay::send_frame(connection, &frame.concat())?;
        relay::receive_frame(connection, &mut Vec::new())?;
        connection.set_read_timeout(None)
    }
}

/// passt would only say that it could not bind some port.
fn ensure_free(port: &PublishedPort) -> Result<()> {
    let bound = match port.is_udp {
        true => UdpSocket::bind(port.host).map(drop),
        false => TcpListener::bind(port.host).map(drop),
    };
    bound.with_context(|| format!("cannot publish {port}"))
}

/// What is kept of passt's messages. The earlier ones are notices that would only alarm.
#[derive(Default)]
struct Log {
    last_line: Option<String>,
    is_usage: bool,
}

fn read_log(log: PipeReader) -> Log {
    let (mut kept, mut log, mut line) = (Log::default(), BufReader::new(log), Vec::new());
    while matches!((&mut log).take(1024).read_until(b'\n', &mut line), Ok(1..)) {
        let text = sanitize(String::from_utf8_lossy(&line).trim());
        kept.is_usage |= text.starts_with("Usage:") || text.contains("Invalid --fd");
        kept.last_line = Some(text);
        line.clear();
    }
    kept
}

/// Reaps passt when it ends, and says so if it failed.
fn follow(mut child: Child, log: PipeReader) {
    let said = read_log(log).last_line.unwrap_or_default();
    if let Some(status) = child.wait().ok().filter(|status| !status.success()) {
        log::error!("the guest has lost its network: passt has ended ({status}) after {said:?}");
    }
}
