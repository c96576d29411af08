//! The side that has the VM, and sends it.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use devices::Buffers;
use spec::{MigrationSend, VmConfig};

use super::connection::Connection;
use super::fingerprint::{self, SharedImages};
use super::throttle::Throttle;
use super::wire::{MAGIC, Reply, Request, VERSION};
use crate::error::{Context, Error, ErrorKind, Result, ensure};
use crate::host::HostResources;
use crate::machine::{ImageFile, Machine};
use crate::memory::Memory;
use crate::precopy::{BATCH_LEN, FileChange, Precopy, Sink};
use crate::seccomp::Seccomp;
use crate::state;
use crate::vcpu::{Vcpu, VcpuThrottle};

/// All of the paused VM but its memory and disks.
pub struct SavedVm {
    pub state: Vec<u8>,
    pub saved_at: Instant,
    pub is_running: bool,
    pub metadata: Option<serde_json::Value>,
}

/// Why the target has not said that it has the VM.
pub enum StartError {
    /// It never will run it.
    Refused(Error),
    /// It may be running it.
    NoAnswer(Error),
}

/// Before the hand-over, any failure means that the target cannot run the VM.
impl From<Error> for StartError {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

/// One attempt to send the VM.
pub struct Source {
    request: MigrationSend,
    config: Arc<VmConfig>,
    outline: Vec<u8>,
    images: Vec<ImageFile>,
    precopy: Precopy,
    vcpus: Vec<VcpuThrottle>,
    seccomp: Seccomp,
    began: Instant,
    synced_at: Instant,
}

impl Source {
    /// Refuses a VM that cannot move. The machine must log its writes from now on.
    pub fn prepare(
        machine: &Machine,
        config: &Arc<VmConfig>,
        host: &HostResources,
        seccomp: Seccomp,
        request: MigrationSend,
    ) -> Result<Self> {
        ensure!(
            request.bandwidth_bytes.is_none_or(|it| it >= BATCH_LEN),
            "the bandwidth must be at least 1 MiB a second"
        );
        super::config::ensure_movable(config)?;
        Ok(Self {
            request,
            config: config.clone(),
            outline: state::encode(config, machine.outline()?)?,
            images: machine.images(config),
            precopy: Precopy::new(machine, host),
            vcpus: machine.vcpus().iter().map(Vcpu::throttle).collect(),
            seccomp,
            began: Instant::now(),
            synced_at: Instant::now(),
        })
    }

    /// Describes the VM, and learns whether the target can run it and which images it lacks.
    pub fn offer(&mut self, connection: &Connection) -> Result<()> {
        let images = fingerprint::of_images(&self.images)?;
        let mut preamble = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        connection.send_bytes(&preamble.as_mut_slice().into())?;
        send(
            connection,
            &Request::Offer { images },
            &self.outline.as_mut_slice().into(),
        )?;
        let Reply::Accepted { copy_drives } = reply(connection)? else {
            return Err(Error::new("the target did not answer the offer"));
        };
        for id in copy_drives {
            let drive = self.config.drives.iter().find(|it| it.drive_id == id);
            let drive = drive.context(format_args!("the target asks for a drive {id:?}"))?;
            let is_top =
                |it: &mut ImageFile| it.drive_id == id && it.index < drive.top_paths().count();
            for image in self.images.extract_if(.., is_top) {
                self.precopy.add(&image);
            }
        }
        Ok(())
    }

    /// Copies while the guest runs. After each round, `on_round` is told how much it is throttled.
    pub fn precopy(&mut self, connection: &Connection, on_round: impl Fn(u8)) -> Result<()> {
        let max_downtime = Duration::from_millis(self.request.max_downtime_ms);
        let mut throttle = Throttle::new(std::mem::take(&mut self.vcpus), self.seccomp);
        let mut sink = self.sink(connection, self.request.bandwidth_bytes);
        self.precopy
            .converge(&mut sink, connection.progress, |outlook| {
                let is_acceptable = outlook.downtime <= max_downtime;
                if outlook.has_levelled_off && !is_acceptable {
                    throttle.increase();
                }
                on_round(throttle.percent);
                is_acceptable
            })?;
        self.synced_at = sink.synced_at;
        Ok(())
    }

