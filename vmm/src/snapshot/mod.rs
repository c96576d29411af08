//! Snapshots: a state file of our own format, and a memory file laid out as Firecracker's is.

mod memory_file;
mod memory_source;
mod replace;
mod state_file;

use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};
use spec::{RestoredHugePages, SnapshotCreate, SnapshotLoad, SnapshotType, VmConfig};

pub use memory_source::MemorySource;
use replace::Replacement;
pub use state_file::{VERSION as SNAPSHOT_VERSION, version as snapshot_version};

use crate::error::{Context, Result, ensure};
use crate::host::{Access, Host};
use crate::machine::{Machine, MachineState, Restore};

/// The payload of version 1. Changing it, or any state inside it, makes a new version.
#[derive(Serialize, Deserialize)]
struct Snapshot {
    /// As a config file, a format that every later release reads.
    config: String,
    pci: bool,
    machine: MachineState,
}

/// Saves a paused machine. `progress` hears how many bytes of how many are done.
pub fn create(
    machine: &Machine,
    config: &VmConfig,
    host: &Host,
    request: &SnapshotCreate,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<()> {
    let diff = request.snapshot_type == SnapshotType::Diff;

    ensure!(
        request.snapshot_path != request.mem_file_path,
        "the state and the memory need a file each"
    );
    // Where this process logs is no business of the next.
    let config = VmConfig {
        logger: None,
        metrics: None,
        ..config.clone()
    };
    let state = state_file::encode(&Snapshot {
        config: serde_json::to_string(&config).context("cannot encode the configuration")?,
        pci: machine.board.pci.is_some(),
        machine: machine.save()?,
    })?;
    machine.memory.collect_dirty_pages()?;

    let cannot_write = |path| format!("cannot write {path:?}");
    replace::recover(&request.mem_file_path, &request.snapshot_path)?;
    let memory = Replacement::begin(host, &request.mem_file_path, diff)?;
    memory_file::write(&machine.memory.ram, &memory.file, diff, progress)
        .context(cannot_write(&request.mem_file_path))?;
    let description = Replacement::begin(host, &request.snapshot_path, false)?;
    description
        .file
        .write_all_at(&state, 0)
        .context(cannot_write(&request.snapshot_path))?;
    replace::commit(memory, description)?;
    machine.memory.forget_dirty_pages();
    Ok(())
}

/// Returns the saved configuration with the request's overrides, whether it uses PCI, and the rest.
pub fn load(host: &Host, request: &SnapshotLoad) -> Result<(VmConfig, bool, Restore)> {
    let path = &request.snapshot_path;
    let snapshot: Snapshot =
        state_file::decode(&host.open(path, Access::Read)?).context(format_args!("{path:?}"))?;
    let mut config: VmConfig =
        spec::parse(snapshot.config.as_bytes()).context("the saved configuration")?;
    apply_overrides(&mut config, request)?;
    config.validate()?;
    ensure!(
        snapshot.machine.layout.suits(&config),
        "the snapshot is damaged: its memory is not laid out as its configuration says"
    );
    let memory = MemorySource::open(host, request)?;
    Ok((
        config,
        snapshot.pci,
        Restore {
            state: snapshot.machine,
            memory,
            advance_clock: request.clock_realtime,
        },
    ))
}

fn apply_overrides(config: &mut VmConfig, request: &SnapshotLoad) -> Result<()> {
    config.machine.track_dirty_pages = request.track_dirty_pages || request.enable_diff_snapshots;
    if let RestoredHugePages::Changed(huge_pages) = request.huge_pages {
        config.machine.huge_pages = huge_pages;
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
        if let Some(backing) = &change.backing {
            drive.backing.clone_from(backing);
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

#[cfg(test)]
mod tests {
    use super::*;

    /// It has every kind of device. Running it would need the processor that it was saved on.
    #[test]
    fn a_state_file_of_version_1_opens_whole() {
        let path = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../tests/fixtures/version-1.state"
        );
        let snapshot: Snapshot = state_file::decode(&std::fs::File::open(path).unwrap()).unwrap();
        assert!(state_file::encode(&snapshot).unwrap() == std::fs::read(path).unwrap());
        let config: VmConfig = spec::parse(snapshot.config.as_bytes()).unwrap();
        config.validate().unwrap();
        assert!(snapshot.machine.layout.suits(&config));
        assert_eq!(
            (
                config.machine.vcpu_count,
                config.drives[0].drive_id.as_str()
            ),
            (1, "disk")
        );
    }
}
