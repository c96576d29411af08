//! The calls that are one `husk` command in the VM's pod.

use std::time::SystemTime;

use anyhow::Result;
use http::Method;
use serde_json::json;
use subresources::{Action, Options};

use super::Server;
use super::response::{self, Response, accepted, refusal};
use crate::cluster::path;
use crate::exec;
use crate::kinds::INSTANCE;
use crate::object::{Fields, Key};
use crate::report::Report;
use crate::rules::{CHANGED_AT, dies_if_paused};

pub const UNPAUSABLE: &str = "its liveness probe would have a paused VM killed";

impl Server {
    pub(super) async fn call_guest(
        &self,
        key: &Key,
        action: Action,
        options: &Options,
    ) -> Result<Response> {
        let (instance, pod) = self.find_running(key, 409).await?;
        let thaw_after = options.unfreeze_timeout.filter(|time| !time.is_zero());
        let thaw_after = thaw_after.map(|time| format!("--thaw-after={}ms", time.as_millis()));
        let command = match action {
            Action::Pause if dies_if_paused(&instance["spec"]) => {
                return Err(refusal(403, UNPAUSABLE));
            }
            Action::Pause => vec!["pause"],
            Action::Unpause => vec!["resume"],
            Action::SoftReboot => vec!["reboot"],
            Action::Reset => vec!["reboot", "--force"],
            Action::Freeze => ["freeze"]
                .into_iter()
                .chain(thaw_after.as_deref())
                .collect(),
            Action::Unfreeze => vec!["thaw"],
            _ => return self.describe_guest(&pod.key(), action).await,
        };
        if options.is_dry_run() {
            return Ok(accepted());
        }
        let output = exec::husk(self.cluster, &pod.key(), &command).await;
        let output = output.map_err(|error| refusal(409, format!("{error:#}")))?;
        // The instance's status may lag, so it is the VM that is believed.
        match (action, output.stderr.trim_end().ends_with(" already")) {
            (Action::Pause, true) => return Err(refusal(409, "VMI is already paused")),
            (Action::Unpause, true) => return Err(refusal(409, "VMI is not paused")),
            _ => {}
        }
        let mut patch = json!({});
        patch.set(
            CHANGED_AT,
            humantime::format_rfc3339_nanos(SystemTime::now()).to_string(),
        );
        self.cluster
            .call(
                Method::PATCH,
                &path(INSTANCE, key),
                "application/merge-patch+json",
                &patch,
            )
            .await?;
        Ok(accepted())
    }

    async fn describe_guest(&self, pod: &Key, action: Action) -> Result<Response> {
        let report = Report::fetch(self.cluster, pod).await?;
        if !report.has_agent() {
            return Err(refusal(409, "VMI does not have guest agent connected"));
        }
        let body = match action {
            Action::UserList => json!({"metadata": {}, "items": report.users()}),
            Action::FilesystemList => json!({"metadata": {}, "items": report.filesystems()}),
            _ => report.guest_info(),
        };
        Ok(response::json(200, &body))
    }
}
