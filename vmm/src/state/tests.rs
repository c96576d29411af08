//! The files in `tests/fixtures/version-1`, which the release that wrote format 1 saved.

use std::collections::BTreeMap;

use ciborium::Value as Cbor;
use serde_json::{Value, json};

use super::*;

fn fixture(name: &str) -> Vec<u8> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/version-1");
    std::fs::read(format!("{folder}/{name}.state")).unwrap()
}

/// The components as any CBOR reader sees them, with no knowledge of their types.
fn components(name: &str) -> Value {
    let (_, state) = read(fixture(name).as_slice()).unwrap();
    let outer: BTreeMap<String, BTreeMap<String, Cbor>> =
        Cbor::serialized(&state).unwrap().deserialized().unwrap();
    let decode = |component: &BTreeMap<String, Cbor>| {
        let bytes = component["data"].as_tag().unwrap().1.as_bytes().unwrap();
        json!(ciborium::from_reader::<Cbor, _>(bytes.as_slice()).unwrap())
    };
    outer
        .iter()
        .map(|(id, it)| (id.clone(), decode(it)))
        .collect()
}

#[test]
fn every_device_of_a_linux_guest_comes_through_the_migration_with_its_values() {
    for name in ["linux-pci", "linux-mmio"] {
        let saved = components(name);
        let expected = [
            (
                "block:disk",
                json!({"sectors": 2048, "max_segment_len": 256 << 10}),
            ),
            (
                "block:second",
                json!({"sectors": 6144, "max_segment_len": 256 << 10}),
            ),
            ("balloon", json!({"actual_pages": 1024})),
            ("console", json!({"outbox": [], "ports": [[true, true]]})),
            ("net:eth0", json!({"active_pairs": 1})),
            (
                "pmem:p",
                json!({"addresses": {"start": 5u64 << 30, "end": (5u64 << 30) + (2 << 20)}}),
            ),
            ("vsock", json!({"next_host_port": 1 << 30})),
        ];
        for (id, value) in expected {
            assert_eq!(saved[id], value, "{id} of {name}");
            assert_eq!(saved[format!("{id}/transport")]["core"]["status"], 15);
        }
        assert_eq!(saved["mem"]["requested"], 4 << 20);
        assert_eq!(
            saved["mem"]["plugged"].as_array().unwrap()[..3],
            [true, true, false]
        );
        assert_eq!(saved["rtc"]["cmos"][0x5f], 1);
        assert_eq!(saved["vm"]["has_pmu"], true);
        assert_eq!(saved["vcpu:1"]["tsc_khz"], 3_499_912);
        let msrs = saved["vcpu:1"]["msrs"].as_array().unwrap();
        assert!(msrs.contains(&json!([0x345, 0x2000])));
    }
}

#[test]
fn devices_stay_at_their_addresses_with_their_queues() {
    let (pci, mmio) = (components("linux-pci"), components("linux-mmio"));
    assert_eq!(pci["topology"]["devices"]["balloon"]["Pci"]["slot"], 7);
    let place = json!({"Mmio": {"base": 0xd000_6000u32, "pin": 14}});
    assert_eq!(mmio["topology"]["devices"]["balloon"], place);

    let transport = &pci["block:second/transport"];
    assert_eq!(transport["vectors"], json!([0, 1, 2]));
    let queue = json!({
        "size": 256, "ready": true, "next_available": 1, "next_used": 1,
        "descriptors": 91_070_464, "available": 91_074_560, "used": 91_075_136,
    });
    assert_eq!(transport["core"]["queues"][0], queue);
}

#[test]
fn a_migrated_guest_is_given_nothing_that_it_did_not_have() {
    let saved = components("firmware");
    assert_eq!(saved["layout"]["firmware"]["start"], 0xfffc_0000u32);
    assert_eq!(saved["fw-cfg"]["items"]["0"], json!(b"QEMU"));
    assert_eq!(saved["power"], json!({"events": 0, "pm1_enable": 0}));
    assert!(saved["hotplug"].is_null() && saved["block:disk/transport"]["has_intx"].is_null());
}

#[test]
fn state_is_written_again_as_version_2_and_read_from_the_middle_of_a_stream() {
    let mut stream = Vec::new();
    let originals = ["bare-metal", "firmware", "linux-mmio", "linux-pci"]
        .map(|name| read(fixture(name).as_slice()).unwrap());
    for (config, state) in &originals {
        config.validate().unwrap();
        stream.extend(encode(config, state.clone()).unwrap());
    }
    assert_eq!(version(stream.as_slice()).unwrap(), 2);
    let mut rest = stream.as_slice();
    for original in originals {
        assert!(read(&mut rest).unwrap() == original);
    }
    assert!(rest.is_empty());
}
