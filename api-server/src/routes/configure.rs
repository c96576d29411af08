//! Routes that describe the VM before it starts.

use std::sync::Arc;

use serde_json::{Map, Value};
use spec::{CpuConfigSource, Descriptors, Drive, NetworkInterface, Pmem, VmConfig};
use vmm::Error;

use super::{Api, addressed};
use crate::http::{Outcome, Request};

pub fn whole(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    let (config, shared) = (request.json()?, api.clone());
    let outcome = api.command(move |control| shared.replace_config(control, config));
    api.flush_metrics_regularly();
    outcome
}

pub fn descriptors(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    let (Descriptors { name }, descriptors) = (request.json()?, request.descriptors());
    api.command(|control| control.host().lend(name, descriptors))
}

pub fn machine(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    let machine = request.json()?;
    api.configure(|config| config.machine = machine)
}

pub fn update_machine(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    let changes: Map<String, Value> = request.json()?;
    let change = |config: &mut VmConfig| {
        let mut fields = serde_json::to_value(&config.machine).map_err(Error::new)?;
        changes
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .for_each(|(name, value)| fields[name] = value);
        config.machine = spec::parse(fields.to_string().as_bytes()).map_err(Error::new)?;
        Ok(())
    };
    api.command(|control| control.configure(change))
}

pub fn cpu_config(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    let template = request.json()?;
    api.configure(|config| config.cpu_config = Some(CpuConfigSource::Inline(template)))
}

pub fn drive(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    upsert(
        api,
        request,
        |config| &mut config.drives,
        |drive: &Drive| &drive.drive_id,
    )
}

pub fn interface(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    upsert(
        api,
        request,
        |config| &mut config.network_interfaces,
        |net: &NetworkInterface| &net.iface_id,
    )
}

pub fn pmem(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    upsert(
        api,
        request,
        |config| &mut config.pmem,
        |pmem: &Pmem| &pmem.id,
    )
}

/// Adds the body to a list, or puts it in the place of the entry with its id.
fn upsert<T: serde::de::DeserializeOwned + Send + 'static>(
    api: &Api,
    request: &mut Request<'_>,
    list: fn(&mut VmConfig) -> &mut Vec<T>,
    id: fn(&T) -> &String,
) -> Outcome {
    let entry = addressed(request, id)?;
    api.configure(
        move |config| match list(config).iter_mut().find(|old| id(old) == id(&entry)) {
            Some(old) => *old = entry,
            None => list(config).push(entry),
        },
    )
}
