//! `husk run`: makes the VM's files, has the jailer start a VMM, and stays in front of it.

mod clone;
mod disk;
mod guest;
mod kubevirt;
mod loans;
pub mod locate;
mod machine;
mod options;
mod plan;
mod rootfs;
mod seed;
mod serial;
mod signals;
mod supervisor;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::{fs, io, thread};

use anyhow::{Context, Result};
use launcher::{Confinement, Handover, Request, Route};
use signal_hook::consts::SIGINT;
use spec::{ActionType, VmConfig};

pub use options::Options;

use crate::api::Api;
use crate::commands::console::pass_keys;
use crate::registry::{API_SOCKET, CONSOLE_SOCKET, Claim, VSOCK_SOCKET};
use crate::shutdown::DEFAULT_GRACE;
use crate::snapshot::Recipe;
use crate::snapshot::inventory::{self, Inventory};
use crate::terminal::{self, Raw};
use clone::Restore;
use disk::Disk;
use guest::GuestSetup;
use loans::Loans;
use options::Supervision;
use plan::{Boot, Plan};
use seed::Identity;
use serial::Serial;
use signals::SignalRouter;
use supervisor::{Job, News, Settings, Supervisor};

pub fn run(mut options: Options) -> Result<u8> {
    let signals = SignalRouter::start()?;
    let plan = options.plan()?;
    let Options {
        supervision,
        how,
        command,
        ..
    } = options;
    let job = (!command.is_empty()).then(|| Job {
        request: how.request(command),
        is_interactive: how.interactive,
        agent_timeout: supervision.agent_timeout,
    });
    let claim = plan
        .name
        .as_deref()
        .map_or_else(|| Claim::like(&plan.name_stem()), Claim::exactly)?;
    signals.remove_on_exit(claim.folder.clone(), supervision.pod_socket.clone());
    let (name, api) = (&claim.vm.name, &claim.vm.api);
    if supervision.log_format == "json" {
        terminal::speak_json(name);
    }

    let in_pod = supervision.pod_socket.is_some() || is_pods_workload();
    let identity = Identity {
        uuid: plan.uuid(),
        hostname: hostname(&plan, name, in_pod),
    };
    let mut loans = Loans::new(supervision.scratch_dir.clone(), &claim.folder);
    let (config, restore) = machine::prepare(&plan, &identity, job.is_some(), &mut loans)?;
    let request = Request {
        id: name.clone(),
        networks: plan.networks(in_pod),
        hostname: Some(identity.hostname),
        log_level: Some(supervision.log_level.clone()),
        json_logs: supervision.log_format == "json",
    };
    let (vmm, serial) = launch(&claim, &request, &supervision, job.is_none())?;
    let resets_on_panic = config
        .boot_source
        .as_ref()
        .is_some_and(|boot| boot.firmware_path.is_none());
    // Without /proc there are no snapshots, and everything else works.
    if let Ok(files) = loans.reopen() {
        let recipe = Recipe {
            config: config.clone(),
            networks: request.networks,
            agent_network: plan.agent_network,
        };
        Inventory { recipe, files }.serve(claim.listen(inventory::SOCKET)?);
    }
    loans.hand_over(api)?;
    api.lend(VSOCK_SOCKET, claim.listen(VSOCK_SOCKET)?.as_fd())?;

    let (news, inbox) = mpsc::channel();
    follow(&claim, vmm.clone(), news.clone())?;
    signals.send_to(news.clone());
    // Before the start, so that its notice does not land in the guest's first line.
    if job.is_none() {
        take_keyboard(&serial, name, supervision.quiet, news.clone());
    }
    start(
        api,
        VmConfig {
            network_interfaces: machine::interfaces(&vmm),
            ..config
        },
        restore,
    )?;

    let settings = Settings {
        grace_period: supervision
            .grace_period
            .or(plan.grace_period)
            .unwrap_or(DEFAULT_GRACE),
        guest: GuestSetup {
            network: guest::network_settings(&vmm),
            sets_network_at_boot: plan.agent_network,
            is_clone: matches!(plan.boot, Boot::Snapshot { .. }),
        },
        keeps_disks: plan.disks.iter().any(Disk::is_kept),
        resets_on_panic,
        is_quiet: supervision.quiet,
    };
    drop(plan);
    Supervisor::new(claim.vm.clone(), vmm, serial, settings, job, news).run(&inbox)
}

