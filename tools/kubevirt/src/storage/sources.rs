//! The entries of `spec.volumes`.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use crate::command::VM_CONTAINER;
use crate::context::Context;
use crate::field::{Field, Mapping};
use crate::machine::{
    CloudInit, CloudInitData, ImageFile, PodFiles, SeedKind, Volume, VolumeSource,
};
use crate::quantity::MIB;
use crate::user_data::user_data_problem;

const MAX_EMPTY_DISK_MIB: u64 = 64 << 20;
const SOURCES: [&str; 12] = [
    "containerDisk",
    "registryDisk",
    "persistentVolumeClaim",
    "dataVolume",
    "ephemeral",
    "emptyDisk",
    "cloudInitNoCloud",
    "cloudInitConfigDrive",
    "configMap",
    "secret",
    "serviceAccount",
    "downwardAPI",
];
const OTHER_SOURCES: [&str; 6] = [
    "containerPath",
    "downwardMetrics",
    "hostDisk",
    "iscsi",
    "memoryDump",
    "sysprep",
];

/// An entry of `spec.volumes`, and where it stands.
pub struct DeclaredVolume<'a> {
    pub name: &'a str,
    pub field: Field<'a>,
    /// `None` if its source was refused.
    pub volume: Option<Volume>,
}

pub fn read<'a>(list: &Field<'a>, context: &Context) -> Vec<DeclaredVolume<'a>> {
    let mut volumes: Vec<DeclaredVolume<'a>> = Vec::new();
    let (mut seeds, mut accounts) = (0, 0);
    for item in list.items() {
        let volume = item.object();
        let name = volume.get("name").label();
        if volumes.iter().any(|other| other.name == name) {
            volume.get("name").refuse("is another volume's too");
        }
        volume.unsupported(&OTHER_SOURCES, "Husk has no such kind of volume");
        let source = volume.choice(&SOURCES);
        match source.as_ref().map(|(kind, _)| *kind) {
            None if !OTHER_SOURCES.iter().any(|key| item.child(key).is_set()) => {
                item.refuse("needs a source, such as containerDisk or persistentVolumeClaim")
            }
            Some("cloudInitNoCloud" | "cloudInitConfigDrive") => {
                seeds += 1;
                if seeds > 1 {
                    item.refuse("is a second cloud-init volume, and cloud-init reads only one");
                }
            }
            Some("serviceAccount") => {
                accounts += 1;
                if accounts > 1 {
                    item.refuse("is a second serviceAccount volume, and a pod has one account");
                }
            }
            _ => {}
        }
        let volume = source.map(|(kind, field)| Volume {
            name: name.to_owned(),
            source: read_source(kind, &field, context),
        });
        volumes.push(DeclaredVolume {
            name,
            field: item,
            volume,
        });
    }
    volumes
}

fn read_source(kind: &str, field: &Field, context: &Context) -> VolumeSource {
    let source = field.object();
    match kind {
        "containerDisk" | "registryDisk" => {
            VolumeSource::ContainerDisk(image_file(&source, "path", Some("/disk")))
        }
        "persistentVolumeClaim" | "dataVolume" => claim(kind, &source, context),
        "ephemeral" => claim(kind, &source.get("persistentVolumeClaim").object(), context),
        "emptyDisk" => {
            let capacity = source.get("capacity");
            if !capacity.is_set() {
                capacity.refuse("is required");
            }
            let bytes = capacity.mebibytes(MAX_EMPTY_DISK_MIB).unwrap_or(0) * MIB;
            VolumeSource::Empty { bytes }
        }
        "cloudInitNoCloud" => cloud_init(&source, SeedKind::NoCloud),
        "cloudInitConfigDrive" => cloud_init(&source, SeedKind::ConfigDrive),
        _ => files(kind, &source),
    }
}

