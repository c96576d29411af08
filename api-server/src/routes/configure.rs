//! Routes that describe the VM before it starts.

use std::sync::Arc;

use spec::{CpuConfigSource, Descriptors};
use vmm::Error;

use super::{Api, jobs};
use crate::http::{Request, Response, RouteResult};

/// `PUT /vm/config`: replaces the whole configuration.
pub fn vm_config(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let (config, server) = (request.json()?, api.clone());
    let result = api.command(move |control| server.replace_config(control, config));
    api.flush_metrics_regularly();
    result
}

/// `PUT /descriptors`: keeps the attached descriptors under a name.
pub fn descriptors(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let (Descriptors { name }, descriptors) = (request.json()?, request.descriptors());
    let hold_id = jobs::hold_id(request)?;
    api.vm
        .query(move |control| control.lend(name, descriptors, hold_id))?;
    Ok(Response::NO_CONTENT)
}

/// `DELETE /descriptors`
pub fn close_descriptors(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let Descriptors { name } = request.json()?;
    api.vm
        .query(move |control| match control.host().close_lent(&name) {
            true => Ok(Response::NO_CONTENT),
            false => Err(Error::with_kind(
                spec::ErrorKind::NotFound,
                format_args!("nothing is lent as {name:?}"),
            )),
        })
        .map_err(Into::into)
}

pub fn machine(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let machine = request.json()?;
    api.configure(|config| config.machine = machine)
}

pub fn cpu_config(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let template = request.json()?;
    api.configure(|config| config.cpu_config = Some(CpuConfigSource::Inline(template)))
}
