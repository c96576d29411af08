//! Turns VMs into Pods and StatefulSets that pass the `restricted` Pod Security level.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use crate::document::{Entry, Manifest, Refusal, Set, Vm};
use crate::instance::Instance;
use crate::machine::{Data, ImageFile, Machine, Volume, VolumeSource};
use crate::volumes::{KERNEL_VOLUME, VOLUMES_FOLDER};

/// The name that `tools/dev package` gives the image.
pub const DEFAULT_IMAGE: &str = concat!("localhost/husk:", env!("CARGO_PKG_VERSION"));
/// Where the image has the command.
pub const HUSK: &str = "/usr/bin/husk";

const RESOURCE: &str = "husk.io/kvm";
const VM_LABEL: &str = "husk.io/vm";
const INSTANCE_ANNOTATION: &str = "husk.io/instance";
/// A pod's annotations may take 256 KiB, and `kubectl apply` stores a second, escaped copy.
const MAX_INSTANCE_SIZE: usize = 100 << 10;
/// The owner of the files in a containerDisk.
const USER: u32 = 107;
/// Time for `husk run` to flush the disks after the guest's own grace period.
const EXTRA_GRACE_SECONDS: u64 = 10;
const MILLICORES_PER_VCPU: u64 = 100;

#[derive(Clone, Debug)]
pub struct RenderOptions {
    /// Husk's own image.
    pub image: String,
    /// Claims that are block devices, beside those that the manifest itself shows to be.
    pub block_claims: Vec<String>,
    /// Mount containerDisks instead of copying them, which the container runtime must support.
    pub image_volumes: bool,
}

impl Default for RenderOptions {
    fn default() -> Self {
        Self {
            image: DEFAULT_IMAGE.to_owned(),
            block_claims: Vec::new(),
            image_volumes: false,
        }
    }
}

impl Manifest {
    /// The objects to apply, as YAML. Those that are not VMs are passed on unchanged.
    pub fn render(&self, options: &RenderOptions) -> Result<String, Refusal> {
        let mut options = options.clone();
        let declared = self.entries.iter().filter_map(block_claim);
        options.block_claims.extend(declared);
        let mut objects = Vec::new();
        for entry in &self.entries {
            objects.push(match entry {
                Entry::Vm(vm) => workload(vm, &options)?,
                Entry::Other(object) => object.clone(),
            });
        }
        // Quoted, no string can be taken for a number, a date or a boolean.
        let style = serde_saphyr::ser_options! { quote_all: true };
        serde_saphyr::to_string_multiple_with_options(&objects, style).map_err(Refusal::whole)
    }
}

/// Keeps Kubernetes from expanding `$(NAME)` in a word of a command.
pub fn literal(word: &str) -> String {
    word.replace('$', "$$")
}

/// What the pod uses beside guest RAM: the programs, each vCPU, and the host's page tables.
fn overhead_mib(machine: &Machine) -> u64 {
    32 + u64::from(machine.config.vcpu_count) + machine.config.mem_size_mib.div_ceil(128)
}

fn block_claim(entry: &Entry) -> Option<String> {
    let Entry::Other(object) = entry else {
        return None;
    };
    let spec = &object["spec"];
    let is_claim = object["kind"] == "PersistentVolumeClaim" || object["kind"] == "DataVolume";
    let mut places = [spec, &spec["pvc"], &spec["storage"]].into_iter();
    let is_block = places.any(|place| place["volumeMode"] == "Block");
    let name = object["metadata"]["name"].as_str()?;
    (is_claim && is_block).then(|| name.to_owned())
}

fn workload(vm: &Vm, options: &RenderOptions) -> Result<Value, Refusal> {
    let name = &vm.instance.machine.name;
    let mut metadata = pod_metadata(vm)?;
    let mut spec = pod_spec(&vm.instance, options);
    let mut object = if let Some(set) = &vm.set {
        stateful_set(name, set, metadata, spec)
    } else {
        metadata["name"] = json!(name);
        spec["hostname"] = json!(vm.instance.machine.hostname);
        spec["restartPolicy"] = json!("Never");
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    };
    if let Some(namespace) = &vm.namespace {
        object["metadata"]["namespace"] = json!(namespace);
    }
    Ok(object)
}

