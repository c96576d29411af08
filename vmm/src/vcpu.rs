//! One thread for each virtual processor.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use devices::bus::Buses;
use devices::event::{EventSink, MachineEvent};
use kvm_ioctls::VcpuFd;
use rustix::thread::Pid;
use spec::VmConfig;

use crate::arch::{self, ExitCounters, VcpuOutcome};
use crate::error::{Context, Result};
use crate::seccomp::{Filter, Seccomp};
use crate::threads::ConfinedThread;
use crate::{affinity, sys};

enum VcpuCommand {
    /// The first command, which gives the thread its vCPU.
    Attach(VcpuFd),
    Run,
    Pause(Sender<()>),
    Call(Box<dyn FnOnce(&VcpuFd) + Send>),
    /// Stays out of the guest until then, or until it is paused.
    Sleep(Instant),
    Exit,
}

/// The way to send commands to a vCPU's thread.
#[derive(Clone)]
struct Mailbox {
    commands: Sender<VcpuCommand>,
    thread_id: Arc<OnceLock<Pid>>,
}

impl Mailbox {
    /// For a thread that is paused.
    fn send(&self, command: VcpuCommand) {
        let _ = self.commands.send(command);
    }

    /// Also makes the thread leave the guest. One that has no id yet is not in there.
    fn send_and_kick(&self, command: VcpuCommand) {
        self.send(command);
        if let Some(id) = self.thread_id.get() {
            sys::kick(*id);
        }
    }
}

/// Tells any thread how much processor time a vCPU has used.
pub struct VcpuClock(Arc<OnceLock<Pid>>);

impl VcpuClock {
    /// A thread that has not started, or has ended, has used none.
    pub fn read(&self) -> Duration {
        let time = self.0.get().and_then(|id| sys::thread_time(*id).ok());
        time.unwrap_or_default()
    }
}

/// Lets any thread slow a vCPU down.
pub struct VcpuThrottle(Mailbox);

impl VcpuThrottle {
    pub fn sleep_until(&self, time: Instant) {
        self.0.send_and_kick(VcpuCommand::Sleep(time));
    }
}

/// The handle to a vCPU's thread. Dropping it ends the thread.
pub struct Vcpu {
    mailbox: Mailbox,
    pub thread: ConfinedThread,
    pub exits: Arc<ExitCounters>,
}

impl Vcpu {
    /// Starts the thread ahead of its vCPU, so that it confines itself while the VM is being built.
    pub fn spawn(
        index: u8,
        config: &VmConfig,
        buses: Buses,
        events: Arc<dyn EventSink>,
        seccomp: Seccomp,
    ) -> Result<Self> {
        let cpu = config.machine.vcpu_affinity.get(usize::from(index));
        let affinity = cpu.map(|cpu| affinity::only((*cpu).into())).transpose()?;
        let (commands, inbox) = mpsc::channel();
        let mailbox = Mailbox {
            commands,
            thread_id: Arc::default(),
        };
        let exits = Arc::<ExitCounters>::default();
        let runner = VcpuRunner {
            inbox,
            buses,
            events,
            exits: exits.clone(),
            has_smm: config.has_smm(),
        };
        let (probed, id) = (mailbox.clone(), mailbox.thread_id.clone());
        let probe = Arc::new(move || {
            let (reply, answer) = mpsc::channel();
            probed.send_and_kick(VcpuCommand::Call(Box::new(move |_| {
                drop(reply.send(Ok(())))
            })));
            answer
        });
        let body = Box::new(move |confine: &dyn Fn()| {
            id.get_or_init(rustix::thread::gettid);
            if let Some(Err(error)) =
                affinity.map(|set| rustix::thread::sched_setaffinity(None, &set))
            {
                let reason = format!("cannot pin vCPU {index}: {error}");
                runner.events.report(MachineEvent::VcpuFailed(reason));
            }
            confine();
            if let Ok(VcpuCommand::Attach(vcpu)) = runner.inbox.recv() {
                sys::with_kicks(vcpu, |vcpu| runner.run_loop(vcpu));
            }
        });
        let filter = match config.uefi().is_some() || config.display.is_some() {
            true => Filter::VcpuWithChipset,
            false => Filter::Vcpu,
        };
        let thread = ConfinedThread::spawn(format!("vcpu{index}"), seccomp, filter, probe, body)?;
        Ok(Self {
            mailbox,
            thread,
            exits,
        })
    }

    pub fn clock(&self) -> VcpuClock {
        VcpuClock(self.mailbox.thread_id.clone())
    }

    pub fn throttle(&self) -> VcpuThrottle {
        VcpuThrottle(self.mailbox.clone())
    }

    pub fn attach(&self, vcpu: VcpuFd) {
        self.mailbox.send(VcpuCommand::Attach(vcpu));
    }

    pub fn resume(&self) {
        self.mailbox.send(VcpuCommand::Run);
    }

    /// The answer comes once the vCPU is out of the guest, with no exit half done.
    pub fn pause(&self) -> Receiver<()> {
        let (reply, answer) = mpsc::channel();
        self.mailbox.send_and_kick(VcpuCommand::Pause(reply));
        answer
    }

    /// Runs `job` on the vCPU's thread, while that is out of the guest.
    pub fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&VcpuFd) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = mpsc::channel();
        self.mailbox
            .send_and_kick(VcpuCommand::Call(Box::new(move |vcpu| {
                drop(reply.send(job(vcpu)))
            })));
        answer.recv().context("a vCPU's thread has ended")?
    }
}

impl Drop for Vcpu {
    fn drop(&mut self) {
        self.mailbox.send_and_kick(VcpuCommand::Exit);
    }
}

/// What a vCPU's thread holds.
struct VcpuRunner {
    inbox: Receiver<VcpuCommand>,
    buses: Buses,
    events: Arc<dyn EventSink>,
    exits: Arc<ExitCounters>,
    has_smm: bool,
}

impl VcpuRunner {
    fn run_loop(&self, vcpu: &mut VcpuFd) {
        let (mut running, mut asleep_until) = (false, None::<Instant>);
        loop {
            // Cleared before the commands are read, so that no kick falls between the two.
            vcpu.set_kvm_immediate_exit(0);
            let command = match (running, asleep_until) {
                (false, _) => self.inbox.recv().ok(),
                (true, None) => self.inbox.try_recv().ok(),
                (true, Some(time)) => {
                    let left = time.saturating_duration_since(Instant::now());
                    self.inbox.recv_timeout(left).ok()
                }
            };
            match command {
                None if running => (running, asleep_until) = (self.run_until_kicked(vcpu), None),
                Some(VcpuCommand::Run) => (running, asleep_until) = (true, None),
                Some(VcpuCommand::Sleep(time)) => asleep_until = Some(time),
                Some(VcpuCommand::Pause(reply)) => {
                    running = false;
                    arch::notify_paused(vcpu);
                    let _ = reply.send(());
                }
                Some(VcpuCommand::Call(job)) => job(vcpu),
                Some(VcpuCommand::Attach(_) | VcpuCommand::Exit) | None => return,
            }
        }
    }

    /// Returns whether the vCPU can go on.
    fn run_until_kicked(&self, vcpu: &mut VcpuFd) -> bool {
        self.events.report(
            match arch::run_vcpu(vcpu, &self.buses, &self.exits, self.has_smm) {
                VcpuOutcome::Interrupted => return true,
                VcpuOutcome::Reset => MachineEvent::Reset,
                VcpuOutcome::Failed(reason) => MachineEvent::VcpuFailed(reason),
            },
        );
        false
    }
}
