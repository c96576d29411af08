//! Network interfaces.

use std::fs::File;

use devices::mmds::Stack;
use devices::virtio::net::{Net, TapQueue};

use super::{Plugboard, net_name, saved_as};
use crate::error::Result;
use crate::host::{Access, Host};

pub(super) fn open_taps(host: &mut Host, interface: &spec::NetworkInterface) -> Result<Vec<File>> {
    host.tap(
        &interface.host_dev_name,
        interface.num_queue_pairs.unwrap_or(1).into(),
    )
}

pub(super) fn plug(board: &mut Plugboard<'_, '_>) -> Result<()> {
    let config = board.parts.config;
    let mut vhost_devices = 0..;
    for interface in &config.network_interfaces {
        board.add(net_name(&interface.iface_id), |board, link, saved| {
            let host = &mut *board.parts.host;
            let mut queues = Vec::new();
            for tap in open_taps(host, interface)? {
                let index = interface.vhost_net.then(|| vhost_devices.next()).flatten();
                let vhost =
                    index.map(|index| host.open_nth("/dev/vhost-net", index, Access::ReadWrite));
                queues.push(TapQueue {
                    tap,
                    vhost: vhost.transpose()?,
                });
            }
            let mmds = config
                .mmds_config
                .as_ref()
                .filter(|mmds| mmds.network_interfaces.contains(&interface.iface_id));
            let mmds = mmds.map(|mmds| Stack::new(board.parts.mmds.clone(), mmds));
            Ok(Net::new(
                link,
                interface,
                queues,
                mmds,
                saved_as!(Net, saved),
            )?)
        })?;
    }
    Ok(())
}
