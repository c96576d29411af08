//! The API's routes. `resources/openapi.yaml` describes them.

mod configure;
mod observe;
mod operate;
mod outputs;

use std::sync::{Arc, Mutex, Once};

use spec::VmConfig;
use vmm::{Control, Handle};

use crate::agent::{Agent, routes as agent};
use crate::args::Args;
use crate::http::{Outcome, Refusal, Request, Response, Service};
use crate::metrics::JsonLines;

type Handler = fn(&Arc<Api>, &mut Request<'_>) -> Outcome;

/// A step in braces matches any one step.
const ROUTES: &[(&str, &str, Handler)] = &[
    ("GET", "/", observe::instance),
    ("PUT", "/actions", operate::act),
    ("GET", "/agent", |api, request| {
        agent::serve(&api.agent, request, agent::status)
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
    ("PUT", "/agent/filesystems", |api, request| {
        agent::serve(&api.agent, request, agent::freeze)
    }),
    ("PUT", "/agent/forward", |api, request| {
        agent::serve(&api.agent, request, agent::forward)
    }),
    ("GET", "/agent/info", |api, request| {
        agent::serve(&api.agent, request, agent::all_information)
    }),
    ("GET", "/agent/info/{topic}", |api, request| {
        agent::serve(&api.agent, request, agent::information)
    }),
    ("PUT", "/agent/network", |api, request| {
        agent::serve(&api.agent, request, agent::set_network)
    }),
    ("PUT", "/agent/time", |api, request| {
        agent::serve(&api.agent, request, agent::set_time)
    }),
    ("GET", "/balloon", observe::balloon),
    ("PUT", "/balloon", |api, request| {
        api.set(request, |config| &mut config.balloon)
    }),
    ("PATCH", "/balloon", operate::resize_balloon),
    ("PATCH", "/balloon/hinting/start", no_hinting),
    ("GET", "/balloon/hinting/status", no_hinting),
    ("PATCH", "/balloon/hinting/stop", no_hinting),
    ("GET", "/balloon/statistics", |api, _| {
        api.query(Control::balloon_statistics)
    }),
    (
        "PATCH",
        "/balloon/statistics",
        operate::set_balloon_interval,
    ),
    ("PUT", "/boot-source", |api, request| {
        api.set(request, |config| &mut config.boot_source)
    }),
    ("PUT", "/console", |api, request| {
        api.set(request, |config| &mut config.console)
    }),
    ("PUT", "/cpu-config", configure::cpu_config),
    ("PUT", "/descriptors", configure::descriptors),
    ("PUT", "/drives/{drive_id}", configure::drive),
    ("PATCH", "/drives/{drive_id}", operate::update_drive),
    ("PUT", "/entropy", |api, request| {
        api.set(request, |config| &mut config.entropy)
    }),
    ("GET", "/events", observe::events),
    ("GET", "/health", observe::health),
    ("GET", "/hotplug/memory", |api, _| {
        api.query(Control::memory_hotplug_status)
    }),
    ("PUT", "/hotplug/memory", |api, request| {
        api.set(request, |config| &mut config.memory_hotplug)
    }),
    ("PATCH", "/hotplug/memory", operate::resize_memory),
    ("PUT", "/logger", outputs::logger),
    ("GET", "/machine-config", |api, _| {
        Ok(Response::json(&api.vm.config().machine))
    }),
    ("PUT", "/machine-config", configure::machine),
    ("PATCH", "/machine-config", configure::update_machine),
    ("GET", "/metrics", observe::metrics),
    ("PUT", "/metrics", outputs::metrics),
    ("GET", "/mmds", observe::metadata),
    ("PUT", "/mmds", |api, request| {
        operate::edit_metadata(api, request, vmm::MmdsStore::put)
    }),
    ("PATCH", "/mmds", |api, request| {
        operate::edit_metadata(api, request, vmm::MmdsStore::patch)
    }),
    ("PUT", "/mmds/config", |api, request| {
        api.set(request, |config| &mut config.mmds_config)
    }),
    (
        "PUT",
        "/network-interfaces/{iface_id}",
        configure::interface,
    ),
    (
        "PATCH",
        "/network-interfaces/{iface_id}",
        operate::update_interface,
    ),
    ("PUT", "/pmem/{id}", configure::pmem),
    ("PATCH", "/pmem/{id}", operate::update_pmem),
    ("PUT", "/serial", |api, request| {
        api.set(request, |config| &mut config.serial)
    }),
    ("PUT", "/snapshot/create", operate::create_snapshot),
    ("PUT", "/snapshot/load", operate::load_snapshot),
    ("GET", "/version", observe::version),
    ("PATCH", "/vm", operate::set_state),
    ("GET", "/vm/config", |api, _| {
        Ok(Response::json(&*api.vm.config()))
    }),
    ("PUT", "/vm/config", configure::whole),
    ("PUT", "/vsock", |api, request| {
        api.set(request, |config| &mut config.vsock)
    }),
];

fn no_hinting(_: &Arc<Api>, _: &mut Request<'_>) -> Outcome {
    Err(Refusal::new(
        400,
        "free page hinting is not supported; use free_page_reporting",
    ))
}

pub struct Api {
    pub vm: Handle,
    pub agent: Arc<Agent>,
    id: String,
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

    fn command(
        &self,
        job: impl FnOnce(&mut Control) -> vmm::Result<()> + Send + 'static,
    ) -> Outcome {
        Ok(self.vm.call(job).map(|()| Response::DONE)?)
    }

    fn query<T: serde::Serialize + Send + 'static>(
        &self,
        job: fn(&Control) -> vmm::Result<T>,
    ) -> Outcome {
        Ok(Response::json(&self.vm.call(move |control| job(control))?))
    }

    fn configure(&self, change: impl FnOnce(&mut VmConfig) + Send + 'static) -> Outcome {
        self.command(|control| {
            control.configure(|config| {
                change(config);
                Ok(())
            })
        })
    }

    /// Makes the body one piece of the configuration.
    fn set<T>(
        &self,
        request: &mut Request<'_>,
        piece: fn(&mut VmConfig) -> &mut Option<T>,
    ) -> Outcome
    where
        T: serde::de::DeserializeOwned + Send + 'static,
    {
        let value = request.json()?;
        self.configure(move |config| *piece(config) = Some(value))
    }
}

fn steps(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|step| !step.is_empty())
}

/// Reads a body whose id must be the last step of the path.
fn addressed<T: serde::de::DeserializeOwned>(
    request: &mut Request<'_>,
    id: fn(&T) -> &String,
) -> Result<T, Refusal> {
    let body = request.json()?;
    let (in_path, in_body) = (steps(&request.path).last().unwrap_or_default(), id(&body));
    if in_path != in_body {
        return Err(Refusal::new(
            400,
            format_args!("the id is {in_path:?} in the path, but {in_body:?} in the body"),
        ));
    }
    Ok(body)
}

impl Service for Api {
    fn respond(self: &Arc<Self>, request: &mut Request<'_>) -> Outcome {
        let Request { method, path, .. } = &*request;
        log::debug!("{method} {path}");
        let hint = if method == "DELETE" {
            " (unplugging devices is not supported)"
        } else {
            ""
        };
        let fits = |pattern: &str| {
            steps(pattern).count() == steps(path).count()
                && steps(pattern)
                    .zip(steps(path))
                    .all(|(wanted, step)| wanted.starts_with('{') || wanted == step)
        };
        match ROUTES
            .iter()
            .find(|(verb, pattern, _)| verb == method && fits(pattern))
        {
            Some((_, _, handler)) => handler(self, request),
            None => Err(Refusal::new(
                400,
                format_args!("Invalid request method and/or path: {method} {path}{hint}"),
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ROUTES;

    /// The end-to-end tests check the other way round.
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
