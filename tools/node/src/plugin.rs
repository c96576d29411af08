//! The slots that the node offers, and what a container gets with one.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use launcher::protocol::{SECRET_VARIABLE, SOCKET_VARIABLE};
use tokio::sync::watch;

use crate::host::Host;
use crate::kubelet::messages::{ContainerAnswer, Device, DeviceList, DeviceSpec, Mount};
use crate::state::{POD_FOLDER, POD_SOCKET, State};

pub const RESOURCE: &str = "husk.io/kvm";
const MOUNT_POINT: &str = "/run/husk-node";

pub struct Plugin {
    host: Host,
    state: Arc<State>,
    slots: u16,
    list: watch::Sender<DeviceList>,
    offer: Mutex<String>,
}

impl Plugin {
    pub fn new(host: Host, state: Arc<State>, slots: u16) -> Self {
        Self {
            host,
            state,
            slots,
            list: watch::Sender::new(DeviceList::default()),
            offer: Mutex::default(),
        }
    }

    /// What is on offer, or why nothing is.
    pub fn offer(&self) -> MutexGuard<'_, String> {
        self.offer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Looks at the node again, and tells the kubelet of any change.
    pub fn inspect(&self) {
        let verdict = self.host.inspect();
        let offer = match &verdict {
            Ok(()) => format!("offering {} slots of {RESOURCE}", self.slots),
            Err(why) => format!("offering nothing: {why}"),
        };
        if *self.offer() == offer {
            return;
        }
        eprintln!("husk-node: {offer}");
        *self.offer() = offer;
        self.list.send_modify(|list| {
            // Slots that were offered may be in use, so they stay on the list.
            if verdict.is_ok() || !list.devices.is_empty() {
                let health = if verdict.is_ok() {
                    "Healthy"
                } else {
                    "Unhealthy"
                };
                let device = |slot: u16| Device {
                    id: slot.to_string(),
                    health: health.to_owned(),
                };
                list.devices = (0..self.slots).map(device).collect();
            }
        });
    }

    pub fn watch(&self) -> watch::Receiver<DeviceList> {
        self.list.subscribe()
    }

    /// A kubelet watches the list for as long as it has the plugin registered.
    pub fn is_registered(&self) -> bool {
        self.list.receiver_count() > 0
    }

    pub fn allocate(&self, ids: &[String]) -> io::Result<ContainerAnswer> {
        let slot = ids.first().and_then(|id| id.parse::<u16>().ok());
        let slot = slot.ok_or_else(|| io::Error::other(format!("{ids:?} names no slot")))?;
        let device = |path: String| DeviceSpec {
            container_path: path.clone(),
            host_path: path,
            permissions: "rw".to_owned(),
        };
        Ok(ContainerAnswer {
            envs: HashMap::from([
                (
                    SOCKET_VARIABLE.to_owned(),
                    format!("{MOUNT_POINT}/{POD_SOCKET}"),
                ),
                (SECRET_VARIABLE.to_owned(), self.state.secrets.issue(slot)?),
            ]),
            mounts: vec![Mount {
                container_path: MOUNT_POINT.to_owned(),
                host_path: self.state.folder.join(POD_FOLDER).display().to_string(),
                read_only: true,
            }],
            devices: self.host.devices().into_iter().map(device).collect(),
        })
    }
}
