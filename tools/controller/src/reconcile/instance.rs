//! An instance has one life: its pod is made once, followed, and never replaced.

use std::time::Duration;

use anyhow::Result;
use manifest::Binding;
use serde_json::{Value, json};

use super::transfer::BOTH_PODS_ENDED;
use super::{Obstacle, Reconciler, storage};
use crate::kinds::{EVENT, POD};
use crate::object::{Fields, Key, Object, now};
use crate::pod::{self, MIGRATION_STATE};
use crate::resolve::Resolved;
use crate::rules::GRACE_PERIOD;

/// The condition that is false while something keeps the instance from starting.
pub const SYNCHRONIZED: &str = "Synchronized";
/// A pod that has not started after this long has its Events looked at.
const SLOW_START: Duration = Duration::from_secs(10);

impl Reconciler {
    pub(super) async fn reconcile_instance(&'static self, key: &Key) -> Result<()> {
        let Some(instance) = self.instances.get(key) else {
            self.stop_jobs_of(key);
            return Ok(());
        };
        let name = pod::current_name(&instance);
        let is_new = matches!(instance.phase(), "" | "Pending") && !instance.is_deleting();
        let found = match is_new || instance.is_final() && !instance.is_deleting() {
            true => self
                .pods
                .get(&key.sibling(&name))
                .filter(|pod| pod::belongs_to(pod, &instance)),
            false => self.find_pod(&instance, &name).await?,
        };
        let is_rid_of_pods = self.delete_pods(&instance, found.as_ref()).await?;
        if instance.is_deleting() && is_rid_of_pods {
            return self.release(&self.instances, &instance).await;
        }
        if instance.is_final() {
            self.stop_jobs_of(key);
            return Ok(());
        }

        let mut next = instance.clone();
        let obstacle = match found {
            _ if is_new => self.start(&mut next, found).await?,
            Some(pod) if !pod::has_ended(&pod) => self.follow(&mut next, &pod).await?,
            // The guest has probably left it, which the migration will tell.
            _ if pod::is_migrating(&instance) && !instance.is_deleting() => return Ok(()),
            // A source ends with 0 once its guest has left, which is no shutdown.
            Some(_) if instance.at(MIGRATION_STATE)["failureReason"] == BOTH_PODS_ENDED => {
                end(&mut next, Some(BOTH_PODS_ENDED.into()))
            }
            Some(pod) => end(
                &mut next,
                pod::failure(&pod).filter(|_| !instance.is_deleting()),
            ),
            None => end(&mut next, Some("its pod was deleted".into())),
        };
        match &obstacle {
            Some(Obstacle { reason, message }) => {
                next.set_condition(SYNCHRONIZED, false, reason, message)
            }
            None => next.remove_condition(SYNCHRONIZED),
        }
        self.update(&self.instances, &instance, &next).await?;
        self.record_changes(&instance, &next).await;
        Ok(())
    }

    fn stop_jobs_of(&self, key: &Key) {
        self.reports.stop(key);
        self.resizes.stop(key);
        self.hotplugs.stop(key);
        self.transfers.stop(key);
    }

    /// Deletes the pods that are of no more use, and tells whether the instance has none at all.
    async fn delete_pods(&self, instance: &Object, current: Option<&Object>) -> Result<bool> {
        let mut pods = self.pods.of_vm(&instance.key());
        pods.retain(|pod| {
            pod::belongs_to(pod, instance) && current.is_none_or(|it| it.name() != pod.name())
        });
        if !instance.is_deleting() {
            let target = instance.at(MIGRATION_STATE).text("/targetPod");
            pods.retain(|pod| !pod::is_migrating(instance) || pod.name() != target);
        }
        // A sidecar would otherwise outlive the VM.
        pods.extend(
            current
                .filter(|pod| instance.is_deleting() || instance.is_final() && !pod.is_final())
                .cloned(),
        );
        // With 0 the pod's object would go at once, and the next instance could start beside it.
        let grace = instance
            .text(GRACE_PERIOD)
            .parse()
            .ok()
            .map(|seconds: u64| seconds.max(1));
        for pod in &pods {
            let granted = pod["metadata"]["deletionGracePeriodSeconds"].as_u64();
            if granted.is_none_or(|granted| grace.is_some_and(|grace| grace < granted))
                && let Some(deleted) = self.cluster.delete(POD, pod, grace).await?
            {
                self.pods.catch_up(&deleted).await?;
            }
        }
        Ok(pods.is_empty())
    }

