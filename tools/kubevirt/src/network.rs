//! `spec.networks`, and the interfaces that join the guest to them.

use launcher::{Binding, Ipv4Net, Mac, NetworkRequest, Port, Protocol};
use serde_json::{Map, Value, json};
use spec::limits;

use crate::context::{Context, ISTIO_ANNOTATION};
use crate::field::{Field, Mapping};
use crate::machine::MachineVersion;
use crate::names;

/// The fields of an interface that choose its binding.
pub const BINDINGS: [&str; 7] = [
    "bridge",
    "masquerade",
    "binding",
    "macvtap",
    "passt",
    "passtBinding",
    "slirp",
];
/// The tap that the jailer makes for the pod's `eth0`.
const FIRST_TAP: &str = "husk-tap0";
/// They name the interfaces whose traffic Istio treats as the pod's own. The first is the older.
const ISTIO_INTERFACE_ANNOTATIONS: [&str; 2] = [
    "traffic.sidecar.istio.io/kubevirtInterfaces",
    "istio.io/reroute-virtual-interfaces",
];
/// They ask Calico and Cilium for the MAC address of the pod's own interface.
const MAC_ANNOTATIONS: [&str; 2] = ["cni.projectcalico.org/hwAddr", "cni.cilium.io/mac-address"];
const RESOURCE_ANNOTATION: &str = "k8s.v1.cni.cncf.io/resourceName";

/// The guest's interfaces, and what the pod needs for them.
#[derive(Clone, Debug, Default)]
pub struct Networks {
    pub requests: Vec<NetworkRequest>,
    /// The container's `ports`, which Services and probes can name.
    pub container_ports: Vec<Value>,
    /// What makes Multus add the pod's further interfaces.
    pub annotations: Map<String, Value>,
    /// For the CNI plugin and for Istio, unless the user has said otherwise.
    pub default_annotations: Map<String, Value>,
    /// The device plugins' resources that the networks need, once for each interface.
    pub resources: Vec<String>,
}

/// The kind of an entry of `spec.networks`.
enum NetworkSource<'a> {
    Pod { subnet: Option<Ipv4Net> },
    Multus { name: &'a str, default: bool },
}

/// What the interfaces of one VM depend on.
pub struct NetworkReader<'a> {
    pub context: &'a Context<'a>,
    pub vcpus: u8,
    /// What stable MAC addresses are made from.
    pub instance_id: &'a str,
    /// Whether no other VM has that id. Without its namespace, that cannot be said.
    pub is_id_unique: bool,
    /// Whether the guest keeps its disk, and so remembers its MAC addresses.
    pub is_persistent: bool,
}

