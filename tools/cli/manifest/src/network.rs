//! `spec.networks`, and the interfaces that join the guest to them.

use launcher::{Binding, Ipv4Net, Mac, NetworkRequest, Port, Protocol};
use serde_json::{Map, Value, json};

use crate::field::{Field, Object};

#[derive(Clone, Debug, Default)]
pub struct Networks {
    pub requests: Vec<NetworkRequest>,
    /// The container's `ports`, which Services and probes can name.
    pub container_ports: Vec<Value>,
    /// What makes Multus add the pod's further interfaces.
    pub annotations: Map<String, Value>,
}

enum Source<'a> {
    Pod { subnet: Option<Ipv4Net> },
    Multus { name: &'a str, default: bool },
}

pub fn read(networks: &Field, devices: &Object, vcpus: u8) -> Networks {
    let mut spare = read_sources(networks);
    let multiqueue = devices.get("networkInterfaceMultiqueue").is_true();
    let template = NetworkRequest {
        queue_pairs: if multiqueue { u16::from(vcpus) } else { 1 },
        ..NetworkRequest::new(Binding::Bridge)
    };
    let interfaces = devices.get("interfaces").items();
    let autoattach = devices.get("autoattachPodInterface").flag() != Some(false);

    let mut result = Networks::default();
    if interfaces.is_empty() && spare.is_empty() && autoattach {
        result.requests.push(template.clone());
    }
    let mut attachments = Vec::new();
    for item in interfaces {
        let interface = item.object();
        let mut request = template.clone();
        read_interface(&interface, &mut request, &mut result.container_ports);
        let name = interface.get("name").required_text();
        let Some(index) = spare.iter().position(|(spare, ..)| *spare == name) else {
            item.refuse(format_args!(
                "needs a network named {name:?} that no other interface uses"
            ));
            continue;
        };
        let masquerade = request.binding == Binding::Masquerade;
        match spare.remove(index).2 {
            Source::Pod { subnet } => request.subnet = subnet.filter(|_| masquerade),
            Source::Multus { name, default } if default => {
                let key = "v1.multus-cni.io/default-network";
                result.annotations.insert(key.to_owned(), json!(name));
            }
            Source::Multus { name, .. } => {
                if masquerade {
                    let why = "works on the pod network only";
                    interface.get("masquerade").refuse(why);
                }
                let link = format!("net{}", attachments.len() + 1);
                attachments.push(attachment(name, &link, request.mac));
                request.interface = Some(link);
            }
        }
        item.accept(request.validate());
        result.requests.push(request);
    }
    for (_, network, _) in spare {
        network.refuse("has no interface of the same name in domain.devices.interfaces");
    }
    if !attachments.is_empty() {
        let list = Value::Array(attachments).to_string();
        let key = "k8s.v1.cni.cncf.io/networks";
        result.annotations.insert(key.to_owned(), json!(list));
    }
    result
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

fn read_sources<'a>(networks: &Field<'a>) -> Vec<(&'a str, Field<'a>, Source<'a>)> {
    let mut sources = Vec::new();
    let mut have_default = false;
    for item in networks.items() {
        let network = item.object();
        let name = network.get("name").required_text();
        network.unsupported(&["resourceClaim"], "use pod or multus");
        let source = match network.choice(&["pod", "multus"]) {
            Some(("multus", field)) => {
                let multus = field.object();
                Source::Multus {
                    name: multus.get("networkName").required_text(),
                    default: multus.get("default").is_true(),
                }
            }
            Some((_, field)) => Source::Pod {
                subnet: read_subnet(&field.object()),
            },
            None => {
                item.refuse("needs `pod: {}` or multus");
                Source::Pod { subnet: None }
            }
        };
        let is_default = !matches!(source, Source::Multus { default: false, .. });
        if is_default && have_default {
            item.refuse("is a second default network, and a pod has one");
        }
        have_default |= is_default;
        sources.push((name, item, source));
    }
    sources
}

fn read_subnet(pod: &Object) -> Option<Ipv4Net> {
    let why = "the guest's IPv6 network is fixed";
    pod.unsupported(&["vmIPv6NetworkCIDR"], why);
    let field = pod.get("vmNetworkCIDR");
    let subnet = field.text()?.parse::<Ipv4Net>();
    field.accept(subnet.map_err(|_| "is not an IPv4 subnet such as 10.0.2.0/24"))
}

fn read_interface(interface: &Object, request: &mut NetworkRequest, ports: &mut Vec<Value>) {
    let bindings = [
        "binding",
        "macvtap",
        "passt",
        "passtBinding",
        "slirp",
        "sriov",
    ];
    interface.unsupported(&bindings, "use bridge or masquerade");
    interface.unsupported(&["bootOrder"], "the firmware boots from disks only");
    interface.unsupported(&["portRanges"], "list the ports, or none to forward all");
    let lacking = ["acpiIndex", "dhcpOptions", "pciAddress", "tag"];
    interface.unsupported(&lacking, "Husk's interfaces have no such setting");
    interface.get("model").one_of(&["virtio"]);
    interface.get("state").one_of(&["up"]);

    if let Some((binding, field)) = interface.choice(&["bridge", "masquerade"]) {
        field.object();
        if binding == "masquerade" {
            request.binding = Binding::Masquerade;
        }
    }
    let mac = interface.get("macAddress");
    request.mac = mac.text().and_then(|text| mac.accept(text.parse::<Mac>()));

    for item in interface.get("ports").items() {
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
