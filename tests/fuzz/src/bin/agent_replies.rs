//! The VMM's client of the guest agent. The first byte picks a call, and `|` ends a connection.
#![no_main]

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use api::agent::{Agent, Download, Guest, Transport, run, upload};
use protocol::api::ExecRequest;
use protocol::command::{FreezeStatus, GetInterfaces, ShutdownMode};

const TIMEOUT: Duration = Duration::from_millis(200);

struct Recorded {
    replies: Mutex<std::vec::IntoIter<Vec<u8>>>,
    /// Kept open, so that requests can be written.
    ends: Mutex<Vec<UnixStream>>,
}

impl Guest for Recorded {
    fn unavailable_reason(&self) -> Option<&'static str> {
        None
    }

    fn connect(&self, transport: Transport) -> io::Result<UnixStream> {
        let replies = self.replies.lock().unwrap().next();
        let replies = replies.ok_or(io::ErrorKind::ConnectionRefused)?;
        let (host, mut guest) = UnixStream::pair()?;
        if transport == Transport::Vsock && !replies.is_empty() {
            guest.write_all(b"OK 1\n")?;
        }
        guest.write_all(&replies)?;
        guest.shutdown(Shutdown::Write)?;
        self.ends.lock().unwrap().push(guest);
        Ok(host)
    }

    fn emit(&self, _: spec::EventKind) {}
}

libfuzzer_sys::fuzz_target!(init: husk_fuzz::ignore_sigpipe(), |bytes: &[u8]| {
    let Some((call, rest)) = bytes.split_first() else {
        return;
    };
    let replies: Vec<_> = rest.split(|byte| *byte == b'|').map(Vec::from).collect();
    let agent = Agent::new(Recorded {
        replies: replies.into_iter().into(),
        ends: Mutex::default(),
    });
    let deadline = Instant::now() + TIMEOUT;
    let request = ExecRequest {
        command: vec!["true".into()],
        ..Default::default()
    };
    let outcome = match call % 8 {
        0 => {
            agent.status(deadline);
            Ok(())
        }
        1 => run(&agent, request, deadline, &|| false)
            .map(|outcome| assert_eq!(outcome.success, outcome.exit.shell_status() == 0)),
        2 => Download::start(&agent, "/file", TIMEOUT).and_then(|mut download| {
            while download.next_piece()?.is_some() {}
            Ok(())
        }),
        3 => upload(&agent, "/file", Some(0o600), &b"content"[..], TIMEOUT),
        4 => agent.shut_down(ShutdownMode::Powerdown, deadline),
        5 => agent.call(&FreezeStatus {}, deadline).map(drop),
        _ => agent.call(&GetInterfaces {}, deadline).map(drop),
    };
    // The guest's words reach logs and terminals.
    if let Err(error) = outcome {
        assert!(!error.message.contains(char::is_control), "{error:?}");
    }
});
