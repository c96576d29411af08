//! Routes that report. None of them waits behind slow work.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use serde_json::json;
use spec::{EventKind, InstanceInfo};
use vmm::lock;

use super::Api;
use crate::http::{Outcome, Refusal, Request, Response};
use crate::{API_LEVEL, VERSION};

/// How long a thread has to answer a health check.
const PATIENCE: Duration = Duration::from_secs(3);

pub fn instance(api: &Arc<Api>, _: &mut Request<'_>) -> Outcome {
    let (name, version) = if api.as_firecracker {
        ("Firecracker", API_LEVEL)
    } else {
        ("Husk", VERSION)
    };
    let (id, state) = (api.id.clone(), api.vm.state());
    Ok(Response::json(&InstanceInfo {
        app_name: name.into(),
        id,
        state,
        vmm_version: version.into(),
    }))
}

pub fn version(_: &Arc<Api>, _: &mut Request<'_>) -> Outcome {
    Ok(Response::json(
        &json!({"firecracker_version": API_LEVEL, "husk_version": VERSION}),
    ))
}

pub fn balloon(api: &Arc<Api>, _: &mut Request<'_>) -> Outcome {
    let balloon = api
        .vm
        .config()
        .balloon
        .ok_or_else(|| Refusal::new(400, "the VM has no balloon"))?;
    Ok(Response::json(&balloon))
}

pub fn metadata(api: &Arc<Api>, _: &mut Request<'_>) -> Outcome {
    Ok(Response::json(
        lock(api.vm.mmds()).get().unwrap_or(&json!({})),
    ))
}

pub fn health(api: &Arc<Api>, _: &mut Request<'_>) -> Outcome {
    let health = api.vm.health(PATIENCE);
    Ok(Response::json(&health).with_status(if health.healthy { 200 } else { 503 }))
}

pub fn metrics(api: &Arc<Api>, _: &mut Request<'_>) -> Outcome {
    let text = crate::metrics::prometheus(
        &api.id,
        api.vm.state(),
        &api.vm.config().machine,
        &api.vm.metrics(),
    );
    Ok(Response::new(
        "text/plain; version=0.0.4",
        text.into_bytes(),
    ))
}

/// One chunk for each event, until the VM ends or the client goes.
pub fn events(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    let mut events = api.vm.subscribe()?;
    let (mut stream, _) = request.take_over()?;
    let head = "HTTP/1.1 200 OK\r\nContent-Type: application/x-ndjson\r\nConnection: close\r\nTransfer-Encoding: chunked";
    stream.write_all(format!("{head}\r\n\r\n").as_bytes())?;
    loop {
        for event in events.take() {
            let line = serde_json::to_string(&event)? + "\n";
            stream.write_all(format!("{:x}\r\n{line}\r\n", line.len()).as_bytes())?;
            if matches!(event.kind, EventKind::Exited { .. }) {
                return Ok(stream.write_all(b"0\r\n\r\n").map(|()| Response::DONE)?);
            }
        }
        // With no flags, only a hang-up is reported.
        let mut watched = [
            PollFd::new(&events, PollFlags::IN),
            PollFd::new(&stream, PollFlags::empty()),
        ];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
        if !watched[1].revents().is_empty() {
            return Ok(Response::DONE);
        }
    }
}
