//! Moves an instance's guest to a new pod.
//!
//! The instance's `migrationState` is the one record of how far that has got, so a new leader can go
//! on from it. A `VirtualMachineInstanceMigration` asks for a move, and shows that record.

use std::time::Duration;

use anyhow::Result;
use manifest::HUSK_PATH;
use serde_json::{Value, json};

use super::hotplug::{self, HOT_VOLUME_CHANGE};
use super::transfer::{Outcome, PORT};
use super::{Obstacle, Reconciler};
use crate::cluster::unless_code;
use crate::kinds::SECRET;
use crate::object::{Fields, Key, Object, now};
use crate::pod::{self, MIGRATION_STATE};
use crate::resolve::Resolved;
use crate::rules::{EVACUATION_NODE, migration_obstacle, new_migration, new_pod_obstacle};

/// How long a target may take to be scheduled and to start.
const TARGET_TIMEOUT: Duration = Duration::from_secs(600);
const NODE_TERMS: &str =
    "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";
/// A drain asks for all of a node's VMs at once, and they would only slow each other down.
const MAX_PER_NODE: usize = 2;
/// How many finished migrations of a VM are kept.
const HISTORY: usize = 5;
/// The start of the name of a migration whose aim is a pod with more claims, on any node.
const FOR_VOLUMES: &str = "kubevirt-volume-update-";

impl Reconciler {
    pub(super) async fn reconcile_migrations(&'static self, key: &Key) -> Result<()> {
        if let Some(instance) = self.instances.get(key).filter(pod::is_migrating) {
            self.advance(&instance).await?;
        }
        let instance = self.instances.get(key);
        let mut finished = 0;
        for migration in self.migrations.of_vm(key).iter().rev() {
            self.update_migration(migration, instance.as_ref()).await?;
            finished += usize::from(migration.is_final());
            if migration.is_final() && finished > HISTORY {
                self.delete(&self.migrations, migration).await?;
            }
        }
        let Some(instance) = instance.filter(|instance| !pod::is_migrating(instance)) else {
            return Ok(());
        };
        self.transfers.stop(key);
        let is_changing_volumes = instance.is(HOT_VOLUME_CHANGE);
        if is_changing_volumes {
            // The target must know the guest's disks, so they are settled first where they can be.
            let pod = self
                .find_pod(&instance, &pod::current_name(&instance))
                .await?;
            if pod.is_none_or(|pod| hotplug::has_claims(&instance, &pod)) {
                return Ok(());
            }
        }
        let mut migrations = self.migrations.of_vm(key).into_iter();
        let is_evicted = instance.has(EVACUATION_NODE)
            && instance.text("/spec/evictionStrategy") != "External"
            && migration_obstacle(Some(&instance)).is_none();
        let prefix = match migrations.find(|it| !it.is_final() && !it.is_deleting()) {
            Some(migration) if obstacle(&migration, Some(&instance)).is_some() => return Ok(()),
            Some(migration) => return self.begin(&instance, &migration).await,
            None if is_evicted => "kubevirt-evacuation-",
            None if is_changing_volumes && new_pod_obstacle(Some(&instance)).is_none() => {
                FOR_VOLUMES
            }
            None => return Ok(()),
        };
        let migration = new_migration(&instance, prefix);
        self.create(&self.migrations, &migration).await.map(drop)
    }

    async fn begin(&'static self, instance: &Object, migration: &Object) -> Result<()> {
        let node = instance.text("/status/nodeName");
        let others = self
            .migrations
            .keys()
            .into_iter()
            .filter_map(|key| self.migrations.get(&key));
        let leaving =
            others.filter(|it| !it.is_final() && it.at(MIGRATION_STATE)["sourceNode"] == node);
        if leaving.count() >= MAX_PER_NODE {
            self.poll(instance);
            return Ok(());
        }
        let state = json!({
            "migrationUid": migration.uid(),
            "mode": "PreCopy",
            "sourceNode": node,
            "sourcePod": pod::current_name(instance),
            "targetPod": pod::name_for(instance, migration.uid()),
        });
        let mut next = instance.clone();
        next.set(MIGRATION_STATE, state);
        self.update(&self.instances, instance, &next).await
    }

