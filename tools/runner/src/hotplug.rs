//! Attaches devices to a running VM, detaches them, grows its disks, and changes its discs.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use launcher::NetworkRequest;
use launcher::protocol::{receive, send};
use spec::{DriveUpdate, ErrorKind, Medium, Unplug, VmConfig};

use crate::cdrom;
use crate::disk::{Disk, SECTOR};
use crate::facts::Facts;
use crate::registry::{State, Vm};
use crate::resources::{DeviceReply, DeviceRequest, SOCKET};
use crate::share::Share;

/// Attaches a disk, and gives its id: `id`, its own, or the first free `diskN`.
///
/// Relative paths are this process's, but the VM's `husk run` opens the files.
pub fn attach_disk(vm: &Vm, id: Option<String>, disk: Disk) -> Result<String> {
    let (id, disk) = (id.or(disk.id.clone()), disk.with_absolute_paths()?);
    attach(vm, &DeviceRequest::AttachDisk { id, disk })
}

/// Attaches an existing tap, and gives the interface's id: `id`, or the first free `ethN`.
pub fn attach_interface(vm: &Vm, id: Option<String>, network: NetworkRequest) -> Result<String> {
    attach(vm, &DeviceRequest::AttachInterface { id, network })
}

/// Shares a folder, and gives the device's id: `id`, or the first free `shareN`.
pub fn attach_share(vm: &Vm, id: Option<String>, share: Share) -> Result<String> {
    let share = share.with_absolute_path()?;
    attach(vm, &DeviceRequest::AttachShare { id, share })
}

fn attach(vm: &Vm, request: &DeviceRequest) -> Result<String> {
    ensure_started(vm)?;
    ask_husk_run(vm, request)?.context("`husk run` did not say which device it attached")
}

/// Asks the guest to give up the device `id`, and closes its files.
///
/// If the guest has not done so after `timeout`, that is an error, or with `force` the device is
/// taken from it.
pub fn detach(vm: &Vm, id: &str, timeout: Duration, force: bool) -> Result<()> {
    ensure_started(vm)?;
    let config: VmConfig = vm.api.get("/vm/config")?;
    let drives = config
        .drives
        .iter()
        .map(|drive| ("drives", &*drive.drive_id));
    let interfaces = config.network_interfaces.iter();
    let devices: Vec<_> = drives
        .chain(interfaces.map(|net| ("network-interfaces", &*net.iface_id)))
        .chain(config.pmem.iter().map(|pmem| ("pmem", &*pmem.id)))
        .chain(
            config
                .filesystems
                .iter()
                .map(|fs| ("filesystems", &*fs.fs_id)),
        )
        .collect();
    let Some((route, _)) = devices.iter().find(|(_, found)| *found == id) else {
        return Err(no_such(vm, "device", id, devices.iter().map(|(_, id)| *id)));
    };
    match vm
        .api
        .delete(&format!("/{route}/{id}"), &wait(timeout, force))
    {
        Err(error) if error.kind() == Some(ErrorKind::TimedOut) => bail!(
            "the guest has not given {id} up in {}; it may still do so, or --force takes it away",
            humantime::format_duration(timeout)
        ),
        removed => removed?,
    }
    // `husk run` also hears of it by an event, but the space should be free when this returns.
    // A VM that it did not start has nothing to free.
    let _ = ask_husk_run(vm, &DeviceRequest::Prune);
    Ok(())
}

/// Puts `disc` in the CD-ROM drive `id`, or in the VM's only one, and gives the drive's id.
///
/// If the guest has not unlocked the tray after `timeout`, that is an error, or with `force` the
/// old disc is taken from it.
pub fn insert_disc(
    vm: &Vm,
    id: Option<String>,
    disc: Disk,
    timeout: Duration,
    force: bool,
) -> Result<String> {
    let (disc, wait) = (disc.with_absolute_paths()?, wait(timeout, force));
    attach(vm, &DeviceRequest::InsertDisc { id, disc, wait })
}

/// Empties a CD-ROM drive, as [`insert_disc`] fills it.
pub fn eject_disc(vm: &Vm, id: Option<&str>, timeout: Duration, force: bool) -> Result<String> {
    ensure_started(vm)?;
    let id = cdrom::find_drive(&vm.api.get("/vm/config")?, id)?;
    cdrom::change(&vm.api, &id, Medium::default(), wait(timeout, force))?;
    // A VM that `husk run` did not start has nothing to free.
    let _ = ask_husk_run(vm, &DeviceRequest::Prune);
    Ok(id)
}

fn wait(timeout: Duration, force: bool) -> Unplug {
    Unplug {
        timeout_ms: Some(timeout.as_millis() as u64),
        force,
    }
}

/// Grows the disk `id` to `bytes`, rounded up to whole sectors, and tells the guest.
pub fn grow_disk(vm: &Vm, id: &str, bytes: u64) -> Result<()> {
    ensure_started(vm)?;
    let config: VmConfig = vm.api.get("/vm/config")?;
    let ids = config.drives.iter().map(|drive| &*drive.drive_id);
    if !ids.clone().any(|found| found == id) {
        return Err(no_such(vm, "disk", id, ids));
    }
    let body = DriveUpdate {
        drive_id: id.into(),
        size_bytes: Some(bytes.next_multiple_of(SECTOR)),
        ..DriveUpdate::default()
    };
    Ok(vm.api.patch(&format!("/drives/{id}"), &body)?)
}

fn ask_husk_run(vm: &Vm, request: &DeviceRequest) -> Result<Option<String>> {
    vm.file(SOCKET)?;
    let socket = vm
        .connect(SOCKET)
        .context("this VM's `husk run` cannot attach devices: it is too old, or has no /proc")?;
    send(&socket, request, &[])?;
    let reply: DeviceReply = receive(&socket, None)
        .with_context(|| format!("{} ended without answering", vm.name))?
        .message;
    // The VMM names the field of its configuration, and users know the flag.
    // A manifest has no field for it.
    let limit = || match Facts::of(vm).is_from_manifest {
        true => "the room left at the start",
        false => "--max-devices",
    };
    reply.map_err(|message| anyhow!(message.replace("max_device_count", limit())))
}

fn ensure_started(vm: &Vm) -> Result<()> {
    match vm.settled_state() {
        State::Running | State::Paused => Ok(()),
        state => Err(vm.wrong_state("changed", state)),
    }
}

fn no_such<'a>(vm: &Vm, kind: &str, id: &str, ids: impl Iterator<Item = &'a str>) -> anyhow::Error {
    match Vec::from_iter(ids).join(", ") {
        ids if ids.is_empty() => anyhow!("{} has no {kind} {id}, nor any other", vm.name),
        ids => anyhow!("{} has no {kind} {id}; it has {ids}", vm.name),
    }
}