    /// Sends the rest of the paused VM, at full speed, and waits until the target has built it.
    pub fn finish(&mut self, connection: &Connection, mut saved: SavedVm) -> Result<SharedImages> {
        let mut sink = self.sink(connection, None);
        self.precopy.finish(&mut sink, connection.progress)?;
        self.images.retain(|image| image.file().is_writable());
        let shared = SharedImages::settle(std::mem::take(&mut self.images), &self.config)?;
        let request = Request::Finish {
            images: shared.fingerprints.clone(),
            saved_after: saved.saved_at - self.synced_at,
            is_running: saved.is_running,
            metadata: saved.metadata,
        };
        send(connection, &request, &saved.state.as_mut_slice().into())?;
        expect(connection, Reply::Loaded).map(|()| shared)
    }

    /// Lets the target run the VM. The caller has given up its locks, and must not resume.
    pub fn start_target(connection: &Connection) -> std::result::Result<(), StartError> {
        // So short a message is sent whole or not at all.
        connection.send(&Request::Start)?;
        match connection.receive().map_err(StartError::NoAnswer)? {
            Reply::Started => Ok(()),
            Reply::Refused(reason) => Err(StartError::Refused(refusal(&reason))),
            _ => Err(StartError::NoAnswer(out_of_turn())),
        }
    }

    fn sink<'a>(&self, connection: &'a Connection<'a>, bandwidth: Option<u64>) -> StreamSink<'a> {
        StreamSink {
            connection,
            began: self.began,
            timeout: Duration::from_millis(self.request.timeout_ms),
            bandwidth,
            next_send: Instant::now(),
            synced_at: self.synced_at,
        }
    }
}

/// Sends a request and the bytes that follow it, unless the target has given up.
fn send(connection: &Connection, request: &Request, bytes: &Buffers<'_>) -> Result<()> {
    if connection.has_input() {
        return reply(connection).and(Err(out_of_turn()));
    }
    let sent = connection.send(request);
    sent.and_then(|()| connection.send_bytes(bytes))
        .map_err(|error| match connection.has_input() {
            true => reply(connection).err().unwrap_or(error),
            false => error,
        })
}

fn reply(connection: &Connection) -> Result<Reply> {
    match connection.receive()? {
        Reply::Refused(reason) => Err(refusal(&reason)),
        reply => Ok(reply),
    }
}

fn expect(connection: &Connection, expected: Reply) -> Result<()> {
    match reply(connection)? == expected {
        true => Ok(()),
        false => Err(out_of_turn()),
    }
}

/// The reason goes to logs and terminals, so it may not hold control characters.
fn refusal(reason: &str) -> Error {
    let reason = reason.replace(char::is_control, " ");
    Error::new(format_args!("the target refuses: {reason}"))
}

fn out_of_turn() -> Error {
    Error::new("the target has answered out of turn")
}

/// Sends the rounds of a pre-copy, within the limits of the request.
struct StreamSink<'a> {
    connection: &'a Connection<'a>,
    began: Instant,
    timeout: Duration,
    bandwidth: Option<u64>,
    next_send: Instant,
    synced_at: Instant,
}

impl StreamSink<'_> {
    fn send(&mut self, request: &Request, bytes: &Buffers<'_>) -> Result<()> {
        if self.began.elapsed() > self.timeout {
            let problem = format_args!("it has not finished in {:?}", self.timeout);
            return Err(Error::with_kind(ErrorKind::TimedOut, problem));
        }
        let now = Instant::now();
        send(self.connection, request, bytes)?;
        if let Some(bandwidth) = self.bandwidth {
            let cost = Duration::from_secs_f64(bytes.len() as f64 / bandwidth as f64);
            self.next_send = self.next_send.max(now) + cost;
            std::thread::sleep(self.next_send.saturating_duration_since(Instant::now()));
        }
        Ok(())
    }
}

impl Sink for StreamSink<'_> {
    /// A batch with no pages is sent too, which tells the target that the source is at work.
    fn pages(&mut self, memory: &Memory, data: &[Range<u64>], zeroes: &[Range<u64>]) -> Result<()> {
        let request = Request::Pages {
            data: data.into(),
            zeroes: zeroes.into(),
        };
        self.send(&request, &memory.buffers(data, false)?)
    }

    fn file(&mut self, index: usize, change: FileChange, data: &mut [u8]) -> Result<()> {
        self.send(&Request::File { index, change }, &data.into())
    }

    fn sync(&mut self) -> Result<()> {
        self.send(&Request::Sync, &Buffers::default())?;
        expect(self.connection, Reply::Synced)?;
        self.synced_at = Instant::now();
        Ok(())
    }
}
