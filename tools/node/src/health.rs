//! `husk-node check`, the DaemonSet's probe. It calls the pods' socket and the thread that serves
//! the kubelet, so it fails if either is stuck.

use std::io;
use std::path::Path;
use std::time::Duration;

use tokio::io::AsyncWriteExt;

use crate::files::{self, at};
use crate::listener;
use crate::plugin::DevicePlugin;
use crate::state::{HEALTH_SOCKET, POD_FOLDER, POD_SOCKET, StateDir};

const REGISTERED: &str = "registered with the kubelet";

/// Answers on the thread that serves the kubelet, until it fails.
pub async fn serve(plugin: &DevicePlugin, state: &StateDir) -> io::Result<()> {
    let listener = files::listen_async(&state.folder.join(HEALTH_SOCKET))?;
    loop {
        let (mut stream, _) = listener.accept().await?;
        let not = if plugin.is_registered() { "" } else { "not " };
        let report = format!("{not}{REGISTERED}; {}", plugin.status());
        // A check that has given up needs no answer.
        let _ = stream.write_all(report.as_bytes()).await;
    }
}

/// Returns the report of a healthy `husk-node`.
pub fn check(state_folder: &Path) -> io::Result<String> {
    let pods = state_folder.join(POD_FOLDER).join(POD_SOCKET);
    listener::try_secret(&pods, "").map_err(at(&pods))?;

    let socket = state_folder.join(HEALTH_SOCKET);
    let ask = || {
        let stream = socket_path::connect(&socket)?;
        stream.set_read_timeout(Some(Duration::from_secs(10)))?;
        io::read_to_string(stream)
    };
    let report = ask().map_err(at(&socket))?;
    if report.starts_with(REGISTERED) {
        Ok(report)
    } else {
        Err(io::Error::other(report))
    }
}
