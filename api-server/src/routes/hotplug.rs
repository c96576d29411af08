//! Routes that work before the start and after it: the devices that can be plugged, and vCPUs.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use spec::{
    Drive, ErrorKind, Filesystem, MachineConfig, NetworkInterface, Pmem, VmConfig, VmState,
};
use vmm::Error;

use super::{Api, body_matching_path_id, path_segments};
use crate::http::{HttpError, Request, Response, RouteResult};

/// A kind of device that a configuration has a list of.
pub trait Pluggable: DeserializeOwned + Send + 'static {
    /// Turns the id in the API into the VMM's id of the device.
    const DEVICE_ID: fn(&str) -> String;
    fn id(&self) -> &String;
    fn list(config: &mut VmConfig) -> &mut Vec<Self>;
}

impl Pluggable for Drive {
    const DEVICE_ID: fn(&str) -> String = vmm::drive_id;

    fn id(&self) -> &String {
        &self.drive_id
    }

    fn list(config: &mut VmConfig) -> &mut Vec<Self> {
        &mut config.drives
    }
}

impl Pluggable for NetworkInterface {
    const DEVICE_ID: fn(&str) -> String = vmm::net_id;

    fn id(&self) -> &String {
        &self.iface_id
    }

    fn list(config: &mut VmConfig) -> &mut Vec<Self> {
        &mut config.network_interfaces
    }
}

impl Pluggable for Filesystem {
    const DEVICE_ID: fn(&str) -> String = vmm::filesystem_id;

    fn id(&self) -> &String {
        &self.fs_id
    }

    fn list(config: &mut VmConfig) -> &mut Vec<Self> {
        &mut config.filesystems
    }
}

impl Pluggable for Pmem {
    const DEVICE_ID: fn(&str) -> String = vmm::pmem_id;

    fn id(&self) -> &String {
        &self.id
    }

    fn list(config: &mut VmConfig) -> &mut Vec<Self> {
        &mut config.pmem
    }
}

/// `PUT`: adds a device. Before the start, it takes the place of one with the same id.
pub fn put<T: Pluggable>(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let new: T = body_matching_path_id(request, T::id)?;
    let id = T::DEVICE_ID(new.id());
    let add = |config: &mut VmConfig| {
        let list = T::list(config);
        match list.iter_mut().find(|old| old.id() == new.id()) {
            Some(old) => *old = new,
            None => list.push(new),
        }
    };
    api.command(move |control| control.add_device(&id, add))
}

/// `DELETE`: removes a device. It is this connection that waits for the guest, not the whole API.
pub fn delete<T: Pluggable>(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let id = T::DEVICE_ID(path_segments(&request.path).last().unwrap_or_default());
    let options = match request.body()?.as_slice() {
        [] => spec::Unplug::default(),
        body => spec::parse(body)?,
    };
    answer(api.vm.unplug(id, options))
}

/// `PATCH /machine-config`: a field that is left out, or null, stays as it is.
pub fn update_machine(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let mut changes: Map<String, Value> = request.json()?;
    changes.retain(|_, value| !value.is_null());
    if api.vm.state() != VmState::NotStarted && changes.keys().eq(["vcpu_count"]) {
        let wanted = merge(&api.vm.config().machine, changes)?;
        return answer(api.vm.set_vcpu_count(wanted.vcpu_count));
    }
    api.command(|control| {
        control.configure(|config| merge(&config.machine, changes).map(|new| config.machine = new))
    })
}

fn merge(old: &MachineConfig, changes: Map<String, Value>) -> vmm::Result<MachineConfig> {
    let mut fields = serde_json::to_value(old).map_err(Error::new)?;
    for (name, value) in changes {
        fields[name] = value;
    }
    spec::parse(fields.to_string().as_bytes()).map_err(Error::new)
}

/// Status 400 promises that nothing has changed, which is not so once the guest has been asked.
fn answer(result: vmm::Result<()>) -> RouteResult {
    match result {
        Err(error) if error.kind() == ErrorKind::TimedOut => Err(HttpError {
            status: 409,
            ..error.into()
        }),
        result => Ok(result.map(|()| Response::NO_CONTENT)?),
    }
}