    /// Shows the instance's record in the migration that it is of.
    async fn update_migration(&self, migration: &Object, instance: Option<&Object>) -> Result<()> {
        let state = instance.map(|instance| instance.at(MIGRATION_STATE));
        let state = state.filter(|state| state["migrationUid"] == migration.uid());
        if migration.is_deleting() && state.is_none_or(|state| state["completed"] == true) {
            return self.release(&self.migrations, migration).await;
        }
        if migration.is_final() {
            return Ok(());
        }
        let (phase, state) = match (state, obstacle(migration, instance)) {
            (Some(state), _) if state["failed"] == true => ("Failed", state.clone()),
            (Some(state), _) if state["completed"] == true => ("Succeeded", state.clone()),
            (Some(state), _) if state.has("/startTimestamp") => ("Running", state.clone()),
            (Some(state), _) => ("Scheduling", state.clone()),
            (None, Some(why)) => (
                "Failed",
                json!({"completed": true, "failed": true, "failureReason": why}),
            ),
            (None, None) => ("Pending", Value::Null),
        };
        let mut next = migration.clone();
        next.set("/status/phase", phase);
        next.set(MIGRATION_STATE, state);
        self.update_status(&self.migrations, migration, &next).await
    }

    /// The migration that the instance is in, unless that has been cancelled.
    pub(super) fn wanted_migration(&self, instance: &Object) -> Option<Object> {
        let uid = instance.at(MIGRATION_STATE).text("/migrationUid");
        let mut all = self.migrations.of_vm(&instance.key()).into_iter();
        all.find(|migration| migration.uid() == uid && !migration.is_deleting())
    }

    async fn advance(&'static self, instance: &Object) -> Result<()> {
        let mut state = instance.at(MIGRATION_STATE).clone();
        let target = self.find_pod(instance, state.text("/targetPod")).await?;
        let outcome = match state.has("/startTimestamp") {
            _ if instance.is_deleting() => Some(Outcome::Failed("the VM was stopped".into())),
            true => self.transfer(instance),
            false => self
                .prepare_target(instance, target.as_ref(), &mut state)
                .await?
                .map(Outcome::Failed),
        };
        let mut next = instance.clone();
        if let Some(outcome) = &outcome {
            state.set("/completed", true);
            state.set("/endTimestamp", now());
            if let Outcome::Failed(why) = outcome {
                state.set("/failed", true);
                state.set("/failureReason", why.as_str());
                if instance.is(HOT_VOLUME_CHANGE) {
                    hotplug::abandon(&mut next, why);
                }
            }
            // A drain that still wants the VM gone asks again.
            next.set(EVACUATION_NODE, Value::Null);
        }
        let node = state.text("/targetNode").to_owned();
        next.set(MIGRATION_STATE, state);
        self.update(&self.instances, instance, &next).await?;
        match outcome {
            Some(Outcome::Moved) => {
                self.cluster
                    .record(
                        instance,
                        false,
                        "Migrated",
                        &format!("the VM has moved to {node}"),
                    )
                    .await
            }
            Some(Outcome::Failed(why)) => {
                self.cluster
                    .record(instance, true, "FailedMigration", &why)
                    .await
            }
            None => {}
        }
        Ok(())
    }

    /// Makes the target's pod, and notes in `state` when it runs. Gives the reason if it never will.
    async fn prepare_target(
        &'static self,
        instance: &Object,
        target: Option<&Object>,
        state: &mut Value,
    ) -> Result<Option<String>> {
        let Some(migration) = self.wanted_migration(instance) else {
            return Ok(Some("it was cancelled".into()));
        };
        let source = self.find_pod(instance, state.text("/sourcePod")).await?;
        let Some(source) = source.filter(|pod| pod::is_running(pod) && !pod.is_deleting()) else {
            return Ok(Some("the VM has ended".into()));
        };
        let Some(target) = target else {
            let created = self.create_target(instance, &migration, &source).await?;
            return Ok(created.err().map(|obstacle| obstacle.message));
        };
        if pod::has_ended(target) || target.is_deleting() {
            return Ok(Some(format!(
                "the target has ended: {}",
                pod::failure(target).unwrap_or_default()
            )));
        }
        if pod::is_running(target) && target.has("/status/podIP") {
            state.set("/targetNode", target.text("/spec/nodeName"));
            state.set("/targetNodeAddress", target.text("/status/podIP"));
            state.set("/startTimestamp", now());
            return Ok(None);
        }
        let left = TARGET_TIMEOUT.saturating_sub(target.age());
        self.queue.add_after(instance.key(), left);
        let unscheduled = target
            .failed("PodScheduled")
            .map(|why| why.text("/message"));
        let why = unscheduled.or(pod::obstacle(target).map(|(_, message)| message));
        Ok(left.is_zero().then(|| {
            format!(
                "the target did not start in time. {}",
                why.unwrap_or_default()
            )
        }))
    }

