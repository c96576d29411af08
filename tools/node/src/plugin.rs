//! The slots that the node offers, and what a container gets with one.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use launcher::protocol::{SECRET_VARIABLE, SOCKET_VARIABLE};
use tokio::sync::watch;

use crate::host::NodeEnvironment;
use crate::messages::{ContainerAllocateResponse, Device, DeviceSpec, ListAndWatchResponse, Mount};
use crate::state::{POD_FOLDER, POD_SOCKET, StateDir};

pub const RESOURCE: &str = "husk.io/kvm";
const MOUNT_POINT: &str = "/run/husk-node";

/// The resource `husk.io/kvm`: the list of its slots, their health, and their allocation.
pub struct DevicePlugin {
    host: NodeEnvironment,
    state: Arc<StateDir>,
    slots: u16,
    /// Whether a container gets the devices too, and so can run a VMM of its own.
    gives_devices: bool,
    list: watch::Sender<ListAndWatchResponse>,
    status: Mutex<String>,
}

impl DevicePlugin {
    pub fn new(
        host: NodeEnvironment,
        state: Arc<StateDir>,
        slots: u16,
        gives_devices: bool,
    ) -> Self {
        Self {
            host,
            state,
            slots,
            gives_devices,
            list: watch::Sender::new(ListAndWatchResponse::default()),
            status: Mutex::default(),
        }
    }

    /// A sentence that says how many slots are offered, or why none is.
    pub fn status(&self) -> MutexGuard<'_, String> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Looks at the node again, and tells the kubelet of any change.
    pub fn check_health(&self) {
        let health_check = self.host.check_health();
        let status = match &health_check {
            Ok(()) => format!("offering {} slots of {RESOURCE}", self.slots),
            Err(why) => format!("offering nothing: {why}"),
        };
        if *self.status() == status {
            return;
        }
        eprintln!("husk-node: {status}");
        *self.status() = status;
        self.list.send_modify(|list| {
            // Slots that were offered may be in use, so they stay on the list.
            if health_check.is_ok() || !list.devices.is_empty() {
                let health = if health_check.is_ok() {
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

    pub fn watch(&self) -> watch::Receiver<ListAndWatchResponse> {
        self.list.subscribe()
    }

    /// A kubelet watches the list for as long as it has the plugin registered.
    pub fn is_registered(&self) -> bool {
        self.list.receiver_count() > 0
    }

    pub fn allocate(&self, ids: &[String]) -> io::Result<ContainerAllocateResponse> {
        let slots: Option<Vec<u16>> = ids.iter().map(|id| id.parse().ok()).collect();
        let slots = slots.filter(|slots| !slots.is_empty());
        let slots = slots.ok_or_else(|| io::Error::other(format!("{ids:?} names no slot")))?;
        for &slot in &slots {
            if self.state.secrets.revoke_if_old(slot)? {
                self.state.slot_locks.reset(slot)?;
            }
        }
        let devices = if self.gives_devices {
            self.host.devices()
        } else {
            Vec::new()
        };
        let device = |path: String| DeviceSpec {
            container_path: path.clone(),
            host_path: path,
            permissions: "rw".to_owned(),
        };
        Ok(ContainerAllocateResponse {
            envs: HashMap::from([
                (
                    SOCKET_VARIABLE.to_owned(),
                    format!("{MOUNT_POINT}/{POD_SOCKET}"),
                ),
                (
                    SECRET_VARIABLE.to_owned(),
                    self.state.secrets.issue(&slots)?,
                ),
            ]),
            mounts: vec![Mount {
                container_path: MOUNT_POINT.to_owned(),
                host_path: self.state.folder.join(POD_FOLDER).display().to_string(),
                read_only: true,
            }],
            devices: devices.into_iter().map(device).collect(),
        })
    }
}