impl NetworkReader<'_> {
    pub fn read(&self, networks: &Field, devices: &Mapping) -> Networks {
        let mut unused = read_sources(networks);
        let mut template = NetworkRequest::new(Binding::Bridge);
        if devices.get("networkInterfaceMultiqueue").is_true() {
            template.queue_pairs = u16::from(self.vcpus).min(limits::QUEUES);
        }
        let list = devices.get("interfaces");
        let interfaces = list.items();
        let autoattach = devices.get("autoattachPodInterface").flag() != Some(false);

        let (mut result, mut attachments) = (Networks::default(), Vec::new());
        if interfaces.is_empty() && unused.is_empty() && autoattach {
            let mut request = template.clone();
            self.join_pod_network(&list, "default", &mut request, &mut result);
            result.requests.push(request);
        }
        for item in interfaces {
            let interface = item.object();
            let mut request = template.clone();
            let name = interface.get("name").required_text();
            self.read_interface(&interface, &mut request, &mut result.container_ports);
            let is_absent = interface.get("state").one_of(&["up", "absent"]) == Some("absent");
            let Some(index) = unused.iter().position(|(unused, ..)| *unused == name) else {
                item.refuse(format_args!(
                    "needs a network named {name:?} that no other interface uses"
                ));
                continue;
            };
            let (_, network, source) = unused.remove(index);
            match source {
                _ if is_absent => continue,
                NetworkSource::Pod { subnet } => {
                    request.subnet = subnet.filter(|_| request.binding == Binding::Masquerade);
                    self.join_pod_network(&item, name, &mut request, &mut result);
                }
                NetworkSource::Multus { name: id, default } => {
                    result.resources.extend(self.resource_of(&network, id));
                    if default {
                        let key = "v1.multus-cni.io/default-network";
                        result.annotations.insert(key.to_owned(), json!(id));
                        self.join_pod_network(&item, name, &mut request, &mut result);
                    } else {
                        let link = format!("net{}", attachments.len() + 1);
                        let mac = self.secondary_mac(&item, name, &request);
                        attachments.push(attachment(id, &link, mac));
                        request.interface = Some(link);
                    }
                }
            }
            item.accept(request.validate());
            result.requests.push(request);
        }
        for (_, network, _) in unused {
            network.refuse("has no interface of the same name in domain.devices.interfaces");
        }
        if !attachments.is_empty() {
            let list = Value::Array(attachments).to_string();
            let key = "k8s.v1.cni.cncf.io/networks";
            result.annotations.insert(key.to_owned(), json!(list));
        }
        result
    }

    fn stable_mac(&self, interface: &str) -> Option<Mac> {
        (self.context.version != MachineVersion::V1)
            .then(|| names::mac(self.instance_id, interface))
    }

    fn join_pod_network(
        &self,
        item: &Field,
        name: &str,
        request: &mut NetworkRequest,
        result: &mut Networks,
    ) {
        let mac = request.mac.or(self.stable_mac(name));
        let mut annotate = |keys: [&str; 2], value: String| {
            let annotations = keys.map(|key| (key.to_owned(), json!(value)));
            result.default_annotations.extend(annotations);
        };
        match (request.binding, mac) {
            (Binding::Masquerade, _) => {
                request.mac = mac;
                annotate(ISTIO_INTERFACE_ANNOTATIONS, FIRST_TAP.into());
            }
            (Binding::Tap, _) => {
                item.refuse("has the macvtap binding, which needs a further multus network")
            }
            // The guest takes the pod's MAC address, since many plugins drop frames from any other.
            (_, Some(mac)) => {
                annotate(MAC_ANNOTATIONS, mac.to_string());
                if request.mac.is_none() && self.is_persistent && self.context.makes_pod {
                    item.note(
                        "a bridged guest has its pod's MAC address, which only Calico and Cilium \
                         keep for the next pod; elsewhere use masquerade, or set macAddress",
                    );
                }
            }
            (_, None) => {}
        }
    }

    /// The address to ask Multus for. Other VMs share such a network, so it must be unique.
    fn secondary_mac(&self, item: &Field, name: &str, request: &NetworkRequest) -> Option<Mac> {
        if request.binding == Binding::Masquerade {
            item.refuse("is masqueraded, which works on the pod network only");
        }
        let derived = self.stable_mac(name).filter(|_| self.is_id_unique);
        let mac = request.mac.or(derived);
        if mac.is_none() && self.is_persistent && self.context.makes_pod {
            item.note(
                "its MAC address changes with each pod; set macAddress, or give the VM a namespace",
            );
        }
        mac
    }

    /// The resource that a pod must request to be attached to a network, such as that of a bridge.
    fn resource_of(&self, network: &Field, id: &str) -> Option<String> {
        let (namespace, name) = match id.split_once('/') {
            Some((namespace, name)) => (Some(namespace), name),
            None => (self.context.namespace, id),
        };
        let kind = "NetworkAttachmentDefinition";
        let definition = self.context.references.find(kind, namespace, name);
        if definition.is_none() && self.context.makes_pod {
            network.note(format_args!(
                "if its {kind} names a resource, give that object with --reference, so that the pod requests it"
            ));
        }
        let resource = definition?["metadata"]["annotations"][RESOURCE_ANNOTATION].as_str();
        resource.map(str::to_owned)
    }

    fn read_interface(
        &self,
        interface: &Mapping,
        request: &mut NetworkRequest,
        ports: &mut Vec<Value>,
    ) {
        interface.unsupported(&["sriov"], "host devices cannot be passed through");
        interface.unsupported(&["bootOrder"], "the firmware boots from disks only");
        interface.unsupported(&["portRanges"], "list the ports, or none to forward all");
        let lacking = ["acpiIndex", "dhcpOptions", "pciAddress", "tag"];
        interface.unsupported(&lacking, "Husk's interfaces have no such setting");
        let model = interface.get("model");
        let models = [
            "virtio", "e1000", "e1000e", "igb", "ne2k_pci", "pcnet", "rtl8139",
        ];
        if !matches!(model.one_of(&models), None | Some("virtio")) {
            model.note("the guest gets a virtio interface instead");
        }
        request.binding = self.read_binding(interface);
        let mac = interface.get("macAddress");
        request.mac = mac.text().and_then(|text| mac.accept(parse_mac(text)));
        read_ports(&interface.get("ports"), request, ports);
    }

    fn read_binding(&self, interface: &Mapping) -> Binding {
        let Some((kind, mut field)) = interface.choice(&BINDINGS) else {
            return Binding::Bridge;
        };
        let name = if kind == "binding" {
            field = field.object().get("name");
            field.required_text();
            let plugins = ["passt", "l2bridge", "managedtap", "macvtap", "slirp"];
            field.one_of(&plugins).unwrap_or("bridge")
        } else {
            field.marker();
            kind
        };
        let (binding, note) = match name {
            "bridge" => return Binding::Bridge,
            "masquerade" => return Binding::Masquerade,
            "macvtap" => return Binding::Tap,
            "l2bridge" | "managedtap" => {
                (Binding::Bridge, "it is bridge, with Husk's own DHCP server")
            }
            // passt gives the guest the pod's address, and lets a sidecar keep it too.
            "passt" | "passtBinding" if !self.context.is_true(ISTIO_ANNOTATION) => (
                Binding::Bridge,
                "it is bridge: the guest has the pod's address and all its ports, and sidecars have no network",
            ),
            _ => (
                Binding::Masquerade,
                "it is masquerade: the guest is 10.0.2.2, behind the pod's address",
            ),
        };
        field.note(note);
        binding
    }
}