fn stateful_set(name: &str, set: &Set, pod_metadata: Value, pod_spec: Value) -> Value {
    let service = pod_spec["subdomain"].as_str().unwrap_or(name);
    json!({
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {
            "name": name,
            "labels": set.metadata.labels,
            "annotations": set.metadata.annotations,
        },
        "spec": {
            "replicas": u8::from(set.running),
            "serviceName": service,
            "selector": {"matchLabels": {VM_LABEL: name}},
            // As in KubeVirt, a changed template waits for the VM's next start.
            "updateStrategy": {"type": "OnDelete"},
            "template": {"metadata": pod_metadata, "spec": pod_spec},
        },
    })
}

fn pod_metadata(vm: &Vm) -> Result<Value, Refusal> {
    let name = &vm.instance.machine.name;
    let instance = json!({
        "apiVersion": "kubevirt.io/v1",
        "kind": "VirtualMachineInstance",
        "metadata": {"name": name},
        "spec": vm.instance.source,
    })
    .to_string();
    if instance.len() > MAX_INSTANCE_SIZE {
        return Err(Refusal::whole(format_args!(
            "{name} is over the {} KiB that fit in a pod; move its cloud-init data to a Secret",
            MAX_INSTANCE_SIZE >> 10
        )));
    }
    let mut labels = vm.pod_metadata.labels.clone();
    // KubeVirt sets the second, so Services select by it.
    for key in [VM_LABEL, "vm.kubevirt.io/name"] {
        labels.insert(key.to_owned(), json!(name));
    }
    let mut annotations = vm.pod_metadata.annotations.clone();
    annotations.extend(vm.instance.annotations.clone());
    annotations.insert(INSTANCE_ANNOTATION.to_owned(), json!(instance));
    let default_container = "kubectl.kubernetes.io/default-container";
    annotations.insert(default_container.to_owned(), json!("vm"));
    Ok(json!({"labels": labels, "annotations": annotations}))
}

