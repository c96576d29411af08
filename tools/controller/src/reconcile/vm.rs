//! Makes and deletes a `VirtualMachine`'s instance, as its run strategy and its requests say.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde_json::{Value, json};

use super::hotplug::HOT_VOLUME_CHANGE;
use super::template::{self, GENERATION};
use super::{Obstacle, Reconciler, storage};
use crate::object::{Fields, Key, Object, timestamp};
use crate::resolve::Resolved;
use crate::rules::{REQUESTS, RunStrategy, START_PAUSED, start_request, stop_request};

pub const START_FAILURE: &str = "/status/startFailure";
/// The VM's condition while it cannot have an instance.
pub const FAILURE: &str = "Failure";
/// The strategy that was last acted on.
const LAST_STRATEGY: &str = "/status/runStrategy";
const FIRST_BACK_OFF: Duration = Duration::from_secs(5);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(300);
/// An instance that has lived this long is not part of a crash loop.
const STABLE_AGE: Duration = Duration::from_secs(600);

/// What is to become of a VM's instance.
enum Step {
    Keep,
    Create,
    Delete,
}

impl Reconciler {
    pub(super) async fn reconcile_vm(&'static self, key: &Key) -> Result<()> {
        let Some(vm) = self.vms.get(key) else {
            return Ok(());
        };
        let instance = self.instances.get(key);
        if vm.is_deleting() {
            // With `--cascade=orphan`, the instance runs on.
            return match instance
                .filter(|it| it.is_controlled_by(&vm) && !vm.has_finalizer("orphan"))
            {
                Some(instance) => self.delete(&self.instances, &instance).await,
                None => self.release(&self.vms, &vm).await,
            };
        }
        if let Some(other) = instance.as_ref().filter(|it| !it.is_controlled_by(&vm)) {
            // One that an earlier VM of this name controls is about to be collected.
            let mut adopted = other.clone();
            if other.controller().is_none() && !other.is_deleting() {
                adopted.set_controller(&vm);
            }
            return self.update(&self.instances, other, &adopted).await;
        }

        let mut next = vm.clone();
        let step = decide(&mut next, instance.as_ref());
        // What was decided is written first, since it may be about an instance that is about to go.
        if next != vm {
            return self.update_status(&self.vms, &vm, &next).await;
        }
        let retry_at = vm.time(&format!("{START_FAILURE}/retryAfterTimestamp"));
        let wait = retry_at.and_then(|time| time.duration_since(SystemTime::now()).ok());
        match (step, instance, wait) {
            (Step::Delete, Some(instance), _) => self.delete(&self.instances, &instance).await,
            (Step::Create, _, Some(wait)) => {
                self.queue.add_after(key.clone(), wait);
                Ok(())
            }
            (Step::Create, ..) => self.prepare(&vm, true).await,
            (_, Some(instance), _)
                if vm.has(START_PAUSED) && !instance.is_final() && !instance.is_deleting() =>
            {
                next.set(START_PAUSED, Value::Null);
                self.update(&self.vms, &vm, &next).await
            }
            (_, Some(instance), _) => self.follow_template(&vm, &instance).await,
            // As in KubeVirt, a stopped VM's disks are imported too.
            _ if vm.has("/spec/dataVolumeTemplates") && (is_changed(&vm) || vm.is(FAILURE)) => {
                self.prepare(&vm, false).await
            }
            _ => self.set_failure(&vm, None).await,
        }
    }

    /// Makes what the VM stores its data on, and then perhaps its instance.
    async fn prepare(&'static self, vm: &Object, is_to_start: bool) -> Result<()> {
        let attempt = async {
            let resolved = match Resolved::read(self.cluster, vm).await? {
                Ok(resolved) => resolved,
                Err(findings) => return Ok(Err(Obstacle::new("InvalidManifest", findings))),
            };
            let stored = self.create_storage(vm, &resolved).await?;
            if stored.is_err() || !is_to_start {
                return Ok(stored);
            }
            let instance = template::new_instance(vm, &resolved.vm);
            let created = self.create(&self.instances, &instance).await;
            Obstacle::if_refused(created.map(drop))
        };
        // Also after a passing failure, so that the VM is not taken for prepared.
        let obstacle = attempt
            .await
            .unwrap_or_else(|error| Err(Obstacle::new("FailedCreate", error)));
        self.set_failure(vm, obstacle.err()).await
    }

