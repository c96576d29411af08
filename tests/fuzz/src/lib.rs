//! What several fuzz targets share.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Shutdown, UdpSocket};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::sync::LazyLock;

use arbitrary::Arbitrary;

pub const GUEST_MAC: [u8; 6] = [6, 0, 0, 0, 0, 2];

/// Rust's own `main` does this in the VMM, but a target has libFuzzer's.
pub fn ignore_sigpipe() {
    // SAFETY: No handler is involved.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
}

/// A tap, and a socket whose datagrams come out of it.
pub static TAP: LazyLock<(File, UdpSocket)> = LazyLock::new(|| {
    let interfaces = fs::read_to_string("/proc/net/dev").unwrap();
    assert!(
        interfaces.matches(':').count() == 1,
        "this needs a network namespace of its own, which `tools/dev fuzz` makes"
    );
    let tap = File::options().read(true).write(true).open("/dev/net/tun");
    let tap = tap.unwrap();
    devices::attach_tap(&tap, "tap0", false).unwrap();
    let script = "ip link set tap0 mtu 65000 addrgenmode none; ip link set tap0 up
        ip address add 10.0.0.1/24 dev tap0
        ip neighbour add 10.0.0.2 lladdr 06:00:00:00:00:02 dev tap0";
    let status = Command::new("sh").args(["-ec", script]).status();
    assert!(status.unwrap().success());
    let socket = UdpSocket::bind("10.0.0.1:9").unwrap();
    socket.connect("10.0.0.2:9").unwrap();
    socket.set_nonblocking(true).unwrap();
    (tap, socket)
});

/// What a program on the host does with a device's sockets.
#[derive(Arbitrary, Debug)]
pub enum HostStep {
    Connect,
    Write { stream: u8, bytes: Vec<u8> },
    Flood { stream: u8 },
    Read { stream: u8, len: u16 },
    Shut { stream: u8, for_reading: bool },
    Close { stream: u8 },
}

/// The host's ends of the connections that a target has open.
#[derive(Default)]
pub struct Streams(pub Vec<UnixStream>);

impl Streams {
    pub fn add(&mut self, stream: UnixStream) {
        stream.set_nonblocking(true).unwrap();
        self.0.push(stream);
    }

    /// A step that cannot be taken is left out.
    pub fn apply(&mut self, step: &HostStep, listener: &UnixListener) {
        let _ = self.attempt(step, listener);
    }

    fn attempt(&mut self, step: &HostStep, listener: &UnixListener) -> io::Result<()> {
        let pick = |number: &u8| {
            let index = usize::from(*number).checked_rem(self.0.len());
            index.ok_or(io::ErrorKind::NotFound)
        };
        let at = |number| pick(number).map(|index| &self.0[index]);
        match step {
            HostStep::Connect => self.add(UnixStream::connect_addr(&listener.local_addr()?)?),
            HostStep::Write { stream, bytes } => at(stream)?.write_all(bytes)?,
            HostStep::Flood { stream } => at(stream)?.write_all(&[7; 100_000])?,
            HostStep::Read { stream, len } => {
                at(stream)?.read_exact(&mut vec![0; (*len).into()])?
            }
            HostStep::Shut {
                stream,
                for_reading,
            } => at(stream)?.shutdown(match for_reading {
                true => Shutdown::Read,
                false => Shutdown::Write,
            })?,
            HostStep::Close { stream } => drop(self.0.swap_remove(pick(stream)?)),
        }
        Ok(())
    }
}
