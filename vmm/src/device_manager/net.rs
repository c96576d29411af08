//! Network interfaces.

use std::fs::File;

use devices::mmds::Stack;
use devices::virtio::net::{Net, TapQueue};

use super::builder::Builder;
use crate::error::Result;
use crate::host::{Access, HostResources};

pub(super) fn open_taps(
    host: &mut HostResources,
    interface: &spec::NetworkInterface,
) -> Result<Vec<File>> {
    host.tap(
        &interface.host_dev_name,
        interface.num_queue_pairs.unwrap_or(1).into(),
    )
}

pub(super) fn build(builder: &mut Builder<'_>, interface: &spec::NetworkInterface) -> Result<Net> {
    let mut unused = (0..).filter(|index| !builder.vhost_net_in_use.contains(index));
    let mut queues = Vec::new();
    for tap in open_taps(builder.host, interface)? {
        let index = unused.next().filter(|_| interface.vhost_net);
        builder.extras.vhost_net.extend(index);
        let open = |index| {
            builder
                .host
                .open_nth("/dev/vhost-net", index, Access::ReadWrite)
        };
        let vhost = index.map(open).transpose()?;
        queues.push(TapQueue { tap, vhost });
    }
    let mmds = (builder.config.mmds_config.as_ref())
        .filter(|mmds| mmds.network_interfaces.contains(&interface.iface_id))
        .map(|mmds| Stack::new(builder.resources.mmds.clone(), mmds));
    Ok(Net::new(
        builder.context.clone(),
        interface,
        queues,
        mmds,
        builder.saved()?,
    )?)
}
