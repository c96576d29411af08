//! The webhook that turns the eviction of a VM's pod into what its `evictionStrategy` asks for.
//!
//! A drain tries again for as long as it gets 429, by when the guest has left the pod.

use anyhow::Result;
use serde_json::Value;

use super::Server;
use super::response::refusal;
use crate::cluster::unless_code;
use crate::kinds::{INSTANCE, POD};
use crate::object::{Fields, Key};
use crate::pod::{self, MIGRATION_STATE};
use crate::rules::{EVACUATION_NODE, migration_obstacle};

impl Server {
    pub(super) async fn evict(&self, request: &Value) -> Result<()> {
        let key = Key::new(request.text("/namespace"), request.text("/name"));
        let Some(pod) = self.cluster.get(POD, &key).await? else {
            return Ok(());
        };
        let owner = key.sibling(pod::instance_name(&pod));
        let instance = self.cluster.get(INSTANCE, &owner).await?;
        let Some(instance) = instance.filter(|it| pod::belongs_to(&pod, it) && !it.is_deleting())
        else {
            return Ok(());
        };
        let try_later = |why: String| Err(refusal(429, why));
        if pod::is_migrating(&instance) && instance.at(MIGRATION_STATE)["targetPod"] == pod.name() {
            return try_later(format!("VMI \"{owner}\" is migrating to this pod"));
        }
        if pod.name() != pod::current_name(&instance) || instance.phase() != "Running" {
            return Ok(());
        }
        match (
            instance.text("/spec/evictionStrategy"),
            migration_obstacle(Some(&instance)),
        ) {
            ("LiveMigrate", Some(why)) => {
                return try_later(format!(
                    "VMI \"{owner}\" has the evictionStrategy LiveMigrate, and {why}"
                ));
            }
            ("External", _) | ("LiveMigrate" | "LiveMigrateIfPossible", None) => {}
            _ if pod::is_migrating(&instance) => {
                return try_later(format!("VMI \"{owner}\" is migrating"));
            }
            _ => return Ok(()),
        }
        // `kubectl drain --dry-run=server` says so in the eviction's own options.
        if request["dryRun"] != true && request.list("/object/deleteOptions/dryRun").is_empty() {
            let mut marked = instance.clone();
            marked.set(EVACUATION_NODE, pod.text("/spec/nodeName"));
            unless_code(409, self.cluster.update(INSTANCE, &instance, &marked).await)?;
        }
        try_later(format!("Eviction triggered evacuation of VMI \"{owner}\""))
    }
}
