//! The vsock device.

use devices::virtio::vsock::Vsock;

use super::builder::Builder;
use crate::error::Result;
use crate::host::port_connector;

pub(super) fn build(builder: &mut Builder<'_>, config: &spec::Vsock) -> Result<Vsock> {
    let listener = builder.host.listen(&config.uds_path)?;
    let connector = Box::new(port_connector(&config.uds_path));
    Ok(Vsock::new(
        builder.context.clone(),
        config.guest_cid,
        listener,
        connector,
        builder.saved()?,
    )?)
}
