//! Slows down a guest that writes faster than its writes can be sent. QEMU calls this auto-converge.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::seccomp::{Filter, Seccomp};
use crate::threads;
use crate::vcpu::VcpuThrottle;

/// The vCPUs sleep for a part of each of these, so no gap that the guest sees is longer.
const PERIOD: Duration = Duration::from_millis(10);
const MAX_PERCENT: u8 = 99;

/// Keeps vCPUs out of the guest for a share of their time, until it is dropped.
pub struct Throttle {
    pub percent: u8,
    /// These wait here for the thread, which most migrations never need.
    vcpus: Vec<VcpuThrottle>,
    seccomp: Seccomp,
    thread: Option<(Sender<u8>, JoinHandle<()>)>,
}

impl Throttle {
    pub fn new(vcpus: Vec<VcpuThrottle>, seccomp: Seccomp) -> Self {
        Self {
            percent: 0,
            vcpus,
            seccomp,
            thread: None,
        }
    }

    /// Takes away a third of the time that the vCPUs have left.
    pub fn increase(&mut self) {
        self.percent = (self.percent + (100 - self.percent).div_ceil(3)).min(MAX_PERCENT);
        if !self.vcpus.is_empty() {
            let (vcpus, (sender, changes)) = (std::mem::take(&mut self.vcpus), mpsc::channel());
            let mut percent = 0;
            let run = move || {
                loop {
                    match changes.recv_timeout(PERIOD) {
                        Ok(changed) => percent = u32::from(changed),
                        Err(RecvTimeoutError::Timeout) => {}
                        Err(RecvTimeoutError::Disconnected) => return,
                    }
                    let time = Instant::now() + PERIOD * percent / 100;
                    vcpus.iter().for_each(|vcpu| vcpu.sleep_until(time));
                }
            };
            match threads::spawn("throttle", self.seccomp, Filter::Timer, run) {
                Ok(thread) => self.thread = Some((sender, thread)),
                Err(error) => log::warn!("cannot slow the guest down: {error}"),
            }
        }
        if let Some((sender, _)) = &self.thread {
            let _ = sender.send(self.percent);
        }
    }
}

impl Drop for Throttle {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.thread.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}
