//! Carries a VMM's Unix socket over TLS.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use rustls::{ClientConnection, Connection, ServerConfig, ServerConnection};

use super::Key;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const BUFFER_LEN: usize = 256 << 10;

/// A TCP connection to a peer that has the migration's key.
pub struct Tunnel {
    tcp: TcpStream,
    /// Never held while waiting, so that neither direction holds up the other.
    tls: Mutex<Connection>,
}

impl Tunnel {
    pub fn to_target(tcp: TcpStream, key: &Key) -> Result<Self> {
        let name = tcp.peer_addr()?.ip().into();
        let tls = ClientConnection::new(key.client_config()?, name)?;
        Self::shake_hands(tcp, tls.into()).map_err(|error| {
            match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => anyhow!("it has another key"),
                _ => anyhow!("it does not answer as `husk run --incoming` does: {error}"),
            }
        })
    }

    pub fn to_source(tcp: TcpStream, config: Arc<ServerConfig>) -> Result<Self> {
        Ok(Self::shake_hands(
            tcp,
            ServerConnection::new(config)?.into(),
        )?)
    }

    fn shake_hands(mut tcp: TcpStream, mut tls: Connection) -> io::Result<Self> {
        // The last messages are short, and the guest is paused while they travel.
        tcp.set_nodelay(true)?;
        tcp.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
        while tls.is_handshaking() {
            tls.complete_io(&mut tcp)?;
        }
        tcp.set_read_timeout(None)?;
        tls.set_buffer_limit(None);
        let tls = Mutex::new(tls);
        Ok(Self { tcp, tls })
    }

    /// Copies both ways until both have ended. The VMM sees any failure as a lost connection.
    pub fn relay(&self, vmm: &UnixStream) {
        thread::scope(|scope| {
            scope.spawn(|| {
                let _ = self.encrypt_from(vmm);
                let _ = (
                    self.tcp.shutdown(Shutdown::Write),
                    vmm.shutdown(Shutdown::Read),
                );
            });
            let _ = self.decrypt_to(vmm);
            let _ = vmm.shutdown(Shutdown::Write);
        });
    }

    fn encrypt_from(&self, mut vmm: &UnixStream) -> io::Result<()> {
        let (mut plain, mut records) = (vec![0; BUFFER_LEN], Vec::new());
        while let len @ 1.. = vmm.read(&mut plain)? {
            let mut tls = self.tls.lock().unwrap();
            tls.writer().write_all(&plain[..len])?;
            records.clear();
            while tls.write_tls(&mut records)? > 0 {}
            drop(tls);
            (&self.tcp).write_all(&records)?;
        }
        Ok(())
    }

    fn decrypt_to(&self, mut vmm: &UnixStream) -> io::Result<()> {
        // The first pass takes what came along with the end of the handshake.
        let (mut records, mut len, mut plain) = (vec![0; BUFFER_LEN], 0, Vec::new());
        loop {
            let (mut tls, mut rest) = (self.tls.lock().unwrap(), &records[..len]);
            plain.clear();
            loop {
                let state = tls.process_new_packets().map_err(io::Error::other)?;
                let ready = state.plaintext_bytes_to_read() as u64;
                tls.reader().take(ready).read_to_end(&mut plain)?;
                if rest.is_empty() || tls.read_tls(&mut rest)? == 0 {
                    break;
                }
            }
            drop(tls);
            vmm.write_all(&plain)?;
            len = (&self.tcp).read(&mut records)?;
            if len == 0 {
                return Ok(());
            }
        }
    }
}
