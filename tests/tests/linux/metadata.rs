//! The metadata service without tokens. `fctools` has it with them.

use husk_tests::*;

#[test]
fn version_1_answers_a_guest_that_has_only_a_default_route() {
    let netns = Netns::new();
    netns.add_tap("tap0", "10.0.0.1/24");
    let mut vmm = Launch::default().netns(&netns).spawn();
    let interface = json!({"iface_id": "eth0", "host_dev_name": "tap0"});
    vmm.api.put("/network-interfaces/eth0", interface);
    let config = json!({"network_interfaces": ["eth0"], "ipv4_address": "169.254.7.7"});
    vmm.api.put("/mmds/config", config);
    vmm.api
        .put("/mmds", json!({"a": {"text": "café", "more": {"b": "c"}}}));
    vmm.boot_linux("");
    vmm.shell("ip address add 10.0.0.2/24 dev eth0; ip link set eth0 up; ip route add default via 10.0.0.1");
    let mut get = |flags: &str, path: &str| {
        vmm.shell(&format!(
            "wget -qO- {flags} http://169.254.7.7{path} 2>&1 || true"
        ))
    };
    assert_eq!(get("", "/a/text"), "café");
    assert_eq!(get("", "/a").lines().collect::<Vec<_>>(), ["more/", "text"]);
    assert_eq!(
        get("--header 'Accept: application/json'", "/a/more"),
        r#"{"b":"c"}"#
    );
    assert_contains(&get("", "/b"), "404");
}