    /// Makes the pod. It is there already if the controller was cut off just after it had made it.
    async fn start(
        &'static self,
        instance: &mut Object,
        found: Option<Object>,
    ) -> Result<Option<Obstacle>> {
        set_phase(instance, "Pending");
        instance.set_condition(
            "Ready",
            false,
            "GuestNotRunning",
            "the guest has not started",
        );
        let attempt = async {
            let resolved = match Resolved::read(self.cluster, instance).await? {
                Ok(resolved) => resolved,
                Err(findings) => return Ok(Err(Obstacle::new("InvalidManifest", findings))),
            };
            if found.is_some() {
                return Ok(Ok(resolved));
            }
            let stored = self.create_storage(instance, &resolved).await?;
            if let Some(obstacle) = stored.err().or_else(|| storage::obstacle(&resolved)) {
                return Ok(Err(obstacle));
            }
            let pod = match pod::render(
                instance,
                &resolved.vm,
                &pod::current_name(instance),
                &self.options,
            ) {
                Ok(pod) => pod,
                Err(error) => return Ok(Err(Obstacle::new("InvalidManifest", error))),
            };
            Obstacle::if_refused(self.create(&self.pods, &pod).await.map(|_| resolved))
        };
        match attempt.await? {
            Ok(resolved) => {
                set_phase(instance, "Scheduling");
                set_migratable(instance, &resolved);
                Ok(None)
            }
            Err(obstacle) => {
                instance.set_condition(
                    "LiveMigratable",
                    false,
                    "NotStarted",
                    "the VM has no pod yet",
                );
                self.poll(instance);
                Ok(Some(obstacle))
            }
        }
    }

    /// Takes the instance's status from a pod that has not ended.
    async fn follow(
        &'static self,
        instance: &mut Object,
        pod: &Object,
    ) -> Result<Option<Obstacle>> {
        let node = pod.text("/spec/nodeName");
        if node.is_empty() {
            let unscheduled = pod.failed("PodScheduled");
            let Some((reason, message)) =
                unscheduled.map(|why| (why.text("/reason"), why.text("/message")))
            else {
                return Ok(None);
            };
            instance.set_condition("PodScheduled", false, reason, message);
            return Ok(Some(Obstacle::new(reason, message)));
        }
        instance.remove_condition("PodScheduled");
        instance.set("/status/nodeName", node);
        instance.set("/status/qosClass", pod["status"]["qosClass"].clone());
        if self.is_on_lost_node(pod) {
            // It may well be running, so nothing takes its place until Kubernetes removes the pod.
            let why = format!("the node {node} has stopped reporting");
            self.reports.stop(&instance.key());
            set_phase(instance, "Unknown");
            instance.set_condition("Ready", false, "NodeUnresponsive", &why);
            return Ok(Some(Obstacle::new("NodeUnresponsive", why)));
        }

        let report = self.observe(instance, pod);
        let has_started = report.as_ref().is_some_and(|report| report.has_started());
        let has_run = instance
            .list("/status/phaseTransitionTimestamps")
            .iter()
            .any(|it| it["phase"] == "Running");
        if !(has_run || has_started || pod.is("Ready")) {
            set_phase(instance, "Scheduled");
            instance.set_condition(
                "Ready",
                false,
                "GuestNotRunning",
                "the guest has not started",
            );
            return self.start_obstacle(instance, pod).await;
        }
        set_phase(instance, "Running");
        super::observe::describe(instance, pod, report.as_ref());
        self.resize(instance, pod);
        self.change_volumes(instance, pod).await?;
        match (
            pod.is_deleting() || instance.is_deleting(),
            instance.is("Paused"),
            pod.is("Ready"),
        ) {
            (true, ..) => {
                instance.set_condition("Ready", false, "PodTerminating", "the VM is shutting down")
            }
            (_, true, _) => instance.set_condition("Ready", false, "Paused", "the VM is paused"),
            (.., false) => instance.set_condition(
                "Ready",
                false,
                "PodNotReady",
                "the readiness probe has not passed",
            ),
            (.., true) => instance.set_condition("Ready", true, "", ""),
        }
        Ok(None)
    }

