//! The list of a VM's files, which `husk run` keeps and `husk snapshot` asks it for.
//!
//! Scratch files have no path, so the files are sent as descriptors over a socket.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use launcher::protocol::{receive, send};
use serde::{Deserialize, Serialize};
use spec::{BootSource, VmConfig};

use crate::registry::Vm;
use crate::snapshot::{FileStamp, RunConfig};

pub const SOCKET: &str = "inventory.sock";

/// What is known about one of the VM's files, besides its descriptor.
#[derive(Serialize, Deserialize)]
pub struct FileInfo {
    /// The name under which it was lent to the VMM.
    pub name: String,
    /// For a file of the user's that the VM only reads: its path, and its stamp when it was opened.
    /// A snapshot refers to such a file instead of copying it.
    pub origin: Option<(PathBuf, FileStamp)>,
}

/// A VM's present configuration, with its files.
pub struct Inventory {
    pub run_config: RunConfig,
    pub files: Vec<(FileInfo, File)>,
}

impl Inventory {
    /// Answers a client that is in [`Self::fetch`].
    pub fn send(
        client: &UnixStream,
        run_config: &RunConfig,
        files: &[(FileInfo, File)],
    ) -> io::Result<()> {
        send(client, &(run_config, files.len()), &[])?;
        files
            .iter()
            .try_for_each(|(info, file)| send(client, info, &[file.as_fd()]))
    }

    /// Fails if the VM has a device that a clone could not be given.
    pub fn ensure_complete(&self) -> Result<()> {
        let RunConfig {
            config,
            networks,
            shares,
            ..
        } = &self.run_config;
        let cause = "was given to the VMM through its API, and not by `husk attach`";
        for name in file_names(config) {
            let is_known = self.files.iter().any(|(info, _)| info.name == name);
            ensure!(is_known, "the file {name:?} {cause}");
        }
        ensure!(
            networks.len() == config.network_interfaces.len(),
            "an interface {cause}"
        );
        ensure!(
            shares.len() == config.filesystems.len(),
            "a file system {cause}"
        );
        Ok(())
    }

    /// Gets the inventory from the VM's `husk run`.
    pub fn fetch(vm: &Vm) -> Result<Self> {
        vm.file(SOCKET)?;
        let socket = vm
            .connect(SOCKET)
            .context("`husk run` cannot show the VM's files; it needs /proc for that")?;
        let (run_config, count): (RunConfig, usize) = receive(&socket, None)?.message;
        let next = |_| {
            let mut received = receive(&socket, None)?;
            Ok((
                received.message,
                received
                    .descriptors
                    .pop()
                    .context("a file is missing")?
                    .into(),
            ))
        };
        Ok(Self {
            run_config,
            files: (0..count).map(next).collect::<Result<_>>()?,
        })
    }
}

/// The names of all the files that `config` has the VMM open.
pub fn file_names(config: &VmConfig) -> Vec<&str> {
    let mut names = Vec::from_iter(config.boot_source.iter().flat_map(BootSource::paths));
    names.extend(
        config
            .display
            .iter()
            .flat_map(|display| &display.video_bios_path),
    );
    for drive in &config.drives {
        names.extend(drive.path_on_host.iter().chain(&drive.data_file));
        for image in &drive.backing {
            names.extend([&image.path].into_iter().chain(&image.data_file));
        }
    }
    names.extend(config.pmem.iter().map(|pmem| &pmem.path_on_host));
    names.into_iter().map(String::as_str).collect()
}

/// The names of those that are firmware.
pub fn firmware_names(config: &VmConfig) -> Vec<&str> {
    let bios = config
        .boot_source
        .iter()
        .flat_map(|source| &source.firmware_path);
    let video_bios = config
        .display
        .iter()
        .flat_map(|display| &display.video_bios_path);
    let uefi = config.uefi().into_iter();
    let uefi = uefi.flat_map(|uefi| uefi.vars_template_path.iter().chain([&uefi.code_path]));
    bios.chain(video_bios)
        .chain(uefi)
        .map(String::as_str)
        .collect()
}