fn start(api: &Api, config: VmConfig, restore: Option<Restore>) -> Result<()> {
    let Some(restore) = restore else {
        api.put("/vm/config", &config)?;
        return api.act(ActionType::InstanceStart);
    };
    restore.start(api, config.network_interfaces)?;
    let api = api.clone();
    thread::spawn(move || guest::find_agent_of_clone(&api));
    Ok(())
}

/// Whether the guest should have the pod's address. In a container outside Kubernetes that takes
/// being its first process: someone who only works in one would lose their network.
fn is_pods_workload() -> bool {
    let in_kubernetes = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
        || Route::from_environment().is_some();
    in_kubernetes || launcher::in_pod() && std::process::id() == 1
}

fn hostname(plan: &Plan, name: &str, in_pod: bool) -> String {
    let pods = || in_pod.then(|| rustix::system::uname().nodename().to_string_lossy().into());
    plan.hostname
        .clone()
        .or_else(pods)
        .unwrap_or_else(|| name.into())
}

fn route(claim: &Claim, supervision: &Supervision) -> Result<Route> {
    if let Some(route) = supervision
        .pod_socket
        .clone()
        .map(Route::Listen)
        .or_else(Route::from_environment)
    {
        return Ok(route);
    }
    let work_dir = std::path::absolute(claim.folder.join("vmm"))?;
    fs::create_dir(&work_dir)?;
    Ok(Route::Local {
        jailer: locate::program("husk-jailer")?,
        vmm: locate::program("husk-vmm")?,
        work_dir,
    })
}

fn launch(
    claim: &Claim,
    request: &Request,
    supervision: &Supervision,
    shows_console: bool,
) -> Result<(Arc<launcher::Vm>, Serial)> {
    // Until a VMM serves it, the socket has another name, so nobody waits on it.
    const UNSERVED: &str = "api.new";
    let (api, console) = (claim.listen(UNSERVED)?, claim.listen(CONSOLE_SOCKET)?);
    let ((vmm_input, input), (output, vmm_output)) = (io::pipe()?, io::pipe()?);
    let serial = Serial::start(output, input, console, shows_console);
    let handover = Handover {
        stdin: vmm_input.as_fd(),
        stdout: vmm_output.as_fd(),
        stderr: rustix::stdio::stderr(),
        api: api.as_fd(),
    };
    let vmm = launcher::launch(&route(claim, supervision)?, request, handover)?;
    fs::rename(claim.folder.join(UNSERVED), claim.folder.join(API_SOCKET))?;
    if vmm.confinement() != Confinement::Jail && !supervision.quiet {
        terminal::say(format_args!("the VMM is confined by {}", vmm.confinement()));
    }
    Ok((Arc::new(vmm), serial))
}

/// Reports the VMM's events, and then its end.
fn follow(claim: &Claim, vmm: Arc<launcher::Vm>, news: Sender<News>) -> Result<()> {
    let events = claim
        .vm
        .api
        .events()
        .context("cannot follow the VM's events")?;
    thread::spawn(move || {
        events.for_each(|event| drop(news.send(News::Event(event.kind))));
        news.send(News::VmmGone(vmm.wait().ok().flatten())).ok()
    });
    Ok(())
}

/// Standard input goes to the serial port. On a terminal so does Ctrl-C, and Ctrl-] stands for it.
fn take_keyboard(serial: &Serial, name: &str, is_quiet: bool, news: Sender<News>) {
    if terminal::is_in_background() {
        return;
    }
    let is_terminal = terminal::make_raw(Raw::Input);
    if is_terminal && !is_quiet {
        terminal::say(format_args!(
            "this is the console of {name}; Ctrl-] shuts it down, and twice stops it at once"
        ));
    }
    let input = serial.input.clone();
    thread::spawn(move || {
        while pass_keys(&*input, is_terminal) && news.send(News::Signal(SIGINT)).is_ok() {}
    });
}
