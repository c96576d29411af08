//! Runs a VM: makes its files, has the jailer start a VMM, and supervises it until it ends.

use std::io::{self, PipeWriter, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use client::Client;
use launcher::{Confinement, LaunchMethod, LaunchOptions, VmmDescriptors};
use spec::VmConfig;

use crate::cache::Cache;
use crate::credentials::CredentialSync;
use crate::disk::Disk;
use crate::facts::Facts;
use crate::guest::{self, GuestSetup};
use crate::migration::{self, Incoming, NewImages};
use crate::network::{Network, NetworkPlan};
use crate::passed_fds::PassedFds;
use crate::plan::Plan;
use crate::registry::{API_SOCKET, CONSOLE_SOCKET, NameLock, VNC_SOCKET, VSOCK_SOCKET};
use crate::resources::{self, VmResources};
use crate::scratch::Scratch;
use crate::seed::GuestIdentity;
use crate::serial::SerialConsole;
use crate::share::{Share, ShareHost};
use crate::shutdown::DEFAULT_GRACE_PERIOD;
use crate::start::Start;
use crate::supervisor::{
    GuestCommand, Supervisor, SupervisorEvent, SupervisorHandle, SupervisorSettings,
};
use crate::{clone, inventory, locate, machine};

/// How to run a VM, as opposed to what the VM is, which its [`Plan`] says.
pub struct RunSettings {
    /// With a command, the VM ends when that does.
    pub command: Option<Box<dyn GuestCommand>>,
    /// With this, the guest comes from another VMM, and is not booted.
    pub incoming: Option<Incoming>,
    /// How long the command waits for the guest's agent to start.
    pub agent_timeout: Duration,
    /// How long the VM may run. Then it is stopped as by SIGTERM.
    pub timeout: Option<Duration>,
    /// Whether `husk stop` should be passed on to the command as SIGTERM.
    pub stops_by_signal: bool,
    /// Called once the guest has been set up and its command has started. Where it may have no
    /// agent, that is as soon as it runs.
    pub on_ready: Option<Box<dyn FnOnce()>>,
    /// Gets a copy of the serial port's output.
    pub console: Option<Box<dyn Write + Send>>,
    /// How long the guest has to shut down, if not as long as the plan says.
    pub grace_period: Option<Duration>,
    /// Where to wait for a jailer that someone else starts.
    pub pod_socket: Option<PathBuf>,
    /// Where ephemeral disks and the packed root go.
    pub scratch_dir: Option<PathBuf>,
    pub vmm_log_level: String,
    /// Whether the VMM logs in JSON.
    pub json_logs: bool,
    /// Whether to log errors only.
    pub is_quiet: bool,
}

/// A VM whose files are open and whose VMM is waiting, but whose guest has not started.
///
/// The VMM is killed when this is dropped, or when this process dies.
pub struct PreparedVm {
    supervisor: Supervisor,
    handle: SupervisorHandle,
    inbox: Receiver<SupervisorEvent>,
    console_input: Arc<PipeWriter>,
    config: VmConfig,
    start: Start,
    new_images: NewImages,
    resources: Option<Arc<Mutex<VmResources>>>,
    /// Whether the guest is certain to have an agent, or is asked whether it has one.
    awaits_agent: bool,
    timeout: Option<Duration>,
    scratch: ScratchGuard,
    name_lock: NameLock,
}

/// A VM whose VMM has ended. Its name is free again once this is dropped.
pub struct EndedVm {
    supervisor: Supervisor,
    vmm_status: Option<ExitStatus>,
    _scratch: ScratchGuard,
    _name_lock: NameLock,
}

/// Removes the VM's scratch files when it is dropped.
struct ScratchGuard(Scratch);

impl Drop for ScratchGuard {
    fn drop(&mut self) {
        self.0.remove_all();
    }
}

impl PreparedVm {
    /// Opens the VM's files and starts its VMM. `name_lock` comes from [`Plan::lock_name`].
    pub fn new(mut plan: Plan, name_lock: NameLock, mut settings: RunSettings) -> Result<Self> {
        let (name, api) = (&name_lock.vm.name, &name_lock.vm.api);
        let in_pod = settings.pod_socket.is_some() || is_pod_entry_point();
        let identity = GuestIdentity {
            uuid: plan.uuid(),
            hostname: hostname(&plan, name, in_pod),
        };
        let scratch = ScratchGuard(Scratch::new(
            settings.scratch_dir.take(),
            &name_lock.folder,
            in_pod,
        ));
        let mut fds = PassedFds::new(scratch.0.clone());
        let has_command = settings.command.is_some();
        let (mut new_images, mut is_new) = (NewImages::default(), Vec::new());
        if settings.incoming.is_some() {
            new_images = NewImages::of(&plan.disks);
            is_new = plan.disks.iter().map(Disk::is_new).collect();
            // The source has the others in use, at the size that its guest knows.
            let shared = plan.disks.iter_mut().filter(|disk| !disk.is_new());
            shared.for_each(|disk| disk.size = None);
        }
        // A pod's files go with it, so there a cache would never be read.
        let cache = (!in_pod).then(Cache::of_user).flatten();
        let mut prepared =
            machine::prepare(&plan, &identity, has_command, cache.as_ref(), &mut fds);
        if let (Ok((config, Some(_))), Some(_)) = (&mut prepared, &settings.incoming) {
            // The overlays of the snapshot's disks come first, and are all new.
            is_new.splice(..0, config.drives.iter().map(|drive| !drive.read_only()));
            prepared = clone::add_disks(config, &plan.disks, &identity, &mut fds).and(prepared);
        }
        new_images.note_made();
        let (mut config, restore) = prepared?;
        let start = match (settings.incoming.take(), restore) {
            (Some(incoming), _) => {
                Start::Receive(incoming, migration::copied_drives(&config, &is_new))
            }
            (None, Some(restore)) => Start::clone_of(restore, &plan)?,
            (None, None) => Start::Boot {
                is_paused: plan.starts_paused,
            },
        };
        let requests = plan.networks(in_pod);
        let network_plan = NetworkPlan {
            requests: &requests,
            published_ports: &plan.published_ports,
            dns_servers: &plan.dns_servers,
        };
        network_plan.validate(plan.agent_network)?;
        let request = LaunchOptions {
            id: name.clone(),
            networks: network_plan.jailer_requests(),
            hostname: Some(identity.hostname.clone()),
            subdomain: plan.subdomain.clone(),
            log_level: Some(settings.vmm_log_level.clone()),
            json_logs: settings.json_logs,
        };
        settings.console.take_if(|_| !plan.shows_console);
        let (vmm, serial) = launch(&name_lock, &request, &mut settings)?;
        let network = Network::connect(&network_plan, &config.network_interfaces, &vmm, api)?;
        config.network_interfaces = network.devices.clone();
        let share_host = ShareHost {
            private_folder: name_lock.folder.clone(),
            in_pod,
        };
        let shares = serve_shares(&plan, &config, &share_host, api)?;
        let guest = GuestSetup {
            network: guest::network_settings(&network),
            interface_ids: network.ids(),
            sets_network_at_boot: plan.agent_network,
            shares: plan.shares.clone(),
            origin: start.origin(&plan, &network),
        };
        let facts = Facts {
            is_from_manifest: plan.is_from_manifest,
            has_command,
            addresses: network.external_addresses(),
            published_ports: plan
                .published_ports
                .iter()
                .map(ToString::to_string)
                .collect(),
            process: plan.process.clone(),
            stops_by_signal: settings.stops_by_signal && has_command,
        };
        facts.publish(&name_lock.vm)?;
        let has_persistent_disks = plan.disks.iter().any(Disk::is_persistent);
        let has_persistent_disks = Arc::new(AtomicBool::new(has_persistent_disks));
        // Without /proc there are no snapshots and no `husk attach`, and everything else works.
        let resources = fds.reopen().ok().map(|files| {
            Arc::new(Mutex::new(VmResources {
                api: api.clone(),
                vmm_pid: vmm.pid(),
                scratch: scratch.0.clone(),
                identity,
                files,
                networks: network.ids().into_iter().zip(requests).collect(),
                shares,
                share_host,
                agent_network: plan.agent_network,
                process: plan.process.clone(),
                has_persistent_disks: has_persistent_disks.clone(),
            }))
        });
        if let Some(resources) = resources.clone() {
            let inventory = name_lock.listen(inventory::SOCKET)?;
            resources::serve(resources, inventory, name_lock.listen(resources::SOCKET)?);
        }
        fds.lend_to_vmm(api)?;
        api.lend(VSOCK_SOCKET, &[name_lock.listen(VSOCK_SOCKET)?.as_fd()])?;
        if config.display.is_some() {
            api.lend(VNC_SOCKET, &[name_lock.listen(VNC_SOCKET)?.as_fd()])?;
        }

        let (sender, inbox) = mpsc::channel();
        forward_events(&name_lock, vmm.clone(), sender.clone())?;
        let boot_source = config.boot_source.as_ref();
        let policy = SupervisorSettings {
            agent_timeout: settings.agent_timeout,
            on_ready: settings.on_ready,
            grace_period: settings
                .grace_period
                .or(plan.grace_period)
                .unwrap_or(DEFAULT_GRACE_PERIOD),
            guest,
            has_persistent_disks,
            resources: resources.clone(),
            credentials: CredentialSync::start(plan.credentials, api),
            resets_on_panic: boot_source.is_some_and(|boot| boot.kernel_image_path.is_some()),
            is_quiet: settings.is_quiet,
        };
        Ok(Self {
            handle: SupervisorHandle(sender.clone()),
            console_input: serial.input.clone(),
            supervisor: Supervisor::new(
                name_lock.vm.clone(),
                vmm,
                serial,
                policy,
                settings.command,
                sender,
            ),
            inbox,
            config,
            awaits_agent: match start {
                Start::Boot { .. } => has_command || plan.boot.has_agent_as_init(),
                Start::Restore(..) => true,
                Start::Receive(..) => false,
            },
            start,
            new_images,
            resources,
            timeout: settings.timeout,
            scratch,
            name_lock,
        })
    }

    /// The way to send the VM signals. Those sent before [`Self::run`] take effect once it has
    /// started.
    pub fn supervisor(&self) -> SupervisorHandle {
        self.handle.clone()
    }

    /// What is written here arrives on the guest's serial port.
    pub fn console_input(&self) -> Arc<PipeWriter> {
        self.console_input.clone()
    }

    /// Starts the guest, and supervises it on this thread until the VMM has ended.
    pub fn run(mut self) -> Result<EndedVm> {
        self.name_lock.vm.mark_setting_up(self.awaits_agent);
        let sender = self.handle.0.clone();
        let is_clone = matches!(self.start, Start::Restore(..));
        let resources = self.resources.as_deref();
        if let Some(listener) = self.start.begin(&self.name_lock, self.config, resources)? {
            self.supervisor.expect_arrival(listener, self.new_images);
        }
        if is_clone {
            self.supervisor.find_agent_of_clone();
        } else if !self.awaits_agent {
            let _ = sender.send(SupervisorEvent::Ready);
        }
        if let Some(timeout) = self.timeout {
            thread::spawn(move || {
                thread::sleep(timeout);
                let _ = sender.send(SupervisorEvent::TimeIsUp);
            });
        }
        Ok(EndedVm {
            vmm_status: self.supervisor.run(&self.inbox)?,
            supervisor: self.supervisor,
            _scratch: self.scratch,
            _name_lock: self.name_lock,
        })
    }
}

impl EndedVm {
    /// Logs how the VM ended, and gives the exit status of `husk run`.
    pub fn exit_status(self) -> Result<u8> {
        self.supervisor.exit_status(self.vmm_status)
    }
}

/// Starts a server for each of the VM's file systems. Gives their folders, by the devices' ids.
fn serve_shares(
    plan: &Plan,
    config: &VmConfig,
    host: &ShareHost,
    api: &Client,
) -> Result<Vec<(String, Share)>> {
    let serve = |(device, share): (&spec::Filesystem, &Share)| {
        share.serve(device, host, api)?;
        Ok((device.fs_id.clone(), share.clone().with_absolute_path()?))
    };
    config
        .filesystems
        .iter()
        .zip(&plan.shares)
        .map(serve)
        .collect()
}

/// Whether the guest should take over the pod's address. In a container outside Kubernetes that is
/// only so for its first process: someone who merely works in a container would lose their network.
fn is_pod_entry_point() -> bool {
    let in_kubernetes = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
        || LaunchMethod::from_environment().is_some();
    in_kubernetes || launcher::in_pod() && std::process::id() == 1
}

fn hostname(plan: &Plan, name: &str, in_pod: bool) -> String {
    let pod_hostname =
        || in_pod.then(|| rustix::system::uname().nodename().to_string_lossy().into());
    plan.hostname
        .clone()
        .or_else(pod_hostname)
        .unwrap_or_else(|| name.into())
}

/// How to reach a jailer.
fn launch_method(name_lock: &NameLock, settings: &RunSettings) -> Result<LaunchMethod> {
    if let Some(launch_method) = settings
        .pod_socket
        .clone()
        .map(LaunchMethod::Listen)
        .or_else(LaunchMethod::from_environment)
    {
        return Ok(launch_method);
    }
    let work_dir = std::path::absolute(name_lock.folder.join("vmm"))?;
    fs::create_dir(&work_dir)?;
    Ok(LaunchMethod::Local {
        jailer: locate::program("husk-jailer")?,
        vmm: locate::program("husk-vmm")?,
        work_dir,
    })
}

/// Has the jailer start a VMM, with its serial port and its API socket.
fn launch(
    name_lock: &NameLock,
    request: &LaunchOptions,
    settings: &mut RunSettings,
) -> Result<(Arc<launcher::VmmProcess>, SerialConsole)> {
    // The socket gets its real name only once a VMM serves it. Before, a client would hang.
    const PENDING_API_SOCKET: &str = "api.new";
    let (api, console) = (
        name_lock.listen(PENDING_API_SOCKET)?,
        name_lock.listen(CONSOLE_SOCKET)?,
    );
    let ((vmm_input, input), (output, vmm_output)) = (io::pipe()?, io::pipe()?);
    let serial = SerialConsole::start(output, input, console, settings.console.take());
    let vmm_fds = VmmDescriptors {
        stdin: vmm_input.as_fd(),
        stdout: vmm_output.as_fd(),
        stderr: rustix::stdio::stderr(),
        api: api.as_fd(),
    };
    let vmm = launcher::launch(&launch_method(name_lock, settings)?, request, vmm_fds)?;
    fs::rename(
        name_lock.folder.join(PENDING_API_SOCKET),
        name_lock.folder.join(API_SOCKET),
    )?;
    if vmm.confinement() != Confinement::Jail && !settings.is_quiet {
        log::info!("the VMM is confined by {}", vmm.confinement());
    }
    for note in vmm.interfaces().iter().filter_map(|it| it.note.as_ref()) {
        log::warn!("note: {note}");
    }
    Ok((Arc::new(vmm), serial))
}

/// Passes the VMM's events, and then its exit, to the supervisor.
fn forward_events(
    name_lock: &NameLock,
    vmm: Arc<launcher::VmmProcess>,
    sender: Sender<SupervisorEvent>,
) -> Result<()> {
    let events = name_lock
        .vm
        .api
        .events()
        .context("cannot follow the VM's events")?;
    thread::spawn(move || {
        events.for_each(|event| drop(sender.send(SupervisorEvent::Vmm(event.kind))));
        sender
            .send(SupervisorEvent::VmmExited(vmm.wait().ok().flatten()))
            .ok()
    });
    Ok(())
}
