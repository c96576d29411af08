//! `subresources.kubevirt.io`: discovery, authorisation, and the way to each call's handler.

use anyhow::Result;
use serde_json::json;
use subresources::{Action, Call, Caller, GROUP, Options, Route, RouteError, subresource_names};

use super::Server;
use super::response::{self, Request, Response, refusal};
use crate::cluster::{Access, ApiError};
use crate::kinds::{INSTANCE, Kind};
use crate::object::{Key, Object};
use crate::pod;

/// How often a call is tried while others keep writing its object.
const ATTEMPTS: usize = 5;

impl Server {
    pub(super) async fn serve_api(
        &'static self,
        request: Request,
        caller: &Caller,
    ) -> Result<Response> {
        let route =
            Route::parse(request.method(), request.uri().path()).map_err(|error| match error {
                RouteError::NotFound => refusal(404, "Husk has no such subresource"),
                RouteError::MethodNotAllowed => {
                    refusal(405, "the subresource does not take this method")
                }
                RouteError::BadPort => {
                    refusal(400, "give a port from 1 to 65535, and then tcp or udp")
                }
            })?;
        let version = json!({"groupVersion": format!("{GROUP}/v1"), "version": "v1"});
        let body = match route {
            Route::Call(call) => return self.serve_call(request, caller, &call).await,
            Route::Group => json!({
                "apiVersion": "v1", "kind": "APIGroup",
                "name": GROUP, "versions": [version], "preferredVersion": version,
            }),
            Route::Resources => {
                let resource = |name| json!({"name": name, "singularName": "", "namespaced": true, "kind": "", "verbs": []});
                json!({
                    "apiVersion": "v1", "kind": "APIResourceList", "groupVersion": version["groupVersion"],
                    "resources": Vec::from_iter(subresource_names().map(resource)),
                })
            }
            Route::Version => json!({
                "gitVersion": concat!("v", env!("CARGO_PKG_VERSION"), "+husk"),
                "platform": "linux/amd64",
            }),
        };
        Ok(response::json(200, &body))
    }

    async fn serve_call(
        &'static self,
        request: Request,
        caller: &Caller,
        call: &Call,
    ) -> Result<Response> {
        let Call {
            namespace,
            name,
            resource,
            subresource,
            verb,
            action,
        } = call;
        let access = Access {
            verb,
            group: GROUP,
            resource: resource.plural(),
            subresource,
            namespace,
            name,
        };
        self.require(caller, access).await?;
        let key = Key::new(namespace, name);
        if matches!(
            action,
            Action::Console | Action::Vnc | Action::PortForward(..)
        ) {
            return self.open_stream(request, &key, *action).await;
        }
        let options = Options::parse(&response::read_body(request).await?);
        let options =
            options.map_err(|error| refusal(400, format!("the body cannot be read: {error}")))?;
        let attempt = || async {
            match action {
                Action::Start => self.start_vm(&key, &options).await,
                Action::Stop => self.stop_vm(&key, &options).await,
                Action::Restart => self.restart_vm(&key, &options).await,
                Action::Migrate => self.migrate_vm(&key, &options).await,
                Action::AddVolume | Action::RemoveVolume => {
                    self.change_volumes(&key, *action, &options, caller).await
                }
                _ => self.call_guest(&key, *action, &options).await,
            }
        };
        for _ in 1..ATTEMPTS {
            match attempt().await {
                Err(error) if is_write_conflict(&error) => {}
                answer => return answer,
            }
        }
        attempt().await
    }

    pub(super) async fn require(&self, caller: &Caller, access: Access<'_>) -> Result<()> {
        match self.cluster.may(caller, access).await? {
            true => Ok(()),
            false => Err(refusal(
                403,
                format!("{} may not {access}", caller.username),
            )),
        }
    }

    pub(super) async fn find(&self, kind: &Kind, key: &Key) -> Result<Object> {
        let found = self.cluster.get(kind, key).await?;
        found.ok_or_else(|| {
            refusal(
                404,
                format!("{}.{} {:?} not found", kind.plural, kind.group(), key.name),
            )
        })
    }

    /// An instance and the pod that has its guest. `code` is for the refusal if it is not running.
    pub(super) async fn find_running(&self, key: &Key, code: u16) -> Result<(Object, Object)> {
        let instance = self.find(INSTANCE, key).await?;
        let pod = pod::fetch(self.cluster, &instance, &pod::current_name(&instance)).await?;
        match pod.filter(|pod| instance.phase() == "Running" && pod::is_running(pod)) {
            Some(pod) => Ok((instance, pod)),
            None => Err(refusal(code, "VMI is not running")),
        }
    }
}

/// Our own refusals with this code say that the VM is in the wrong state, and are final.
fn is_write_conflict(error: &anyhow::Error) -> bool {
    ApiError::has_code(error, 409) && error.to_string().contains("the object has been modified")
}
