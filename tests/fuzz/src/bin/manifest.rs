//! KubeVirt's manifests, read and rendered.
#![no_main]

use manifest::{Manifest, RenderOptions};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let Ok(manifest) = Manifest::read(text) else {
        return;
    };
    let Ok(rendered) = manifest.render(&RenderOptions::default()) else {
        return;
    };
    // `husk run` must be able to read what each pod carries.
    let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered).unwrap();
    for object in objects {
        let pod = object.pointer("/spec/template").unwrap_or(&object);
        if let Some(instance) = pod["metadata"]["annotations"]["husk.io/instance"].as_str() {
            Manifest::read(instance.as_bytes()).unwrap();
        }
    }
});
