//! Shared folders.

use devices::virtio::fs::Fs;

use super::builder::Builder;
use crate::error::Result;

pub(super) fn build(builder: &mut Builder<'_>, config: &spec::Filesystem) -> Result<Fs> {
    builder.ensure_shared_memory()?;
    let socket = builder.host.connect_persistent(&config.socket)?;
    Ok(Fs::new(
        builder.context.clone(),
        config,
        socket,
        builder.saved()?,
    )?)
}
