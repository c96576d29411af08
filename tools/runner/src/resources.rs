//! The host's side of a running VM's devices, as `husk run` keeps it.
//!
//! `husk run` opens every file of its VM, also those that are attached later, so that one process
//! owns the scratch files and can show them all to a snapshot. Which devices the VM has is always
//! asked of the VMM, since the guest can also give one up by itself.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use client::Client;
use launcher::protocol::{receive, send};
use launcher::{Binding, NetworkRequest};
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};
use spec::{Drive, MacAddress, Medium, NetworkInterface, Unplug, VmConfig};

use crate::cdrom;
use crate::disk::Disk;
use crate::exec::ProcessDefaults;
use crate::inventory::{FileInfo, Inventory, file_names};
use crate::passed_fds::PassedFds;
use crate::scratch::Scratch;
use crate::seed::GuestIdentity;
use crate::share::{Share, ShareHost};
use crate::snapshot::RunConfig;
use crate::tap::Tap;

/// Where `husk run` takes [`DeviceRequest`]s, in the VM's folder.
pub const SOCKET: &str = "devices.sock";
/// So that a client that stalls cannot keep the others out.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

/// What `husk attach` and `husk detach` ask of `husk run`.
#[derive(Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum DeviceRequest {
    /// The disk's paths are absolute. Without an id, the device gets the first free one.
    AttachDisk {
        id: Option<String>,
        disk: Disk,
    },
    AttachInterface {
        id: Option<String>,
        network: NetworkRequest,
    },
    AttachShare {
        id: Option<String>,
        share: Share,
    },
    /// Puts a disc in the CD-ROM drive `id`, or in the only one.
    InsertDisc {
        id: Option<String>,
        disc: Disk,
        wait: Unplug,
    },
    /// Closes the files of devices that have gone.
    Prune,
}

/// The id of the new device, if there is one, or an error's message.
pub type DeviceReply = Result<Option<String>, String>;

/// The files and network bindings of one VM.
pub struct VmResources {
    pub api: Client,
    /// In this process's PID namespace.
    pub vmm_pid: u32,
    pub scratch: Scratch,
    pub identity: GuestIdentity,
    /// A second descriptor of each file that was lent to the VMM.
    pub files: Vec<(FileInfo, File)>,
    /// The binding of each interface, by the interface's id.
    pub networks: Vec<(String, NetworkRequest)>,
    /// The folder behind each file system, by the device's id.
    pub shares: Vec<(String, Share)>,
    pub share_host: ShareHost,
    pub agent_network: bool,
    pub process: ProcessDefaults,
    /// Shared with the supervisor. It is set when a persistent disk is attached.
    pub has_persistent_disks: Arc<AtomicBool>,
}

/// Serves the inventory and device requests, one at a time, on a thread.
pub fn serve(resources: Arc<Mutex<VmResources>>, inventory: UnixListener, devices: UnixListener) {
    thread::spawn(move || {
        loop {
            let mut listeners = [&inventory, &devices].map(|fd| PollFd::new(fd, PollFlags::IN));
            if poll(&mut listeners, None).is_err() {
                continue;
            }
            let is_for_inventory = !listeners[0].revents().is_empty();
            let listener = if is_for_inventory {
                &inventory
            } else {
                &devices
            };
            let Ok((client, _)) = listener.accept() else {
                // Out of descriptors, probably. The client stays queued until there are some.
                thread::sleep(Duration::from_millis(100));
                continue;
            };
            let _ = client.set_write_timeout(Some(CLIENT_TIMEOUT));
            let mut resources = resources.lock().unwrap();
            // An error here cuts the answer short, which the client reports.
            let _ = match is_for_inventory {
                true => resources.send_inventory(&client),
                false => resources.answer(&client),
            };
        }
    });
}