    async fn create_target(
        &self,
        instance: &Object,
        migration: &Object,
        source: &Object,
    ) -> Result<Result<(), Obstacle>> {
        let name = pod::name_for(instance, migration.uid());
        let resolved = match Resolved::read(self.cluster, instance).await? {
            Ok(resolved) => resolved,
            Err(findings) => return Ok(Err(Obstacle::new("InvalidManifest", findings))),
        };
        let mut target = pod::render(instance, &resolved.vm, &name, &self.options)?;
        // The machine must be the one that was booted, whatever its size has become since.
        let mut booted = serde_json::from_str(source.text(pod::MANIFEST))?;
        let current = serde_json::from_str(target.text(pod::MANIFEST))?;
        hotplug::update_manifest(&mut booted, &current, instance);
        target.set(pod::MANIFEST, booted.to_string());
        place_target(&mut target, instance, migration);
        make_incoming(&mut target, source);

        // In the pod's own `spec`, anyone who may view pods could read the key.
        let key = json!({"stringData": {"key": self.migration_key(migration.uid())}});
        let mut secret = Object::new(SECRET, &target.key(), key);
        secret.set_controller(migration);
        let created = async {
            unless_code(409, self.cluster.create(SECRET, &secret).await)?;
            self.create(&self.pods, &target).await.map(drop)
        };
        Obstacle::if_refused(created.await)
    }
}

fn obstacle(migration: &Object, instance: Option<&Object>) -> Option<String> {
    match migration.name().starts_with(FOR_VOLUMES) {
        true => new_pod_obstacle(instance),
        false => migration_obstacle(instance),
    }
}

/// Labels the target's pod as the migration's, and says which nodes it may go to.
fn place_target(target: &mut Object, instance: &Object, migration: &Object) {
    target.set(
        "/metadata/labels/kubevirt.io~1migrationJobUID",
        migration.uid(),
    );
    let added = migration.at("/spec/addedNodeSelector").as_object();
    for (label, value) in added.into_iter().flatten() {
        // It can only narrow the VM's own choice.
        let field = format!("/spec/nodeSelector/{}", label.replace('/', "~1"));
        if !target.has(&field) {
            target.set(&field, value.clone());
        }
    }
    let operator = if !migration.name().starts_with(FOR_VOLUMES) {
        "NotIn"
    } else if !instance.is("LiveMigratable") {
        "In"
    } else {
        return;
    };
    // Not a pod anti-affinity: that would also keep every later pod of the VM off this one's node.
    let node = instance.text("/status/nodeName");
    let rule = json!({"key": "metadata.name", "operator": operator, "values": [node]});
    // A node has to match only one of the terms, so each gets the rule.
    let mut terms = target.list(NODE_TERMS).to_vec();
    terms.resize(terms.len().max(1), json!({}));
    (terms.iter_mut()).for_each(|term| term.push("/matchFields", rule.clone()));
    target.set(NODE_TERMS, terms);
}

/// Turns a pod that would boot the VM into one that waits for it.
fn make_incoming(target: &mut Object, source: &Object) {
    let mut container = pod::vm_container(target, "/spec/containers").clone();
    let any = if source.text("/status/podIP").contains(':') {
        "[::]"
    } else {
        "0.0.0.0"
    };
    container.push("/command", json!(format!("--incoming={any}:{PORT}")));
    let key = json!({"secretKeyRef": {"name": target.name(), "key": "key"}});
    container.push(
        "/env",
        json!({"name": "HUSK_MIGRATION_KEY", "valueFrom": key}),
    );
    // This holds the liveness probe back until the guest has arrived.
    let arrived = json!({
        "exec": {"command": [HUSK_PATH, "probe", "--running"]},
        "periodSeconds": 2,
        "timeoutSeconds": 15,
        "failureThreshold": i32::MAX,
    });
    container.set("/startupProbe", arrived);
    target.set("/spec/containers", json!([container]));
}
