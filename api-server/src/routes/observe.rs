//! Routes that report on the VM. They answer at once, even while the control thread is busy.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use serde_json::json;
use spec::{EventKind, InstanceInfo};
use vmm::lock;

use super::{Api, STREAM_HEAD};
use crate::http::{HttpError, Request, Response, RouteResult};
use crate::{API_LEVEL, VERSION};

/// How long a thread has to answer a health check.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(3);

/// `GET /`
pub fn instance(api: &Arc<Api>, _: &mut Request<'_>) -> RouteResult {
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

pub fn version(_: &Arc<Api>, _: &mut Request<'_>) -> RouteResult {
    Ok(Response::json(
        &json!({"firecracker_version": API_LEVEL, "husk_version": VERSION}),
    ))
}

pub fn balloon(api: &Arc<Api>, _: &mut Request<'_>) -> RouteResult {
    let balloon = api
        .vm
        .config()
        .balloon
        .ok_or_else(|| HttpError::new(400, "the VM has no balloon"))?;
    Ok(Response::json(&balloon))
}

/// `GET /display/screenshot`
pub fn screenshot(api: &Arc<Api>, _: &mut Request<'_>) -> RouteResult {
    let (frame, mut image) = (api.vm.query(|control| control.screenshot())?, Vec::new());
    let mut encoder = png::Encoder::new(&mut image, frame.width.into(), frame.height.into());
    encoder.set_color(png::ColorType::Rgb);
    encoder.write_header()?.write_image_data(&frame.to_rgb())?;
    Ok(Response::new("image/png", image))
}

/// `GET /mmds`
pub fn metadata(api: &Arc<Api>, _: &mut Request<'_>) -> RouteResult {
    Ok(Response::json(
        lock(api.vm.mmds()).get().unwrap_or(&json!({})),
    ))
}

/// `GET /health`: 200, or 503 with the threads that are in trouble.
pub fn health(api: &Arc<Api>, _: &mut Request<'_>) -> RouteResult {
    let health = api.vm.health(HEALTH_TIMEOUT);
    Ok(Response::json(&health).with_status(if health.healthy { 200 } else { 503 }))
}

/// `GET /metrics`, in Prometheus's text format.
pub fn metrics(api: &Arc<Api>, _: &mut Request<'_>) -> RouteResult {
    Ok(Response::new(
        "text/plain; version=0.0.4",
        api.prometheus_metrics().into_bytes(),
    ))
}

/// `GET /events`: one chunk for each event, until the VM ends or the client hangs up.
pub fn events(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let mut events = api.vm.subscribe()?;
    let (mut stream, _) = request.hijack()?;
    stream.write_all(STREAM_HEAD.as_bytes())?;
    loop {
        for event in events.take() {
            let line = serde_json::to_string(&event)? + "\n";
            stream.write_all(format!("{:x}\r\n{line}\r\n", line.len()).as_bytes())?;
            if matches!(event.kind, EventKind::Exited { .. }) {
                return Ok(stream
                    .write_all(b"0\r\n\r\n")
                    .map(|()| Response::NO_CONTENT)?);
            }
        }
        // The stream is polled for no event, since `poll` reports a hang-up regardless.
        let mut watched = [
            PollFd::new(&events, PollFlags::IN),
            PollFd::new(&stream, PollFlags::empty()),
        ];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
        if !watched[1].revents().is_empty() {
            return Ok(Response::NO_CONTENT);
        }
    }
}