impl VmResources {
    /// Forgets the files and bindings that no device uses any more, and gives the configuration.
    pub fn prune(&mut self) -> Result<VmConfig> {
        let config: VmConfig = self.api.get("/vm/config")?;
        ensure!(config.boot_source.is_some(), "the VM is still starting");
        let in_use = file_names(&config);
        for (info, file) in self
            .files
            .extract_if(.., |(info, _)| !in_use.contains(&&*info.name))
        {
            // The VMM has closed it already, unless an attach failed half way.
            let _ = self.api.close_lent(&info.name);
            self.scratch.remove(&file);
        }
        let interfaces = &config.network_interfaces;
        self.networks
            .retain(|(id, _)| interfaces.iter().any(|interface| interface.iface_id == *id));
        self.shares
            .retain(|(id, _)| config.filesystems.iter().any(|fs| fs.fs_id == *id));
        Ok(config)
    }

    fn send_inventory(&mut self, client: &UnixStream) -> Result<()> {
        let config = self.prune()?;
        self.lend_memory_summary();
        let binding_of = |interface: &NetworkInterface| {
            let found = self
                .networks
                .iter()
                .find(|(id, _)| *id == interface.iface_id);
            found.map(|(_, network)| network.clone())
        };
        let run_config = RunConfig {
            networks: config
                .network_interfaces
                .iter()
                .filter_map(binding_of)
                .collect(),
            shares: self.shares.iter().map(|(_, share)| share.clone()).collect(),
            config,
            agent_network: self.agent_network,
            process: self.process.clone(),
        };
        Ok(Inventory::send(client, &run_config, &self.files)?)
    }

    /// Spares a jailed VMM reading all of guest memory in the save that follows. Only root can open
    /// the file, and the save is right without it.
    fn lend_memory_summary(&self) {
        // In a /proc of another PID namespace, the VMM's id would be some other process's.
        let own_id = PathBuf::from(std::process::id().to_string());
        if fs::read_link("/proc/self").is_ok_and(|id| id == own_id)
            && let Ok(summary) = File::open(format!("/proc/{}/smaps_rollup", self.vmm_pid))
        {
            let _ = self.api.lend(spec::MEMORY_SUMMARY, &[summary.as_fd()]);
        }
    }

    fn answer(&mut self, client: &UnixStream) -> Result<()> {
        let outcome = receive(client, Some(Instant::now() + CLIENT_TIMEOUT))
            .context("`husk run` does not understand the request")
            .and_then(|received| self.handle(received.message));
        let reply: DeviceReply = outcome.map_err(|error| format!("{error:#}"));
        Ok(send(client, &reply, &[])?)
    }

    pub fn handle(&mut self, request: DeviceRequest) -> Result<Option<String>> {
        let config = self.prune()?;
        let drives = config.drives.iter().map(|drive| &*drive.drive_id);
        let interfaces = config.network_interfaces.iter().map(|net| &*net.iface_id);
        // `husk detach` takes an id alone, so no two devices may have the same one.
        let filesystems = config.filesystems.iter().map(|fs| &*fs.fs_id);
        let taken: Vec<_> = drives.chain(interfaces).chain(filesystems).collect();
        let attached = match request {
            DeviceRequest::AttachDisk { id, disk } => {
                let id = choose_id(id, disk.id_prefix(), &taken)?;
                self.attach_disk(&id, &disk).map(|()| id)
            }
            DeviceRequest::AttachInterface { id, network } => {
                let id = choose_id(id, "eth", &taken)?;
                self.attach_interface(&id, network).map(|()| id)
            }
            DeviceRequest::AttachShare { id, share } => {
                ensure!(
                    config.machine.shared_memory,
                    "a folder can be attached only to a VM that was started with --share or \
                     --shared-memory"
                );
                let id = choose_id(id, "share", &taken)?;
                self.attach_share(&id, share).map(|()| id)
            }
            DeviceRequest::InsertDisc { id, disc, wait } => {
                let id = cdrom::find_drive(&config, id.as_deref())?;
                self.insert_disc(&id, &disc, wait).map(|()| id)
            }
            DeviceRequest::Prune => return Ok(None),
        };
        if attached.is_err() {
            let _ = self.prune();
        }
        attached.map(Some)
    }