/// KubeVirt also takes the form `0200.0000.0001`.
fn parse_mac(text: &str) -> Result<Mac, String> {
    if !text.is_ascii() || !text.split('.').map(str::len).eq([4, 4, 4]) {
        return text.parse();
    }
    let octets = text.split('.').flat_map(|group| [&group[..2], &group[2..]]);
    octets.collect::<Vec<_>>().join(":").parse()
}

fn attachment(name: &str, link: &str, mac: Option<Mac>) -> Value {
    let mut attachment = match name.split_once('/') {
        Some((namespace, name)) => json!({"namespace": namespace, "name": name}),
        None => json!({"name": name}),
    };
    attachment["interface"] = json!(link);
    if let Some(mac) = mac {
        attachment["mac"] = json!(mac.to_string());
    }
    attachment
}

fn read_sources<'a>(networks: &Field<'a>) -> Vec<(&'a str, Field<'a>, NetworkSource<'a>)> {
    let mut sources = Vec::new();
    let mut have_default = false;
    for item in networks.items() {
        let network = item.object();
        let name = network.get("name").required_text();
        network.unsupported(&["resourceClaim"], "use pod or multus");
        let source = match network.choice(&["pod", "multus"]) {
            Some(("multus", field)) => {
                let multus = field.object();
                NetworkSource::Multus {
                    name: multus.get("networkName").required_text(),
                    default: multus.get("default").is_true(),
                }
            }
            Some((_, field)) => NetworkSource::Pod {
                subnet: read_subnet(&field.object()),
            },
            None => {
                item.refuse("needs `pod: {}` or multus");
                NetworkSource::Pod { subnet: None }
            }
        };
        let is_default = !matches!(source, NetworkSource::Multus { default: false, .. });
        if is_default && have_default {
            item.refuse("is a second default network, and a pod has one");
        }
        have_default |= is_default;
        sources.push((name, item, source));
    }
    sources
}

fn read_subnet(pod: &Mapping) -> Option<Ipv4Net> {
    let why = "the guest's IPv6 network is fixed";
    pod.unsupported(&["vmIPv6NetworkCIDR"], why);
    let field = pod.get("vmNetworkCIDR");
    let subnet = field.text()?.parse::<Ipv4Net>();
    field.accept(subnet.map_err(|_| "is not an IPv4 subnet such as 10.0.2.0/24"))
}

fn read_ports(list: &Field, request: &mut NetworkRequest, ports: &mut Vec<Value>) {
    for item in list.items() {
        let port = item.object();
        let protocol = port.get("protocol").one_of(&["TCP", "UDP", "SCTP"]);
        let number = port.get("port");
        if !number.is_set() {
            number.refuse("is required");
        }
        let number = number.number(1..=u32::from(u16::MAX)).unwrap_or(1) as u16;
        let mut entry = json!({"containerPort": number, "protocol": protocol.unwrap_or("TCP")});
        if let Some(name) = port.get("name").text() {
            entry["name"] = json!(name);
        }
        ports.push(entry);
        if request.binding == Binding::Masquerade {
            let protocol = match protocol {
                Some("UDP") => Protocol::Udp,
                Some("SCTP") => Protocol::Sctp,
                _ => Protocol::Tcp,
            };
            request.ports.push(Port { protocol, number });
        }
    }
}
