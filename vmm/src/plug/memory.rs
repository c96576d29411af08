//! The devices that add memory to the guest or take it away.

use std::fs::File;

use devices::virtio::balloon::Balloon;
use devices::virtio::mem::Mem;
use devices::virtio::pmem::Pmem;

use super::{BALLOON, MEMORY_HOTPLUG, Plugboard, pmem_name, saved_as};
use crate::error::Result;
use crate::host::{Access, Host};

pub(super) fn open_pmem(host: &Host, pmem: &spec::Pmem) -> Result<File> {
    host.open(
        &pmem.path_on_host,
        if pmem.read_only {
            Access::Read
        } else {
            Access::ReadWrite
        },
    )
}

pub(super) fn plug(board: &mut Plugboard<'_, '_>) -> Result<()> {
    let (config, layout) = (board.parts.config, board.site.layout);
    if let Some(balloon) = config.balloon {
        board.add(BALLOON.into(), |_, link, saved| {
            Ok(Balloon::new(link, balloon, saved_as!(Balloon, saved))?)
        })?;
    }
    if let Some((hotplug, range)) = config.memory_hotplug.zip(layout.hotplug.as_ref()) {
        board.add(MEMORY_HOTPLUG.into(), |board, link, saved| {
            let memory = board.site.memory.clone();
            let expose = Box::new(move |slot, exposed| memory.expose(slot, exposed));
            Ok(Mem::new(
                link,
                hotplug,
                range.start,
                expose,
                saved_as!(Mem, saved),
            )?)
        })?;
    }
    let mut start = layout.files_start;
    for pmem in &config.pmem {
        board.add(pmem_name(&pmem.id), |board, link, saved| {
            let file = open_pmem(board.parts.host, pmem)?;
            let addresses = board.site.memory.map_file(start, &file, pmem.read_only)?;
            start = addresses.end;
            Ok(Pmem::new(
                link,
                pmem,
                file,
                addresses,
                saved_as!(Pmem, saved),
            )?)
        })?;
    }
    Ok(())
}
