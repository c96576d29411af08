//! The vsock device.

use devices::virtio::vsock::Vsock;

use super::{Plugboard, VSOCK, saved_as};
use crate::error::Result;
use crate::host::dial;

pub(super) fn plug(board: &mut Plugboard<'_, '_>) -> Result<()> {
    let Some(config) = &board.parts.config.vsock else {
        return Ok(());
    };
    board.add(VSOCK.into(), |board, link, saved| {
        let (listener, path) = (
            board.parts.host.listen(&config.uds_path)?,
            config.uds_path.clone(),
        );
        let dialer = Box::new(move |port| dial(&format!("{path}_{port}")));
        Ok(Vsock::new(
            link,
            config.guest_cid,
            listener,
            dialer,
            saved_as!(Vsock, saved),
        )?)
    })?;
    Ok(())
}
