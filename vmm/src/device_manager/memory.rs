//! The devices that add memory to the guest or take it away.

use std::fs::File;

use devices::virtio::balloon::Balloon;
use devices::virtio::mem::Mem;
use devices::virtio::pmem::{Pmem, PmemState};

use super::builder::Builder;
use crate::error::{Context, Result};
use crate::host::{Access, HostResources};

pub(super) fn open_pmem(host: &HostResources, pmem: &spec::Pmem) -> Result<File> {
    host.open(
        &pmem.path_on_host,
        if pmem.read_only {
            Access::Read
        } else {
            Access::ReadWrite
        },
    )
}

pub(super) fn build_balloon(builder: &mut Builder<'_>, config: &spec::Balloon) -> Result<Balloon> {
    Ok(Balloon::new(
        builder.context.clone(),
        *config,
        builder.saved()?,
    )?)
}

pub(super) fn build_mem(builder: &mut Builder<'_>, config: &spec::MemoryHotplug) -> Result<Mem> {
    let addresses = builder.resources.layout.hotplug.as_ref();
    let start = addresses.context("guest memory has no room for it")?.start;
    let memory = builder.resources.memory.clone();
    let set_slot_enabled = Box::new(move |slot, enabled| memory.set_slot_enabled(slot, enabled));
    Ok(Mem::new(
        builder.context.clone(),
        *config,
        start,
        set_slot_enabled,
        builder.saved()?,
    )?)
}

pub(super) fn build_pmem(builder: &mut Builder<'_>, config: &spec::Pmem) -> Result<Pmem> {
    let (file, saved) = (
        open_pmem(builder.host, config)?,
        builder.saved::<PmemState>()?,
    );
    // A restored file must come to lie where it was, which the device checks.
    let lowest = (saved.as_ref()).map_or(builder.resources.layout.files_start, |saved| {
        saved.addresses.start
    });
    let mapped = builder
        .resources
        .memory
        .map_file(lowest, &file, config.read_only)?;
    let addresses = builder.extras.mapped_file.insert(mapped).addresses();
    Ok(Pmem::new(
        builder.context.clone(),
        config,
        file,
        addresses,
        saved,
    )?)
}
