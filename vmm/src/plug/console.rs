//! The virtio console.

use devices::virtio::console::{Console, Endpoint, Port};

use super::{CONSOLE, Plugboard, saved_as};
use crate::error::Result;
use crate::host::Host;

pub(super) fn open_ports(host: &mut Host, config: &spec::ConsoleConfig) -> Result<Vec<Port>> {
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

pub(super) fn plug(board: &mut Plugboard<'_, '_>) -> Result<()> {
    let Some(config) = &board.parts.config.console else {
        return Ok(());
    };
    board.add(CONSOLE.into(), |board, link, saved| {
        Ok(Console::new(
            link,
            open_ports(board.parts.host, config)?,
            saved_as!(Console, saved),
        )?)
    })?;
    Ok(())
}
