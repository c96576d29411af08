//! A VMM process under measurement.

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use husk_tests::ProcessStatus;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// It is killed when dropped. Its output is read on the measuring thread, so no hand-over is timed.
pub struct Running {
    child: Child,
    pub began: Instant,
    seen: Vec<u8>,
}

impl Running {
    pub fn spawn(command: &mut Command) -> Self {
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let began = Instant::now();
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self {
            child,
            began,
            seen: Vec::new(),
        }
    }

    /// When `text` appeared on the serial port.
    pub fn until(&mut self, text: &str) -> Instant {
        let output = self.child.stdout.as_mut().unwrap();
        let patience = Timespec::try_from(husk_tests::patience()).unwrap();
        loop {
            if let Some(start) = self
                .seen
                .windows(text.len())
                .position(|window| window == text.as_bytes())
            {
                self.seen.drain(..start + text.len());
                return Instant::now();
            }
            let mut chunk = [0; 4096];
            let ready = poll(&mut [PollFd::new(output, PollFlags::IN)], Some(&patience)) == Ok(1);
            let len = if ready {
                output.read(&mut chunk).unwrap()
            } else {
                0
            };
            if len == 0 {
                let _ = self.child.kill();
                let errors =
                    std::io::read_to_string(self.child.stderr.take().unwrap()).unwrap_or_default();
                panic!(
                    "the guest never printed {text:?}:\n{}\n{errors}",
                    String::from_utf8_lossy(&self.seen)
                );
            }
            self.seen.extend(&chunk[..len]);
        }
    }

    pub fn milliseconds_until(&mut self, text: &str) -> f64 {
        (self.until(text) - self.began).as_secs_f64() * 1e3
    }

    pub fn status(&self) -> ProcessStatus {
        ProcessStatus(self.child.id())
    }

    /// All threads but the vCPU's, which the polling guest keeps busy.
    fn own_threads(&self) -> Vec<ProcessStatus> {
        let mut threads = self.status().threads();
        let named = threads
            .iter()
            .position(|thread| thread.read("comm").contains("vcpu"));
        // QEMU does not name its threads, but none has run longer than the vCPU's.
        let busiest = || (0..threads.len()).max_by_key(|index| cpu_time(threads[*index]));
        named.or_else(busiest).map(|vcpu| threads.remove(vcpu));
        threads
    }

    pub fn own_cpu_time(&self) -> Duration {
        self.own_threads().into_iter().map(cpu_time).sum()
    }

    pub fn own_wake_ups(&self) -> u64 {
        let count = |thread: ProcessStatus| {
            thread
                .field("voluntary_ctxt_switches")
                .parse::<u64>()
                .unwrap()
        };
        self.own_threads().into_iter().map(count).sum()
    }
}

/// Zero for a thread that has ended meanwhile.
fn cpu_time(thread: ProcessStatus) -> Duration {
    let statistics = std::fs::read_to_string(format!("/proc/{0}/task/{0}/schedstat", thread.0))
        .unwrap_or_default();
    Duration::from_nanos(
        statistics
            .split(' ')
            .next()
            .and_then(|nanos| nanos.parse().ok())
            .unwrap_or(0),
    )
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        // The kernel is still closing its VM and rings, which would hold up the next one.
        std::thread::sleep(Duration::from_millis(50));
    }
}
