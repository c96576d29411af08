//! Snapshots: a state file of our own format, and a memory file laid out as Firecracker's is.

mod live;
mod memory_file;
mod replace;
mod save;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use spec::{MemoryBackendType, RestoredHugePages, SnapshotLoad, VmConfig};

pub use live::LiveSave;
pub use save::Save;

use crate::error::{Context, Error, Result, ensure};
use crate::host::{Access, HostResources};
use crate::machine::Origin;
use crate::memory::MemorySource;
use crate::state;

/// Returns the saved configuration with the request's overrides, and the rest of the snapshot.
pub fn load(host: &HostResources, request: &SnapshotLoad) -> Result<(VmConfig, Origin)> {
    let path = &request.snapshot_path;
    let file = host.open(path, Access::Read)?;
    let (mut config, state) = state::read(ReadAt(&file, 0)).context(format_args!("{path:?}"))?;
    apply_overrides(&mut config, request)?;
    config.validate()?;
    let (memory, advance_clock) = (open_memory(host, request)?, request.clock_realtime);
    Ok((
        config,
        Origin::Restore {
            state,
            memory,
            advance_clock,
        },
    ))
}

/// Reads from an offset of its own. A lent descriptor shares its position with the lender, and with
/// every other clone that was given it.
struct ReadAt<'a>(&'a File, u64);

impl Read for ReadAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0
            .read_at(buffer, self.1)
            .inspect(|len| self.1 += *len as u64)
    }
}

fn open_memory(host: &HostResources, request: &SnapshotLoad) -> Result<MemorySource> {
    let (kind, path) = match (&request.mem_file_path, &request.mem_backend) {
        (Some(path), None) => (MemoryBackendType::File, path),
        (None, Some(backend)) => (backend.backend_type, &backend.backend_path),
        _ => {
            return Err(Error::new(
                "give exactly one of mem_backend and mem_file_path",
            ));
        }
    };
    let path = match kind {
        MemoryBackendType::File => &replace::matching_memory(path, &request.snapshot_path),
        MemoryBackendType::Uffd => path,
    };
    MemorySource::open(host, kind, path)
}

fn apply_overrides(config: &mut VmConfig, request: &SnapshotLoad) -> Result<()> {
    config.machine.track_dirty_pages = request.track_dirty_pages || request.enable_diff_snapshots;
    if let RestoredHugePages::Changed(huge_pages) = request.huge_pages {
        config.machine.huge_pages = huge_pages;
    }
    config.machine.shared_memory = (request.shared_memory).unwrap_or(config.machine.shared_memory);
    for change in &request.filesystem_overrides {
        let mut filesystems = config.filesystems.iter_mut();
        let found = filesystems.find(|fs| fs.fs_id == change.fs_id);
        let missing = format_args!("the snapshot has no file system {:?}", change.fs_id);
        found.context(missing)?.socket.clone_from(&change.socket);
    }
    for change in &request.network_overrides {
        let interface = config
            .network_interfaces
            .iter_mut()
            .find(|net| net.iface_id == change.iface_id);
        let interface = interface.context(format_args!(
            "the snapshot has no interface {:?}",
            change.iface_id
        ))?;
        interface.host_dev_name.clone_from(&change.host_dev_name);
    }
    for change in &request.drive_overrides {
        let drive = config
            .drives
            .iter_mut()
            .find(|drive| drive.drive_id == change.drive_id);
        let drive = drive.context(format_args!(
            "the snapshot has no drive {:?}",
            change.drive_id
        ))?;
        drive.path_on_host = Some(change.path_on_host.clone());
        drive.format = change.format.unwrap_or(drive.format);
        drive.direct = change.direct.unwrap_or(drive.direct);
        // An overlay is the restored VM's own, whoever shares the image under it.
        drive.shareable &= drive.format == spec::DiskFormat::Raw;
        if let Some(backing) = &change.backing {
            drive.backing.clone_from(backing);
            // When the saved image moves down under an overlay, its data file goes with it.
            if backing
                .iter()
                .any(|image| image.data_file == drive.data_file)
            {
                drive.data_file = None;
            }
        }
    }
    if let Some(change) = &request.vsock_override {
        config
            .vsock
            .as_mut()
            .context("the snapshot has no vsock device")?
            .uds_path
            .clone_from(&change.uds_path);
    }
    if let Some(change) = &request.vnc_override {
        let display = config
            .display
            .as_mut()
            .context("the snapshot has no display")?;
        display.vnc_socket.clone_from(&change.path);
    }
    if let Some(change) = &request.uefi_vars_override {
        let uefi = (config.boot_source.as_mut()).and_then(|source| source.uefi.as_mut());
        let uefi = uefi.context("the snapshot has no UEFI firmware")?;
        uefi.vars_path.clone_from(&change.path);
    }
    if let Some(change) = &request.console_override {
        let console = config
            .console
            .as_mut()
            .context("the snapshot has no console")?;
        let identity = |port: &spec::ConsolePort| (port.name.clone(), port.console);
        let same = console
            .ports
            .iter()
            .map(identity)
            .eq(change.ports.iter().map(identity));
        ensure!(same, "console_override must list the saved ports, in order");
        console.clone_from(change);
    }
    Ok(())
}