fn claim(kind: &str, source: &Mapping, context: &Context) -> VolumeSource {
    let (is_data_volume, ephemeral) = (kind == "dataVolume", kind == "ephemeral");
    let field = source.get(if is_data_volume { "name" } else { "claimName" });
    let name = field.required_text();
    let mut claim = context.claim(name);
    claim.is_imported |= is_data_volume;
    if context.makes_pod && claim.is_block.is_none() {
        field.note(
            "the claim's volume mode cannot be known, and is taken to be Filesystem; if it is \
             Block, the pod will not start until --block-claim or --reference says so",
        );
    }
    if context.makes_pod && claim.is_imported {
        field.note(
            "on CSI storage the pod waits for the import; on other storage, install Husk's \
             datavolumes.yaml, or the pod keeps the import from starting",
        );
    }
    let hotpluggable = source.get("hotpluggable");
    if context.makes_pod {
        hotpluggable.note_if_asked(
            "the disk is there from the start, and taking it out of the manifest applies at the next",
        );
    }
    VolumeSource::Claim {
        name: name.to_owned(),
        claim,
        read_only: source.get("readOnly").is_true() || ephemeral,
        ephemeral,
        hotpluggable: hotpluggable.is_true() && !ephemeral,
    }
}

fn files(kind: &str, source: &Mapping) -> VolumeSource {
    let name = |key| source.get(key).required_text().to_owned();
    let files = match kind {
        "configMap" => PodFiles::ConfigMap {
            name: name("name"),
            optional: source.get("optional").is_true(),
        },
        "secret" => PodFiles::Secret {
            name: name("secretName"),
            optional: source.get("optional").is_true(),
        },
        "serviceAccount" => PodFiles::ServiceAccount {
            name: name("serviceAccountName"),
        },
        _ => PodFiles::DownwardApi(source.get("fields").items().iter().map(pod_field).collect()),
    };
    let label = source.get("volumeLabel").text().unwrap_or("cfgdata").into();
    VolumeSource::Files { files, label }
}

/// An item of a downwardAPI volume. It is the same in a pod, and the API server checks it.
fn pod_field(field: &Field) -> Value {
    let item = field.object();
    item.get("path").required_text();
    item.ignore(&["mode"]);
    let mut result = Value::Object(field.map());
    match item.choice(&["fieldRef", "resourceFieldRef"]) {
        Some(("fieldRef", _)) => {}
        // The manifest names KubeVirt's container.
        Some((key, reference)) => {
            result[key] = Value::Object(reference.map());
            result[key]["containerName"] = json!(VM_CONTAINER);
        }
        None => field.refuse("needs fieldRef or resourceFieldRef"),
    }
    result
}

fn cloud_init(source: &Mapping, kind: SeedKind) -> VolumeSource {
    let data = |keys: &[&'static str]| {
        let (key, field) = source.choice(keys)?;
        if key.ends_with("Ref") {
            let name = field.object().get("name").required_text();
            return Some(CloudInitData::Secret(name.to_owned()));
        }
        let text = field.text()?;
        let bytes = if key.ends_with("Base64") {
            let packed: String = text.split_ascii_whitespace().collect();
            let decoded = BASE64_STANDARD.decode(packed);
            field.accept(decoded.map_err(|error| format!("is not base64: {error}")))?
        } else {
            text.as_bytes().to_vec()
        };
        if key.starts_with("userData")
            && let Some(problem) = user_data_problem(&bytes)
        {
            field.note(problem);
        }
        Some(CloudInitData::Inline(bytes))
    };
    VolumeSource::CloudInit(CloudInit {
        kind,
        // KubeVirt's guides write userDataSecretRef, and its API secretRef.
        user_data: data(&[
            "userData",
            "userDataBase64",
            "secretRef",
            "userDataSecretRef",
        ]),
        network_data: data(&["networkData", "networkDataBase64", "networkDataSecretRef"]),
    })
}

pub fn image_file(source: &Mapping, path_key: &'static str, default: Option<&str>) -> ImageFile {
    let path = source.get(path_key);
    if default.is_none() && (!path.is_set() || *path.value == "") {
        path.refuse("is required");
    }
    let policy = source.get("imagePullPolicy");
    let policy = policy.one_of(&["Always", "IfNotPresent", "Never"]);
    let default = default.unwrap_or_default();
    ImageFile {
        image: source.get("image").required_text().to_owned(),
        path: path.image_path().unwrap_or_else(|| default.to_owned()),
        pull_policy: policy.map(str::to_owned),
        pull_secret: source.get("imagePullSecret").owned_text(),
    }
}

impl Field<'_> {
    /// A path inside a container image.
    pub fn image_path(&self) -> Option<String> {
        let path = self.owned_text()?;
        if !path.starts_with('/') || path.split('/').any(|step| step == "..") {
            self.refuse("must be an absolute path with no \"..\" in it");
        }
        Some(path)
    }
}
