//! Adds and removes the `hotpluggable` volumes of a running VM.
//!
//! Kubernetes cannot give a running pod another claim, and a VM must depend on no pod but its own. So
//! for a new claim the guest first migrates to a pod that has it. Until a change is settled, the
//! instance's `spec` has the volumes that come and those that go, and `volumeStatus` tells which.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use manifest::{VOLUMES_FOLDER, drive_id};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::instance::set_migratable;
use super::{POLL_INTERVAL, Reconciler};
use crate::jobs::Publisher;
use crate::object::{Fields, Key, Object};
use crate::report::Report;
use crate::resolve::Resolved;
use crate::rules::{hotpluggable_source, new_pod_obstacle};
use crate::{exec, pod};

/// The instance's condition that is true while its volumes change, and false if that has failed.
pub const HOT_VOLUME_CHANGE: &str = "HotVolumeChange";
const VOLUME_STATUS: &str = "/status/volumeStatus";
const ADDING: &str = "Pending";
const REMOVING: &str = "Detaching";
const VOLUMES: &str = "/spec/volumes";
const LISTS: [&str; 2] = [VOLUMES, "/spec/domain/devices/disks"];
/// For the guest to give a disk up.
const TIMEOUT: Duration = Duration::from_secs(120);

/// What a VM was left with after a change.
#[derive(Clone)]
pub struct Plugged {
    report: Report,
    error: Option<String>,
}

/// Starts the change from the instance's volumes to those of `wanted`, if it can be made now. What
/// it has seen to is then the same in `wanted`, so that the caller can tell if more has changed.
pub fn begin(instance: &mut Object, wanted: &mut Object) {
    let only_in = |one: &Object, other: &Object| {
        let is_in_other = |name: &String| other.list(VOLUMES).iter().any(|it| it["name"] == *name);
        Vec::from_iter(hotpluggable(one).filter(|name| !is_in_other(name)))
    };
    let (added, removed) = (only_in(wanted, instance), only_in(instance, wanted));
    if added.is_empty() && removed.is_empty() {
        return instance.remove_condition(HOT_VOLUME_CHANGE);
    }
    let is_steady = instance.phase() == "Running" && !pod::is_migrating(instance);
    if !is_steady || !added.is_empty() && new_pod_obstacle(Some(instance)).is_some() {
        return;
    }
    let (mut kept, mut wanted_kept) = (instance.0.clone(), wanted.0.clone());
    remove(&mut kept, &removed);
    remove(&mut wanted_kept, &added);
    if LISTS.iter().any(|it| kept.at(it) != wanted_kept.at(it)) {
        return;
    }
    for list in LISTS {
        let leaving = instance.list(list).iter();
        let leaving = leaving.filter(|item| is_named(item, &removed));
        let both = Vec::from_iter(wanted.list(list).iter().chain(leaving).cloned());
        instance.set(list, both.clone());
        wanted.set(list, both);
    }
    show(instance, &added, &removed);
    instance.set_condition(HOT_VOLUME_CHANGE, true, "", "");
}

/// Ends the change with the volumes as they were before it.
pub fn abandon(instance: &mut Object, why: &str) {
    let added = in_phase(instance, ADDING);
    settle(instance, &added, Some(why));
}

/// Whether the pod has the claims of all the volumes that are being added.
pub fn has_claims(instance: &Object, pod: &Object) -> bool {
    let container = pod::vm_container(pod, "/spec/containers");
    let has_claim = |volume: &Value| {
        let path = format!("{VOLUMES_FOLDER}/{}", volume.text("/name"));
        let uses = ["/volumeMounts", "/volumeDevices"].map(|list| container.list(list));
        let mut uses = uses.into_iter().flatten();
        let used = uses.find(|it| it["mountPath"] == path || it["devicePath"] == path)?;
        let mut all = pod.list(VOLUMES).iter();
        let claim = &all.find(|it| it["name"] == used["name"])?["persistentVolumeClaim"];
        let source = hotpluggable_source(volume)?;
        let name = source.get("claimName").unwrap_or(&source["name"]);
        let is_same_mode = (claim["readOnly"] == true) == (source["readOnly"] == true);
        Some(claim["claimName"] == *name && is_same_mode)
    };
    let added = in_phase(instance, ADDING);
    let mut volumes = instance.list(VOLUMES).iter();
    volumes.all(|volume| !is_named(volume, &added) || has_claim(volume) == Some(true))
}

/// Gives `booted`, a manifest that the guest was started from, the disks that the guest has now.
/// `current` is the manifest of the instance.
pub fn update_manifest(booted: &mut Value, current: &Value, instance: &Object) {
    // The annotations say what is known of the claims.
    for field in LISTS.into_iter().chain(["/metadata/annotations"]) {
        booted.set(field, current.at(field).clone());
    }
    remove(booted, &in_phase(instance, ADDING));
}

