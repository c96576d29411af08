//! What an eviction does, up to the point at which a guest is needed.

use husk_tests::*;

use super::kubelet::Kubelet;
use crate::kubevirt_api::virtual_machine;

#[test]
fn an_eviction_follows_the_strategy() {
    let (_controller, node) = (Controller::start(&[]), Kubelet::new("evictions"));
    let start = |name, strategy: &str, binding: &str| {
        let mut vm = virtual_machine(name, "Always");
        let spec = &mut vm["spec"]["template"]["spec"];
        spec["evictionStrategy"] = json!(strategy);
        spec["domain"]["devices"]["interfaces"] = json!([{"name": "default", binding: {}}]);
        node.apply(vm);
        node.run(name)
    };
    let pod = start("if-possible", "LiveMigrateIfPossible", "bridge");
    node.evict(&pod, "").unwrap();
    let pod = start("bridged", "LiveMigrate", "bridge");
    assert_contains(&node.evict(&pod, "").unwrap_err(), "use masquerade");
    node.kubectl(&format!(
        r#"patch pod {pod} --type merge -p {{"metadata":{{"ownerReferences":null}}}}"#
    ));
    assert_contains(&node.evict(&pod, "").unwrap_err(), "use masquerade");
    assert_contains(
        &node.put("vm/bridged/migrate", json!({})).unwrap_err(),
        "use masquerade",
    );

    let pod = start("external", "External", "masquerade");
    let evacuation_node = || node.get("vmi/external")["status"]["evacuationNodeName"].clone();
    node.evict(&pod, "?dryRun=All").unwrap_err();
    assert!(evacuation_node().is_null());
    assert_contains(
        &node.evict(&pod, "").unwrap_err(),
        "Eviction triggered evacuation",
    );
    assert_eq!(evacuation_node(), "evictions");

    let pod = start("moving", "LiveMigrate", "masquerade");
    node.evict(&pod, "").unwrap_err();
    let target = node.new_pod("moving");
    assert_contains(
        &target["spec"]["containers"][0]["command"].to_string(),
        "--incoming",
    );
    node.wait_status("moving", "Migrating");
    assert_eq!(node.kubectl("get vmim -o name").lines().count(), 1);

    // This is `virtctl migrate-cancel`.
    node.kubectl("delete vmim -l kubevirt.io/vmi-name=moving");
    node.wait_event("moving", "it was cancelled");
    wait_until("the target to go", || node.pods("moving").len() == 1);
    node.wait_status("moving", "Running");
    assert_eq!(node.pods("moving")[0]["metadata"]["name"], pod);
}
