//! The API's routes. `resources/openapi.yaml` describes them.

mod configure;
mod hotplug;
mod jobs;
mod migration;
mod observe;
mod operate;
mod outputs;

use std::sync::{Arc, Mutex, Once};

use spec::{Drive, ErrorKind, Filesystem, NetworkInterface, Pmem, VmConfig};
use vmm::{Control, Handle};

use crate::agent::{Agent, routes as agent};
use crate::args::Args;
use crate::http::{HttpError, Request, Response, RouteResult, Service};
use crate::metrics::JsonLines;

/// Answers one route.
type Handler = fn(&Arc<Api>, &mut Request<'_>) -> RouteResult;

/// The head of an answer that is a stream of JSON lines, one in each chunk.
const STREAM_HEAD: &str = "HTTP/1.1 200 OK\r\nContent-Type: application/x-ndjson\r\n\
    Connection: close\r\nTransfer-Encoding: chunked\r\n\r\n";

/// The method, path and handler of each route. A path segment in braces matches any one segment.
const ROUTES: &[(&str, &str, Handler)] = &[
    ("GET", "/", observe::instance),
    ("PUT", "/actions", operate::action),
    ("GET", "/agent", |api, request| {
        agent::serve(&api.agent, request, agent::status)
    }),
    ("GET", "/agent/archive", |api, request| {
        agent::serve(&api.agent, request, agent::read_archive)
    }),
    ("PUT", "/agent/archive", |api, request| {
        agent::serve(&api.agent, request, agent::write_archive)
    }),
    ("PUT", "/agent/credentials", |api, request| {
        agent::serve(&api.agent, request, agent::set_credentials)
    }),
    ("PUT", "/agent/exec", |api, request| {
        agent::serve(&api.agent, request, agent::exec)
    }),
    ("PUT", "/agent/exec-stream", |api, request| {
        agent::serve(&api.agent, request, agent::exec_stream)
    }),
    ("GET", "/agent/files", |api, request| {
        agent::serve(&api.agent, request, agent::read_file)
    }),
    ("PUT", "/agent/files", |api, request| {
        agent::serve(&api.agent, request, agent::write_file)
    }),
    ("GET", "/agent/filesystems", |api, request| {
        agent::serve(&api.agent, request, agent::freeze_status)
    }),
    ("PUT", "/agent/filesystems", migration::freeze),
    ("PUT", "/agent/forward", |api, request| {
        agent::serve(&api.agent, request, agent::forward)
    }),
    ("GET", "/agent/info", |api, request| {
        agent::serve(&api.agent, request, agent::all_information)
    }),
    ("GET", "/agent/info/{topic}", |api, request| {
        agent::serve(&api.agent, request, agent::information)
    }),
    ("PUT", "/agent/mounts", |api, request| {
        agent::serve(&api.agent, request, agent::mount_share)
    }),
    ("PUT", "/agent/network", |api, request| {
        agent::serve(&api.agent, request, agent::set_network)
    }),
    ("PUT", "/agent/time", |api, request| {
        agent::serve(&api.agent, request, agent::set_time)
    }),
    ("GET", "/balloon", observe::balloon),
    ("PUT", "/balloon", |api, request| {
        api.set_section(request, |config| &mut config.balloon)
    }),
    ("PATCH", "/balloon", operate::resize_balloon),
    ("PATCH", "/balloon/hinting/start", refuse_hinting),
    ("GET", "/balloon/hinting/status", refuse_hinting),
    ("PATCH", "/balloon/hinting/stop", refuse_hinting),
    ("GET", "/balloon/statistics", |api, _| {
        api.query(Control::balloon_statistics)
    }),
    (
        "PATCH",
        "/balloon/statistics",
        operate::set_balloon_interval,
    ),
    ("PUT", "/boot-source", |api, request| {
        api.set_section(request, |config| &mut config.boot_source)
    }),
    ("PUT", "/console", |api, request| {
        api.set_section(request, |config| &mut config.console)
    }),
    ("PUT", "/cpu-config", configure::cpu_config),
    ("PUT", "/descriptors", configure::descriptors),
    ("DELETE", "/descriptors", configure::close_descriptors),
    ("PUT", "/display", |api, request| {
        api.set_section(request, |config| &mut config.display)
    }),
    ("GET", "/display/screenshot", observe::screenshot),
    ("PUT", "/drives/{drive_id}", hotplug::put::<Drive>),
    ("DELETE", "/drives/{drive_id}", hotplug::delete::<Drive>),
    ("PATCH", "/drives/{drive_id}", operate::update_drive),
    ("PUT", "/drives/{drive_id}/medium", operate::change_medium),
    ("PUT", "/entropy", |api, request| {
        api.set_section(request, |config| &mut config.entropy)
    }),
    ("GET", "/events", observe::events),
    ("PUT", "/filesystems/{fs_id}", hotplug::put::<Filesystem>),
    (
        "DELETE",
        "/filesystems/{fs_id}",
        hotplug::delete::<Filesystem>,
    ),
    ("GET", "/health", observe::health),
    ("GET", "/hotplug/memory", |api, _| {
        api.query(Control::memory_hotplug_status)
    }),
    ("PUT", "/hotplug/memory", |api, request| {
        api.set_section(request, |config| &mut config.memory_hotplug)
    }),
    ("PATCH", "/hotplug/memory", operate::resize_memory),
    ("GET", "/jobs", |api, _| {
        api.query(|control| Ok(control.jobs()))
    }),
    ("DELETE", "/jobs/{job_id}", jobs::cancel),
    ("PUT", "/logger", outputs::logger),
    ("GET", "/machine-config", |api, _| {
        Ok(Response::json(&api.vm.config().machine))
    }),
    ("PUT", "/machine-config", configure::machine),
    ("PATCH", "/machine-config", hotplug::update_machine),
    ("GET", "/metrics", observe::metrics),
    ("PUT", "/metrics", outputs::metrics),
    ("GET", "/migration", migration::status),
    ("DELETE", "/migration", migration::cancel),
    ("PUT", "/migration/receive", migration::receive),
    ("PUT", "/migration/rollback", migration::roll_back),
    ("PUT", "/migration/send", migration::send),
    ("GET", "/mmds", observe::metadata),
    ("PUT", "/mmds", |api, request| {
        operate::edit_metadata(api, request, vmm::MmdsStore::put)
    }),
    ("PATCH", "/mmds", |api, request| {
        operate::edit_metadata(api, request, vmm::MmdsStore::patch)
    }),
    ("PUT", "/mmds/config", |api, request| {
        api.set_section(request, |config| &mut config.mmds_config)
    }),
    (
        "PUT",
        "/network-interfaces/{iface_id}",
        hotplug::put::<NetworkInterface>,
    ),
    (
        "DELETE",
        "/network-interfaces/{iface_id}",
        hotplug::delete::<NetworkInterface>,
    ),
    (
        "PATCH",
        "/network-interfaces/{iface_id}",
        operate::update_interface,
    ),
    ("PUT", "/pmem/{id}", hotplug::put::<Pmem>),
    ("DELETE", "/pmem/{id}", hotplug::delete::<Pmem>),
    ("PATCH", "/pmem/{id}", operate::update_pmem),
    ("PUT", "/serial", |api, request| {
        api.set_section(request, |config| &mut config.serial)
    }),
    ("GET", "/snapshot/blockers", |api, _| {
        api.query(Control::snapshot_blockers)
    }),
    ("PUT", "/snapshot/create", jobs::create_snapshot),
    ("PUT", "/snapshot/live", jobs::create_live_snapshot),
    ("PUT", "/snapshot/load", operate::load_snapshot),
    ("GET", "/version", observe::version),
    ("PATCH", "/vm", operate::set_state),
    ("GET", "/vm/config", |api, _| {
        Ok(Response::json(&*api.vm.config()))
    }),
    ("PUT", "/vm/config", configure::vm_config),
    ("GET", "/vm/hold", |api, _| api.query(Control::hold_status)),
    ("PUT", "/vm/hold", jobs::hold),
    ("PUT", "/vsock", |api, request| {
        api.set_section(request, |config| &mut config.vsock)
    }),
    ("PUT", "/watchdog", |api, request| {
        api.set_section(request, |config| &mut config.watchdog)
    }),
];

fn refuse_hinting(_: &Arc<Api>, _: &mut Request<'_>) -> RouteResult {
    Err(HttpError::new(
        400,
        "free page hinting is not supported; use free_page_reporting",
    )
    .with_kind(ErrorKind::Unsupported))
}

/// What the handlers share: the way to the VM, the client of its agent, and the process's own
/// settings.
pub struct Api {
    pub vm: Handle,
    pub agent: Arc<Agent>,
    id: String,
    /// Whether `GET /` reports the name and version of Firecracker, for clients that check them.
    as_firecracker: bool,
    /// How long the process took to start, for the JSON metrics.
    start_up: serde_json::Value,
    metrics: Mutex<Option<JsonLines>>,
    metrics_thread: Once,
}

impl Api {
    pub fn new(vm: Handle, args: &Args) -> Self {
        Self {
            agent: Arc::new(Agent::new(vm.clone())),
            vm,
            id: args.id.clone(),
            as_firecracker: args.as_firecracker,
            start_up: outputs::start_up_times(args),
            metrics: Mutex::default(),
            metrics_thread: Once::new(),
        }
    }

    /// The VM's metrics, in Prometheus's text format.
    pub fn prometheus_metrics(&self) -> String {
        crate::metrics::prometheus(&self.id, &self.vm)
    }

    /// Runs a command that changes the VM, and answers 204. It waits for any job, and a hold
    /// refuses it.
    fn command(
        &self,
        command: impl FnOnce(&mut Control) -> vmm::Result<()> + Send + 'static,
    ) -> RouteResult {
        Ok(self.vm.call(command).map(|()| Response::NO_CONTENT)?)
    }

    /// Reads something on the control thread, and answers with it as JSON.
    fn query<T: serde::Serialize + Send + 'static>(
        &self,
        command: fn(&Control) -> vmm::Result<T>,
    ) -> RouteResult {
        Ok(Response::json(
            &self.vm.query(move |control| command(control))?,
        ))
    }

    /// Changes the configuration of a VM that has not started.
    fn configure(&self, change: impl FnOnce(&mut VmConfig) + Send + 'static) -> RouteResult {
        self.command(|control| {
            control.configure(|config| {
                change(config);
                Ok(())
            })
        })
    }

    /// Makes the body one section of the configuration, such as its balloon.
    fn set_section<T>(
        &self,
        request: &mut Request<'_>,
        section: fn(&mut VmConfig) -> &mut Option<T>,
    ) -> RouteResult
    where
        T: serde::de::DeserializeOwned + Send + 'static,
    {
        let value = request.json()?;
        self.configure(move |config| *section(config) = Some(value))
    }
}

