//! A pod's volumes, and the init containers that fill them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::RenderOptions;
use crate::command::{HUSK_PATH, escape_variables};
use crate::machine::{
    CloudInitData, Credential, Firmware, ImageFile, PodFiles, VmDefinition, Volume, VolumeSource,
};
use crate::names;
use crate::volumes::{CREDENTIALS_FOLDER, KERNEL_VOLUME, VARIABLES_VOLUME, VOLUMES_FOLDER};

/// The annotation that holds the instance, and the file in which the container finds it.
pub const INSTANCE_ANNOTATION: &str = "husk.io/instance";
pub const INSTANCE_PATH: &str = "/etc/husk/instance.json";
/// The API server lets a token with just this lifetime last for a year, as it does for a pod's
/// usual one. That matters on a disk, where the guest never sees it renewed.
const TOKEN_SECONDS: u32 = 3607;

/// The parts of a pod that lay its volumes out as [`Volumes`](crate::Volumes) expects.
#[derive(Default)]
pub struct PodStorage {
    pub volumes: Vec<Value>,
    pub mounts: Vec<Value>,
    pub devices: Vec<Value>,
    pub init_containers: Vec<Value>,
    pub pull_secrets: BTreeSet<String>,
}

impl PodStorage {
    pub fn of(machine: &VmDefinition, options: &RenderOptions) -> Self {
        let mut storage = Self::default();
        let path = format!("metadata.annotations['{INSTANCE_ANNOTATION}']");
        let item = json!({"path": "instance.json", "fieldRef": {"fieldPath": path}});
        let instance = json!({"downwardAPI": {"items": [item]}});
        storage.mount("instance", "/etc/husk", instance);
        storage.mount("run", "/run/husk", json!({"emptyDir": {}}));
        storage.mount("scratch", "/var/tmp", json!({"emptyDir": {}}));
        if let Some(boot) = &machine.kernel {
            let files: Vec<&ImageFile> = [&boot.kernel].into_iter().chain(&boot.initrd).collect();
            let path = format!("{VOLUMES_FOLDER}/{KERNEL_VOLUME}");
            storage.add_image("kernel", &path, &files, options);
        }
        for (index, volume) in machine.volumes().enumerate() {
            storage.add_volume(&format!("disk-{index}"), volume, options);
        }
        let secrets = BTreeSet::from_iter(machine.credentials.iter().map(Credential::secret));
        for (index, name) in secrets.into_iter().enumerate() {
            let path = format!("{VOLUMES_FOLDER}/{CREDENTIALS_FOLDER}/{name}");
            let source = json!({"secret": {"secretName": name}});
            storage.mount(&format!("credentials-{index}"), &path, source);
        }
        if let Firmware::Uefi {
            persistent: true, ..
        } = machine.firmware
        {
            let name = names::variables_claim(&machine.name);
            let path = format!("{VOLUMES_FOLDER}/{VARIABLES_VOLUME}");
            storage.mount(
                "uefi",
                &path,
                json!({"persistentVolumeClaim": {"claimName": name}}),
            );
        }
        storage
    }

    fn declare(&mut self, name: &str, mut source: Value) {
        source["name"] = json!(name);
        self.volumes.push(source);
    }

    fn mount(&mut self, name: &str, path: &str, source: Value) {
        self.declare(name, source);
        self.mounts.push(json!({"name": name, "mountPath": path}));
    }

    fn add_volume(&mut self, id: &str, volume: &Volume, options: &RenderOptions) {
        let path = format!("{VOLUMES_FOLDER}/{}", volume.name);
        match &volume.source {
            VolumeSource::ContainerDisk(file) => self.add_image(id, &path, &[file], options),
            VolumeSource::Claim {
                name,
                claim,
                read_only,
                ..
            } => {
                let source =
                    json!({"persistentVolumeClaim": {"claimName": name, "readOnly": read_only}});
                if claim.is_block == Some(true) {
                    self.declare(id, source);
                    self.devices.push(json!({"name": id, "devicePath": path}));
                } else {
                    self.mount(id, &path, source);
                }
            }
            VolumeSource::Empty { .. } => {}
            VolumeSource::CloudInit(seed) => {
                for (part, data) in [("user", &seed.user_data), ("network", &seed.network_data)] {
                    if let Some(CloudInitData::Secret(name)) = data {
                        let source = json!({"secret": {"secretName": name}});
                        self.mount(&format!("{id}-{part}"), &format!("{path}/{part}"), source);
                    }
                }
            }
            VolumeSource::Files { files, .. } => self.mount(id, &path, files_source(files)),
        }
    }

    /// Brings in files that all come from one image.
    fn add_image(&mut self, id: &str, path: &str, files: &[&ImageFile], options: &RenderOptions) {
        let origin = files[0];
        self.pull_secrets.extend(origin.pull_secret.clone());
        if options.image_volumes {
            let mut source = json!({"image": {"reference": origin.image}});
            if let Some(policy) = &origin.pull_policy {
                source["image"]["pullPolicy"] = json!(policy);
            }
            self.mount(id, path, source);
            return;
        }

        let tools = json!({"name": "tools", "mountPath": "/.husk/tools"});
        if self.init_containers.is_empty() {
            self.declare("tools", json!({"emptyDir": {}}));
            let command =
                [HUSK_PATH, "stage", "--into", "/.husk/tools", HUSK_PATH].map(str::to_owned);
            let mounts = std::slice::from_ref(&tools);
            self.init_containers
                .push(container("tools", &options.image, &command, mounts));
        }
        self.mount(id, path, json!({"emptyDir": {}}));
        let mut command = vec![format!("/.husk/tools{HUSK_PATH}")];
        command.extend(["stage", "--into", "/.husk/volume"].map(str::to_owned));
        command.extend(files.iter().map(|file| escape_variables(&file.path)));
        let mounts = [tools, json!({"name": id, "mountPath": "/.husk/volume"})];
        let mut copier = container(id, &origin.image, &command, &mounts);
        if let Some(policy) = &origin.pull_policy {
            copier["imagePullPolicy"] = json!(policy);
        }
        self.init_containers.push(copier);
    }
}

/// The source of a pod's volume that has these files.
fn files_source(files: &PodFiles) -> Value {
    match files {
        PodFiles::ConfigMap { name, optional } => {
            json!({"configMap": {"name": name, "optional": optional}})
        }
        PodFiles::Secret { name, optional } => {
            json!({"secret": {"secretName": name, "optional": optional}})
        }
        PodFiles::DownwardApi(items) => json!({"downwardAPI": {"items": items}}),
        PodFiles::ServiceAccount { .. } => {
            let certificate = json!({"key": "ca.crt", "path": "ca.crt"});
            let namespace =
                json!({"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}});
            json!({"projected": {"sources": [
                {"serviceAccountToken": {"path": "token", "expirationSeconds": TOKEN_SECONDS}},
                {"configMap": {"name": "kube-root-ca.crt", "items": [certificate]}},
                {"downwardAPI": {"items": [namespace]}},
            ]}})
        }
    }
}

pub fn container(name: &str, image: &str, command: &[String], mounts: &[Value]) -> Value {
    json!({
        "name": name,
        "image": image,
        "command": command,
        "volumeMounts": mounts,
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": true,
        },
    })
}
