//! The JSON of the API's bodies and of config files.
#![no_main]

use spec::*;

fn read<T: serde::de::DeserializeOwned>(text: &[u8]) {
    let _ = parse::<T>(text);
}

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    // It holds the body of every route that configures a device.
    if let Ok(config) = parse::<VmConfig>(text) {
        // Snapshots and `GET /vm/config` rely on this.
        let written = serde_json::to_vec(&config).unwrap();
        assert_eq!(parse::<VmConfig>(&written).unwrap(), config);
        if parse_config(text).is_ok() {
            vmm::fuzzing::lay_out(&config);
        }
    }
    read::<Action>(text);
    read::<BalloonStatsUpdate>(text);
    read::<BalloonUpdate>(text);
    read::<Descriptors>(text);
    read::<DriveUpdate>(text);
    read::<MemoryHotplugUpdate>(text);
    read::<NetworkInterfaceUpdate>(text);
    read::<PmemUpdate>(text);
    read::<SnapshotCreate>(text);
    read::<SnapshotLoad>(text);
    read::<VmUpdate>(text);
    read::<protocol::api::ExecRequest>(text);
    read::<protocol::network::NetworkSettings>(text);
    if let Ok(patch) = parse(text) {
        let mut store = vmm::MmdsStore::new(256);
        store.put(serde_json::json!({"id": {"id": 1}})).unwrap();
        let _ = store.patch(patch);
        assert!(store.get().unwrap().to_string().len() <= 256);
    }
});
