//! Routes for long jobs, and for the hold that one client can have on the VM.

use std::io::{self, Write};
use std::sync::Arc;

use protocol::chunked;
use spec::HOLD_HEADER;

use super::{Api, STREAM_HEAD, path_segments};
use crate::http::{HttpError, Request, Response, RouteResult};

/// The hold that the request claims to own, if any.
pub fn hold_id(request: &Request<'_>) -> Result<Option<u64>, HttpError> {
    let id = request.header(HOLD_HEADER).map(str::parse).transpose();
    id.map_err(|_| HttpError::new(400, format_args!("{HOLD_HEADER} is not a number")))
}

/// Holds the VM until the client closes the connection, as it does however it ends.
///
/// The answer's last chunk comes after the release, so a client that only closes its sending side
/// can wait for that.
pub fn hold(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let guard = api.vm.hold(request.json()?)?;
    let line = serde_json::to_string(guard.status())? + "\n";
    let (mut stream, _) = request.hijack()?;
    stream.write_all(STREAM_HEAD.as_bytes())?;
    chunked::write(&stream, line.as_bytes())?;
    io::copy(&mut stream, &mut io::sink())?;
    drop(guard);
    chunked::write(&stream, &[])?;
    Ok(Response::NO_CONTENT)
}

/// `DELETE /jobs/{job_id}`
pub fn cancel(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let id = path_segments(&request.path).last().unwrap_or_default();
    let id = id
        .parse()
        .map_err(|_| HttpError::new(400, format_args!("{id:?} is not the number of a job")))?;
    api.vm.query(move |control| control.cancel_job(id))?;
    Ok(Response::NO_CONTENT)
}

/// `PUT /snapshot/create`: starts the job, and answers when it has ended.
pub fn create_snapshot(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let (body, hold_id) = (request.json()?, hold_id(request)?);
    api.vm
        .call_as(hold_id, move |control| control.create_snapshot(&body))?
        .wait()?;
    Ok(Response::NO_CONTENT)
}

/// `PUT /snapshot/live`: the same, for a VM that need not be paused.
pub fn create_live_snapshot(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let (body, hold_id) = (request.json()?, hold_id(request)?);
    api.vm
        .call_as(hold_id, move |control| control.create_live_snapshot(&body))?
        .wait()?;
    Ok(Response::NO_CONTENT)
}