fn path_segments(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|segment| !segment.is_empty())
}

/// Reads the body, and checks that the id in it is the one at the end of the path.
fn body_matching_path_id<T: serde::de::DeserializeOwned>(
    request: &mut Request<'_>,
    id: fn(&T) -> &String,
) -> Result<T, HttpError> {
    let body = request.json()?;
    let (in_path, in_body) = (
        path_segments(&request.path).last().unwrap_or_default(),
        id(&body),
    );
    if in_path != in_body {
        return Err(HttpError::new(
            400,
            format_args!("the id is {in_path:?} in the path, but {in_body:?} in the body"),
        ));
    }
    Ok(body)
}

impl Service for Api {
    fn respond(self: &Arc<Self>, request: &mut Request<'_>) -> RouteResult {
        let Request { method, path, .. } = &*request;
        log::debug!("{method} {path}");
        let matches_path = |pattern: &str| {
            path_segments(pattern).count() == path_segments(path).count()
                && path_segments(pattern)
                    .zip(path_segments(path))
                    .all(|(expected, segment)| expected.starts_with('{') || expected == segment)
        };
        match ROUTES
            .iter()
            .find(|(route_method, pattern, _)| route_method == method && matches_path(pattern))
        {
            Some((_, _, handler)) => handler(self, request),
            None => Err(HttpError::new(
                400,
                format_args!("Invalid request method and/or path: {method} {path}"),
            )
            .with_kind(ErrorKind::NotFound)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ROUTES;

    /// The end-to-end tests check the converse: that every documented route exists.
    #[test]
    fn every_route_is_in_the_openapi_document() {
        let document = include_str!("../../../resources/openapi.yaml");
        for (method, path, _) in ROUTES {
            let (_, rest) = document.split_once(&format!("\n  {path}:\n")).expect(path);
            let mut entry = rest.lines().take_while(|line| line.starts_with("    "));
            let operation = format!("    {}:", method.to_lowercase());
            assert!(entry.any(|line| line == operation), "{method} {path}");
        }
    }
}