    async fn start_obstacle(
        &'static self,
        instance: &Object,
        pod: &Object,
    ) -> Result<Option<Obstacle>> {
        if let Some((reason, message)) = pod::obstacle(pod) {
            return Ok(Some(Obstacle::new(reason, message)));
        }
        if pod::is_running(pod) {
            return Ok(None);
        }
        self.queue.add_after(instance.key(), SLOW_START);
        if pod.age() < SLOW_START {
            return Ok(None);
        }
        // Of a volume that cannot be mounted, such as a missing Secret, only an Event tells.
        let selector = format!("involvedObject.uid%3D{},type%3DWarning", pod.uid());
        let events = self
            .cluster
            .read(&format!(
                "{}?fieldSelector={selector}",
                EVENT.path(pod.namespace())
            ))
            .await?;
        let warnings = events
            .list("/items")
            .iter()
            .filter(|event| event["reason"] != "FailedScheduling");
        let latest = warnings.max_by_key(|event| event.time("/lastTimestamp"));
        Ok(latest.map(|event| Obstacle::new(event.text("/reason"), event.text("/message"))))
    }

    async fn record_changes(&self, old: &Object, new: &Object) {
        // The scheduler's message changes with the cluster, which is worth no further Event.
        let reason = |instance: &Object| {
            instance
                .failed(SYNCHRONIZED)
                .map(|why| why["reason"].clone())
        };
        match (new.failed(SYNCHRONIZED), new.phase()) {
            (Some(why), _) if reason(old) != reason(new) => {
                self.cluster
                    .record(new, true, why.text("/reason"), why.text("/message"))
                    .await
            }
            _ if old.phase() == new.phase() => {}
            (_, "Running") => {
                self.cluster
                    .record(new, false, "Started", "the VM is running")
                    .await
            }
            (_, "Succeeded") => {
                self.cluster
                    .record(new, false, "Stopped", "the VM has shut down")
                    .await
            }
            _ => {}
        }
    }
}

pub(super) fn set_migratable(instance: &mut Object, resolved: &Resolved) {
    // Local claims come last, since they alone allow a move to another pod on the same node.
    match network_obstacle(resolved).or_else(|| storage::migration_obstacle(resolved)) {
        Some(Obstacle { reason, message }) => {
            instance.set_condition("LiveMigratable", false, &reason, &message)
        }
        None => instance.set_condition("LiveMigratable", true, "", ""),
    }
}

fn network_obstacle(resolved: &Resolved) -> Option<Obstacle> {
    let mut networks = resolved.vm.machine().networks.iter();
    let is_bridged = networks
        .any(|network| network.interface.is_none() && network.binding != Binding::Masquerade);
    let why = "its guest has the pod's address, which the next pod would not have; use masquerade";
    is_bridged.then(|| Obstacle::new("InterfaceNotLiveMigratable", why))
}

fn end(instance: &mut Object, failure: Option<String>) -> Option<Obstacle> {
    set_phase(
        instance,
        if failure.is_some() {
            "Failed"
        } else {
            "Succeeded"
        },
    );
    instance.set_condition("Ready", false, "GuestNotRunning", "the guest has ended");
    for kind in ["Paused", "AgentConnected"] {
        instance.remove_condition(kind);
    }
    instance.set("/status/interfaces", Value::Null);
    failure.map(|why| Obstacle::new("Failed", format!("the VM has failed: {why}")))
}

fn set_phase(instance: &mut Object, phase: &str) {
    const TIMES: &str = "/status/phaseTransitionTimestamps";
    if instance.phase() != phase {
        instance.set("/status/phase", phase);
        instance.retain(TIMES, |earlier| earlier["phase"] != phase);
        instance.push(
            TIMES,
            json!({"phase": phase, "phaseTransitionTimestamp": now()}),
        );
    }
}
