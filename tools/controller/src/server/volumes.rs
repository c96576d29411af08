//! `addvolume` and `removevolume`. They change the VM's template, which a running VM then follows.

use anyhow::Result;
use http::header::{HeaderValue, WARNING};
use serde_json::{Value, json};
use subresources::{Action, Caller, Options};

use super::Server;
use super::response::{Response, accepted, refusal};
use crate::kinds::{INSTANCE, VM};
use crate::object::{Fields, Key, Object};
use crate::rules::{hotpluggable_source, new_pod_obstacle};

const VOLUMES: &str = "/spec/template/spec/volumes";
const DISKS: &str = "/spec/template/spec/domain/devices/disks";

impl Server {
    pub(super) async fn change_volumes(
        &self,
        key: &Key,
        action: Action,
        options: &Options,
        caller: &Caller,
    ) -> Result<Response> {
        let vm = self.find(VM, key).await?;
        let name = options
            .name
            .as_deref()
            .ok_or_else(|| refusal(400, "the volume's name is required"))?;
        let mut next = vm.clone();
        if action == Action::AddVolume {
            add(&mut next, name, options)?;
        } else {
            remove(&mut next, name)?;
        }
        // Our own writes are not sent to the webhook.
        let resolved = self.validate(&next).await?;
        self.authorize_changes(caller, &next, &resolved, Some(&vm))
            .await?;
        if !options.is_dry_run() {
            self.cluster.update(VM, &vm, &next).await?;
        }
        let mut response = accepted();
        let instance = self.cluster.get(INSTANCE, key).await?;
        if let Some(instance) = instance.filter(|it| action == Action::AddVolume && !it.is_final())
        {
            let warning = match new_pod_obstacle(Some(&instance)) {
                Some(why) => format!("the volume is added at the next start, since {why}"),
                None => {
                    "the VM migrates to a pod that has the claim, so its address changes".into()
                }
            };
            let warning = HeaderValue::try_from(format!("299 - {warning:?}"))?;
            response.headers_mut().insert(WARNING, warning);
        }
        Ok(response)
    }
}

fn add(vm: &mut Object, name: &str, options: &Options) -> Result<()> {
    if vm.list(VOLUMES).iter().any(|volume| volume["name"] == name) {
        return Err(refusal(409, format!("the VM has a volume {name} already")));
    }
    let source = json!(options.volume_source);
    let kind = ["/persistentVolumeClaim", "/dataVolume"]
        .into_iter()
        .find(|kind| source.has(kind));
    let kind = kind.ok_or_else(|| {
        refusal(
            400,
            "volumeSource needs a persistentVolumeClaim or a dataVolume",
        )
    })?;
    let (mut volume, mut disk) = (json!({"name": name}), json!(options.disk));
    volume.set(kind, source.at(kind).clone());
    volume.set(&format!("{kind}/hotpluggable"), true);
    disk.set("/name", name);
    if !disk.has("/cdrom") && !disk.has("/disk/bus") {
        disk.set("/disk/bus", "scsi");
    }
    vm.push(VOLUMES, volume);
    vm.push(DISKS, disk);
    Ok(())
}

/// The right to this subresource is not the right to take a VM's own disks away.
fn remove(vm: &mut Object, name: &str) -> Result<()> {
    let volume = vm
        .list(VOLUMES)
        .iter()
        .find(|volume| volume["name"] == name);
    let volume = volume.ok_or_else(|| refusal(409, format!("the VM has no volume {name}")))?;
    if hotpluggable_source(volume).is_none() {
        return Err(refusal(
            409,
            format!("the volume {name} is not hotpluggable"),
        ));
    }
    for list in [VOLUMES, DISKS] {
        vm.retain(list, |item: &Value| item["name"] != name);
    }
    Ok(())
}
