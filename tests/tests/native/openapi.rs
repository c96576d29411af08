//! Holds the OpenAPI document against the running server.

use std::collections::BTreeSet;

use husk_tests::*;

const NO_ROUTE: &str = "Invalid request method and/or path";

fn document() -> Value {
    serde_saphyr::from_str(include_str!("../../../resources/openapi.yaml")).unwrap()
}

fn resolve<'a>(document: &'a Value, schema: &'a Value) -> &'a Value {
    schema["$ref"]
        .as_str()
        .map_or(schema, |link| document.pointer(&link[1..]).expect(link))
}

/// The path with its parameters filled in, the method, and the operation.
fn operations(document: &Value) -> Vec<(String, String, &Value)> {
    let mut all = Vec::new();
    for (pattern, entry) in document["paths"].as_object().unwrap() {
        let path = match (pattern.split_once('{'), pattern.split_once('}')) {
            (Some((start, _)), Some((_, end))) => format!("{start}x{end}"),
            _ => pattern.clone(),
        };
        let methods = ["get", "put", "patch", "post", "delete"];
        all.extend(methods.map(|method| (path.clone(), method.to_uppercase(), &entry[method])));
    }
    all
}

fn json_schema(holder: &Value) -> &Value {
    &holder["content"]["application/json"]["schema"]
}

fn assert_fits(document: &Value, schema: &Value, value: &Value, place: &str) {
    let schema = resolve(document, schema);
    let kind = match value {
        Value::Null => {
            let is_listed = schema["enum"]
                .as_array()
                .is_none_or(|choices| choices.contains(value));
            return assert!(
                schema["nullable"] == true && is_listed,
                "{place} may not be null"
            );
        }
        Value::Bool(_) => "boolean",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    assert_eq!(schema["type"], kind, "{place}");
    assert!(
        schema["enum"]
            .as_array()
            .is_none_or(|choices| choices.contains(value)),
        "{place} is {value}"
    );
    for name in schema["required"].as_array().into_iter().flatten() {
        assert!(
            !value[name.as_str().unwrap()].is_null(),
            "{place} lacks {name}"
        );
    }
    for (name, field) in value
        .as_object()
        .into_iter()
        .flatten()
        .filter(|_| schema["properties"].is_object())
    {
        assert!(
            schema["properties"].get(name).is_some(),
            "{place}.{name} is not documented"
        );
        assert_fits(
            document,
            &schema["properties"][name],
            field,
            &format!("{place}.{name}"),
        );
    }
    value
        .as_array()
        .into_iter()
        .flatten()
        .for_each(|item| assert_fits(document, &schema["items"], item, place));
}

#[test]
fn every_null_in_the_configuration_is_documented() {
    let netns = Netns::new();
    netns.add_tap("tap0", "10.0.0.1/24");
    let (document, vmm) = (document(), Launch::default().netns(&netns).spawn());
    let check = || {
        let schema = &document["components"]["schemas"]["VmConfig"];
        assert_fits(&document, schema, &vmm.api.get("/vm/config"), "config");
    };
    check();
    vmm.write("disk", &[0; 2 << 20]);
    let limiter = json!({"ops": {"size": 1, "refill_time": 1}});
    vmm.api.put(
        "/vm/config",
        json!({
            "boot-source": {"kernel_image_path": test_guest()},
            "drives": [
                {"drive_id": "a", "is_root_device": false, "path_on_host": "disk", "rate_limiter": limiter},
                {"drive_id": "b", "is_root_device": false, "socket": "backend"},
                {"drive_id": "c", "is_root_device": false, "bus": "scsi", "cdrom": true},
            ],
            "network-interfaces": [{"iface_id": "a", "host_dev_name": "tap0", "rx_rate_limiter": {}}],
            "filesystems": [{"fs_id": "a", "tag": "a", "socket": "files"}],
            "pmem": [{"id": "a", "path_on_host": "disk"}],
            "mmds-config": {"network_interfaces": ["a"]},
            "vsock": {"guest_cid": 3, "uds_path": "vsock"},
            "entropy": {},
            "serial": {},
        }),
    );
    check();
}

#[test]
fn the_server_has_the_documented_operations_and_answers_as_documented() {
    let (document, mut vmm) = (document(), Vmm::spawn());
    vmm.write("disk", &[0; 512]);
    vmm.add_drive(
        "disk",
        "disk",
        json!({"serial": "s", "rate_limiter": {"ops": {"size": 1, "refill_time": 1}}}),
    );
    vmm.api.put(
        "/balloon",
        json!({"amount_mib": 0, "deflate_on_oom": true, "stats_polling_interval_s": 1}),
    );
    vmm.api
        .put("/hotplug/memory", json!({"total_size_mib": 128}));
    vmm.api.put(
        "/console",
        json!({"ports": [{"console": true, "file": "out"}]}),
    );
    vmm.boot_guest("spin");
    vmm.process.stdout.expect("guest: ready");
    for (path, method, operation) in operations(&document) {
        if (method.as_str(), path.as_str()) == ("GET", "/events") {
            let line = vmm.api.events().line_after("{");
            let event = format!("{{{line}").parse().unwrap();
            assert_fits(
                &document,
                &document["components"]["schemas"]["Event"],
                &event,
                "an event",
            );
            continue;
        }
        let (response, place) = (
            vmm.api.request(&method, &path, Value::Null),
            format!("{method} {path}"),
        );
        assert_eq!(
            response.body.contains(NO_ROUTE),
            operation.is_null(),
            "{place}: {}",
            response.body
        );
        let documented = &operation["responses"][response.status.to_string()];
        if response.status >= 400 {
            assert_fits(
                &document,
                &document["components"]["schemas"]["Fault"],
                &response.json(),
                &place,
            );
        } else if json_schema(documented).is_object() {
            assert_fits(&document, json_schema(documented), &response.json(), &place);
        } else {
            assert!(documented.is_object(), "{place} gave {}", response.status);
        }
    }
}

/// The names that a refusal lists as expected.
fn expected_names(refusal: &str) -> BTreeSet<&str> {
    let (_, list) = refusal
        .split_once("expected")
        .unwrap_or_else(|| panic!("{refusal}"));
    list.split('`').skip(1).step_by(2).collect()
}

/// Sends an unknown field at every level of a body; `wrap` makes a whole body around a value.
fn compare_fields(
    document: &Value,
    schema: &Value,
    refuse: &dyn Fn(Value) -> String,
    wrap: &dyn Fn(Value) -> Value,
) {
    let schema = resolve(document, schema);
    if schema["type"] == "array" {
        return compare_fields(document, &schema["items"], refuse, &|item| {
            wrap(json!([item]))
        });
    }
    let Some(properties) = schema["properties"].as_object() else {
        return;
    };
    let refusal = refuse(wrap(json!({"no-such-field": 1})));
    assert_eq!(
        expected_names(&refusal),
        properties.keys().map(String::as_str).collect(),
        "{refusal}"
    );
    for (name, field) in properties {
        compare_fields(document, field, refuse, &|value| wrap(json!({name: value})));
    }
}

#[test]
fn request_bodies_have_the_documented_fields() {
    let (document, vmm) = (document(), Vmm::spawn());
    for (path, method, operation) in operations(&document) {
        // The agent's bodies are its protocol's, and the whole configuration is made of the others.
        if !path.starts_with("/agent") && path != "/vm/config" {
            let refuse = |body| vmm.api.request(&method, &path, body).fault();
            compare_fields(
                &document,
                json_schema(&operation["requestBody"]),
                &refuse,
                &|body| body,
            );
        }
    }
}
