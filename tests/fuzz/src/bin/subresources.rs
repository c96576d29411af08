//! The calls of KubeVirt's aggregated API: their paths, their bodies, and their certificates' subjects.
#![no_main]

use http::{HeaderMap, Method};
use subresources::{FrontProxy, GROUP, Options, Route};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = Options::parse(bytes);
    let proxy = FrontProxy {
        allowed_names: vec!["proxy".into()],
        ..FrontProxy::default()
    };
    assert_eq!(proxy.caller(bytes, &HeaderMap::new()), None);
    let path = format!(
        "/apis/{GROUP}/v1/namespaces/{}",
        String::from_utf8_lossy(bytes)
    );
    for method in [Method::GET, Method::PUT] {
        // These two go into the paths of the controller's own calls.
        if let Ok(Route::Call(call)) = Route::parse(&method, &path) {
            for name in [call.namespace, call.name] {
                assert!(!name.starts_with('.') && !name.contains(['/', '?', '%', '#']));
            }
        }
    }
});
