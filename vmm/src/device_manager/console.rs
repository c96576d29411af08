//! The virtio console.

use devices::virtio::console::{Console, Endpoint, Port};

use super::builder::Builder;
use crate::error::Result;
use crate::host::HostResources;

pub(super) fn open_ports(
    host: &mut HostResources,
    config: &spec::ConsoleConfig,
) -> Result<Vec<Port>> {
    let open = |port: &spec::ConsolePort| {
        let endpoint = match (&port.socket, &port.file) {
            (Some(socket), _) => Endpoint::Socket(host.listen(socket)?),
            (None, Some(file)) => Endpoint::File(host.open_output(file)?),
            (None, None) => Endpoint::None,
        };
        Ok(Port::new(port, endpoint))
    };
    config.ports.iter().map(open).collect()
}

pub(super) fn build(builder: &mut Builder<'_>, config: &spec::ConsoleConfig) -> Result<Console> {
    let ports = open_ports(builder.host, config)?;
    Ok(Console::new(
        builder.context.clone(),
        ports,
        builder.saved()?,
    )?)
}
