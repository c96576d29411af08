//! Turns the flags of `husk run` into a plan.

use std::mem::take;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use launcher::{Binding, NetworkRequest};
use manifest::{VOLUMES_FOLDER, Volumes};
use runner::disk::{Disk, DiskSource};
use runner::firmware::Firmware;
use runner::image::Image;
use runner::plan::{Boot, Kernel, Plan, Root};
use runner::{clone, kubevirt, locate};

use super::hints;
use super::options::{Machine, Options};
use crate::commands::render;

impl Options {
    /// Makes the plan from the snapshot, the manifest, the image or the flags, and lays the other
    /// flags over it. An image's own command becomes [`Self::command`].
    pub fn plan(&mut self) -> Result<Plan> {
        self.refuse_idle_flags()?;
        let mut plan = self.base_plan()?;
        ensure!(
            self.command.is_empty() || self.run_flags.incoming.is_none(),
            "the image has a command, and a VM with a command cannot be migrated"
        );
        ensure!(
            !self.command.is_empty() || !self.exec_flags.needs_command(),
            "--tty, --env, --workdir and --user are for a command, which goes after --"
        );
        let flags = &mut self.machine;
        // A flag wins over the manifest.
        plan.firmware = flags.firmware.take().map_or(plan.firmware, firmware_of);
        plan.uefi_vars = flags.uefi_vars.take().or(plan.uefi_vars);
        plan.display |= flags.display;
        plan.tablet |= flags.display;
        if let Some(cpus) = flags.cpus {
            (plan.cpus, plan.sockets) = (cpus, None);
            (plan.smt, plan.threads_per_core) = (false, None);
        }
        plan.cpu_model = flags.cpu_model.take().or(plan.cpu_model);
        plan.max_cpus = flags.max_cpus.or(plan.max_cpus);
        plan.max_memory_mib = flags.max_memory.or(plan.max_memory_mib);
        plan.max_devices = flags.max_devices.or(plan.max_devices);
        plan.watchdog = flags.watchdog.map(Into::into).or(plan.watchdog);
        ensure!(
            plan.max_cpus.is_none_or(|max| max >= plan.cpus),
            "--max-cpus must be at least the VM's {} vCPUs",
            plan.cpus
        );
        flags.apply_network(&mut plan);
        plan.name = self.name.take().or(plan.name);
        // A cloud image learns its host name from the seed.
        let wants_seed =
            flags.hostname.is_some() && self.manifest.is_none() && matches!(plan.boot, Boot::Drive);
        plan.hostname = flags.hostname.take().or(plan.hostname);
        plan.memory_mib = flags.memory.or(plan.memory_mib);
        plan.uuid = flags.uuid.take().or(plan.uuid);
        plan.serial_number = flags.serial_number.take().or(plan.serial_number);
        plan.agent_network |= flags.agent_network;
        plan.shared_memory |= flags.shared_memory;
        flags.shares.append(&mut flags.mounts);
        match plan.boot {
            Boot::Snapshot { .. } => clone::add_shares(&mut plan, take(&mut flags.shares))?,
            _ => plan.shares.append(&mut flags.shares),
        }
        plan.disks.append(&mut flags.disks);
        plan.disks.append(&mut flags.cdroms);
        let cdrom = self.cloud_init.seed_cdrom;
        let seed = self.cloud_init.read(wants_seed || cdrom)?.map(Disk::seed);
        plan.disks.extend(seed.map(|seed| Disk { cdrom, ..seed }));
        let seeds = plan
            .disks
            .iter()
            .filter(|disk| matches!(disk.source, DiskSource::Seed(_)));
        ensure!(
            seeds.count() < 2,
            "the manifest has a cloud-init volume already, and cloud-init reads only one"
        );
        Ok(plan)
    }

    /// Fails on a flag that nothing would act on. clap waives `requires` beside a conflict.
    fn refuse_idle_flags(&self) -> Result<()> {
        let (flags, has_image) = (&self.machine, self.image.is_some());
        let has_root = has_image || flags.rootfs.is_some();
        ensure!(
            self.volumes.is_none() || self.manifest.is_some(),
            "--volumes says where a manifest's volumes are; to mount a folder, give -v HOST:GUEST"
        );
        ensure!(
            has_image || self.pull.is_none() && self.entrypoint.is_none(),
            "--pull and --entrypoint are for --image"
        );
        ensure!(
            has_root || flags.modules.is_none(),
            "--modules is for --image and --rootfs"
        );
        ensure!(
            has_root || flags.kernel.is_some() || flags.append.is_empty(),
            "--append needs --kernel, --image or --rootfs"
        );
        Ok(())
    }