impl Reconciler {
    /// Plugs and unplugs, once the guest is in a pod that has the claims.
    pub(super) async fn change_volumes(
        &'static self,
        instance: &mut Object,
        pod: &Object,
    ) -> Result<()> {
        let key = instance.key();
        if !instance.is(HOT_VOLUME_CHANGE) {
            self.hotplugs.stop(&key);
            show(instance, &[], &[]);
            return Ok(());
        }
        if pod::is_migrating(instance) || !has_claims(instance, pod) {
            return Ok(());
        }
        let id = format!("{} {}", pod.uid(), instance.at(VOLUME_STATUS));
        let (wanted, pod) = (instance.clone(), pod.key());
        let work = |outcome: Publisher<_>| async move {
            loop {
                match self.plug(&wanted, &pod).await {
                    Ok(plugged) => return outcome.publish(plugged),
                    Err(error) => eprintln!("changing the volumes of {pod}: {error:#}"),
                }
                sleep(POLL_INTERVAL).await;
            }
        };
        if let Some(Plugged { report, error }) = self.hotplugs.poll(&self.queue, &key, id, work) {
            let absent = hotpluggable(instance).filter(|name| !report.has_drive(&drive_id(name)));
            let absent = Vec::from_iter(absent);
            settle(instance, &absent, error.as_deref());
            if let Ok(resolved) = Resolved::read(self.cluster, instance).await? {
                set_migratable(instance, &resolved);
            }
        }
        Ok(())
    }

    /// It goes by what the VM has, since an earlier leader may have done a part.
    async fn plug(&self, instance: &Object, pod: &Key) -> Result<Plugged> {
        let inspect = async || {
            let report = Report::fetch(self.cluster, pod).await?;
            // Such a report lists no disks, which must not be taken to mean that they have gone.
            ensure!(report.has_started(), "the VM is not answering");
            Ok(report)
        };
        let before = inspect().await?;
        let resolved = Resolved::read(self.cluster, instance).await?;
        let run = async |arguments: &[&str], input: &str| {
            let command = exec::husk_with_input(self.cluster, pod, arguments, input);
            let done = timeout(2 * TIMEOUT, command).await;
            done.context("the VM did not answer")?.map(drop)
        };
        let change = async {
            let limit = format!("--timeout={}", TIMEOUT.as_secs());
            for id in in_phase(instance, REMOVING).iter().map(|it| drive_id(it)) {
                if before.has_drive(&id) {
                    run(&["detach", &limit, &id], "").await?;
                }
            }
            let rendered = pod::render(instance, &resolved?.vm, &pod.name, &self.options)?;
            let manifest = rendered.text(pod::MANIFEST);
            for name in in_phase(instance, ADDING) {
                if !before.has_drive(&drive_id(&name)) {
                    run(&["attach", "--manifest=-", "--volume", &name], manifest).await?;
                }
            }
            anyhow::Ok(())
        };
        let error = change.await.err().map(|error| format!("{error:#}"));
        if let Some(why) = &error {
            self.cluster
                .record(instance, true, "FailedHotplug", why)
                .await;
        }
        let report = inspect().await?;
        Ok(Plugged { report, error })
    }
}

/// `absent` names the volumes that the guest does not have.
fn settle(instance: &mut Object, absent: &[String], error: Option<&str>) {
    remove(instance, absent);
    show(instance, &[], &[]);
    match error.map(|why| format!("the VM's volumes could not be changed: {why}")) {
        Some(why) => instance.set_condition(HOT_VOLUME_CHANGE, false, "FailedHotplug", &why),
        None => instance.remove_condition(HOT_VOLUME_CHANGE),
    }
}

fn show(instance: &mut Object, added: &[String], removed: &[String]) {
    let describe = |name: String| {
        let phase = match (added.contains(&name), removed.contains(&name)) {
            (true, _) => ADDING,
            (_, true) => REMOVING,
            _ => "Ready",
        };
        json!({"name": name, "phase": phase, "hotplugVolume": {}})
    };
    let all = Vec::from_iter(hotpluggable(instance).map(describe));
    instance.set(VOLUME_STATUS, Some(all).filter(|all| !all.is_empty()));
}

fn hotpluggable(instance: &Object) -> impl Iterator<Item = String> {
    let volumes = instance.list(VOLUMES).iter();
    let volumes = volumes.filter(|volume| hotpluggable_source(volume).is_some());
    volumes.map(|volume| volume.text("/name").into())
}

fn in_phase(instance: &Object, phase: &str) -> Vec<String> {
    let volumes = instance.list(VOLUME_STATUS).iter();
    let volumes = volumes.filter(|volume| volume["phase"] == phase);
    volumes.map(|volume| volume.text("/name").into()).collect()
}

/// A list that is left empty is removed too.
pub fn remove(instance: &mut Value, names: &[String]) {
    for list in LISTS {
        instance.retain(list, |item| !is_named(item, names));
    }
}

fn is_named(item: &Value, names: &[String]) -> bool {
    names.iter().any(|name| item["name"] == *name)
}
