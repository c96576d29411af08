//! The routes under `/agent`, which take their parameters in the query string.

use std::time::Duration;

/// How long a call to the guest's agent may take by default. An absent agent is reported at once.
pub const AGENT_TIMEOUT: Duration = Duration::from_secs(60);

/// The path and query of `route` under `/agent`. The VMM gives the agent `timeout` to answer.
pub fn agent_route(route: &str, timeout: Duration, parameters: &[(&str, &str)]) -> String {
    let mut target = format!("/agent{route}?timeout_ms={}", timeout.as_millis().max(1));
    for (name, value) in parameters {
        target += &format!("&{name}=");
        for byte in value.bytes() {
            match byte {
                b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' | b'/' | b'.' => target.push(byte.into()),
                _ => target += &format!("%{byte:02X}"),
            }
        }
    }
    target
}

#[test]
fn a_path_stays_one_parameter() {
    let target = agent_route(
        "/files",
        Duration::from_secs(1),
        &[("path", "/a b&c=é+\r\n")],
    );
    assert_eq!(
        target,
        "/agent/files?timeout_ms=1000&path=/a%20b%26c%3D%C3%A9%2B%0D%0A"
    );
}
