//! The host's end of the serial line. It outlives a reboot of the guest.
//!
//! The files may be shared with other processes, so they are left in blocking mode: a vCPU writes
//! only where the kernel promises not to wait, and leaves everything else to this module's thread.

use std::fs::File;
use std::io::{self, IoSlice, Read, Write};
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ReadWriteFlags, pwritev2};

use super::Serial;
use crate::backlog::Backlog;
use crate::irq::EventNotifier;
use crate::lock;
use crate::rate::Limiter;
use crate::thread::{Thread, ThreadRole};

/// Beyond this much unread output, the oldest is dropped.
const BACKLOG_LIMIT: usize = 1 << 20;
/// A pipe that polls as writable takes this much without blocking.
const PIPE_BUF: usize = 4096;

/// The files that the serial port's input comes from and its output goes to.
pub struct Terminal {
    output: File,
    pending: Mutex<Pending>,
    written: Condvar,
    port: Mutex<Weak<Serial>>,
    wake: EventNotifier,
    probes: Mutex<Vec<Sender<Result<(), String>>>>,
}

struct Pending {
    backlog: Backlog,
    /// The thread holds bytes that must come out first.
    writing: bool,
    supports_nowait: bool,
    limiter: Limiter,
}

impl Pending {
    fn is_idle(&self) -> bool {
        self.backlog.is_empty() && !self.writing
    }
}

impl Terminal {
    /// Returns the terminal, and the thread that serves it for the life of the process.
    pub fn new(
        input: Option<File>,
        output: File,
        limit: Option<spec::TokenBucket>,
    ) -> io::Result<(Arc<Self>, Thread)> {
        let terminal = Arc::new(Self {
            output,
            pending: Mutex::new(Pending {
                backlog: Backlog::default(),
                writing: false,
                supports_nowait: true,
                limiter: Limiter::new(Some(spec::RateLimiter {
                    bandwidth: limit,
                    ops: None,
                })),
            }),
            written: Condvar::new(),
            port: Mutex::default(),
            wake: EventNotifier::new()?,
            probes: Mutex::default(),
        });
        let (served, probed) = (terminal.clone(), terminal.clone());
        let thread = Thread {
            name: "serial".into(),
            role: ThreadRole::Device,
            probe: Arc::new(move || {
                let (reply, answer) = mpsc::channel();
                let mut probes = lock(&probed.probes);
                // Nobody waits for an old answer.
                probes.truncate(64);
                probes.push(reply);
                probed.wake.signal();
                answer
            }),
            body: Box::new(move |confine| {
                confine();
                served.serve(input);
            }),
        };
        Ok((terminal, thread))
    }

    /// Sends input to `port` from now on, or holds it back.
    pub fn connect(&self, port: Option<&Arc<Serial>>) {
        *lock(&self.port) = port.map(Arc::downgrade).unwrap_or_default();
        self.wake.signal();
    }

    /// Waits for the output to be written, for as long as the reader keeps reading.
    pub fn drain(&self, timeout: Duration) {
        let mut pending = lock(&self.pending);
        while !pending.is_idle() {
            match self.written.wait_timeout(pending, timeout) {
                Ok((guard, wait)) if !wait.timed_out() => pending = guard,
                _ => return,
            }
        }
    }

    pub(super) fn offer_input(&self) {
        self.wake.signal();
    }

    pub(super) fn print(&self, mut bytes: &[u8]) {
        let mut pending = lock(&self.pending);
        if !pending.limiter.admits() {
            return;
        }
        pending.limiter.charge(bytes.len());
        let idle = pending.is_idle();
        if idle && pending.supports_nowait {
            match pwritev2(
                &self.output,
                &[IoSlice::new(bytes)],
                u64::MAX,
                ReadWriteFlags::NOWAIT,
            ) {
                Ok(written) if written == bytes.len() => return,
                Ok(written) => bytes = &bytes[written..],
                Err(error) => pending.supports_nowait = error == Errno::AGAIN,
            }
        }
        pending.backlog.push_lossy(bytes, BACKLOG_LIMIT);
        if idle {
            self.wake.signal();
        }
    }

    fn serve(&self, mut input: Option<File>) {
        let mut typed = Vec::new();
        loop {
            lock(&self.probes)
                .drain(..)
                .for_each(|reply| drop(reply.send(Ok(()))));
            if let Some(port) = lock(&self.port).upgrade().filter(|_| !typed.is_empty()) {
                typed.drain(..port.receive(&typed));
            }

            // A descriptor that has hung up always polls as ready, so only wanted ones are listed.
            let source = input.as_ref().filter(|_| typed.is_empty());
            let sink = Some(&self.output).filter(|_| !lock(&self.pending).is_idle());
            let mut watched = [
                (source, PollFlags::IN),
                (sink, PollFlags::OUT),
                (None, PollFlags::IN),
            ]
            .map(|(file, flags)| match file {
                Some(file) => PollFd::from_borrowed_fd(file.as_fd(), flags),
                None => PollFd::new(&self.wake, PollFlags::IN),
            });
            if poll(&mut watched, None).is_err() {
                continue;
            }
            let [readable, writable, _] = watched.map(|fd| !fd.revents().is_empty());
            self.wake.clear();

            if writable && sink.is_some() {
                self.write_some();
            }
            if let Some(mut file) = source.filter(|_| readable) {
                let mut chunk = [0; 256];
                match file.read(&mut chunk) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Ok(0) | Err(_) => input = None,
                    Ok(len) => typed.extend(&chunk[..len]),
                }
            }
        }
    }

    fn write_some(&self) {
        let mut pending = lock(&self.pending);
        let chunk = pending.backlog.take(PIPE_BUF);
        pending.writing = true;
        drop(pending);
        // What a closed pipe or a full disk will not take is lost, as on an unplugged cable.
        let _ = (&self.output).write_all(&chunk);
        lock(&self.pending).writing = false;
        self.written.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn unread_output_never_blocks_and_the_newest_is_kept() {
        let (mut reader, writer) = io::pipe().unwrap();
        let (terminal, thread) = Terminal::new(None, OwnedFd::from(writer).into(), None).unwrap();
        std::thread::spawn(move || (thread.body)(&|| ()));
        (0..3 * BACKLOG_LIMIT / 64).for_each(|_| terminal.print(&[b'.'; 64]));
        terminal.print(b"!");
        assert!(lock(&terminal.pending).backlog.len() <= BACKLOG_LIMIT);

        let (mut total, mut chunk) = (0, [0; 4096]);
        while !chunk.contains(&b'!') {
            total += reader.read(&mut chunk).unwrap();
        }
        assert!(
            (BACKLOG_LIMIT..2 * BACKLOG_LIMIT).contains(&total),
            "{total}"
        );
    }
}