    /// The plan of whatever says how the guest starts.
    fn base_plan(&mut self) -> Result<Plan> {
        if let Some(folder) = self.from_snapshot.take() {
            return clone::plan(folder);
        }
        if let Some(path) = &self.manifest {
            hints::check_manifest(path)?;
            let folder = self.volumes.take().unwrap_or(VOLUMES_FOLDER.into());
            return plan_of_manifest(path, &Volumes(folder));
        }
        if let Some(reference) = self.image.take() {
            return self.plan_of_image(&reference);
        }
        let flags = &mut self.machine;
        flags
            .rootfs
            .as_deref()
            .map(hints::check_rootfs)
            .transpose()?;
        if flags.kernel.is_some() || flags.rootfs.is_some() {
            let (is_default, root) = (flags.kernel.is_none(), flags.rootfs.take());
            let mut plan = Plan::new(Boot::Kernel(flags.kernel(root.map(Root::Folder))?));
            is_default.then(|| share_modules(&mut plan)).transpose()?;
            return Ok(plan);
        }
        ensure!(
            !flags.disks.is_empty() || !flags.cdroms.is_empty(),
            "there is nothing to boot: give --image, --disk, --cdrom, --kernel, --rootfs or a manifest"
        );
        Ok(Plan::new(Boot::Drive))
    }

    fn plan_of_image(&mut self, reference: &str) -> Result<Plan> {
        let policy = self.pull.as_deref().unwrap_or("missing");
        let image = Image::resolve(reference, policy, self.run_flags.quiet)?;
        self.command = image.command(self.entrypoint.take(), take(&mut self.command))?;
        let flags = &mut self.machine;
        if image.is_container_disk() {
            if flags.kernel.is_some() {
                return Ok(image.plan(Boot::Kernel(flags.kernel(None)?)));
            }
            ensure!(
                flags.append.is_empty() && flags.modules.is_none(),
                "{reference} is a containerDisk, which boots its own kernel; --append and --modules do not reach that"
            );
            return Ok(image.plan(Boot::Drive));
        }
        let mut plan = image.plan(Boot::Kernel(flags.kernel(Some(Root::Image))?));
        share_modules(&mut plan)?;
        // As in Docker, `husk exec` gets these too. A terminal's type is only this command's.
        let mut flags = self.exec_flags.clone();
        flags.tty = false;
        plan.process = plan.process.apply_to(flags.request(Vec::new())).into();
        Ok(plan)
    }
}

impl Machine {
    fn kernel(&mut self, root: Option<Root>) -> Result<Kernel> {
        Ok(Kernel {
            kernel: self.kernel.take().map_or_else(locate::default_kernel, Ok)?,
            initrd: self.initrd.take(),
            arguments: self.append.join(" "),
            root,
            modules: self.modules.take(),
        })
    }

    fn apply_network(&mut self, plan: &mut Plan) {
        let mut bindings = plan.networks.iter().flatten().map(|it| it.binding);
        let has_user = bindings.any(|binding| binding == Binding::User);
        plan.agent_network |= self.networks.iter().any(|it| !it.addresses.is_empty());
        if !self.networks.is_empty() {
            plan.networks = Some(take(&mut self.networks));
        } else if !self.published_ports.is_empty() && !has_user {
            plan.networks = Some(vec![NetworkRequest::new(Binding::User)]);
        }
        plan.published_ports = take(&mut self.published_ports);
        plan.dns_servers = take(&mut self.dns_servers);
    }
}

/// Lets the guest load any module of its kernel's.
fn share_modules(plan: &mut Plan) -> Result<()> {
    if let Boot::Kernel(kernel) = &plan.boot {
        plan.shares.extend(kernel.share_of_modules()?);
    }
    Ok(())
}

/// The value of `--firmware`. A file wins over a kind of the same name.
fn firmware_of(value: PathBuf) -> Firmware {
    match value.to_str() {
        _ if value.is_file() => Firmware::File(value),
        Some("bios") => Firmware::Bios,
        Some("uefi") => Firmware::Uefi,
        Some("uefi-secure") => Firmware::UefiSecure,
        _ => Firmware::File(value),
    }
}

fn plan_of_manifest(path: &Path, volumes: &Volumes) -> Result<Plan> {
    kubevirt::plan(&render::read_machine(path)?, volumes)
}
