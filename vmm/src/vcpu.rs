//! One thread for each virtual processor.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};

use devices::bus::Bus;
use devices::platform::{Platform, Report};
use kvm_ioctls::{VcpuExit, VcpuFd};
use rustix::thread::Pid;

use crate::control::Reporter;
use crate::error::{Context, Result};
use crate::seccomp::Filter;
use crate::threads::Threads;
use crate::{arch, sys};

#[derive(Clone, Default)]
pub struct Buses {
    pub ports: Arc<Bus>,
    pub memory: Arc<Bus>,
}

/// Exits to the VMM: port reads and writes, then memory reads and writes.
pub type ExitCounters = [AtomicU64; 4];

enum Order {
    Adopt(VcpuFd),
    Run,
    Pause(Sender<()>),
    Call(Box<dyn FnOnce(&VcpuFd) + Send>),
    End,
}

#[derive(Clone)]
struct Line {
    orders: Sender<Order>,
    thread: Arc<OnceLock<Pid>>,
}

impl Line {
    /// A thread that has no id yet is not in the guest, and will see the order.
    fn interrupt(&self, order: Order) {
        let _ = self.orders.send(order);
        self.thread.get().copied().into_iter().for_each(sys::kick);
    }
}

/// The handle to a vCPU's thread. Dropping it ends the thread.
pub struct Vcpu {
    line: Line,
    ended: Receiver<()>,
    pub exits: Arc<ExitCounters>,
}

impl Vcpu {
    /// Starts the thread ahead of its vCPU, so that it confines itself while the VM is being built.
    pub fn spawn(
        index: u8,
        buses: Buses,
        reporter: Arc<Reporter>,
        threads: &mut Threads,
    ) -> Result<Self> {
        let (orders, inbox) = mpsc::channel();
        let line = Line {
            orders,
            thread: Arc::default(),
        };
        let exits = Arc::<ExitCounters>::default();
        let (_alive, ended) = mpsc::channel();
        let runner = Runner {
            inbox,
            buses,
            reporter,
            exits: exits.clone(),
            _alive,
        };
        let (probed, id) = (line.clone(), line.thread.clone());
        let probe = Arc::new(move || {
            let (reply, answer) = mpsc::channel();
            probed.interrupt(Order::Call(Box::new(move |_| drop(reply.send(Ok(()))))));
            answer
        });
        let body = Box::new(move |confine: &dyn Fn()| {
            id.get_or_init(rustix::thread::gettid);
            confine();
            if let Ok(Order::Adopt(vcpu)) = runner.inbox.recv() {
                sys::with_kicks(vcpu, |vcpu| runner.obey(vcpu));
            }
        });
        threads.spawn(format!("vcpu{index}"), Filter::Vcpu, probe, body)?;
        Ok(Self { line, ended, exits })
    }

    pub fn adopt(&self, vcpu: VcpuFd) {
        let _ = self.line.orders.send(Order::Adopt(vcpu));
    }

    pub fn resume(&self) {
        let _ = self.line.orders.send(Order::Run);
    }

    /// The answer comes once the vCPU is out of the guest, with no exit half done.
    pub fn pause(&self) -> Receiver<()> {
        let (reply, answer) = mpsc::channel();
        self.line.interrupt(Order::Pause(reply));
        answer
    }

    /// Runs `job` on the thread of the paused vCPU.
    pub fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&VcpuFd) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = mpsc::channel();
        let _ = self.line.orders.send(Order::Call(Box::new(move |vcpu| {
            drop(reply.send(job(vcpu)))
        })));
        answer.recv().context("a vCPU's thread has ended")?
    }
}

impl Drop for Vcpu {
    /// Waits for the thread to let go of the devices, since its filter would not let it close them.
    fn drop(&mut self) {
        self.line.interrupt(Order::End);
        let _ = self.ended.recv();
    }
}

struct Runner {
    inbox: Receiver<Order>,
    buses: Buses,
    reporter: Arc<Reporter>,
    exits: Arc<ExitCounters>,
    _alive: Sender<()>,
}

impl Runner {
    fn obey(&self, vcpu: &mut VcpuFd) {
        let mut running = false;
        loop {
            // Cleared before the orders are read, so that no kick falls between the two.
            vcpu.set_kvm_immediate_exit(0);
            match if running {
                self.inbox.try_recv().ok()
            } else {
                self.inbox.recv().ok()
            } {
                None if running => running = self.run_until_kicked(vcpu),
                Some(Order::Run) => running = true,
                Some(Order::Pause(reply)) => {
                    running = false;
                    // Tells the guest's watchdog why time has passed. It fails without kvmclock.
                    let _ = vcpu.kvmclock_ctrl();
                    let _ = reply.send(());
                }
                Some(Order::Call(job)) => job(vcpu),
                Some(Order::Adopt(_) | Order::End) | None => return,
            }
        }
    }

    /// Returns whether the vCPU can go on. KVM finishes a pending exit before it heeds a kick.
    fn run_until_kicked(&self, vcpu: &mut VcpuFd) -> bool {
        let count = |kind: usize| self.exits[kind].fetch_add(1, Ordering::Relaxed);
        let failure = loop {
            match vcpu.run() {
                Ok(VcpuExit::IoIn(port, data)) => {
                    count(0);
                    self.buses.ports.read(port.into(), data);
                }
                Ok(VcpuExit::IoOut(port, data)) => {
                    count(1);
                    self.buses.ports.write(port.into(), data);
                }
                Ok(VcpuExit::MmioRead(address, data)) => {
                    count(2);
                    self.buses.memory.read(address, data);
                }
                Ok(VcpuExit::MmioWrite(address, data)) => {
                    count(3);
                    self.buses.memory.write(address, data);
                }
                // A triple fault, which resets a PC.
                Ok(VcpuExit::Shutdown) => {
                    self.reporter.report(Report::Reset);
                    return false;
                }
                Ok(exit) => break format!("{exit:?}"),
                Err(error) if error.errno() == libc::EINTR => return true,
                Err(error) if error.errno() == libc::EAGAIN => {}
                Err(error) => break error.to_string(),
            }
        };
        self.reporter.fail(arch::explain_failure(vcpu, &failure));
        false
    }
}