fn pod_spec(instance: &Instance, options: &RenderOptions) -> Value {
    let machine = &instance.machine;
    let storage = Storage::of(machine, options);
    let command = [HUSK, "run", "/etc/husk/instance.json"].map(str::to_owned);
    let mut vm = container("vm", &options.image, &command, &storage.mounts);
    vm["env"] = json!([{"name": "TMPDIR", "value": "/var/tmp"}]);
    vm["resources"] = resources(instance);
    vm["terminationMessagePolicy"] = json!("FallbackToLogsOnError");
    for (key, value) in &instance.container {
        vm[key] = value.clone();
    }
    set_unless_empty(&mut vm, "volumeDevices", storage.devices);

    let mut spec = Value::Object(instance.pod.clone());
    spec["containers"] = json!([vm]);
    spec["volumes"] = json!(storage.volumes);
    spec["automountServiceAccountToken"] = json!(false);
    spec["enableServiceLinks"] = json!(false);
    let grace = machine.grace_period.as_secs() + EXTRA_GRACE_SECONDS;
    spec["terminationGracePeriodSeconds"] = json!(grace);
    spec["securityContext"] = json!({
        "runAsNonRoot": true,
        "runAsUser": USER,
        "runAsGroup": USER,
        "fsGroup": USER,
        "fsGroupChangePolicy": "OnRootMismatch",
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    set_unless_empty(&mut spec, "initContainers", storage.init_containers);
    let secrets = storage.pull_secrets.iter();
    let secrets = secrets.map(|name| json!({"name": name})).collect();
    set_unless_empty(&mut spec, "imagePullSecrets", secrets);
    spec
}

fn set_unless_empty(object: &mut Value, key: &str, items: Vec<Value>) {
    if !items.is_empty() {
        object[key] = Value::Array(items);
    }
}

fn container(name: &str, image: &str, command: &[String], mounts: &[Value]) -> Value {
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

fn resources(instance: &Instance) -> Value {
    let (machine, asked) = (&instance.machine, &instance.resources);
    let overhead = overhead_mib(machine);
    let (mut requests, mut limits) = (asked.requests.clone(), asked.limits.clone());
    let set = |list: &mut Map<String, Value>, key: &str, amount: String| {
        list.insert(key.to_owned(), Value::String(amount));
    };
    let mut memory = asked
        .memory_request_mib
        .unwrap_or(machine.config.mem_size_mib);
    if !asked.overcommit_overhead {
        memory += overhead;
    }
    set(&mut requests, "memory", format!("{memory}Mi"));
    if let Some(limit) = asked.memory_limit_mib {
        set(&mut limits, "memory", format!("{}Mi", limit + overhead));
    }
    if !requests.contains_key("cpu") && !limits.contains_key("cpu") {
        let share = MILLICORES_PER_VCPU * u64::from(machine.config.vcpu_count);
        set(&mut requests, "cpu", format!("{share}m"));
    }
    set(&mut limits, RESOURCE, "1".to_owned());
    json!({"requests": requests, "limits": limits})
}

/// The parts of a pod that lay its volumes out as [`Volumes`](crate::Volumes) expects.
#[derive(Default)]
struct Storage {
    volumes: Vec<Value>,
    mounts: Vec<Value>,
    devices: Vec<Value>,
    init_containers: Vec<Value>,
    pull_secrets: BTreeSet<String>,
}

impl Storage {
    fn of(machine: &Machine, options: &RenderOptions) -> Self {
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
        for (index, disk) in machine.disks.iter().enumerate() {
            storage.add_volume(&format!("disk-{index}"), &disk.volume, options);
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
                name, read_only, ..
            } => {
                let source =
                    json!({"persistentVolumeClaim": {"claimName": name, "readOnly": read_only}});
                if options.block_claims.contains(name) {
                    self.declare(id, source);
                    self.devices.push(json!({"name": id, "devicePath": path}));
                } else {
                    self.mount(id, &path, source);
                }
            }
            VolumeSource::Empty { .. } => {}
            VolumeSource::CloudInit(seed) => {
                for (part, data) in [("user", &seed.user_data), ("network", &seed.network_data)] {
                    if let Some(Data::Secret(name)) = data {
                        let source = json!({"secret": {"secretName": name}});
                        self.mount(&format!("{id}-{part}"), &format!("{path}/{part}"), source);
                    }
                }
            }
            VolumeSource::ConfigMap { name, optional, .. } => {
                let source = json!({"configMap": {"name": name, "optional": optional}});
                self.mount(id, &path, source);
            }
            VolumeSource::Secret { name, optional, .. } => {
                let source = json!({"secret": {"secretName": name, "optional": optional}});
                self.mount(id, &path, source);
            }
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
            let command = [HUSK, "stage", "--into", "/.husk/tools", HUSK].map(str::to_owned);
            let mounts = std::slice::from_ref(&tools);
            self.add_init_container(container("tools", &options.image, &command, mounts));
        }
        self.mount(id, path, json!({"emptyDir": {}}));
        let mut command = vec![format!("/.husk/tools{HUSK}")];
        command.extend(["stage", "--into", "/.husk/volume"].map(str::to_owned));
        command.extend(files.iter().map(|file| literal(&file.path)));
        let mounts = [tools, json!({"name": id, "mountPath": "/.husk/volume"})];
        let mut copier = container(id, &origin.image, &command, &mounts);
        if let Some(policy) = &origin.pull_policy {
            copier["imagePullPolicy"] = json!(policy);
        }
        self.add_init_container(copier);
    }

    fn add_init_container(&mut self, mut container: Value) {
        // A namespace with a quota takes no container that leaves these out.
        container["resources"] = json!({
            "requests": {"cpu": "10m", "memory": "32Mi"},
            "limits": {"cpu": "1", "memory": "128Mi"},
        });
        self.init_containers.push(container);
    }
}
