//! Routes that move the VM to another VMM. They answer at once; events tell the rest.

use std::sync::Arc;

use spec::ErrorKind;
use vmm::{Control, Error};

use super::Api;
use crate::agent::routes as agent;
use crate::http::{Request, Response, RouteResult};

/// `GET /migration`
pub fn status(api: &Arc<Api>, _: &mut Request<'_>) -> RouteResult {
    let never = || Error::with_kind(ErrorKind::NotFound, "there has been no migration");
    Ok(Response::json(&api.vm.migration().ok_or_else(never)?))
}

/// `PUT /migration/send`
pub fn send(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let body = request.json()?;
    // The deadline that thaws them would stay behind.
    if api.agent.is_frozen() {
        let problem = "the guest's file systems are frozen; thaw them first";
        return Err(Error::with_kind(ErrorKind::Busy, problem).into());
    }
    let status = api.vm.call(|control| control.send_migration(body))?;
    Ok(Response::json(&status))
}

/// `PUT /migration/receive`
pub fn receive(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let body = request.json()?;
    let status = api
        .vm
        .call(move |control| control.receive_migration(&body))?;
    Ok(Response::json(&status))
}

/// `DELETE /migration`
pub fn cancel(api: &Arc<Api>, _: &mut Request<'_>) -> RouteResult {
    api.vm.query(|control| control.cancel_migration())?;
    Ok(Response::NO_CONTENT)
}

/// `PUT /migration/rollback`
pub fn roll_back(api: &Arc<Api>, _: &mut Request<'_>) -> RouteResult {
    api.vm.query(Control::roll_back_migration)?;
    Ok(Response::NO_CONTENT)
}

/// `PUT /agent/filesystems`, which a migration refuses for the reason in [`send`].
pub fn freeze(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    if api.vm.migration().is_some_and(|it| it.phase.is_active()) {
        let problem = "the VM is being migrated; try again when that has ended";
        return Err(Error::with_kind(ErrorKind::Busy, problem).into());
    }
    agent::serve(&api.agent, request, agent::freeze)
}