    /// Opens a disk's files, and lends them to the VMM.
    fn lend_disk(&mut self, id: &str, disk: &Disk) -> Result<Drive> {
        let taken = self.files.iter().map(|(info, _)| info.name.clone());
        let mut fds = PassedFds::new(self.scratch.clone()).avoiding(taken.collect());
        let drive = disk.prepare(id.into(), &self.identity, &mut fds)?;
        // They are recorded first, so that `prune` finds them if a later step fails.
        self.files.extend(fds.reopen()?);
        fds.lend_to_vmm(&self.api)?;
        Ok(drive)
    }

    fn insert_disc(&mut self, id: &str, disc: &Disk, wait: Unplug) -> Result<()> {
        let drive = self.lend_disk(id, disc)?;
        let medium = Medium {
            path_on_host: drive.path_on_host,
            format: drive.format,
            backing: drive.backing,
            data_file: drive.data_file,
            force: false,
        };
        cdrom::change(&self.api, id, medium, wait)?;
        self.prune().map(drop)
    }

    fn attach_disk(&mut self, id: &str, disk: &Disk) -> Result<()> {
        let drive = self.lend_disk(id, disk)?;
        self.api.put(&format!("/drives/{id}"), &drive)?;
        self.has_persistent_disks
            .fetch_or(disk.is_persistent(), Ordering::Relaxed);
        Ok(())
    }

    fn attach_share(&mut self, id: &str, share: Share) -> Result<()> {
        let device = share.describe(id);
        share.serve(&device, &self.share_host, &self.api)?;
        self.api
            .put(&format!("/filesystems/{id}"), &device)
            .inspect_err(|_| drop(self.api.close_lent(&device.socket)))?;
        self.shares.push((id.into(), share));
        Ok(())
    }

    fn attach_interface(&mut self, id: &str, network: NetworkRequest) -> Result<()> {
        ensure!(
            network.binding == Binding::Tap && !network.vhost,
            "only an existing tap can be attached, as tap=NAME and without vhost; \
             the other bindings need the jailer, which runs only when the VM starts"
        );
        ensure!(
            network.addresses.is_empty(),
            "address= works only when the VM starts; set this one with `husk exec`"
        );
        let name = network.interface.clone().context("the tap needs a name")?;
        let is_taken = self
            .networks
            .iter()
            .any(|(_, other)| other.interface.as_ref() == Some(&name))
            || self.files.iter().any(|(info, _)| info.name == name);
        ensure!(!is_taken, "the VM has {name} already");
        let tap = Tap::open(&name, network.queue_pairs)?;
        self.api
            .lend(&name, &Vec::from_iter(tap.queues.iter().map(File::as_fd)))?;
        let interface = NetworkInterface {
            iface_id: id.into(),
            host_dev_name: name.clone(),
            guest_mac: network.mac.map(|mac| MacAddress(mac.0)),
            mtu: tap.mtu.try_into().ok(),
            num_queue_pairs: Some(network.queue_pairs),
            ..NetworkInterface::default()
        };
        self.api
            .put(&format!("/network-interfaces/{id}"), &interface)
            .inspect_err(|_| drop(self.api.close_lent(&name)))?;
        self.networks.push((id.into(), network));
        Ok(())
    }
}

/// The id that the user gave, or else the first free one of `prefix0`, `prefix1` and so on.
pub(crate) fn choose_id(given: Option<String>, prefix: &str, taken: &[&str]) -> Result<String> {
    let Some(id) = given else {
        let mut ids = (0..).map(|number| format!("{prefix}{number}"));
        return ids
            .find(|id| !taken.contains(&&**id))
            .context("no id is free");
    };
    // The id becomes part of a URL. The VMM has the last word on it.
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    ensure!(
        !id.is_empty() && id.chars().all(is_plain),
        "the id {id:?} must be made of letters, digits, '_' and '-'"
    );
    ensure!(!taken.contains(&&*id), "the VM has a device {id} already");
    Ok(id)
}
