//! A VMM process under measurement.

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use husk_tests::ProcessStatus;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// A running VMM, which is killed when this is dropped.
///
/// Its output is read on the measuring thread, so no switch between threads is timed.
pub struct VmmProcess {
    child: Child,
    pub started: Instant,
    seen: Vec<u8>,
}

impl VmmProcess {
    pub fn spawn(command: &mut Command) -> Self {
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let started = Instant::now();
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self {
            child,
            started,
            seen: Vec::new(),
        }
    }

    /// When `text` appeared on the serial port.
    pub fn wait_for_output(&mut self, text: &str) -> Instant {
        let output = self.child.stdout.as_mut().unwrap();
        let timeout = Timespec::try_from(husk_tests::wait_timeout()).unwrap();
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
            let ready = poll(&mut [PollFd::new(output, PollFlags::IN)], Some(&timeout)) == Ok(1);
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

    pub fn milliseconds_to_output(&mut self, text: &str) -> f64 {
        (self.wait_for_output(text) - self.started).as_secs_f64() * 1e3
    }

    /// Waits for `text`, and then for a program that ends by itself to clean up.
    pub fn time_and_finish(mut self, text: &str) -> f64 {
        let time = self.milliseconds_to_output(text);
        assert!(
            self.child.wait().unwrap().success(),
            "it failed after {text:?}"
        );
        time
    }

    /// Notes when output comes from now on, on a thread, until the VMM ends.
    pub fn time_output(&mut self) -> Receiver<Instant> {
        let (mut output, (sender, times)) = (self.child.stdout.take().unwrap(), mpsc::channel());
        std::thread::spawn(move || {
            while let Ok(1..) = output.read(&mut [0; 4096]) {
                let _ = sender.send(Instant::now());
            }
        });
        times
    }

    pub fn status(&self) -> ProcessStatus {
        ProcessStatus(self.child.id())
    }

    /// All threads but the vCPU's, which the polling guest keeps busy.
    fn vmm_threads(&self) -> Vec<ProcessStatus> {
        let mut threads = self.status().threads();
        let named = threads
            .iter()
            .position(|thread| thread.read("comm").contains("vcpu"));
        // QEMU does not name its threads, but none has run longer than the vCPU's.
        let busiest = || (0..threads.len()).max_by_key(|index| cpu_time(threads[*index]));
        named.or_else(busiest).map(|vcpu| threads.remove(vcpu));
        threads
    }

    pub fn vmm_cpu_time(&self) -> Duration {
        self.vmm_threads().into_iter().map(cpu_time).sum()
    }

    pub fn vmm_wake_ups(&self) -> u64 {
        let count = |thread: ProcessStatus| {
            thread
                .field("voluntary_ctxt_switches")
                .parse::<u64>()
                .unwrap()
        };
        self.vmm_threads().into_iter().map(count).sum()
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

impl Drop for VmmProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        // The kernel is still closing its VM and rings, which would hold up the next one.
        std::thread::sleep(Duration::from_millis(50));
    }
}