    async fn set_failure(&'static self, vm: &Object, obstacle: Option<Obstacle>) -> Result<()> {
        let mut next = vm.clone();
        match &obstacle {
            Some(Obstacle { reason, message }) => {
                next.set_condition(FAILURE, true, reason, message)
            }
            None => next.remove_condition(FAILURE),
        }
        self.update_status(&self.vms, vm, &next).await?;
        if let Some(Obstacle { reason, message }) = obstacle {
            self.poll(vm);
            if next != *vm {
                self.cluster.record(vm, true, &reason, &message).await;
            }
        }
        Ok(())
    }

    /// Passes a change of the template on to the instance, if it can be made while that runs.
    async fn follow_template(&'static self, vm: &Object, instance: &Object) -> Result<()> {
        let generation = vm["metadata"]["generation"].to_string();
        if instance.text(GENERATION) == generation || instance.is_deleting() || instance.is_final()
        {
            return self.set_failure(vm, None).await;
        }
        // Where nothing is passed on, the VM's status says that it needs a restart.
        let Ok(resolved) = Resolved::read(self.cluster, vm).await? else {
            return Ok(());
        };
        match template::updated_instance(vm, &resolved.vm, instance) {
            // A drain would otherwise wait for the claim too.
            Some(it) if it.is(HOT_VOLUME_CHANGE) && storage::obstacle(&resolved).is_some() => {
                self.poll(vm);
                Ok(())
            }
            Some(updated) => self.update(&self.instances, instance, &updated).await,
            None => Ok(()),
        }
    }
}

fn is_changed(vm: &Object) -> bool {
    vm["metadata"]["generation"] != vm["status"]["desiredGeneration"]
}

/// Updates the VM's requests and its count of failures, and gives what follows from them.
fn decide(vm: &mut Object, instance: Option<&Object>) -> Step {
    use RunStrategy::*;
    let strategy = RunStrategy::of(vm);
    let (name, was) = (format!("{strategy:?}"), vm.text(LAST_STRATEGY).to_owned());
    // Only that strategy needs the memory, and each write saved counts when many VMs are made.
    if was != name && (strategy == RerunOnFailure || !was.is_empty()) {
        vm.set(LAST_STRATEGY, name);
        match strategy {
            RerunOnFailure => vm.push(REQUESTS, start_request()),
            _ => vm.set(REQUESTS, Value::Null),
        }
    }
    let ended = instance.filter(|instance| instance.is_final() && !instance.is_deleting());
    match ended.filter(|instance| instance.phase() == "Failed") {
        _ if !matches!(strategy, Always | RerunOnFailure) => vm.set(START_FAILURE, Value::Null),
        Some(failed) if vm.list(REQUESTS).is_empty() => {
            count_failure(vm, failed);
            if strategy == RerunOnFailure {
                vm.set(REQUESTS, json!([stop_request(failed), start_request()]));
            }
        }
        _ => {}
    }

    while let Some((request, later)) = vm.list(REQUESTS).split_first() {
        match (request.text("/action"), instance) {
            ("Stop", Some(instance)) if request["uid"] == instance.uid() => return Step::Delete,
            ("Start", None) if strategy != Halted => return Step::Create,
            // The next one can be made when this one has gone.
            ("Start", Some(instance)) if instance.is_deleting() => return Step::Keep,
            _ => {
                let later = later.to_vec();
                vm.set(REQUESTS, Some(later).filter(|later| !later.is_empty()));
            }
        }
    }
    match (strategy, instance) {
        (Always | Once, None) => Step::Create,
        (Halted, Some(_)) => Step::Delete,
        (Always | RerunOnFailure, _) if ended.is_some() => Step::Delete,
        _ => Step::Keep,
    }
}

fn count_failure(vm: &mut Object, failed: &Object) {
    let earlier = vm.at(START_FAILURE);
    if earlier["lastFailedVMIUID"] == failed.uid() {
        return;
    }
    let in_a_row = earlier["consecutiveFailCount"]
        .as_u64()
        .filter(|_| failed.age() < STABLE_AGE);
    let count = in_a_row.unwrap_or(0).saturating_add(1);
    let delay = LONGEST_BACK_OFF.min(FIRST_BACK_OFF * (1 << (count.min(10) - 1)));
    let failure = json!({
        "consecutiveFailCount": count,
        "lastFailedVMIUID": failed.uid(),
        "retryAfterTimestamp": timestamp(SystemTime::now() + delay),
    });
    vm.set(START_FAILURE, failure);
}
